"""Runs llmcompressor on the original, and saves what it makes."""

import contextlib
import errno
import json
import logging
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llmcompressor
import loguru
import torch
import transformers
from compressed_tensors.utils import patch_attr
from compressed_tensors.utils.mtp import save_mtp_tensors_to_checkpoint
from llmcompressor.modeling.moe.conversion_mappings import has_linearize_load_mappings
from llmcompressor.modeling.moe.linearize import linearize_moe, load_quantizable_moe
from llmcompressor.pipelines.cache import IntermediatesCache
from safetensors import SafetensorError
from torch.utils.data import DataLoader

from smidgen.errors import CheckpointError, EngineError, SmidgenError
from smidgen.files.model_folder import read_json
from smidgen.tools.quantize.job import Sample
from smidgen.tools.quantize.original import INDEX_FILE, DraftHead
from smidgen.tools.quantize.progress import Show
from smidgen.tools.quantize.recipes import awq_mappings, keeping_mixtral_names, recipe

log = logging.getLogger(__name__)

HEAD = "lm_head"
SHARD_SIZE = "5GB"
_LOCAL = {"trust_remote_code": False, "local_files_only": True}
_TEXT_HALF = {r"^language_model\.": "", r"^model\.language_model\.": "model."}  # of a multimodal model
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")
# The most sensitive: the head, the experts' routers, and the gates that give one number for a head or an expert.
_DENSE = re.compile(rf"{HEAD}|.*\.(gate|router|router\.proj|shared_expert_gate|in_proj_(a|b|ba))")
# llmcompressor's other warnings are passed on: one says that GPTQ fell back on plain rounding.
_ROUTINE_WARNINGS = re.compile(
    "No accelerator|execution device|tokenizer parallelism|incompatible shapes|being linearized"
    "|original config|modify config|config indicates MTP|MTP layers are not loaded"
)


class Compressor:
    def __init__(self, folder: Path, scheme: str, group_size: int | None, draft_head: DraftHead) -> None:
        """`folder` is from `Original.link_weights`. Refuses what can be seen to fail without loading the weights."""
        self._folder = folder
        self._scheme = scheme
        self._group_size = group_size
        self._draft_head = draft_head
        with _quietly(f"transformers {transformers.__version__}, which llmcompressor needs, cannot read config.json"):
            self._config = transformers.AutoConfig.from_pretrained(folder, **_LOCAL)
        shared_layers = getattr(self._config, "num_kv_shared_layers", 0)
        if shared_layers and scheme != "fp8":
            raise CheckpointError(
                f"{scheme} calibrates one layer at a time, but in this {self._config.model_type} model layers read "
                "the keys and values of earlier ones (num_kv_shared_layers); use fp8"
            )
        if scheme == "awq":
            awq_mappings(self._config)

    def write(self, result: Path, samples: list[Sample], device: str, show: Show) -> None:
        """Raises OSError if the files cannot be written."""
        with _quietly(f"llmcompressor cannot apply {self._scheme} to this {self._config.model_type} model"):
            model = self._load()
            with _on_a_cpu(model) if samples and device == "cpu" else contextlib.nullcontext():
                self._quantize(model, samples, show)
            log.info("Writing the weights")
            try:
                model.save_pretrained(result, save_compressed=True, max_shard_size=SHARD_SIZE)
                self._copy_draft_head(result)
            except SafetensorError as error:
                raise OSError(errno.EIO, str(error)) from None
            llmcompressor.reset_session()  # it holds the model
        self._rewrite_config(result / "config.json")

    def _copy_draft_head(self, result: Path) -> None:
        """transformers does not load it. llmcompressor would copy it only if config.json announced it."""
        if shards := {tensor: str(path) for tensor, path in self._draft_head.shards.items()}:
            log.info("Copying the draft head unquantized: %d tensors named %s*.", len(shards), self._draft_head.prefix)
            save_mtp_tensors_to_checkpoint(str(self._folder), str(result), source_weight_map=shards)

    def _rewrite_config(self, path: Path) -> None:
        """The original's keys with the new ones. At times llmcompressor saves them in a style that few readers know."""
        saved = read_json(path)
        config = read_json(self._folder / "config.json")
        config |= {key: saved[key] for key in ("quantization_config", "tie_word_embeddings") if key in saved}
        # It leaves Falcon's head out of this list, and other readers would then look for a quantized one.
        ignored = config["quantization_config"]["ignore"]
        if HEAD not in ignored:
            ignored.append(HEAD)
        if self._draft_head.shards:  # it lists the head's modules, but not stacked experts
            ignored.append(f"re:{re.escape(self._draft_head.prefix)}.*")
        path.write_text(json.dumps(config, indent=2) + "\n")

    def _load(self) -> Any:
        log.info("Loading the original into llmcompressor")
        # Only transformers' plain attention has gpt-oss's sinks, and Gemma 2's cap on the scores.
        is_plain = self._config.model_type == "gpt_oss" or getattr(self._config, "attn_logit_softcapping", None)
        attention = "eager" if is_plain else "sdpa"
        options = {"attn_implementation": attention, **_LOCAL}
        # Experts need Linear modules of their own, in place of transformers' stacked tensors.
        stored_apart = any(_ONE_EXPERT.search(name) for name in read_json(self._folder / INDEX_FILE)["weight_map"])
        with keeping_mixtral_names():
            if stored_apart and has_linearize_load_mappings(self._config.model_type):
                with load_quantizable_moe(_WholeModel):
                    return _WholeModel.from_pretrained(self._folder, **options)
        model = linearize_moe(_WholeModel.from_pretrained(self._folder, key_mapping=_TEXT_HALF, **options))
        model._weight_conversions = []  # or saving would undo the key mapping
        return model

    def _quantize(self, model: Any, samples: list[Sample], show: Show) -> None:
        phase = f"Quantizing layers with {self._scheme}"
        layers = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
        for index, layer in enumerate(layers):
            layer.register_forward_pre_hook(lambda *_, index=index: show(phase, index, len(layers)))
        for module in model.modules():
            # These rebuild their tables in each call, which tracing breaks. Samples are too short to need other tables.
            if getattr(module, "rope_type", None) in ("longrope", "dynamic"):
                module.rope_type = "default"
        show(phase, 0, len(layers))
        batches: Any = [
            {"input_ids": torch.tensor([sample]), "attention_mask": torch.ones(1, len(sample), dtype=torch.long)}
            for sample in samples
        ]
        llmcompressor.oneshot(
            model=model,
            processor=_NoProcessor(),
            recipe=recipe(self._scheme, self._group_size, self._config, self._dense_modules(model)),
            dataset=DataLoader(batches, batch_size=None) if batches else None,
        )
        show(phase, len(layers), len(layers))

    def _dense_modules(self, model: Any) -> list[str]:
        linears = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
        dense = [name for name in linears if _DENSE.fullmatch(name)]
        size = self._group_size or 1
        if uneven := [name for name, linear in linears.items() if linear.in_features % size and name not in dense]:
            log.warning(
                "%d of %d matrices stay unquantized, as %d does not divide their inputs. The first is %s, with %d.",
                *(len(uneven), len(linears), size, uneven[0], linears[uneven[0]].in_features),
            )
        return dense + uneven


class _WholeModel:
    """Loads as AutoModelForCausalLM does, which would fill a parameter that it cannot find with random numbers."""

    @classmethod
    def from_pretrained(cls, folder: Path, **options: Any) -> Any:
        model, loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
        if missing := loaded["missing_keys"]:
            raise CheckpointError(f"transformers, which llmcompressor runs on, finds no tensor for {min(missing)}")
        return model


class _NoProcessor:
    """The samples are already tokens. Given no processor at all, llmcompressor would try to load one."""


@contextlib.contextmanager
def _on_a_cpu(model: Any) -> Iterator[None]:
    stored_dtype = model.dtype
    model.float()  # most CPUs have no half-precision arithmetic, and would take many times as long
    with patch_attr(IntermediatesCache, "pin_memory", lambda *_: None):  # awq calls it, and it raises without a GPU
        yield
    model.to(stored_dtype)


@contextlib.contextmanager
def _quietly(failure: str) -> Iterator[None]:
    """Hides the libraries' own bars and chatter, and turns their exceptions into one line that starts `failure`."""
    transformers.logging.set_verbosity_error()
    logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)
    loguru.logger.remove()
    loguru.logger.add(
        lambda message: log.warning("llmcompressor: %s", message.record["message"]),
        filter=lambda record: (
            record["level"].name in ("WARNING", "ERROR") and not _ROUTINE_WARNINGS.search(record["message"])
        ),
    )
    with (
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stderr(nowhere),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            yield
        except (SmidgenError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno:  # transformers raises others for a bad config
                raise
            cause = str(error).strip().partition("\n")[0]
            raise EngineError(f"{failure}: {type(error).__name__}: {cause}") from error
