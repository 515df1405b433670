"""V2 over REST. KServe serves the server's health and metadata; these routes come before its others."""

from contextlib import aclosing
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.routing import Route

from smidgen.errors import InvalidRequest
from smidgen.server import adapter_api, request_ids
from smidgen.server.dataplane import DataPlane, Target
from smidgen.server.http_endpoint import Endpoint, Events, Handler, Json, parse_body
from smidgen.server.predictor import Predictor
from smidgen.server.status import Unsupported
from smidgen.server.tensors import MAX_ENTRIES, OUTPUTS, Input, read_inputs
from smidgen.server.v2 import MAX_ID_LENGTH, MODEL_VERSION, Call, check_output_parameters

T = TypeVar("T")
_Few = Annotated[list[T], Field(max_length=MAX_ENTRIES, fail_fast=True)]  # or each wrong item would cost an error

_UNSUPPORTED = {
    "/v2/repository/{rest:path}": "the repository index",
    "/v2/models/{name}/config": "the model config API",
    "/v2/models/{name}/versions/{version}/config": "the model config API",
    "/v1/models/{name}:predict": "the V1 protocol",
    "/v1/models/{name}:explain": "the V1 protocol",
    "/v1/completions": "the OpenAI API",
    "/v1/chat/completions": "the OpenAI API",
    "/openai/{rest:path}": "the OpenAI API",
}


def routes(dataplane: DataPlane) -> list[Route]:
    service = _Service(dataplane)
    endpoints: list[tuple[str, str, Handler]] = [
        ("GET", "", service.model_metadata),
        ("GET", "/ready", service.model_ready),
        ("POST", "/infer", service.infer),
        ("POST", "/generate", service.generate),
        ("POST", "/generate_stream", service.generate_stream),
    ]
    served = [
        Route(model + action, Endpoint(handler), methods=[method])
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
        for method, action, handler in endpoints
    ]
    for action, handler in (("load", service.load), ("unload", service.unload)):
        served.append(Route(f"/v2/repository/models/{{name:path}}/{action}", Endpoint(handler), methods=["POST"]))
    refused = [Route(path, Endpoint(_refusal(what)), methods=["GET", "POST"]) for path, what in _UNSUPPORTED.items()]
    return served + refused


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    parameters: Json | None = Field(default=None, max_length=MAX_ENTRIES)


class _InputTensor(_Body):
    name: str
    datatype: str
    shape: _Few[int]
    data: list[Any]


class _RequestedOutput(_Body):
    name: str


class _InferBody(_Body):
    id: str | None = Field(default=None, max_length=MAX_ID_LENGTH)
    model_name: str | None = None  # KServe's client repeats these two from the path
    model_version: str | None = None
    inputs: _Few[_InputTensor]
    outputs: _Few[_RequestedOutput] | None = None


class _GenerateBody(_Body):
    model_config = ConfigDict(extra="allow")  # the inputs, and more parameters

    id: str | None = Field(default=None, max_length=MAX_ID_LENGTH)
    outputs: _Few[str] | None = None


class _Service:
    def __init__(self, dataplane: DataPlane) -> None:
        self._dataplane = dataplane

    async def model_metadata(self, request: Request, body: bytes) -> Json:
        return await self._dataplane.model_metadata(*_model(request))

    async def model_ready(self, request: Request, body: bytes) -> Json:
        return {"name": (await self._dataplane.serving(*_model(request))).name, "ready": True}

    async def load(self, request: Request, body: bytes) -> Json:
        name = request.path_params["name"]
        await adapter_api.load(self._dataplane, name, parse_body(_Body, body or b"{}").parameters or {})
        return {"name": name, "load": True}

    async def unload(self, request: Request, body: bytes) -> Json:
        name = request.path_params["name"]
        await adapter_api.unload(self._dataplane, name, parse_body(_Body, body or b"{}").parameters or {})
        return {"name": name, "unload": True}

    async def infer(self, request: Request, body: bytes) -> Json:
        async with self._dataplane.receiving(*_model(request)) as target:
            if request.headers.get("inference-header-content-length", str(len(body))) != str(len(body)):
                raise InvalidRequest(
                    "binary tensors over REST are not supported in this release; "
                    "send JSON (binary_data=False), or use gRPC"
                )
            parsed = parse_body(_InferBody, body)
            envelope = _envelope(request, target, parsed.id)
            inputs = [Input(tensor.name, tensor.datatype, tensor.shape, _flat(tensor.data)) for tensor in parsed.inputs]
            for output in parsed.outputs or []:
                check_output_parameters(output.name, output.parameters or {})
            wanted = [output.name for output in parsed.outputs or []]
            call = Call(read_inputs(inputs), parsed.parameters or {}, wanted, adapter=target.adapter)
            call.refuse_stream("generate_stream")
        tensors = [
            {"name": name, "datatype": OUTPUTS[name].datatype, "shape": [len(values)], "data": values}
            for name, values in (await self._whole_answer(request, target.predictor, call)).items()
        ]
        return envelope | {"outputs": tensors}

    async def generate(self, request: Request, body: bytes) -> Json:
        predictor, call, envelope = await self._read_generate(request, body, can_stream=False)
        return envelope | _as_fields(await self._whole_answer(request, predictor, call))

    async def generate_stream(self, request: Request, body: bytes) -> Events:
        predictor, call, envelope = await self._read_generate(request, body, can_stream=True)
        deltas = self._dataplane.answer(predictor, call.request, dict(request.headers), call.stream)

        async def events() -> Events:
            async with aclosing(deltas):
                async for delta in deltas:
                    yield [envelope | _as_fields(await call.outputs(delta, predictor.token_text))]

        return events()

    async def _read_generate(self, request: Request, body: bytes, can_stream: bool) -> tuple[Predictor, Call, Json]:
        async with self._dataplane.receiving(*_model(request)) as target:
            parsed = parse_body(_GenerateBody, body)
            envelope = _envelope(request, target, parsed.id)
            call = Call(
                parsed.model_extra or {}, parsed.parameters or {}, parsed.outputs or [], can_stream, target.adapter
            )
            if not can_stream:
                call.refuse_stream("generate_stream")
        return target.predictor, call, envelope

    async def _whole_answer(self, request: Request, predictor: Predictor, call: Call) -> dict[str, list[Any]]:
        deltas = self._dataplane.answer(predictor, call.request, dict(request.headers), stream=False)
        [delta] = [delta async for delta in deltas]
        return await call.outputs(delta, predictor.token_text)


def _refusal(what: str) -> Handler:
    async def refuse(request: Request, body: bytes) -> Json:
        raise Unsupported(f"{what} is not supported in this release")

    return refuse


def _model(request: Request) -> tuple[str, str]:
    return request.path_params["name"], request.path_params.get("version", "")


def _flat(data: list[Any]) -> list[Any]:
    """V2 allows data to be nested like its shape, and ours have only dimensions of one before the last."""
    while len(data) == 1 and isinstance(data[0], list):
        data = data[0]
    return data


def _envelope(request: Request, target: Target, given_id: str | None) -> Json:
    named = request_ids.name_request(request.headers.get(request_ids.HEADER), given_id)
    return {"id": given_id or named, "model_name": target.name, "model_version": MODEL_VERSION}


def _as_fields(outputs: dict[str, list[Any]]) -> Json:
    return {name: values[0] if OUTPUTS[name].length == 1 else values for name, values in outputs.items()}
