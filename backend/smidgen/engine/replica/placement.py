"""Where a replica's workers run."""

import contextlib
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from smidgen.contracts.config import ModelConfig
from smidgen.engine.replica.devices import Gpus, environment_for
from smidgen.engine.replica.read_ahead import read_ahead
from smidgen.engine.replica.worker_link import Process
from smidgen.errors import EngineError
from smidgen.system.channels import LOOPBACK
from smidgen.system.child_process import WORKER, ChildProcess

_early: list[tuple[ChildProcess, socket.socket]] = []


@dataclass(frozen=True)
class Spot:
    """A replica's place on this machine, which its restarts keep."""

    gpus: Gpus = ()
    reads_ahead: bool = True  # one replica does, for all


@dataclass(frozen=True, kw_only=True)
class Started:
    """A worker that waits for its Load."""

    process: Process
    socket: socket.socket
    folder: Path  # the model's, on its machine
    address: str = LOOPBACK
    node: str = ""  # its machine, where there may be several
    has_own_gpu: bool = False  # no other model is placed on it
    draft_folder: Path | None = None  # with Ray: on its node, if it reads one


class Placement(Protocol):
    def start(self) -> Iterator[Started]:
        """In the order of the ranks."""

    def release(self) -> None:
        """Free what the workers were given. Also interrupts a start() on another thread."""


class OnThisMachine:
    def __init__(self, config: ModelConfig, folder: Path, spot: Spot) -> None:
        self._size = config.tensor_parallel
        self._folder = folder
        self._spot = spot
        self._released = threading.Event()

    def start(self) -> Iterator[Started]:
        environment = environment_for(self._spot.gpus)
        for _ in range(self._size):
            process, sock = _new_worker(environment) if environment else _early_or_new_worker()
            yield Started(process=process, socket=sock, folder=self._folder)
        # The ranks' parts make up the whole, and they share the system's cache.
        if self._spot.reads_ahead:
            threading.Thread(
                target=read_ahead, args=(self._folder, self._released), name="smidgen-read-ahead", daemon=True
            ).start()

    def release(self) -> None:
        self._released.set()


@contextlib.contextmanager
def early_workers(count: int) -> Iterator[None]:
    """Starts workers for whichever model comes first, so that they import torch while this process imports too."""
    with contextlib.suppress(OSError, EngineError):  # the model will meet the same, and say so
        _early.extend(_new_worker() for _ in range(count))
    try:
        yield
    finally:
        discard_early_workers()


def discard_early_workers() -> None:
    """Those that no model has taken."""
    while worker := _take_early():
        _discard(*worker)


def _new_worker(environment: dict[str, str] | None = None) -> tuple[ChildProcess, socket.socket]:
    ours, theirs = socket.socketpair()
    return ChildProcess(WORKER, theirs, environment), ours


def _take_early() -> tuple[ChildProcess, socket.socket] | None:
    try:
        return _early.pop(0)
    except IndexError:
        return None


def _early_or_new_worker() -> tuple[ChildProcess, socket.socket]:
    while worker := _take_early():
        if not worker[0].has_ended:
            return worker
        _discard(*worker)  # how it ended is no longer known well, and a new one will show it
    return _new_worker()


def _discard(process: ChildProcess, connection: socket.socket) -> None:
    process.kill()
    process.join()
    connection.close()
