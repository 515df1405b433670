"""Unary V2 inference under a stock kserve.ModelServer, which hands over its own request and response types."""

import contextlib
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np

from smidgen.engine import Engine
from smidgen.errors import InvalidRequest
from smidgen.server import sdk
from smidgen.server.status import status_of
from smidgen.server.tensors.call import InferCall
from smidgen.server.tensors.reading import Call, call_for
from smidgen.server.tensors.values import OUTPUT_DATATYPES, Input, OutputTensors, shape_of

_NUMPY_TYPES = {"BYTES": object, "FP32": np.float32, "INT64": np.int64, "UINT32": np.uint32}


def read_call(body: Any, engine: Engine) -> Call:
    if not isinstance(body, sdk.InferRequest):
        raise InvalidRequest("only the V2 protocol is served: POST to /v2/models/NAME/infer")
    inputs = [Input(tensor.name, tensor.datatype, tensor.shape, _data(tensor)) for tensor in body.inputs]
    parameters = {key: _parameter(key, value) for key, value in (body.parameters or {}).items()}
    call = call_for(engine, inputs, parameters, [output.name for output in body.request_outputs or []], None)
    call.refuse_stream("smidgen.serve, since kserve.ModelServer cannot stream")
    if isinstance(call, InferCall) and call.best_of > 1:
        raise InvalidRequest("n and best_of above 1 are not supported under kserve.ModelServer; use smidgen.serve")
    return call


def _data(tensor: Any) -> bytes | list[Any]:
    # The public as_numpy() would fail on the very mistakes that read_inputs explains.
    return tensor._raw_data or np.array([] if tensor.data is None else tensor.data, object).ravel().tolist()


def _parameter(key: str, value: Any) -> Any:
    if not hasattr(value, "WhichOneof"):
        return value
    if (kind := value.WhichOneof("parameter_choice")) is None:
        raise InvalidRequest(f"KServe's gRPC server drops the value of {key}; send it as a string")
    return getattr(value, kind)


def response(request: Any, outputs: OutputTensors) -> Any:
    tensors = []
    for name, values in outputs.items():
        datatype = OUTPUT_DATATYPES[name]
        tensors.append(sdk.InferOutput(name, shape_of(values), datatype, np.array(values, _NUMPY_TYPES[datatype])))
    return sdk.InferResponse(request.id or uuid.uuid4().hex, request.model_name, tensors)


@contextlib.contextmanager
def kserve_errors(model_name: str) -> Iterator[None]:
    """Turns failures into the types that KServe has a status for."""
    try:
        yield
    except Exception as error:
        status = status_of(error)
        if status.http == 400:
            raise sdk.InvalidInput(status.message) from None
        if status.http == 503:
            raise sdk.ModelNotReady(model_name, status.message) from None
        raise sdk.InferenceError(status.message) from None
