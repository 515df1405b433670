"""The tensors and parameters of gRPC messages, to an InferCall and back."""

from collections.abc import Sized
from typing import Any

from smidgen.errors import InvalidRequest
from smidgen.server.dataplane import ResolvedModel
from smidgen.server.tensors.call import check_output_parameters
from smidgen.server.tensors.reading import Call, call_for
from smidgen.server.tensors.values import MAX_ENTRIES, OUTPUT_DATATYPES, Input, OutputTensors, pack, shape_of
from smidgen.server.transport.settings import MAX_ID_LENGTH
from smidgen.server.transport.writing import pause_after

_CONTENTS = {"BOOL": "bool_contents", "INT32": "int_contents", "INT64": "int64_contents", "BYTES": "bytes_contents"}


def read_parameters(message: Any) -> dict[str, Any]:
    parameters = {}
    for key, parameter in _few(message.parameters, "parameters").items():
        kind = parameter.WhichOneof("value")
        parameters[key] = getattr(parameter, kind) if kind else None
    return parameters


def read_call(message: Any, target: ResolvedModel) -> Call:
    if len(message.id) > MAX_ID_LENGTH:
        raise InvalidRequest(f"id must have at most {MAX_ID_LENGTH} characters")
    tensors = _few(message.inputs, "inputs")
    raw = message.raw_input_contents
    if raw and (len(raw) != len(tensors) or any(tensor.contents.ByteSize() for tensor in tensors)):
        raise InvalidRequest(
            f"raw_input_contents must have one entry for each of the {len(tensors)} inputs, "
            "and then no input may have contents"
        )
    inputs = (  # one at a time, so that the first wrong one ends the work
        Input(tensor.name, tensor.datatype, list(_few(tensor.shape, "shape")), raw[index] if raw else _contents(tensor))
        for index, tensor in enumerate(tensors)
    )
    for output in _few(message.outputs, "outputs"):
        check_output_parameters(output.name, _few(output.parameters, "parameters"))
    outputs = [output.name for output in message.outputs]
    return call_for(target.predictor.engine, inputs, read_parameters(message), outputs, target.adapter)


def _contents(tensor: Any) -> list[Any]:
    field = _CONTENTS.get(tensor.datatype)
    return list(getattr(tensor.contents, field)) if field else []


def _few(entries: Sized, name: str) -> Any:
    if len(entries) > MAX_ENTRIES:
        raise InvalidRequest(f"{name} must have at most {MAX_ENTRIES} entries, not {len(entries)}")
    return entries


async def fill(response: Any, request: Any, version: str, outputs: OutputTensors) -> None:
    response.model_name = request.model_name
    response.model_version = version
    response.id = request.id
    for name, values in outputs.items():
        datatype = OUTPUT_DATATYPES[name]
        response.outputs.add(name=name, datatype=datatype, shape=shape_of(values))
        raw = pack(datatype, values)
        await pause_after(len(raw))
        response.raw_output_contents.append(raw)  # tritonclient reads only this form
        await pause_after(len(raw))


async def serialize(response: Any) -> bytes:
    serialized: bytes = response.SerializeToString()
    await pause_after(len(serialized))
    return serialized
