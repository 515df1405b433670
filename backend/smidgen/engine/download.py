"""A model's folder: local, or downloaded from the hub with only the files that we read."""

import json
import logging
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import constants, errors, hf_hub_download
from tqdm import tqdm

from smidgen.contracts.config import ModelConfig, is_written_as_path
from smidgen.contracts.messages import Progress
from smidgen.engine.hub_listing import first_line, list_files
from smidgen.errors import CheckpointError, ConfigError, SmidgenError
from smidgen.files.encoders import refuse_encoder_on_hub
from smidgen.files.model_folder import (
    KIMI_RANKS,
    NAMED_TEMPLATES,
    PROCESSOR_FILES,
    PROCESSOR_TEMPLATE,
    SETTINGS_FILES,
    TEKKEN,
    WEIGHT_INDEX_SUFFIX,
    read_json,
    shard_names,
    weight_entries,
)
from smidgen.files.modules import MODULES, module_files
from smidgen.files.text import real_path
from smidgen.system.timeouts import unless_stalled

log = logging.getLogger(__name__)

_SMALL_FILES = {
    *SETTINGS_FILES,
    *PROCESSOR_FILES,
    KIMI_RANKS,
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
}
_OTHER_VOCABULARIES = {TEKKEN, "merges.txt", "tokenizer.model", "vocab.json"}  # needed only without tokenizer.json
_NAMED_TEMPLATE = re.compile(rf"{NAMED_TEMPLATES}/[^/]+\.jinja")
_CHECK_SECONDS = 120  # nearly all of it for importing torch
_LOG_IN = "set HF_TOKEN to the token of an account that has access"

T = TypeVar("T")
Report = Callable[[Progress], None]

_signs_of_life = 0  # of any download in this process


def fetch_file(repo: str, name: str, report: Report = lambda progress: None, **options: Any) -> str:
    """hf_hub_download, with its progress going to `report` and to `downloading`."""

    class Bar(tqdm):
        def __init__(self, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, initial=initial, disable=True)

        def update(self, n: float | None = 1) -> None:
            self.update_transfer(n)
            self.n += int(n or 0)
            report(Progress(f"downloading {name}", self.n >> 20, (self.total or 0) >> 20, "MiB"))

        def update_transfer(self, n: float | None) -> None:
            """Xet's bytes arrive long before they are written."""
            global _signs_of_life
            _signs_of_life += 1

        def set_transfer_postfix_str(self, *_: Any, **__: Any) -> None:
            pass

    return hf_hub_download(repo, name, tqdm_class=Bar, **options)


def downloading(phase: str, work: Callable[[], T], config: ModelConfig) -> T:
    """Times out when no byte has come for stall_timeout."""
    return unless_stalled(phase, work, config.stall_timeout, lambda: _signs_of_life)


def model_folder(config: ModelConfig, report: Report = lambda progress: None) -> Path:
    path = os.path.expanduser(config.model)
    if os.path.isdir(path):
        if config.revision:
            raise ConfigError(f"revision applies only to a hub id, and {config.model} is a folder")
        return real_path(path)
    if os.path.isfile(path):
        raise CheckpointError(f"{config.model} is a file; model must be a hub id, or the folder that has config.json")
    if is_written_as_path(config.model):
        raise CheckpointError(f"there is no folder {config.model}")
    phase = f"downloading {config.model}"
    try:
        folder, weights = downloading(phase, lambda: _download_all_but_weights(config, report), config)
        if not all((folder / name).exists() for name in weights):
            refuse_unsupported(folder, config)
        downloading(phase, lambda: _fetch(config, folder, weights, report), config)
        return folder
    except SmidgenError:
        raise
    except Exception as error:  # the hub client also lets its HTTP library's errors through
        raise CheckpointError(explain(error, config.model, config.revision)) from None


def draft_config(config: ModelConfig) -> ModelConfig | None:
    """The settings with the draft model in the model's place."""
    if (source := config.draft_model) is None:
        return None
    if config.proposer == "ngram":
        raise ConfigError("draft_model is set, but proposer is ngram: leave one of them out")
    if config.speculate == 0:
        raise ConfigError("draft_model is set, but speculate is 0: set it to the most tokens to draft in a step, as 4")
    name, _, revision = source.partition("@")
    if os.path.isdir(os.path.expanduser(source)) or is_written_as_path(name):
        name = source
        revision = ""
    return config.replace(model=name, revision=revision or None)


def draft_folder(config: ModelConfig, report: Report = lambda progress: None) -> Path | None:
    if (draft := draft_config(config)) is None:
        return None
    try:
        return model_folder(draft, report)
    except (CheckpointError, ConfigError) as error:
        raise type(error)(f"draft_model: {error}") from None


def refuse_unsupported(folder: Path, config: ModelConfig) -> None:
    """By the settings in `folder`, so that no weights are downloaded for a model that cannot be served."""
    # -P: a file in the current directory must not shadow a module.
    command = [sys.executable, "-P", "-m", "smidgen.model.settings_check", str(folder), config.task]
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_CHECK_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError) as error:  # the workers check the same again
        log.warning("The settings of %s cannot be checked before it is downloaded: %s", config.model, error)
        return
    if refusal := json.loads(result.stdout.splitlines()[-1]):
        raise CheckpointError(refusal.replace(str(folder), config.model))


def _download_all_but_weights(config: ModelConfig, report: Report) -> tuple[Path, list[str]]:
    """The folder, and the names of the weight files."""
    repo = config.model
    revision = config.revision
    log.info("Fetching %s%s", repo, f" at {revision}" if revision else "")
    # This resolves the revision, from the cache if need be. All other files then come from that one commit.
    folder = Path(fetch_file(repo, "config.json", revision=revision)).parent
    refuse_encoder_on_hub(folder, repo)
    paths, source = list_files(repo, folder)
    names = {path for path in paths if "/" not in path}
    small = _SMALL_FILES if "tokenizer.json" in names else _SMALL_FILES | _OTHER_VOCABULARIES
    _fetch(config, folder, sorted(path for path in paths if path in small or _NAMED_TEMPLATE.fullmatch(path)), report)
    if PROCESSOR_TEMPLATE in names and not _has_chat_template(folder):
        _fetch(config, folder, [PROCESSOR_TEMPLATE], report)
    if MODULES in names:
        _fetch(config, folder, [MODULES], report)
        _fetch(config, folder, module_files(folder, paths, with_weights=True), report)
    entries = weight_entries(names, folder, source)
    if not entries[0].endswith(WEIGHT_INDEX_SUFFIX):
        return folder, entries
    _fetch(config, folder, entries, report)
    return folder, shard_names(folder / entries[0])


def _has_chat_template(folder: Path) -> bool:
    settings = folder / "tokenizer_config.json"
    return (folder / "chat_template.jinja").exists() or (settings.exists() and "chat_template" in read_json(settings))


def _fetch(config: ModelConfig, folder: Path, wanted: list[str], report: Report) -> None:
    for number, name in enumerate(wanted, 1):
        if (folder / name).exists():
            continue
        log.info("Downloading %s (%d of %d)", name, number, len(wanted))
        try:
            fetch_file(config.model, name, report, revision=folder.name)
        except errors.LocalEntryNotFoundError as error:
            raise CheckpointError(
                f"{explain(error, config.model, config.revision)}. The cache lacks {name}. "
                "Start once with the hub in reach, or give a whole folder as the model"
            ) from None
        except errors.EntryNotFoundError:
            if name not in _SMALL_FILES:  # with no listing, those are asked for on the chance
                raise


def explain(error: Exception, repo: str, revision: str | None, needed_by: str = "a model") -> str:
    match error:
        case errors.HFValidationError():
            return f"{repo!r} is neither a folder nor a hub id, which has the form owner/name"
        case errors.GatedRepoError():
            return f"{repo} is gated: accept its terms on the hub, and {_LOG_IN}"
        case errors.RepositoryNotFoundError():
            return f"{repo} is neither a folder nor a model on the hub. If it is private, {_LOG_IN}"
        case errors.RevisionNotFoundError():
            return f"{repo} has no revision {revision or 'main'!r}: name one of its branches, tags or commits"
        case errors.LocalEntryNotFoundError():
            cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else first_line(error.__cause__ or error)
            return (
                f"{repo} at {revision or 'main'} is not wholly in the cache ({constants.HF_HUB_CACHE}), "
                f"and cannot be downloaded: {cause}"
            )
        case errors.EntryNotFoundError():
            return f"{repo} lacks a file that {needed_by} needs: {' '.join(str(error).split())}"
    return f"cannot download {repo}: {first_line(error)}"
