"""A model's folder for planning. For a hub id it has the settings, and weight files with nothing but their headers."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from smidgen.contracts.config import ModelConfig, is_written_as_path
from smidgen.engine.adapters.expert_room import expert_rank
from smidgen.engine.adapters.sources import PICKLE, SAFETENSORS, SETTINGS, find_anywhere
from smidgen.engine.download import explain, model_folder
from smidgen.engine.hub_listing import RETRIED_STATUSES, list_files
from smidgen.errors import CheckpointError, SmidgenError
from smidgen.files.encoders import refuse_encoder_on_hub
from smidgen.files.model_folder import (
    PICKLED_HEAD,
    PROCESSOR_FILES,
    SETTINGS_FILES,
    WEIGHT_INDEX_SUFFIX,
    read_json,
    shard_names,
    weight_entries,
    weight_files,
)
from smidgen.files.modules import MODULES, module_files

_LENGTH_BYTES = 8
_USUAL_HEADER_BYTES = 2**16
_LARGEST_HEADER_BYTES = 10**8  # the format's own limit
_REQUESTS_AT_ONCE = 16


def is_on_hub(config: ModelConfig) -> bool:
    return not (os.path.exists(os.path.expanduser(config.model)) or is_written_as_path(config.model))


def files_at_hand(config: ModelConfig) -> list[Path] | None:
    """The weight files, unless some have yet to be downloaded. It asks no server."""
    with contextlib.suppress(SmidgenError, OSError, ValueError):
        if not is_on_hub(config):
            return weight_files(model_folder(config))
        if isinstance(cached := try_to_load_from_cache(config.model, "config.json", revision=config.revision), str):
            files = weight_files(Path(cached).parent)
            return files if all(file.exists() for file in files) else None
    return None


@contextlib.contextmanager
def header_folder(config: ModelConfig, scratch: Path) -> Iterator[Path]:
    """It lasts as long as `scratch`, since a plan reads the settings again for each piece of advice."""
    if not is_on_hub(config):
        yield model_folder(config)
        return
    name = tempfile.mkdtemp(dir=scratch)
    try:
        _fill(Path(name), config.model, config.revision)
    except SmidgenError as error:
        raise _about_the_model(error, name, config) from None
    except Exception as error:  # the hub client also lets its HTTP library's errors through
        raise CheckpointError(explain(error, config.model, config.revision)) from None
    try:
        yield Path(name)
    except SmidgenError as error:
        raise _about_the_model(error, name, config) from None


def planned_expert_rank(source: str) -> int:
    """Of an adapter in the config. A plan does not check adapters, so one that cannot be read needs no room."""
    repo, _, revision = source.partition("@")
    with contextlib.suppress(Exception), tempfile.TemporaryDirectory(prefix="smidgen-plan-") as name:
        if os.path.exists(os.path.expanduser(source)) or is_written_as_path(repo):
            folder = find_anywhere(source)
            weights = folder.path / folder.weights_name()
            return expert_rank(read_json(folder.path / SETTINGS), weights, is_pickle=weights.name == PICKLE)
        settings = Path(hf_hub_download(repo, SETTINGS, revision=revision or None))
        weights = settings.with_name(SAFETENSORS)
        if not weights.exists():
            weights = Path(name, SAFETENSORS)
            _write_hollow(weights, hf_hub_url(repo, SAFETENSORS, revision=settings.parent.name))
        return expert_rank(read_json(settings), weights, is_pickle=False)
    return 0


def _about_the_model(error: SmidgenError, folder: str, config: ModelConfig) -> SmidgenError:
    return type(error)(str(error).replace(folder, config.model))


def _fill(folder: Path, repo: str, revision: str | None) -> None:
    cache = Path(hf_hub_download(repo, "config.json", revision=revision)).parent
    refuse_encoder_on_hub(cache, repo)
    commit = cache.name
    paths, source = list_files(repo, cache)
    names = {path for path in paths if "/" not in path}

    def link(name: str) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(Path(hf_hub_download(repo, name, revision=commit)).absolute())

    def add_weights(name: str) -> None:
        if (cache / name).exists() or name == PICKLED_HEAD:  # which has no header
            link(name)
        else:
            _write_hollow(folder / name, hf_hub_url(repo, name, revision=commit))

    for name in ("config.json", *names.intersection((*SETTINGS_FILES, *PROCESSOR_FILES))):
        link(name)
    if MODULES in names:
        link(MODULES)
        for name in (*module_files(folder, paths, with_weights=False), *names & {"tokenizer_config.json"}):
            link(name)
    files = weight_entries(names, folder, source)
    if files[0].endswith(WEIGHT_INDEX_SUFFIX):
        link(files[0])
        files = shard_names(folder / files[0])
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        list(pool.map(add_weights, files))


def _write_hollow(path: Path, url: str) -> None:
    """A sparse file of the true size, which the loader's own code can open and check."""
    start, size = _first_bytes(url, _USUAL_HEADER_BYTES)
    length = _LENGTH_BYTES + int.from_bytes(start[:_LENGTH_BYTES], "little")
    if len(start) < length <= min(size, _LARGEST_HEADER_BYTES):
        start, _ = _first_bytes(url, length)
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)


def _first_bytes(url: str, count: int) -> tuple[bytes, int]:
    """And the size of the whole file. A mirror that ignores the range is cut off."""
    headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
    timeout = constants.DEFAULT_REQUEST_TIMEOUT
    content = bytearray()
    with http_stream_backoff(
        "GET",
        url,
        headers=headers,
        follow_redirects=True,
        timeout=timeout,
        retry_on_exceptions=(),
        retry_on_status_codes=RETRIED_STATUSES,
    ) as response:
        hf_raise_for_status(response)
        size = response.headers.get("Content-Range", "").rpartition("/")[2] or response.headers.get("Content-Length")
        if not (size and size.isdigit()):
            raise CheckpointError(f"the hub does not say how large {url.rpartition('/')[2]} is")
        for piece in response.iter_bytes():
            content += piece
            if len(content) >= count:
                break
    return bytes(content[:count]), int(size)
