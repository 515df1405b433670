"""An HTTP connection that a caller cannot hold for ever. uvicorn's has no such limits, and ASGI cannot add them."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from smidgen.server import limits


class HttpConnection(HttpToolsProtocol):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._deadlines: dict[str, asyncio.TimerHandle] = {}
        self._head_bytes: int | None = 0  # None while a body comes

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._wait_for("head")

    def connection_lost(self, exc: Exception | None) -> None:
        for deadline in self._deadlines.values():
            deadline.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > limits.MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the request's headers are larger than {limits.MAX_HEAD_BYTES} bytes")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._wait_for("head")

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._stop_waiting_for("head")
        self._wait_for("body", patience=2)  # HttpGate answers first; this ends a body that goes on after a refusal
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        self._stop_waiting_for("body")
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._wait_for("reader")

    def resume_writing(self) -> None:
        self._stop_waiting_for("reader")
        super().resume_writing()

    def _wait_for(self, what: str, patience: int = 1) -> None:
        if what not in self._deadlines:
            self._deadlines[what] = self.loop.call_later(patience * limits.CALLER_SECONDS, self.transport.abort)

    def _stop_waiting_for(self, what: str) -> None:
        if deadline := self._deadlines.pop(what, None):
            deadline.cancel()
