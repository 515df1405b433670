"""The HTTP and gRPC listeners.

kserve.ModelServer would bind their ports on every interface, and close them before it has drained.
"""

import asyncio
import contextlib
import logging
import math
import os
import resource
import socket
import warnings
from collections.abc import AsyncIterator, Callable, Iterator

import grpc
import uvicorn

from smidgen.errors import ConfigError
from smidgen.server import sdk
from smidgen.server.dataplane import DataPlane
from smidgen.server.options import Options
from smidgen.server.protocols import anthropic, metrics, openai, tgi
from smidgen.server.protocols.v2 import rest
from smidgen.server.protocols.v2.grpc_service import grpc_server
from smidgen.server.status import EXPECTED_ERRORS
from smidgen.server.transport.access import Access
from smidgen.server.transport.http_connection import HttpConnection
from smidgen.server.transport.http_endpoint import handle_error
from smidgen.server.transport.http_gate import HttpGate
from smidgen.server.transport.send_queues import Connection, grpc_connections
from smidgen.server.transport.tls import Tls

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 2  # for the refusals of what the drain time cut short
_TICK_SECONDS = 0.1
_OPEN_FILES = 65536


@contextlib.asynccontextmanager
async def listening(
    dataplane: DataPlane, options: Options, seconds_left: Callable[[], float]
) -> AsyncIterator[Callable[[], list[Connection]]]:
    """Gives a function that lists the open connections. `seconds_left` is of the drain time."""
    _allow_many_connections()
    tls = options.access.tls
    with _bind(options.host, options.http_port, "REST") as http_socket:
        rpc = grpc_server(dataplane, options.access)
        grpc_port = None
        grpc_place = "off"
        if options.grpc_port is not None:
            address, grpc_port = _add_port(rpc, options.host, options.grpc_port, tls)
            grpc_place = f"on {address}"
        await rpc.start()
        http = _http_server(dataplane, options.access)
        serving = asyncio.create_task(http.serve([http_socket]))
        scheme = "https" if tls else "http"
        log.info("Listening: REST on %s://%s, gRPC %s", scheme, _address(http_socket), grpc_place)
        try:
            yield lambda: [*http.connections(), *grpc_connections(grpc_port)]
        finally:
            # gRPC pings each client behind its last answer, and waits for the reply until it is given less time.
            stopping = asyncio.create_task(rpc.stop(math.inf))
            while seconds_left() and not stopping.done():
                await asyncio.wait([stopping], timeout=_TICK_SECONDS)
            http.should_exit = True
            closing = asyncio.gather(serving, stopping, rpc.stop(_CLOSE_SECONDS))
            await asyncio.wait([closing], timeout=_CLOSE_SECONDS)
            for connection in grpc_connections(grpc_port):
                connection.cut()  # gRPC would wait for a write that a stalled reader blocks
            await closing


def _allow_many_connections() -> None:
    """A shell's usual limit of 1024 is less than the queue holds, and at the limit not even a probe is accepted."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit that it does not report
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _add_port(server: grpc.aio.Server, host: str, port: int, tls: Tls | None) -> tuple[str, int]:
    """Gives the address, and its port."""
    with _bind(host, port, "gRPC") as probe:  # gRPC itself does not say why it cannot bind
        address = _address(probe)
    try:
        if tls:
            return address, server.add_secure_port(address, tls.grpc_credentials())
        return address, server.add_insecure_port(address)
    except RuntimeError:
        hint = ": it may not support this kind of TLS key; RSA and ECDSA P-256 work" if tls else ""
        raise ConfigError(f"cannot listen for gRPC on {address}{hint}") from None


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the life cycle decides what a signal means

    def connections(self) -> list[HttpConnection]:
        return [each for each in self.server_state.connections if isinstance(each, HttpConnection)]


def _http_server(dataplane: DataPlane, access: Access) -> _HttpServer:
    sdk.app.router.routes[:0] = [
        *rest.routes(dataplane),
        metrics.route(dataplane),
        *tgi.routes(dataplane, access),
        *anthropic.routes(dataplane),
        *openai.routes(dataplane),
    ]  # the first match wins
    repository = sdk.ModelRepositoryExtension(dataplane.model_registry)
    server = sdk.RESTServer("kserve.model_server:app", dataplane, repository, http_port=0, grace_period=_CLOSE_SECONDS)
    logging.getLogger("kserve").setLevel(logging.WARNING)  # or it logs every call
    logging.getLogger("uvicorn").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "ORJSONResponse is deprecated")  # KServe's choice, which no user can change
    own_middleware = list(sdk.app.user_middleware)
    server.create_application()
    sdk.app.user_middleware = own_middleware  # KServe's routes each request once more, only to log its time
    for error_type in (*EXPECTED_ERRORS, Exception):  # KServe's handlers log an error's text, and send it
        sdk.app.add_exception_handler(error_type, handle_error)
    config = server.config
    config.app = HttpGate(sdk.app, access, dataplane.intake, dataplane.drain)
    config.http = HttpConnection
    config.ws = "none"
    config.load()
    config.ssl = access.tls.http_context() if access.tls else None
    return _HttpServer(config)


def _bind(host: str, port: int, protocol: str) -> socket.socket:
    if not 0 <= port <= 65535:
        raise ConfigError(f"the {protocol} port must be from 0 to 65535, not {port}")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, dualstack_ipv6=host == "::")
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        cause = os.strerror(code) if code > 0 else error
        if isinstance(error, PermissionError) and port < 1024:
            cause = f"{cause}; choose a port from 1024 up, or set the sysctl net.ipv4.ip_unprivileged_port_start=0"
        raise ConfigError(f"cannot listen for {protocol} on {host}:{port}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; tokens must not wait
    return listener


def _address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
