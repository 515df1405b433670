"""V2 over gRPC. KServe's own service cannot stream, and drops parameters that are doubles."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from smidgen.errors import InvalidRequest, NotReady
from smidgen.proto.messages import SERVICE, parse, pb
from smidgen.server.dataplane import DataPlane
from smidgen.server.predictor import Headers
from smidgen.server.protocols.v2 import adapter_api, catalog, grpc_health, grpc_reflection
from smidgen.server.protocols.v2.answers import whole_response
from smidgen.server.protocols.v2.grpc_stream import InferStream
from smidgen.server.protocols.v2.grpc_tensors import fill, read_call, read_parameters, serialize
from smidgen.server.status import TooSlow, Unsupported, status_of
from smidgen.server.transport import limits, request_ids
from smidgen.server.transport.access import Access
from smidgen.server.transport.grpc_gate import GrpcGate, enter_tenant
from smidgen.system import logs

Method = Callable[[Any, Headers], Awaitable[Any]]

_UNSUPPORTED = ("ModelStatistics",)
_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second server would share the port in silence
    "grpc.max_receive_message_length": limits.MAX_REQUEST_BYTES,
    "grpc.keepalive_timeout_ms": limits.CALLER_SECONDS * 1000,  # also how long a reader may leave its socket full
    # The defaults cancel a part of any burst of more than a thousand calls.
    "grpc.server.max_pending_requests": 100_000,
    "grpc.server.max_pending_requests_hard_limit": 100_000,
}


def grpc_server(dataplane: DataPlane, access: Access) -> Any:
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_no_hang_up)
    service = _Service(dataplane, access)
    methods = {
        "ServerLive": service.unary(service.server_live),
        "ServerReady": service.unary(service.server_ready),
        "ServerMetadata": service.unary(service.server_metadata),
        "ModelReady": service.unary(service.model_ready, pb.ModelReference),
        "ModelMetadata": service.unary(service.model_metadata, pb.ModelReference),
        "ModelConfig": service.unary(service.model_config, pb.ModelReference),
        "RepositoryIndex": service.unary(service.repository_index, pb.RepositoryIndexRequest),
        "ModelInfer": service.unary(service.infer, pb.ModelInferRequest),
        "RepositoryModelLoad": service.unary(service.load, pb.RepositoryRequest),
        "RepositoryModelUnload": service.unary(service.unload, pb.RepositoryRequest),
        "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(service.stream_infer),
    } | {name: service.unary(_refusal(name)) for name in _UNSUPPORTED}
    reflection = grpc_reflection.handlers(dataplane.drain)
    handlers = [grpc.method_handlers_generic_handler(SERVICE.full_name, methods), *reflection]
    handlers.append(grpc_health.handler(dataplane))
    return grpc.aio.server(handlers=handlers, interceptors=[GrpcGate(access)], options=list(_OPTIONS.items()))


def _is_no_hang_up(record: logging.LogRecord) -> bool:
    """When a client goes in the middle of a response, gRPC logs the failed write as our error, with a traceback."""
    return not (record.exc_info and str(record.exc_info[1]).startswith('Failed "execute_batch"'))


class _Service:
    def __init__(self, dataplane: DataPlane, access: Access) -> None:
        self._dataplane = dataplane
        self._access = access

    async def server_live(self, message: None, headers: Headers) -> Any:
        return pb.ServerLiveResponse(live=True)

    async def server_ready(self, message: None, headers: Headers) -> Any:
        return pb.ReadyResponse(ready=await self._dataplane.ready())

    async def server_metadata(self, message: None, headers: Headers) -> Any:
        return pb.ServerMetadataResponse(**self._dataplane.metadata())

    async def model_ready(self, message: Any, headers: Headers) -> Any:
        try:
            await self._dataplane.serving(message.name, message.version)
        except NotReady:
            return pb.ReadyResponse(ready=False)
        return pb.ReadyResponse(ready=True)

    async def model_metadata(self, message: Any, headers: Headers) -> Any:
        return pb.ModelMetadataResponse(**await self._dataplane.model_metadata(message.name, message.version))

    async def model_config(self, message: Any, headers: Headers) -> Any:
        return pb.ModelConfigResponse(config=catalog.model_config(self._dataplane, message.name, message.version))

    async def repository_index(self, message: Any, headers: Headers) -> Any:
        if message.repository_name:
            raise InvalidRequest("repository_name is not supported: the server has one repository")
        return pb.RepositoryIndexResponse(models=await catalog.repository_index(self._dataplane, message.ready))

    async def load(self, message: Any, headers: Headers) -> Any:
        name = message.triton_name or message.kserve_name
        await adapter_api.load(self._dataplane, name, read_parameters(message))
        return pb.RepositoryResponse(model_name=name, done=True)

    async def unload(self, message: Any, headers: Headers) -> Any:
        name = message.triton_name or message.kserve_name
        await adapter_api.unload(self._dataplane, name, read_parameters(message))
        return pb.RepositoryResponse(model_name=name, done=True)

    async def infer(self, message: Any, headers: Headers) -> Any:
        request_ids.name_request(headers.get(request_ids.HEADER), message.id)
        enter_tenant(self._access, headers)
        async with self._dataplane.receiving(message.model_name, message.model_version) as target:
            call = read_call(message, target)
            call.refuse_stream("ModelStreamInfer")
        response = pb.ModelInferResponse()
        outputs = await whole_response(self._dataplane, target.predictor, call, headers)
        await fill(response, message, target.version, outputs)
        return response

    async def stream_infer(self, requests: Any, context: Any) -> None:
        headers = _begin(context)
        await context.send_initial_metadata(_named())
        try:
            await InferStream(self._dataplane, self._access, context, headers).serve(requests)
        except (TooSlow, NotReady) as error:
            status = status_of(error)
            await context.abort(status.grpc, status.message)

    def unary(self, method: Method, request_class: Any = None) -> Any:
        """With no `request_class` the request is not read, so that a probe, which needs no key, costs no memory."""

        async def handle(requests: Any, context: Any) -> Any:
            headers = _begin(context)
            drain = self._dataplane.drain
            task = asyncio.current_task()  # gRPC writes the response in it, after this returns
            assert task is not None
            try:
                with drain.call(), self._dataplane.intake.share() as share:
                    drain.hand_over(task)
                    message = await self._receive(context, request_class, share) if request_class else None
                    response = await serialize(await method(message, headers))
            except Exception as error:
                status = status_of(error)
            else:
                await context.send_initial_metadata(_named())
                return response
            await context.abort(status.grpc, status.message, _named())  # after headers, a client would not retry

        # The same as unary on the wire, and it lets us decide whether to read, and for how long.
        return grpc.stream_unary_rpc_method_handler(handle)

    async def _receive(self, context: Any, request_class: Any, share: limits.Share) -> Any:
        try:
            async with asyncio.timeout(limits.CALLER_SECONDS):
                serialized = await context.read()
        except TimeoutError:
            raise TooSlow(f"the request did not arrive within {limits.CALLER_SECONDS} s") from None
        if serialized is grpc.aio.EOF:
            raise InvalidRequest("the call has no request")
        share.grow_to(len(serialized))
        await self._dataplane.intake.wait_for_turn(len(serialized))
        return parse(request_class, serialized)


def _refusal(name: str) -> Method:
    async def refuse(message: None, headers: Headers) -> Any:
        raise Unsupported(f"{name} is not supported in this release")

    return refuse


def _begin(context: Any) -> Headers:
    headers = {key: value for key, value in context.invocation_metadata() if isinstance(value, str)}
    request_ids.name_request(headers.get(request_ids.HEADER))
    request_ids.trace_headers.set(headers)
    return headers


def _named() -> tuple[tuple[str, str]]:
    return ((request_ids.HEADER, logs.request_id.get()),)
