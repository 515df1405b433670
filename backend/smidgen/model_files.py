"""Which files of a model folder hold its weights and settings. Shared by the downloader and the loader."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from smidgen.errors import CheckpointError

WEIGHT_INDEX_SUFFIX = ".safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content


def weights_entry(names: Collection[str], model: str) -> str:
    """Of a model's top-level file names, the one safetensors file or shard index to load."""
    for usual in ("model.safetensors", "model" + WEIGHT_INDEX_SUFFIX):
        if usual in names:
            return usual
    # AutoGPTQ names its files after the settings, as in gptq_model-4bit-128g.safetensors.
    indexes = sorted(name for name in names if name.endswith(WEIGHT_INDEX_SUFFIX))
    singles = sorted(name for name in names if name.endswith(".safetensors"))
    found = indexes or [name for name in singles if name.startswith("gptq_model")] or singles
    if len(found) == 1:
        return found[0]
    if found:
        raise CheckpointError(
            f"{model} has several weight files and no index that says which to load: {', '.join(found)}. "
            f"Keep one, or add model{WEIGHT_INDEX_SUFFIX}"
        )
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
    entry = weights_entry([path.name for path in folder.iterdir()], str(folder))
    return [folder / name for name in (shard_names(folder / entry) if entry.endswith(WEIGHT_INDEX_SUFFIX) else [entry])]
