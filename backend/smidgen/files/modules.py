"""The files of sentence-transformers in a model folder: modules.json, and a folder for each module that it lists."""

import json
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from smidgen.errors import CheckpointError
from smidgen.files.model_folder import read_json, refuse_lfs_pointer

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
INPUT_SETTINGS = "sentence_bert_config.json"
MODULE_WEIGHTS = "model.safetensors"


class Module(NamedTuple):
    kind: str  # the last part of its class's name, since the rest varies between releases
    folder: Path

    @property
    def source(self) -> Path:
        return self.folder / "config.json"

    def settings(self) -> dict[str, Any]:
        return read_json(self.source)


def read_modules(folder: Path) -> list[Module]:
    """In the order in which they run. Empty for a model that has no such files."""
    source = folder / MODULES
    if not source.exists():
        return []
    try:
        entries = json.loads(source.read_bytes())
        listed = [(entry["type"].rpartition(".")[2], PurePosixPath(entry["path"])) for entry in entries]
    except OSError as error:
        raise CheckpointError(f"cannot read {source}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        refuse_lfs_pointer(source)
        raise CheckpointError(f"{source} is not valid JSON: {error}") from None
    except (TypeError, KeyError, AttributeError):
        raise CheckpointError(f"{source} must be a list of modules, each with a type and a path") from None
    for _, path in listed:
        if path.is_absolute() or ".." in path.parts:
            raise CheckpointError(f"{source} names the path {path}, which is outside the model's folder")
    return [Module(kind, folder / path) for kind, path in listed]


def module_files(folder: Path, paths: Collection[str], *, with_weights: bool) -> list[str]:
    """Those of a repository's `paths` that its modules need. `folder` already has modules.json, if there is one."""
    names = ("config.json", MODULE_WEIGHTS) if with_weights else ("config.json",)
    own_folders = [module.folder.relative_to(folder) for module in read_modules(folder) if module.folder != folder]
    wanted = [MODEL_SETTINGS, INPUT_SETTINGS, *((each / name).as_posix() for each in own_folders for name in names)]
    return [path for path in wanted if path in paths]
