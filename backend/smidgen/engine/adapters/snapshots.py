"""The disk tier: a private copy of each version of an adapter, which later changes to its files cannot touch."""

import hashlib
import itertools
import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from smidgen.engine.adapters.background import Threads
from smidgen.engine.adapters.sources import PICKLE, SETTINGS, Folder
from smidgen.errors import CheckpointError, EngineError
from smidgen.messages import AdapterFiles

MIB = 2**20
_COPIES_AT_ONCE = 4


@dataclass(eq=False)
class Snapshot:
    key: str  # a hash of both files
    path: Path  # of the weights
    size: int
    is_pickle: bool
    settings: dict[str, Any] = field(repr=False)
    holders: int = 0  # names, and open requests

    def read(self, name: str) -> AdapterFiles:
        try:
            return AdapterFiles(name, self.settings, self.path.read_bytes(), self.is_pickle)
        except OSError as error:
            raise EngineError(f"cannot read the private copy of the adapter {name!r}: {error.strerror}") from None


class Snapshots:
    """Keeps each for as long as it is held, and then calls `on_removed` with its key."""

    def __init__(self, largest: int, on_removed: Callable[[str], None]) -> None:
        self._largest, self._on_removed = largest, on_removed
        self._folder = tempfile.TemporaryDirectory(prefix="smidgen-adapters-", ignore_cleanup_errors=True)
        self._by_key: dict[str, Snapshot] = {}
        self._numbers = itertools.count()
        self._threads = Threads(_COPIES_AT_ONCE)

    async def take(self, find: Callable[[], Folder]) -> Snapshot:
        """The caller holds it."""
        path = Path(self._folder.name, str(next(self._numbers)))
        try:
            path.touch()  # here and not on the thread, which may outlive a cancelled call
            taken = await self._threads.run(lambda: self._copy(find(), path))
        except BaseException as error:
            path.unlink(missing_ok=True)
            if isinstance(error, OSError):
                raise EngineError(f"cannot copy an adapter to {path.parent.parent}: {error.strerror}") from None
            raise
        if (snapshot := self._by_key.setdefault(taken.key, taken)) is not taken:
            path.unlink()
        return self.hold(snapshot)

    def hold(self, snapshot: Snapshot) -> Snapshot:
        snapshot.holders += 1
        return snapshot

    def release(self, snapshot: Snapshot) -> None:
        snapshot.holders -= 1
        if not snapshot.holders:
            del self._by_key[snapshot.key]
            snapshot.path.unlink(missing_ok=True)
            self._on_removed(snapshot.key)

    def remove_all(self) -> None:
        self._folder.cleanup()

    def _copy(self, folder: Folder, path: Path) -> Snapshot:
        with folder.open(SETTINGS) as file:
            text = file.read(MIB)
        try:
            settings = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{SETTINGS} of {folder.shown} is not valid JSON within 1 MiB: {error}") from None
        if not isinstance(settings, dict):
            raise CheckpointError(f"{SETTINGS} of {folder.shown} must hold a JSON object")
        name = folder.weights_name()
        digest = hashlib.sha256(hashlib.sha256(text).digest() + name.encode())
        with folder.open(name) as file, path.open("r+b") as private:
            before = os.fstat(file.fileno())
            if before.st_size > self._largest:
                raise CheckpointError(too_large(f"{name} of {folder.shown}", before.st_size, self._largest))
            while private.tell() <= before.st_size and (chunk := file.read(MIB)):
                digest.update(chunk)
                private.write(chunk)
            if (private.tell(), os.fstat(file.fileno()).st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                raise CheckpointError(f"{name} of {folder.shown} changed while it was read")
        return Snapshot(digest.hexdigest(), path, before.st_size, name == PICKLE, settings)


def too_large(what: str, size: int, limit: int) -> str:
    return f"{what} takes {size / MIB:.4g} MiB, and adapter_cache_mib is {limit / MIB:.4g}"
