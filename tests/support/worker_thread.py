"""An Engine's worker in a thread of the test's process, which saves importing torch again. One may run at a time."""

import contextlib
import queue
import socket
import threading
from types import SimpleNamespace

from smidgen.engine.replica import placement
from smidgen.errors import EngineError
from smidgen.worker import engine_link, roles
from smidgen.worker.failures import explained


class _EngineGone(Exception):
    pass


class _Inbox(queue.Queue):
    def get(self):
        if (message := super().get()) is _EngineGone:
            raise _EngineGone
        return message


class _Link(engine_link.EngineLink):
    def _receive(self):
        with contextlib.suppress(EOFError, OSError):
            super()._receive()
        self.inbox.put(_EngineGone)


class _Worker(threading.Thread):
    """With the methods of a worker's process."""

    def __init__(self, descriptor):
        super().__init__(daemon=True)
        self._link = _Link(descriptor)

    def run(self):
        try:
            roles.serve(self._link)
        except (_EngineGone, ConnectionError):
            pass
        except Exception as error:
            self._link.fail(explained(error))

    def kill(self):
        pass  # the engine has hung up, which ends it

    def is_stopped(self):
        return False

    def wait(self):
        self.join()
        return EngineError("the worker's thread has ended")


def _new_worker():
    ours, theirs = socket.socketpair()
    worker = _Worker(theirs.detach())
    worker.start()
    return worker, ours


def run_workers_in_threads(monkeypatch):
    monkeypatch.setattr(placement, "_new_worker", _new_worker)
    monkeypatch.setattr(engine_link, "SimpleQueue", _Inbox)
    # These would act on the whole process. The first stays, since a failed worker's link may outlast its test.
    engine_link.os = SimpleNamespace(_exit=lambda code: None)
    monkeypatch.setattr(roles, "gc", SimpleNamespace(freeze=lambda: None))
    monkeypatch.setattr(roles, "report_late_compiles", lambda: None)
