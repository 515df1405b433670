import contextlib

import pytest

from smidgen import Engine
from support.worker_thread import run_workers_in_threads


@pytest.fixture
def started(monkeypatch):
    """Gives a started Engine, and closes the one before it. Only the reference kernels run, which need no compiling."""
    run_workers_in_threads(monkeypatch)
    with contextlib.ExitStack() as running:

        def start(folder, **config):
            running.close()
            return running.enter_context(Engine(folder, **{"device": "cpu", "disable_kernels": "all"} | config))

        yield start
