"""V2 over REST. KServe serves the server's health and metadata; these routes come before its others."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from smidgen.errors import InvalidRequest
from smidgen.server import adapter_api, request_ids
from smidgen.server.dataplane import DataPlane, Target
from smidgen.server.predictor import Predictor
from smidgen.server.status import Unsupported, status_of
from smidgen.server.tensors import MAX_ENTRIES, OUTPUTS, Input, read_inputs
from smidgen.server.v2 import MAX_ID_LENGTH, MODEL_VERSION, Call, check_output_parameters, json_object

T = TypeVar("T")
_Few = Annotated[list[T], Field(max_length=MAX_ENTRIES, fail_fast=True)]  # or each wrong item would cost an error
Json = dict[str, Any]
Handler = Callable[[Request, bytes], Awaitable[Json | AsyncGenerator[Json, None]]]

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
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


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
        Route(model + action, _Endpoint(handler), methods=[method])
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
        for method, action, handler in endpoints
    ]
    for action, handler in (("load", service.load), ("unload", service.unload)):
        served.append(Route(f"/v2/repository/models/{{name:path}}/{action}", _Endpoint(handler), methods=["POST"]))
    refused = [Route(path, _Endpoint(_refusal(what)), methods=["GET", "POST"]) for path, what in _UNSUPPORTED.items()]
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
        await adapter_api.load(self._dataplane, name, _parse(_Body, body or b"{}").parameters or {})
        return {"name": name, "load": True}

    async def unload(self, request: Request, body: bytes) -> Json:
        name = request.path_params["name"]
        await adapter_api.unload(self._dataplane, name, _parse(_Body, body or b"{}").parameters or {})
        return {"name": name, "unload": True}

    async def infer(self, request: Request, body: bytes) -> Json:
        async with self._dataplane.receiving(*_model(request)) as target:
            if request.headers.get("inference-header-content-length", str(len(body))) != str(len(body)):
                raise InvalidRequest(
                    "binary tensors over REST are not supported in this release; "
                    "send JSON (binary_data=False), or use gRPC"
                )
            parsed = _parse(_InferBody, body)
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

    async def generate_stream(self, request: Request, body: bytes) -> AsyncGenerator[Json, None]:
        predictor, call, envelope = await self._read_generate(request, body, can_stream=True)
        deltas = self._dataplane.answer(predictor, call.request, dict(request.headers), call.stream)

        async def events() -> AsyncGenerator[Json, None]:
            async with aclosing(deltas):
                async for delta in deltas:
                    yield envelope | _as_fields(await call.outputs(delta, predictor.token_text))

        return events()

    async def _read_generate(self, request: Request, body: bytes, can_stream: bool) -> tuple[Predictor, Call, Json]:
        async with self._dataplane.receiving(*_model(request)) as target:
            parsed = _parse(_GenerateBody, body)
            envelope = _envelope(request, target, parsed.id)
            call = Call(parsed.model_extra, parsed.parameters or {}, parsed.outputs or [], can_stream, target.adapter)
            if not can_stream:
                call.refuse_stream("generate_stream")
        return target.predictor, call, envelope

    async def _whole_answer(self, request: Request, predictor: Predictor, call: Call) -> dict[str, list[Any]]:
        deltas = self._dataplane.answer(predictor, call.request, dict(request.headers), stream=False)
        [delta] = [delta async for delta in deltas]
        return await call.outputs(delta, predictor.token_text)


class _Endpoint:
    """Runs a handler until it is done or the client leaves, and gives each failure its status."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler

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
            if not isinstance(result, dict):
                return await _send_events(result, send)
            response = Response(_json(result), media_type="application/json")
        except Exception as error:
            response = error_response(request, error)
        await response(request.scope, request.receive, send)


async def _send_events(events: AsyncGenerator[Json, None], send: Send) -> None:
    async def send_event(event: Json) -> None:
        await send({"type": "http.response.body", "body": b"data: " + _json(event) + b"\n\n", "more_body": True})

    async with aclosing(events):
        event = await anext(events, None)  # before the headers, so that an early failure still gets its status
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            while event is not None:
                await send_event(event)
                event = await anext(events, None)
        except Exception as error:
            await send_event({"error": status_of(error).message})
    await send({"type": "http.response.body", "body": b""})


def error_response(request: Request, error: Exception) -> Response:
    status = status_of(error)
    return Response(_json({"error": status.message}), status.http, _ERROR_HEADERS.get(status.http), "application/json")


def _refusal(what: str) -> Handler:
    async def refuse(request: Request, body: bytes) -> Json:
        raise Unsupported(f"{what} is not supported in this release")

    return refuse


def _parse(body_class: type[_Body], body: bytes) -> Any:
    """Whatever the content type says, since tritonclient sends none."""
    try:
        return body_class.model_validate(json_object(body, "the body"))
    except ValidationError as error:
        problem = error.errors()[0]
        cause = "must be a JSON object" if problem["type"] == "model_type" else problem["msg"].lower()
        raise InvalidRequest(f"{'.'.join(map(str, problem['loc']))}: {cause}") from None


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


def _json(content: Json) -> bytes:
    return to_json(content, inf_nan_mode="null")
