"""V2 over gRPC. KServe's own service cannot stream, and drops parameters that are doubles."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from importlib import resources
from types import SimpleNamespace
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from smidgen.errors import InvalidRequest, NotReady
from smidgen.server import adapter_api, limits
from smidgen.server.access import Access
from smidgen.server.dataplane import DataPlane
from smidgen.server.grpc_gate import GrpcGate
from smidgen.server.predictor import Headers
from smidgen.server.status import Unsupported, status_of
from smidgen.server.tensors import OUTPUTS, Input, pack, read_inputs
from smidgen.server.v2 import MODEL_VERSION, Call, check_output_parameters

_CONTENTS = {"BOOL": "bool_contents", "INT32": "int_contents", "INT64": "int64_contents", "BYTES": "bytes_contents"}
_UNSUPPORTED = ("ModelConfig", "ModelStatistics", "RepositoryIndex")
_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second server would share the port in silence
    "grpc.max_receive_message_length": limits.MAX_REQUEST_BYTES,
    # The defaults cancel a part of any burst of more than a thousand calls.
    "grpc.server.max_pending_requests": 100_000,
    "grpc.server.max_pending_requests_hard_limit": 100_000,
}


def _message_classes() -> Any:
    """From a compiled descriptor, which unlike generated code suits any protobuf release, in a pool of our own."""
    compiled = resources.files("smidgen.server").joinpath("inference.binpb").read_bytes()
    file = descriptor_pb2.FileDescriptorSet.FromString(compiled).file[0]
    types = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString()).message_types_by_name
    return SimpleNamespace(**{name: message_factory.GetMessageClass(type_) for name, type_ in types.items()})


pb = _message_classes()


def grpc_server(dataplane: DataPlane, access: Access) -> Any:
    service = _Service(dataplane)
    methods = {
        "ServerLive": _unary(service.server_live, pb.Empty),
        "ServerReady": _unary(service.server_ready, pb.Empty),
        "ServerMetadata": _unary(service.server_metadata, pb.Empty),
        "ModelReady": _unary(service.model_ready, pb.ModelReference),
        "ModelMetadata": _unary(service.model_metadata, pb.ModelReference),
        "ModelInfer": _unary(service.infer, pb.InferRequest),
        "RepositoryModelLoad": _unary(service.load, pb.RepositoryRequest),
        "RepositoryModelUnload": _unary(service.unload, pb.RepositoryRequest),
        "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(service.stream_infer),
    } | {name: _unary(_refusal(name), pb.Empty) for name in _UNSUPPORTED}
    handler = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)
    return grpc.aio.server(handlers=[handler], interceptors=[GrpcGate(access)], options=list(_OPTIONS.items()))


class _Service:
    def __init__(self, dataplane: DataPlane) -> None:
        self._dataplane = dataplane

    async def server_live(self, message: Any, headers: Headers) -> Any:
        return pb.Health(ok=True)

    async def server_ready(self, message: Any, headers: Headers) -> Any:
        return pb.Health(ok=await self._dataplane.ready())

    async def server_metadata(self, message: Any, headers: Headers) -> Any:
        return pb.ServerMetadata(**self._dataplane.metadata())

    async def model_ready(self, message: Any, headers: Headers) -> Any:
        try:
            await self._dataplane.serving(message.name, message.version)
        except NotReady:
            return pb.Health(ok=False)
        return pb.Health(ok=True)

    async def model_metadata(self, message: Any, headers: Headers) -> Any:
        return pb.ModelMetadata(**await self._dataplane.model_metadata(message.name, message.version))

    async def load(self, message: Any, headers: Headers) -> Any:
        name = message.triton_name or message.kserve_name
        await adapter_api.load(self._dataplane, name, _parameters(message))
        return pb.RepositoryResponse(model_name=name, done=True)

    async def unload(self, message: Any, headers: Headers) -> Any:
        name = message.triton_name or message.kserve_name
        await adapter_api.unload(self._dataplane, name, _parameters(message))
        return pb.RepositoryResponse(model_name=name, done=True)

    async def infer(self, message: Any, headers: Headers) -> Any:
        predictor, adapter = await self._dataplane.serving(message.model_name, message.model_version)
        call = _read_call(message, adapter)
        call.refuse_stream("ModelStreamInfer")
        response = pb.InferResponse()
        _fill(response, message, await self._dataplane.respond_once(predictor, call, headers))
        return response

    async def stream_infer(self, requests: Any, context: Any) -> None:
        """Each request has its own task. When the client goes, gRPC cancels this one, and with it all of those."""
        headers, lock = _headers(context), asyncio.Lock()

        async def write(response: Any) -> None:
            async with lock:  # gRPC allows one write at a time; meanwhile the engine joins the waiting tokens
                await context.write(response.SerializeToString())

        try:
            async with asyncio.TaskGroup() as tasks:
                async for serialized in requests:
                    tasks.create_task(self._stream_one(serialized, headers, write))
        except* _Gone:
            pass

    async def _stream_one(self, serialized: bytes, headers: Headers, write: Callable[[Any], Awaitable[None]]) -> None:
        message = pb.InferRequest()

        async def send(outputs: dict[str, list[Any]], final: bool, error: str = "") -> None:
            response = pb.StreamResponse(error_message=error)
            _fill(response.infer_response, message, outputs)
            response.infer_response.parameters["triton_final_response"].bool_param = final
            try:
                await write(response)
            except Exception:
                raise _Gone from None

        try:
            message = _parse(pb.InferRequest, serialized)
            predictor, adapter = await self._dataplane.serving(message.model_name, message.model_version)
            call = _read_call(message, adapter)
            last: dict[str, list[Any]] = {}  # held until the answer has ended, since predict may go on after it
            async with aclosing(self._dataplane.respond(predictor, call, dict(headers))) as parts:
                async for delta, outputs in parts:
                    if last:
                        await send(last, final=False)
                    last = outputs if (delta.finish_reason or not call.stream) and not call.wants_empty_final else {}
                    if not last:
                        await send(outputs, final=False)
            await send(last, final=True)
        except _Gone:
            raise
        except Exception as error:
            status = status_of(error)
            # tritonclient passes on nothing but this text, so it names the request.
            request_id = f"[request id: {message.id}] " if message.id else ""
            await send({}, final=True, error=f"{request_id}{status.grpc.name}: {status.message}")


class _Gone(Exception):
    """A stream can no longer be written to."""


def _unary(method: Callable[[Any, Headers], Awaitable[Any]], request_class: Any) -> Any:
    async def handle(serialized: bytes, context: Any) -> Any:
        try:
            return (await method(_parse(request_class, serialized), _headers(context))).SerializeToString()
        except Exception as error:
            status = status_of(error)
        await context.abort(status.grpc, status.message)

    return grpc.unary_unary_rpc_method_handler(handle)


def _refusal(name: str) -> Callable[[Any, Headers], Awaitable[Any]]:
    async def refuse(message: Any, headers: Headers) -> Any:
        raise Unsupported(f"{name} is not supported in this release")

    return refuse


def _parse(message_class: Any, serialized: bytes) -> Any:
    try:
        return message_class.FromString(serialized)
    except Exception as error:
        raise InvalidRequest(f"the request is not a valid protobuf message: {error}") from None


def _headers(context: Any) -> Headers:
    return {key: value for key, value in context.invocation_metadata() if isinstance(value, str)}


def _parameters(message: Any) -> dict[str, Any]:
    return {
        key: getattr(parameter, kind) if (kind := parameter.WhichOneof("value")) else None
        for key, parameter in message.parameters.items()
    }


def _read_call(message: Any, adapter: str | None) -> Call:
    raw = message.raw_input_contents
    if raw and (len(raw) != len(message.inputs) or any(tensor.contents.ByteSize() for tensor in message.inputs)):
        raise InvalidRequest(
            f"raw_input_contents must have one entry for each of the {len(message.inputs)} inputs, "
            "and then no input may have contents"
        )
    inputs = []
    for index, tensor in enumerate(message.inputs):
        field = _CONTENTS.get(tensor.datatype)
        data = raw[index] if raw else list(getattr(tensor.contents, field)) if field else []
        inputs.append(Input(tensor.name, tensor.datatype, list(tensor.shape), data))
    for output in message.outputs:
        check_output_parameters(output.name, output.parameters)
    outputs = [output.name for output in message.outputs]
    return Call(read_inputs(inputs), _parameters(message), outputs, adapter=adapter)


def _fill(response: Any, request: Any, outputs: dict[str, list[Any]]) -> None:
    response.model_name, response.model_version, response.id = request.model_name, MODEL_VERSION, request.id
    for name, values in outputs.items():
        datatype = OUTPUTS[name].datatype
        response.outputs.add(name=name, datatype=datatype, shape=[len(values)])
        response.raw_output_contents.append(pack(datatype, values))  # tritonclient reads only this form
