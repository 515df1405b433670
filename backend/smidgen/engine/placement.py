"""Where a model's workers run."""

import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from smidgen.channels import LOOPBACK
from smidgen.config import ModelConfig
from smidgen.engine.child_process import WORKER, ChildProcess
from smidgen.engine.worker_link import Process


@dataclass(frozen=True)
class Started:
    """A worker that waits for its Load."""

    process: Process
    socket: socket.socket
    folder: Path  # the model's, on its machine
    address: str = LOOPBACK
    node: str = ""  # its machine, where there may be several
    has_own_gpu: bool = False  # no other model is placed on it


class Placement(Protocol):
    def start(self) -> Iterator[Started]:
        """In the order of the ranks."""

    def release(self) -> None:
        """Free what the workers were given. Also interrupts a start() on another thread."""


class OnThisMachine:
    def __init__(self, config: ModelConfig, folder: Path) -> None:
        self._size, self._folder = config.tensor_parallel, folder

    def start(self) -> Iterator[Started]:
        for _ in range(self._size):
            ours, theirs = socket.socketpair()
            yield Started(ChildProcess(WORKER, theirs), ours, self._folder)

    def release(self) -> None:
        pass
