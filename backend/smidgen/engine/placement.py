"""Where a model's workers run."""

import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from smidgen.channels import LOOPBACK
from smidgen.engine.worker_link import Process
from smidgen.engine.worker_process import WorkerProcess


@dataclass(frozen=True)
class Started:
    """A worker that waits for its Load."""

    process: Process
    socket: socket.socket
    folder: Path  # the model's, on its machine
    address: str = LOOPBACK
    node: str = ""  # its machine, where there may be several


def start_here(size: int, folder: Path) -> Iterator[Started]:
    for _ in range(size):
        ours, theirs = socket.socketpair()
        yield Started(WorkerProcess(theirs), ours, folder)
