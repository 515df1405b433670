"""Finds a model's folder, fetching from the hub only the files that we read."""

import logging
import os
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, model_info

from smidgen.config import ModelConfig, is_written_as_path
from smidgen.errors import CheckpointError, ConfigError, SmidgenError
from smidgen.model_files import SETTINGS_FILES, WEIGHT_INDEX_SUFFIX, shard_names, weight_entries

log = logging.getLogger(__name__)

_SMALL_FILES = {
    *SETTINGS_FILES,
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
}
_OLDER_VOCABULARIES = {"merges.txt", "tokenizer.model", "vocab.json"}  # needed only without tokenizer.json
_LOG_IN = "set HF_TOKEN to the token of an account that has access"


def model_folder(config: ModelConfig) -> Path:
    path = os.path.expanduser(config.model)
    if os.path.isdir(path):
        if config.revision:
            raise ConfigError(f"revision applies only to a hub id, and {config.model} is a folder")
        return Path(path).resolve()
    if os.path.isfile(path):
        raise CheckpointError(f"{config.model} is a file; model must be a hub id, or the folder that has config.json")
    if is_written_as_path(config.model):
        raise CheckpointError(f"there is no folder {config.model}")
    try:
        return _download(config.model, config.revision)
    except SmidgenError:
        raise
    except Exception as error:  # the hub client also lets its HTTP library's errors through
        raise CheckpointError(explain(error, config.model, config.revision)) from None


def _download(repo: str, revision: str | None) -> Path:
    log.info("Fetching %s%s", repo, f" at {revision}" if revision else "")
    # This resolves the revision, from the cache if need be. All other files then come from that one commit.
    folder = Path(hf_hub_download(repo, "config.json", revision=revision)).parent
    commit = folder.name
    try:
        listed = model_info(repo, revision=commit, timeout=constants.DEFAULT_REQUEST_TIMEOUT).siblings or []
        names = {file.rfilename for file in listed if "/" not in file.rfilename}
        offline, source = False, repo
    except Exception as error:
        level = logging.INFO if isinstance(error, errors.OfflineModeIsEnabled) else logging.WARNING
        log.log(level, "Using the cached copy of %s, without the hub: %s", repo, _first_line(error))
        names = set(os.listdir(folder))
        offline, source = True, f"the hub cannot be asked, and the cached copy of {repo}"

    def fetch(wanted: list[str]) -> None:
        for number, name in enumerate(wanted, 1):
            if not (folder / name).exists():
                log.info("Downloading %s (%d of %d)", name, number, len(wanted))
                hf_hub_download(repo, name, revision=commit, local_files_only=offline)

    small = _SMALL_FILES if "tokenizer.json" in names else _SMALL_FILES | _OLDER_VOCABULARIES
    fetch(sorted(names & small))
    fetch(entries := weight_entries(names, folder, source))
    if entries[0].endswith(WEIGHT_INDEX_SUFFIX):
        fetch(shard_names(folder / entries[0]))
    return folder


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
            cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else _first_line(error.__cause__ or error)
            return (
                f"{repo} at {revision or 'main'} is not wholly in the cache ({constants.HF_HUB_CACHE}), "
                f"and cannot be downloaded: {cause}"
            )
        case errors.EntryNotFoundError():
            return f"{repo} lacks a file that {needed_by} needs: {' '.join(str(error).split())}"
    return f"cannot download {repo}: {_first_line(error)}"


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
