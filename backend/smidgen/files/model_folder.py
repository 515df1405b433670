"""Which files of a model folder hold its weights and settings. Shared by the downloader and the loader."""

import hashlib
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from smidgen.errors import CheckpointError
from smidgen.files.draft_head import head_kind

WEIGHT_INDEX_SUFFIX = ".safetensors.index.json"
PICKLED_HEAD = "pytorch_model.bin"  # read only for a draft head
MODELOPT_FILE = "hf_quant_config.json"
SETTINGS_FILES = ("quantize_config.json", "quant_config.json", MODELOPT_FILE)  # AutoGPTQ's, and AutoAWQ's first
KIMI_RANKS = "tiktoken.model"
TEKKEN = "tekken.json"  # Mistral's vocabulary
PROCESSOR_TEMPLATE = "chat_template.json"  # where older multimodal uploads have their chat template
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")  # either has the settings for images
NAMED_TEMPLATES = "additional_chat_templates"  # a folder of NAME.jinja, such as tool_use
_SAMPLE_BYTES = 2**16
_NUMBERED_SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})\.safetensors")


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        refuse_lfs_pointer(path)
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content


def is_head(folder: Path) -> bool:
    return head_kind(read_json(folder / "config.json")) is not None


def quantization_settings(folder: Path) -> dict[Path, dict[str, Any]]:
    """By file, with config.json first. Each may hold what the others leave out."""
    source = folder / "config.json"
    config = read_json(source)
    found = {}
    text_config = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    for holder, key in (
        (text_config, "quantization_config"),
        (config, "compression_config"),
        (config, "quantization_config"),  # the last that there is counts
    ):
        settings = holder.get(key)
        if not isinstance(settings, dict | None):
            raise CheckpointError(f"{source}: {key} must be a JSON object")
        if settings:
            found[source] = settings
    for path in (folder / name for name in SETTINGS_FILES):
        settings = read_json(path) if path.exists() else None
        if settings:
            found[path] = {"quant_method": "modelopt"} | settings if path.name == MODELOPT_FILE else settings
    return {path: _flattened(settings) for path, settings in found.items()}


def _flattened(settings: dict[str, Any]) -> dict[str, Any]:
    """ModelOpt's own file has its keys inside `quantization`, and some uploads copy that into config.json."""
    nested = settings.get("quantization")
    return settings | nested if isinstance(nested, dict) else settings


def _stated_stems(folder: Path, key: str, pattern: str) -> list[str]:
    """File names, less their suffix, made from each set of quantization settings that has `key`."""
    stated = quantization_settings(folder).values()
    return [pattern.format_map({"group_size": -1} | settings) for settings in stated if settings.get(key)]


def weight_entries(names: Collection[str], folder: Path, model: str) -> list[str]:
    """Of a model's top-level file names, the shard index or the safetensors files to load.

    `folder` must already hold the settings, which may say which of several is meant.
    """

    def first_of(stems: list[str]) -> list[str]:
        wanted = (stem + suffix for stem in stems for suffix in (".safetensors", WEIGHT_INDEX_SUFFIX))
        return [name for name in wanted if name in names][:1]

    named = (
        _stated_stems(folder, "model_file_base_name", "{model_file_base_name}") if SETTINGS_FILES[0] in names else []
    )
    if entry := first_of([*named, "model"]):
        return entry
    indexes = sorted(name for name in names if name.endswith(WEIGHT_INDEX_SUFFIX))
    tensor_files = sorted(
        name for name in names if name.endswith(".safetensors") and name != "adapter_model.safetensors"
    )
    shards = [_NUMBERED_SHARD.fullmatch(name) for name in tensor_files]
    shard_sets = {shard.groups() for shard in shards if shard}
    if not indexes and len(shard_sets) == 1:
        stem, total = shard_sets.pop()
        return [f"{stem}-{number:05}-of-{total}.safetensors" for number in range(1, int(total) + 1)]
    # AutoGPTQ names its files after the settings, as in gptq_model-4bit-128g.safetensors.
    found = indexes or [name for name in tensor_files if name.startswith("gptq_model")] or tensor_files
    if len(found) == 1:
        return found
    if found:
        if entry := first_of(_stated_stems(folder, "bits", "gptq_model-{bits}bit-{group_size}g")):
            return entry
        raise CheckpointError(
            f"{model} has several weight files and no index that says which to load: {', '.join(found)}. "
            f"Keep one, name it as model_file_base_name in {SETTINGS_FILES[0]}, or add model{WEIGHT_INDEX_SUFFIX}"
        )
    if PICKLED_HEAD in names and (folder / "config.json").is_file() and is_head(folder):
        return [PICKLED_HEAD]
    others = sorted(name for name in names if name.endswith((".bin", ".pt", ".pth", ".gguf")))
    hint = f"; it has {others[0]}, which must be converted to safetensors first" if others else ""
    raise CheckpointError(f"{model} has no .safetensors weights{hint}")


def shard_names(index: Path) -> list[str]:
    """The files that a shard index refers to."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise CheckpointError(f"{index} names the shard {name!r}, which is not a file beside it")
    return sorted(set(weight_map.values()))


def weight_files(folder: Path) -> list[Path]:
    entries = weight_entries([path.name for path in folder.iterdir()], folder, str(folder))
    is_index = entries[0].endswith(WEIGHT_INDEX_SUFFIX)
    return [folder / name for name in (shard_names(folder / entries[0]) if is_index else entries)]


def fingerprints(folder: Path) -> dict[str, bytes]:
    """Of the files that a worker reads. Enough to tell two models apart: each file's size, start and end."""
    found = {}
    for path in _read_by_a_worker(folder):
        with path.open("rb") as file:
            size = path.stat().st_size
            start = file.read(_SAMPLE_BYTES)
            file.seek(max(size - _SAMPLE_BYTES, 0))
            found[path.name] = hashlib.sha256(b"%d" % size + start + file.read()).digest()
    return found


class Stamp(NamedTuple):
    """It changes with any write, and differs between two copies."""

    size: int
    modified_ns: int


def write_stamp(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(status.st_size, status.st_mtime_ns)


def write_stamps(folder: Path) -> dict[str, Stamp]:
    """Of the files that a worker reads."""
    return {path.name: write_stamp(path) for path in _read_by_a_worker(folder)}


def _read_by_a_worker(folder: Path) -> list[Path]:
    paths = [*(folder / name for name in ("config.json", *SETTINGS_FILES)), *weight_files(folder)]
    return [path for path in paths if path.is_file()]
