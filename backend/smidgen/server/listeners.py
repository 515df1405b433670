"""The two ports. kserve.ModelServer would bind them on every interface, and close them before it has drained."""

import asyncio
import contextlib
import logging
import os
import socket
import warnings
from collections.abc import AsyncIterator, Iterator

import uvicorn

from smidgen.errors import ConfigError, SmidgenError
from smidgen.server import metrics, rest, sdk
from smidgen.server.dataplane import DataPlane
from smidgen.server.grpc_service import grpc_server

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 2  # for the last responses to be written


@contextlib.asynccontextmanager
async def listening(dataplane: DataPlane, host: str, http_port: int, grpc_port: int) -> AsyncIterator[None]:
    with _bind(host, http_port, "REST") as http_socket:
        with _bind(host, grpc_port, "gRPC") as probe:  # gRPC itself does not say why it cannot bind
            grpc_address = _address(probe)
        grpc = grpc_server(dataplane)
        try:
            grpc.add_insecure_port(grpc_address)
        except RuntimeError:
            raise ConfigError(f"cannot listen for gRPC on {grpc_address}") from None
        await grpc.start()
        http = _http_server(dataplane)
        serving = asyncio.create_task(http.serve([http_socket]))
        log.info("Listening: REST on http://%s, gRPC on %s", _address(http_socket), grpc_address)
        try:
            yield
        finally:
            http.should_exit = True
            await asyncio.gather(serving, grpc.stop(_CLOSE_SECONDS))


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the life cycle decides what a signal means


def _http_server(dataplane: DataPlane) -> uvicorn.Server:
    sdk.app.router.routes[:0] = [*rest.routes(dataplane), metrics.route(dataplane)]  # the first match wins
    repository = sdk.ModelRepositoryExtension(dataplane.model_registry)
    server = sdk.RESTServer("kserve.model_server:app", dataplane, repository, http_port=0, grace_period=_CLOSE_SECONDS)
    logging.getLogger("kserve").setLevel(logging.WARNING)  # or it logs every call
    logging.getLogger("uvicorn").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "ORJSONResponse is deprecated")  # KServe's choice, which no user can change
    server.create_application()
    for error_type in (SmidgenError, sdk.ModelNotReady, sdk.ServerNotReady):
        sdk.app.add_exception_handler(error_type, rest.error_response)  # KServe's log a traceback for each probe
    return _HttpServer(server.config)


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
        raise ConfigError(f"cannot listen for {protocol} on {host}:{port}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; tokens must not wait
    return listener


def _address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
