"""V2 over REST. KServe serves the server's health and metadata; these routes come before its others."""

from collections.abc import Callable
from contextlib import aclosing
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Scope

from smidgen.server.dataplane import DataPlane, ResolvedModel
from smidgen.server.predictor import Predictor
from smidgen.server.protocols.v2 import adapter_api, catalog
from smidgen.server.protocols.v2.answers import responses, whole_response
from smidgen.server.protocols.v2.rest_binary import SplitBody, binary_response
from smidgen.server.status import Unsupported
from smidgen.server.tensors.call import InferCall, check_output_parameters
from smidgen.server.tensors.reading import Call, call_for
from smidgen.server.tensors.values import MAX_ENTRIES, OUTPUT_DATATYPES, OUTPUTS, Input, OutputTensors, shape_of
from smidgen.server.transport import request_ids
from smidgen.server.transport.http_endpoint import Endpoint, Events, Handler, Json, parse_body
from smidgen.server.transport.settings import MAX_ID_LENGTH, read_flag

T = TypeVar("T")
_Few = Annotated[list[T], Field(max_length=MAX_ENTRIES, fail_fast=True)]  # or each wrong item would cost an error

_MODEL = "/v2/models/{name:path}"  # a name may have slashes, as a hub id has
_VERSION = _MODEL + "/versions/{version}"
_UNSUPPORTED = {
    "/v1/models/{name:path}:predict": "the V1 protocol",
    "/v1/models/{name:path}:explain": "the V1 protocol",
}


def routes(dataplane: DataPlane) -> list[Route]:
    service = _Service(dataplane)
    endpoints: list[tuple[str, str, Handler]] = [
        ("GET", "/ready", service.model_ready),
        ("GET", "/config", service.model_config),
        ("POST", "/infer", service.infer),
        ("POST", "/generate", service.generate),
        ("POST", "/generate_stream", service.generate_stream),
    ]

    def is_served(name: str) -> bool:
        return dataplane.has_model(name) or bool(dataplane.models_with_adapter(name))

    def is_another_models(name: str) -> bool:
        """As opposed to a wrong call to one that is served."""
        return bool(name) and not any(name.startswith(f"{model}/") for model in dataplane.predictors)

    served: list[Route] = [_MetadataRoute(_MODEL, service.model_metadata, is_served)]  # even if it ends in /config
    served += [
        Route(model + action, Endpoint(handler), methods=[method])
        for model in (_VERSION, _MODEL)
        for method, action, handler in endpoints
    ]
    served.append(Route(_VERSION, Endpoint(service.model_metadata), methods=["GET"]))
    served.append(_MetadataRoute(_MODEL, service.model_metadata, is_another_models))
    served.append(Route("/v2/repository/index", Endpoint(service.repository_index), methods=["POST"]))
    for action, handler in (("load", service.load), ("unload", service.unload)):
        served.append(Route(f"/v2/repository/models/{{name:path}}/{action}", Endpoint(handler), methods=["POST"]))
    refused = [Route(path, Endpoint(_refusal(what)), methods=["GET", "POST"]) for path, what in _UNSUPPORTED.items()]
    return served + refused


class _MetadataRoute(Route):
    """Its path ends with the name, so it would match any other's. It takes only the names that pass `takes`."""

    def __init__(self, path: str, handler: Handler, takes: Callable[[str], bool]) -> None:
        super().__init__(path, Endpoint(handler), methods=["GET"])
        self._takes = takes

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, found = super().matches(scope)
        return (match, found) if found and self._takes(found["path_params"]["name"]) else (Match.NONE, {})


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    parameters: Json | None = Field(default=None, max_length=MAX_ENTRIES)


class _InputTensor(_Body):
    name: str
    datatype: str
    shape: _Few[int]
    data: list[Any] | None = None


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


class _IndexBody(_Body):
    ready: bool | None = None


class _Service:
    def __init__(self, dataplane: DataPlane) -> None:
        self._dataplane = dataplane

    async def model_metadata(self, request: Request, body: bytes) -> Json:
        return await self._dataplane.model_metadata(*_model(request))

    async def model_ready(self, request: Request, body: bytes) -> Json:
        return {"name": (await self._dataplane.serving(*_model(request))).name, "ready": True}

    async def model_config(self, request: Request, body: bytes) -> Json:
        return catalog.model_config(self._dataplane, *_model(request))

    async def repository_index(self, request: Request, body: bytes) -> list[Any]:
        return await catalog.repository_index(self._dataplane, bool(parse_body(_IndexBody, body or b"{}").ready))

    async def load(self, request: Request, body: bytes) -> Json:
        name = request.path_params["name"]
        await adapter_api.load(self._dataplane, name, parse_body(_Body, body or b"{}").parameters or {})
        return {"name": name, "load": True}

    async def unload(self, request: Request, body: bytes) -> Json:
        name = request.path_params["name"]
        await adapter_api.unload(self._dataplane, name, parse_body(_Body, body or b"{}").parameters or {})
        return {"name": name, "unload": True}

    async def infer(self, request: Request, body: bytes) -> Json | Response:
        async with self._dataplane.receiving(*_model(request)) as target:
            split = SplitBody(request.headers, body)
            parsed = parse_body(_InferBody, split.json)
            envelope = _envelope(request, target, parsed.id)
            inputs = [
                Input(each.name, each.datatype, each.shape, split.take(each.name, each.parameters or {}, _flat(each)))
                for each in parsed.inputs
            ]
            split.check_all_taken()
            for output in parsed.outputs or []:
                check_output_parameters(output.name, output.parameters or {})
            wanted = [output.name for output in parsed.outputs or []]
            call = call_for(target.predictor.engine, inputs, parsed.parameters or {}, wanted, target.adapter)
            call.refuse_stream("generate_stream")
            # A call in plain JSON is answered in it, although tritonclient asks for binary outputs by default.
            binary = _binary_outputs(parsed) if split.has_tensors else set()
        outputs = await self._whole_response(request, target.predictor, call)
        content = envelope | {"outputs": [_output(name, values, name in binary) for name, values in outputs.items()]}
        return await binary_response(content, binary) if binary & outputs.keys() else content

    async def generate(self, request: Request, body: bytes) -> Json:
        predictor, call, envelope = await self._read_generate(request, body, can_stream=False)
        return envelope | _as_fields(await self._whole_response(request, predictor, call))

    async def generate_stream(self, request: Request, body: bytes) -> Events:
        predictor, call, envelope = await self._read_generate(request, body, can_stream=True)

        async def events() -> Events:
            async with aclosing(responses(self._dataplane, predictor, call, dict(request.headers))) as parts:
                async for outputs, _ in parts:
                    yield [envelope | _as_fields(outputs)]

        return events()

    async def _read_generate(
        self, request: Request, body: bytes, can_stream: bool
    ) -> tuple[Predictor, InferCall, Json]:
        async with self._dataplane.receiving(*_model(request)) as target:
            target.predictor.engine.check_task("generate")
            parsed = parse_body(_GenerateBody, body)
            envelope = _envelope(request, target, parsed.id)
            call = InferCall(
                inputs=parsed.model_extra or {},
                parameters=parsed.parameters or {},
                outputs=parsed.outputs or [],
                stream_by_default=can_stream,
                adapter=target.adapter,
            )
            if not can_stream:
                call.refuse_stream("generate_stream")
        return target.predictor, call, envelope

    async def _whole_response(self, request: Request, predictor: Predictor, call: Call) -> OutputTensors:
        return await whole_response(self._dataplane, predictor, call, dict(request.headers))


def _refusal(what: str) -> Handler:
    async def refuse(request: Request, body: bytes) -> Json:
        raise Unsupported(f"{what} is not supported in this release")

    return refuse


def _model(request: Request) -> tuple[str, str]:
    return request.path_params["name"], request.path_params.get("version", "")


def _output(name: str, values: Any, is_binary: bool) -> Json:
    """An array may have millions of numbers, so they are made as they are written."""
    data = map(np.generic.item, values.flat) if isinstance(values, np.ndarray) and not is_binary else values
    return {"name": name, "datatype": OUTPUT_DATATYPES[name], "shape": shape_of(values), "data": data}


def _binary_outputs(body: _InferBody) -> set[str]:
    """An output's own parameter overrules the request's."""
    by_default = read_flag("binary_data_output", (body.parameters or {}).get("binary_data_output"))
    stated = {output.name: (output.parameters or {}).get("binary_data") for output in body.outputs or []}
    return {name for name in OUTPUT_DATATYPES if read_flag("binary_data", stated.get(name), by_default)}


def _flat(tensor: _InputTensor) -> list[Any] | None:
    """V2 allows data to be nested like its shape, and ours have only dimensions of one before the last."""
    data = tensor.data
    while data and len(data) == 1 and isinstance(data[0], list):
        data = data[0]
    return data


def _envelope(request: Request, target: ResolvedModel, given_id: str | None) -> Json:
    named = request_ids.name_request(request.headers.get(request_ids.HEADER), given_id)
    return {"id": given_id or named, "model_name": target.name, "model_version": target.version}


def _as_fields(outputs: OutputTensors) -> Json:
    return {name: values[0] if OUTPUTS[name].length == len(values) else values for name, values in outputs.items()}
