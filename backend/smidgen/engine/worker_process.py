"""The worker as the engine sees it: a child process, a socket, and a thread for each direction."""

import contextlib
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

from smidgen.errors import EngineError, SmidgenError
from smidgen.messages import Failed, FromWorker, ToWorker

_EXIT_SECONDS = 5  # how long a worker may take to leave by itself


class WorkerProcess:
    """Calls `on_message` for each message and at last `on_end` with the cause, both from its reading thread."""

    def __init__(self, on_message: Callable[[FromWorker], None], on_end: Callable[[SmidgenError], None]) -> None:
        self._on_message, self._on_end = on_message, on_end
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                # -P: a file in the current directory must not shadow a module.
                [sys.executable, "-P", "-m", "smidgen.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the parent, which decides when the worker stops
            )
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
        """Return when the process is gone."""
        self._hang_up()
        if at_once:
            self._process.kill()
        self._reader.join()

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the reader reports why the worker is gone
            while (message := self._outbox.get()) is not None:
                self._connection.send(message)

    def _read(self) -> None:
        cause: SmidgenError | None = None
        try:
            while not isinstance(message := self._connection.recv(), Failed):
                self._on_message(message)
            cause = message.error
        except (EOFError, OSError):
            pass
        except Exception as error:  # if this thread ended in silence, every request would hang
            cause = EngineError(f"cannot handle a message from the worker: {error!r}")
        self._hang_up()
        self._on_end(cause or EngineError(_describe_exit(self._wait())))
        self._wait()
        self._outbox.put(None)
        self._writer.join()
        self._connection.close()
        self._socket.close()

    def _wait(self) -> int:
        try:
            return self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"the worker process exited with code {code}"
    names = {member.value: member.name for member in signal.Signals}
    hint = " (a common cause: the host ran out of memory)" if -code == signal.SIGKILL else ""
    return f"the worker process was killed by signal {names.get(-code, -code)}{hint}"
