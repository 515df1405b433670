"""One worker as the engine sees it: a process, a socket, and a thread for each direction."""

import contextlib
import pickle
import queue
import socket
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Protocol

from smidgen.errors import EngineError, SmidgenError
from smidgen.messages import Failed, FromWorker, ToWorker


class Process(Protocol):
    def kill(self) -> None: ...

    def wait(self) -> str:
        """Return how it ended, within seconds."""


class WorkerLink:
    """Calls `on_message` for each message and at last `on_end` with the cause, both from its reading thread."""

    def __init__(
        self,
        process: Process,
        sock: socket.socket,
        on_message: Callable[[FromWorker], None],
        on_end: Callable[[SmidgenError], None],
    ) -> None:
        self._process, self._socket, self._on_message, self._on_end = process, sock, on_message, on_end
        self._socket.setblocking(True)  # whatever socket.setdefaulttimeout() says
        self._connection = Connection(self._socket.dup().detach())
        self._outbox: queue.SimpleQueue[ToWorker | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="smidgen-writer", daemon=True)
        self._reader = threading.Thread(target=self._read, name="smidgen-reader", daemon=True)
        self._writer.start()
        self._reader.start()

    def send(self, message: ToWorker) -> None:
        """Never blocks, even when the socket is full."""
        self._outbox.put(message)

    def stop(self, at_once: bool) -> None:
        self._hang_up()
        if at_once:
            self._process.kill()

    def join(self) -> None:
        """Return when the process is gone."""
        self._reader.join()

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the reader reports why the worker is gone
            while (message := self._outbox.get()) is not None:
                self._connection.send_bytes(_pickled(message))

    def _read(self) -> None:
        cause: SmidgenError | None = None
        try:
            while not isinstance(message := self._connection.recv(), Failed):
                self._on_message(message)
            cause = message.error
        except TimeoutError:
            cause = EngineError("its machine no longer answers")
        except (EOFError, OSError):
            pass
        except Exception as error:  # if this thread ended in silence, every request would hang
            cause = EngineError(f"cannot handle a message from the worker: {error!r}")
        self._hang_up()
        self._on_end(cause or EngineError(self._process.wait()))
        self._process.wait()
        self._outbox.put(None)
        self._writer.join()
        self._connection.close()
        self._socket.close()


def _pickled(message: ToWorker) -> bytes:
    """pickle.dumps() would stop every other thread while it copied an adapter's weights. join() lets them run."""
    pieces: list[bytes] = []
    pickle.dump(message, SimpleNamespace(write=pieces.append))
    return b"".join(pieces)
