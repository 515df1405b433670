"""What every HTTP request passes before any route sees it, so that a route added later is covered too."""

import asyncio
import contextlib
import logging

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from smidgen.contracts.tenant import current_tenant
from smidgen.errors import Overloaded
from smidgen.server.status import TooLarge, TooSlow, Unauthenticated
from smidgen.server.transport import limits, request_ids
from smidgen.server.transport.access import Access
from smidgen.server.transport.drain import Drain
from smidgen.server.transport.http_endpoint import error_form_at, error_response
from smidgen.system import logs

log = logging.getLogger(__name__)

_METRICS = "/metrics"
_PROBES = ("/v2/health/live", "/v2/health/ready", "/health", "/ping", "/startup")
_MOST_DISCARDED = 4 * limits.MAX_REQUEST_BYTES


class HttpGate:
    """Names the request, finds its tenant by its key, and reads its body within the limits."""

    def __init__(self, app: Starlette, access: Access, intake: limits.Intake, drain: Drain) -> None:
        self._app = app
        self._access = access
        self._intake = intake
        self._drain = drain
        self._open_paths = (*_PROBES, _METRICS) if access.public_metrics else _PROBES
        self._has_refused_a_scrape = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        logs.request_id.set("")  # a task may inherit the context of the connection's last request
        request_ids.name_request(request.headers.get(request_ids.HEADER))
        request_ids.trace_headers.set(request.headers)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                named = request_ids.HEADER.encode(), logs.request_id.get().encode()
                message["headers"] = [*message.get("headers", ()), named]
            await send(message)

        with self._drain.call(), self._intake.share() as share:
            try:
                is_open = scope["method"] == "GET" and scope["path"] in self._open_paths
                body = b"" if is_open else await self._admit(request, share)
            except ClientDisconnect:
                return
            except (Unauthenticated, TooLarge, TooSlow, Overloaded) as error:
                refusal = error_response(request, error, error_form_at(scope, self._app.routes))
                return await refusal(scope, receive, send_with_id)
            unread: list[Message] = [{"type": "http.request", "body": body}]

            async def receive_again() -> Message:
                return unread.pop() if unread else await receive()

            # Starlette raises an error again after error_response has logged it, and uvicorn would log its text.
            with contextlib.suppress(Exception):
                await self._app(scope, receive_again, send_with_id)

    async def _admit(self, request: Request, share: limits.Share) -> bytes:
        self._enter_tenant(request)
        body = bytearray()
        size = _declared_size(request.headers)
        try:
            async with asyncio.timeout(limits.CALLER_SECONDS):
                if limits.MAX_REQUEST_BYTES < size <= _MOST_DISCARDED and _is_sent_blindly(request):
                    async for _ in request.stream():
                        pass
                limits.check_size(size)
                async for chunk in request.stream():
                    share.grow_to(len(body) + len(chunk))
                    body += chunk
        except TimeoutError:
            raise TooSlow(f"the body did not arrive within {limits.CALLER_SECONDS} s") from None
        await self._intake.wait_for_turn(len(body))
        return bytes(body)

    def _enter_tenant(self, request: Request) -> None:
        tenant = self._access.tenant_of(request.headers.get("authorization", ""), request.headers.get("x-api-key", ""))
        if tenant is not None:
            current_tenant.set(tenant)
            return
        if request.scope["path"] == _METRICS and not self._has_refused_a_scrape:
            self._has_refused_a_scrape = True
            log.warning(
                "/metrics was asked for without a valid key. KServe's router has none, and needs --public-metrics"
            )
        raise Unauthenticated


def _is_sent_blindly(request: Request) -> bool:
    """As urllib does. If the connection closed under its body, it would see a reset and not the refusal."""
    return request.headers.get("connection", "").lower() == "close" and "expect" not in request.headers


def _declared_size(headers: Headers) -> int:
    return int(headers.get("content-length", 0))  # the HTTP parser has refused any that is not a number
