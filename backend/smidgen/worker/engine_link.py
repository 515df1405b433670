"""The engine as a worker sees it. The process exits when the engine's end closes."""

import logging
import os
import threading
from multiprocessing.connection import Connection
from queue import SimpleQueue

from smidgen.channels import Board
from smidgen.errors import SmidgenError
from smidgen.messages import Failed, FromWorker, LoadAdapter, Log, Posted, ToWorker, WeightsPiece


class EngineLink:
    def __init__(self, descriptor: int) -> None:
        self._connection, self._send_lock = Connection(descriptor), threading.Lock()
        self.inbox: SimpleQueue[ToWorker] = SimpleQueue()
        self.adapters_to_load: SimpleQueue[WeightsPiece | LoadAdapter] = SimpleQueue()
        self.board = Board(self.send)
        threading.Thread(target=self._receive, daemon=True).start()

    def send(self, message: FromWorker) -> None:
        with self._send_lock:
            self._connection.send(message)

    def fail(self, error: SmidgenError) -> None:
        self.send(Failed(error))

    def log_handler(self) -> logging.Handler:
        send = self.send

        class ToEngine(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                send(Log(record.levelno, record.getMessage()))

        return ToEngine()

    def _receive(self) -> None:
        try:
            while True:
                if isinstance(message := self._connection.recv(), Posted):
                    self.board.receive(message)
                elif isinstance(message, WeightsPiece | LoadAdapter):
                    self.adapters_to_load.put(message)
                else:
                    self.inbox.put(message)
        finally:
            os._exit(0)  # the engine is gone, and the main thread may be deep in a load
