"""uvicorn's HTTP connection, with what ASGI cannot add: limits on a caller's time, and a way to decline an upgrade."""

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from smidgen.server.transport import limits
from smidgen.server.transport.send_queues import has_queued_bytes


class HttpConnection(HttpToolsProtocol):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._deadlines: dict[str, asyncio.TimerHandle] = {}
        self._head_bytes: int | None = 0  # None while a body comes
        self._plain_head = b""  # of a request that offers an upgrade, without the offer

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
        self._unset_keepalive_if_required()
        try:
            self._parse(memoryview(data))
        except httptools.HttpParserError:
            self.send_400_response("the request is not valid HTTP/1.1")
        if (self._head_bytes or 0) > limits.MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the request's headers are larger than {limits.MAX_HEAD_BYTES} bytes")

    def _parse(self, data: memoryview) -> None:
        """The parser takes all that follows an offer such as `Upgrade: h2c` for the new protocol, the body too.

        So a new one reads the request again, without the offer.
        """
        while data:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = data[upgrade.args[0] :]
            if not self._plain_head:  # CONNECT, which no route serves
                return
            head = self._plain_head
            self._plain_head = b""
            self.parser = httptools.HttpRequestParser(self)
            self.parser.feed_data(head)

    def _head_without_upgrade(self) -> bytes:
        line = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%b: %b" % (name, value) for name, value in self.headers if name != b"upgrade"]
        return b"\r\n".join([line, *headers, b"", b""])

    def has_unsent_bytes(self) -> bool:
        if self.transport.get_write_buffer_size():
            return True
        connection = self.transport.get_extra_info("socket")
        return connection is not None and has_queued_bytes(connection.fileno())

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._wait_for("head")

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT":
            self._plain_head = self._head_without_upgrade()
            return
        self._head_bytes = None
        self._stop_waiting_for("head")
        self._wait_for(
            "body", timeout_factor=2
        )  # HttpGate answers first; this ends a body that goes on after a refusal
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        if self._plain_head:
            return
        self._head_bytes = 0
        self._stop_waiting_for("body")
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._wait_for("reader")

    def resume_writing(self) -> None:
        self._stop_waiting_for("reader")
        super().resume_writing()

    def _wait_for(self, what: str, timeout_factor: int = 1) -> None:
        if what not in self._deadlines:
            self._deadlines[what] = self.loop.call_later(timeout_factor * limits.CALLER_SECONDS, self.transport.abort)

    def _stop_waiting_for(self, what: str) -> None:
        if deadline := self._deadlines.pop(what, None):
            deadline.cancel()
