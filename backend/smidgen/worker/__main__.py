"""`python -m smidgen.worker FD`: speaks the protocol of `smidgen.messages` on that socket."""

import gc
import logging
import os
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

from smidgen.errors import EngineError, SmidgenError
from smidgen.messages import Abort, AskStats, Failed, Load, Log, Submit, ToWorker


class _LogToEngine(logging.Handler):
    def __init__(self, engine: Connection) -> None:
        super().__init__()
        self._engine = engine

    def emit(self, record: logging.LogRecord) -> None:
        self._engine.send(Log(record.levelno, record.getMessage()))


def _receive(engine: Connection, inbox: SimpleQueue[ToWorker]) -> None:
    try:
        while True:
            inbox.put(engine.recv())
    finally:
        os._exit(0)  # the engine is gone, and the main thread may be deep in a load


def _serve(engine: Connection, inbox: SimpleQueue[ToWorker]) -> None:
    import torch  # late, so that a broken install is reported like any other failure

    from smidgen.worker.loop import Loop

    load = inbox.get()
    assert isinstance(load, Load)
    torch.set_grad_enabled(False)
    loop = Loop(load, engine.send)
    gc.freeze()  # collections then skip the model's objects, and do not stall a step
    engine.send(loop.ready)
    while True:
        while loop.scheduler.is_idle or not inbox.empty():
            match inbox.get():
                case Submit() as request:
                    loop.scheduler.submit(request)
                case Abort(request_id):
                    loop.scheduler.abort(request_id)
                case AskStats():
                    engine.send(loop.scheduler.stats())
        loop.turn(engine.send)


def _explained(error: Exception) -> SmidgenError:
    if isinstance(error, SmidgenError):
        return error
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return EngineError(f"{type(error).__name__} in {frame.name} ({Path(frame.filename).name}:{frame.lineno}): {error}")


def main() -> None:
    # OpenMP's threads otherwise spin for milliseconds after each kernel, and keep the server's process off the cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    engine = Connection(int(sys.argv[1]))
    inbox: SimpleQueue[ToWorker] = SimpleQueue()
    threading.Thread(target=_receive, args=(engine, inbox), daemon=True).start()
    logger = logging.getLogger("smidgen")
    logger.setLevel(logging.INFO)
    logger.addHandler(_LogToEngine(engine))
    try:
        _serve(engine, inbox)
    except Exception as error:
        engine.send(Failed(_explained(error)))
    finally:
        os._exit(1)  # tearing down a broken CUDA context can hang


if __name__ == "__main__":
    main()
