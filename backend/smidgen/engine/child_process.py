"""A worker, or Ray's driver, as a child of this process."""

import contextlib
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future

WORKER = "smidgen.worker"
_EXIT_SECONDS = 5  # how long a worker may take to leave by itself


class ChildProcess:
    """Runs `python -m MODULE FD`, and gives it `engine`, its end of a connection."""

    def __init__(self, module: str, engine: socket.socket, environment: dict[str, str] | None = None) -> None:
        started: Future[subprocess.Popen[bytes]] = Future()
        self._gone = threading.Event()
        self._name = "the worker process" if module == WORKER else "it"

        def keep() -> None:
            """Linux kills a worker when the thread that started it ends, so this thread lasts as long as it does."""
            try:
                with engine:
                    engine.setblocking(True)  # whatever socket.setdefaulttimeout() says
                    process = subprocess.Popen(
                        # -P: a file in the current directory must not shadow a module.
                        [sys.executable, "-P", "-m", module, str(engine.fileno())],
                        pass_fds=[engine.fileno()],
                        stdin=subprocess.DEVNULL,
                        env=environment,
                        start_new_session=True,  # Ctrl-C is for the parent, which decides when the worker stops
                    )
            except Exception as error:
                started.set_exception(error)
                return
            started.set_result(process)
            process.wait()
            self._gone.set()

        threading.Thread(target=keep, name="smidgen-keeper", daemon=True).start()
        self._process = started.result()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    def join(self) -> None:
        self._gone.wait()

    def wait(self) -> str:
        """How it ended. It is killed if it does not leave soon."""
        if not self._gone.wait(_EXIT_SECONDS):
            self.kill()
            self.join()
        code = self._process.returncode
        if code >= 0:
            return f"{self._name} exited with code {code}"
        names = {member.value: member.name for member in signal.Signals}
        hint = " (a common cause: the host ran out of memory)" if -code == signal.SIGKILL else ""
        return f"{self._name} was killed by signal {names.get(-code, -code)}{hint}"
