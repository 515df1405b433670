"""What the routes of every HTTP protocol share: running a handler, events, and errors in the protocol's own form."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Match
from starlette.types import Receive, Scope, Send

from smidgen.errors import InvalidRequest
from smidgen.server.status import Status, status_of
from smidgen.server.transport.settings import json_object
from smidgen.server.transport.writing import BLOCK_BYTES, in_blocks, is_small, json_bytes, json_pieces

Json = dict[str, Any]
Events = AsyncGenerator[list[Json | str], None]  # each list goes out in one write; a string is sent as it is
Handler = Callable[[Request, bytes], Awaitable[Json | list[Any] | Response | Events]]
ErrorForm = Callable[[Exception, Status], tuple[int, Json]]  # gives the HTTP status and the body
Body = TypeVar("Body", bound=BaseModel)

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


def v2_error(error: Exception, status: Status) -> tuple[int, Json]:
    return status.http, {"error": status.message}


class Endpoint:
    """Runs a handler until it is done or the client leaves, and gives each failure its status."""

    def __init__(self, handler: Handler, error_form: ErrorForm = v2_error, *, names_events: bool = False) -> None:
        """With `names_events`, each event's `type` is also sent as its `event:` line."""
        self._handler = handler
        self._names_events = names_events
        self.error_form = error_form

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        body = await request.body()  # HttpGate has it already
        # Once the body is read, the only message left to receive is that the client has gone.
        tasks = [asyncio.ensure_future(self._answer(request, body, send)), asyncio.ensure_future(receive())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()

    async def _answer(self, request: Request, body: bytes, send: Send) -> None:
        try:
            if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
                raise InvalidRequest(f"Content-Encoding is {encoding!r}; send the body uncompressed")
            result = await self._handler(request, body)
            if isinstance(result, AsyncGenerator):
                return await self._send_events(result, send)
            response = result if isinstance(result, Response) else await json_response(result)
        except Exception as error:
            response = error_response(request, error, self.error_form)
        await response(request.scope, request.receive, send)

    async def _send_events(self, events: Events, send: Send) -> None:
        async def write(some: list[Json | str]) -> None:
            await _send_blocks(await in_blocks(_event_pieces(some, self._names_events)), send, more_body=True)

        async with aclosing(events):
            some = await anext(events, None)  # before the headers, so that an early failure still gets its status
            headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
            headers.append((b"x-accel-buffering", b"no"))  # or nginx holds the events back
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            try:
                while some is not None:
                    if len(some) == 1 and isinstance(event := some[0], dict) and is_small(event):
                        # Most are one token's, and pieces and blocks would take longer than its JSON.
                        body = _event_head(event, self._names_events) + json_bytes(event) + b"\n\n"
                        await send({"type": "http.response.body", "body": body, "more_body": True})
                    elif some:
                        await write(some)
                    some = await anext(events, None)
            except Exception as error:
                await write([self.error_form(error, status_of(error))[1]])
        await send({"type": "http.response.body", "body": b""})


class BlockResponse(Response):
    """Sent as fast as it is read, so a slow reader's time runs for each block and not for the whole."""

    def __init__(self, blocks: list[bytes], media_type: str, headers: Mapping[str, str] | None = None) -> None:
        length = {"content-length": str(sum(map(len, blocks)))}
        super().__init__(headers={**(headers or {}), **length}, media_type=media_type)
        self._blocks = blocks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await _send_blocks(self._blocks, send, more_body=False)


async def json_response(
    content: Json | list[Any], headers: Mapping[str, str] | None = None, tokens: int = 0
) -> Response:
    return BlockResponse(await in_blocks(json_pieces(content), tokens), "application/json", headers)


async def _send_blocks(blocks: list[bytes], send: Send, more_body: bool) -> None:
    step = 4 * BLOCK_BYTES
    slices = (block[start : start + step] for block in blocks for start in range(0, len(block), step))
    body = next(slices, b"")
    for following in slices:
        await send({"type": "http.response.body", "body": body, "more_body": True})
        await asyncio.sleep(0)  # a quick reader never makes `send` wait
        body = following
    await send({"type": "http.response.body", "body": body, "more_body": more_body})


def _event_pieces(events: list[Json | str], are_named: bool) -> Iterator[bytes]:
    for event in events:
        yield _event_head(event, are_named)
        yield from [event.encode()] if isinstance(event, str) else json_pieces(event)
        yield b"\n\n"


def _event_head(event: Json | str, is_named: bool) -> bytes:
    return f"event: {event['type']}\ndata: ".encode() if is_named and isinstance(event, dict) else b"data: "


def error_response(request: Request, error: Exception, form: ErrorForm = v2_error) -> Response:
    status, content = form(error, status_of(error))
    return Response(to_json(content), status, _ERROR_HEADERS.get(status), "application/json")


async def handle_error(request: Request, error: Exception) -> Response:
    """For KServe's routes. Starlette would start a thread for a handler that is not a coroutine."""
    return error_response(request, error)


def error_form_at(scope: Scope, routes: Sequence[BaseRoute]) -> ErrorForm:
    """For a request that is refused before it is routed."""
    matching = (route for route in routes if route.matches(scope)[0] != Match.NONE)
    return getattr(getattr(next(matching, None), "endpoint", None), "error_form", v2_error)


def parse_body(body_class: type[Body], body: bytes | Json) -> Body:
    """Whatever the content type says, since tritonclient sends none."""
    try:
        return body_class.model_validate(json_object(body, "the body") if isinstance(body, bytes) else body)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = "must be a JSON object" if problem["type"] == "model_type" else problem["msg"].lower()
        raise InvalidRequest(f"{'.'.join(map(str, problem['loc']))}: {cause}") from None
