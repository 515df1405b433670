"""The unquantized checkpoint: whether it can be quantized, in which groups, and what of it is copied."""

import json
import logging
import math
import re
import shutil
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from smidgen.checkpoint import Checkpoint
from smidgen.errors import CheckpointError, ConfigError
from smidgen.files.model_folder import NAMED_TEMPLATES, read_json, weight_files
from smidgen.files.modules import MODULES
from smidgen.model.config_json import read_spec
from smidgen.model.families import FAMILIES, MULTIMODAL
from smidgen.tools.quantize.job import GROUP_SIZES, SAMPLE_TOKENS

log = logging.getLogger(__name__)

INDEX_FILE = "model.safetensors.index.json"
# Copied as they are, since transformers would write them anew in a style that older readers misread.
COPIED_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
# Keys of config.json through which transformers finds code to run, or other files to load.
_NAMES_CODE = re.compile(r"auto_map|custom_pipelines|transformers_weights|.*_implementation.*")
_SHARED_WITH_TEXT = ("dtype", "torch_dtype", "tie_word_embeddings", "eos_token_id")
_IN_A_LAYER = re.compile(r"\.\d+\.")
_NOT_MATRICES = ("bias", "_cached", "conv1d.weight")  # though they may have several dimensions


class DraftHead(NamedTuple):
    prefix: str  # of its tensors
    shards: dict[str, Path]  # by tensor; none if the checkpoint has no head


class Original:
    def __init__(self, folder: Path, name: str) -> None:
        """`name` is what the user called it."""
        self.folder = folder
        self.name = name
        spec = read_spec(folder)
        if (folder / MODULES).exists():
            raise CheckpointError(
                f"{name} has {MODULES}, so it embeds or reranks, and only a model that generates can be calibrated "
                "and checked. Serve it with the key quantization, which rounds it while it loads"
            )
        self.vocab_size = spec.vocab_size
        self.sample_length = min(SAMPLE_TOKENS, spec.short_context or spec.max_context, spec.max_context)
        unused = tuple(prefix for names in spec.names for prefix in names.unused)
        if (stored := Checkpoint(folder, "auto", torch.device("cpu")).quantization) != "none":
            raise CheckpointError(f"{name} is already quantized ({stored}): start from the unquantized model")
        self.shards: dict[str, Path] = {}
        self.draft_head = DraftHead(f"{spec.mtp.names.root}." if spec.mtp else "mtp.", {})
        self.matrices: dict[str, list[int]] = {}  # the shapes of the layers' matrices, inputs last
        for path in weight_files(folder):
            with safe_open(path, "pt") as file:
                for tensor in file.keys():  # noqa: SIM118 (not a dict)
                    if tensor.startswith(self.draft_head.prefix):
                        self.draft_head.shards[tensor] = path
                    if tensor.startswith(unused):
                        continue
                    self.shards[tensor] = path
                    shape = file.get_slice(tensor).get_shape()
                    if len(shape) > 1 and _IN_A_LAYER.search(tensor) and not tensor.endswith(_NOT_MATRICES):
                        self.matrices[tensor] = shape
        self.size = weights_size(folder)

    def quantized_size(self, bits: int) -> int:
        """Roughly, and for a 16-bit original. One bit a weight is allowed for the scales."""
        return self.size - sum(map(math.prod, self.matrices.values())) * (16 - bits - 1) // 8

    def choose_group_size(self, wanted: int | None) -> int:
        """compressed-tensors has no short last group, so a matrix is quantized only if the size divides its inputs."""
        widths = Counter[int]()
        for shape in self.matrices.values():
            widths[shape[-1]] += math.prod(shape)
        covered = {size: sum(n for width, n in widths.items() if width % size == 0) for size in GROUP_SIZES}
        best = max(GROUP_SIZES, key=covered.__getitem__)
        size = wanted or GROUP_SIZES[0]
        if covered[size] and covered[size] == covered[best]:
            return size
        tensor, width = next((name, shape[-1]) for name, shape in sorted(self.matrices.items()) if shape[-1] % size)
        cause = f"{size} does not divide the {width} inputs of {tensor}"
        if not covered[best]:
            raise CheckpointError(f"{self.name} cannot be quantized in groups: {cause}, nor does {min(GROUP_SIZES)}")
        if wanted:
            raise ConfigError(f"--group-size {cause}; use {best}")
        log.info("Using groups of %d, because %s.", best, cause)
        return best

    def link_weights(self, folder: Path) -> None:
        """Makes `folder` the model as transformers is shown it: weights and settings, and no code or way to any."""
        names = {path: f"model-{number}.safetensors" for number, path in enumerate(weight_files(self.folder))}
        for path, name in names.items():
            (folder / name).symlink_to(path.absolute())
        index = {"metadata": {}, "weight_map": {tensor: names[path] for tensor, path in self.shards.items()}}
        (folder / INDEX_FILE).write_text(json.dumps(index))
        config = {key: value for key, value in self._text_config().items() if not _NAMES_CODE.fullmatch(key)}
        (folder / "config.json").write_text(json.dumps(config, indent=2))

    def _text_config(self) -> dict[str, Any]:
        config = read_json(self.folder / "config.json")
        if config["model_type"] not in MULTIMODAL:
            return config
        if config["model_type"].startswith("qwen3_vl"):
            raise CheckpointError(f"{self.name} cannot be quantized: transformers has no Qwen3-VL without its tower")
        log.info("Only the language model of %s is kept, without the vision tower.", self.name)
        outer = {key: config[key] for key in _SHARED_WITH_TEXT if config.get(key) is not None}
        spellings = (f"{config['model_type']}_text", config["text_config"].get("model_type"))
        model_type = next((each for each in spellings if isinstance(each, str) and each in FAMILIES), None)
        if model_type is None:
            raise CheckpointError(f"{self.name} cannot be quantized: text_config.model_type must name its family")
        architecture = FAMILIES[model_type].architecture[0]
        return config["text_config"] | outer | {"model_type": model_type, "architectures": [architecture]}

    def copy_small_files(self, folder: Path) -> None:
        for name in COPIED_FILES:
            if (self.folder / name).is_file():
                shutil.copyfile(self.folder / name, folder / name)
        for template in (self.folder / NAMED_TEMPLATES).glob("*.jinja"):
            (folder / NAMED_TEMPLATES).mkdir(exist_ok=True)
            shutil.copyfile(template, folder / NAMED_TEMPLATES / template.name)


def weights_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in weight_files(folder))
