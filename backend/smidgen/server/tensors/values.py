"""V2 tensors: the ones that a model has, and their checked values from each encoding."""

import math
import reprlib
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from smidgen.contracts.bounded_json import MAX_PARTS, MAX_VALUES
from smidgen.contracts.validation import unknown_name
from smidgen.errors import InvalidRequest


class Spec(NamedTuple):
    datatype: str
    length: int = 1  # -1: any
    per_answer: bool = False  # it has an element for each of `n` answers


INPUTS = {
    "text_input": Spec("BYTES"),
    "input_ids": Spec("INT64", -1),
    "image": Spec("BYTES", -1),
    "stream": Spec("BOOL"),
    "sampling_parameters": Spec("BYTES"),
    "exclude_input_in_output": Spec("BOOL"),
    "return_finish_reason": Spec("BOOL"),
    "return_cumulative_logprob": Spec("BOOL"),
    "return_logprobs": Spec("BOOL"),
    "return_num_input_tokens": Spec("BOOL"),
    "return_num_output_tokens": Spec("BOOL"),
}
OUTPUTS = {
    "text_output": Spec("BYTES", per_answer=True),
    "finish_reason": Spec("BYTES", per_answer=True),
    "cumulative_logprob": Spec("FP32", per_answer=True),
    "logprobs": Spec("BYTES", per_answer=True),
    "num_input_tokens": Spec("UINT32"),
    "num_output_tokens": Spec("UINT32", per_answer=True),
    "output_ids": Spec("INT64", -1),
    "output_logprobs": Spec("FP32", -1),
    "prompt_logprobs": Spec("FP32", -1),
}
POOLED_OUTPUTS = {
    "embedding": Spec("FP32", -1),
    "scores": Spec("FP32", -1),
    "num_input_tokens": Spec("UINT32", -1),
}
OUTPUT_DATATYPES = {name: spec.datatype for name, spec in (OUTPUTS | POOLED_OUTPUTS).items()}

OutputTensors = dict[str, Any]  # those of one response, each as a list, or as an array if the model pools

MAX_ENTRIES = 256  # of a request's inputs, outputs or parameters, and of a shape

_STRUCT_CODES = {"BOOL": "?", "INT32": "i", "INT64": "q", "UINT32": "I", "FP32": "f"}
_LENGTH = struct.Struct("<I")  # leads each element of a raw BYTES tensor


class Input(NamedTuple):
    name: str
    datatype: str
    shape: Sequence[int]
    data: bytes | list[Any]  # raw, or a flat list


def describe(specs: dict[str, Spec]) -> list[dict[str, Any]]:
    return [
        {"name": name, "datatype": spec.datatype, "shape": [-1 if spec.per_answer else spec.length]}
        for name, spec in specs.items()
    ]


def read_inputs(tensors: Iterable[Input], specs: Mapping[str, Spec] = INPUTS) -> dict[str, Any]:
    """Each input's value: a list for one of any length, and the one element for the others."""
    values = {}
    for tensor in tensors:
        if tensor.name in values:
            raise InvalidRequest(f"the input {tensor.name} is given twice")
        values[tensor.name] = _read(tensor, specs)
    return values


def _read(tensor: Input, specs: Mapping[str, Spec]) -> Any:
    name, datatype, shape, data = tensor
    if name not in specs:
        raise InvalidRequest(unknown_name("input", name, specs))
    spec = specs[name]
    is_texts = spec == Spec("BYTES", -1)
    datatypes = ("INT32", "INT64") if spec.datatype == "INT64" else (spec.datatype,)
    if datatype not in datatypes:
        raise InvalidRequest(f"{name} must have the datatype {' or '.join(datatypes)}, not {reprlib.repr(datatype)}")
    # Many clients add a batch dimension of one.
    if any(size != 1 for size in shape[:-1]) or (spec.length == 1 and any(size != 1 for size in shape)):
        wanted = "[1]" if spec.length == 1 else "[n]"
        advice = "" if is_texts else "; send one request for each prompt"
        raise InvalidRequest(f"{name} must have the shape {wanted}, not {reprlib.repr(list(shape))}{advice}")
    if isinstance(data, bytes):
        items = list(_unpack_strings(name, data)) if is_texts else _unpack(name, datatype, data)
    else:
        items = data
    if len(items) != math.prod(shape):
        raise InvalidRequest(f"{name} has the shape {reprlib.repr(list(shape))} but {len(items)} elements")
    if is_texts and name != "image":  # which may be a file itself
        return [_as_text(name, item) for item in items]
    return items if spec.length != 1 else _as_text(name, items[0])


def _as_text(name: str, item: Any) -> Any:
    try:
        return item.decode() if isinstance(item, bytes) else item
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"{name} is not valid UTF-8 at byte {error.start}") from None


def _unpack_strings(name: str, raw: bytes) -> Iterator[bytes]:
    end = 0
    for _ in range(MAX_PARTS):
        if end == len(raw):
            return
        start = end + _LENGTH.size
        end = start + int.from_bytes(raw[end:start], "little")
        if end > len(raw):
            raise InvalidRequest(f"{name} must hold strings: each a 4-byte little-endian length, then that many bytes")
        yield raw[start:end]
    raise InvalidRequest(f"{name} must have fewer than {MAX_PARTS} elements")


def _unpack(name: str, datatype: str, raw: bytes) -> list[Any]:
    if datatype == "BYTES":  # every other such input has one element
        if raw[: _LENGTH.size] != _LENGTH.pack(max(0, len(raw) - _LENGTH.size)):
            raise InvalidRequest(f"{name} must hold one string: a 4-byte little-endian length, then that many bytes")
        return [raw[_LENGTH.size :]]
    code = _STRUCT_CODES[datatype]
    count, spare = divmod(len(raw), struct.calcsize(f"<{code}"))
    if spare:
        raise InvalidRequest(f"{name} has {len(raw)} bytes, which is not a whole number of {datatype} elements")
    if count > MAX_VALUES:
        raise InvalidRequest(f"{name} must have at most {MAX_VALUES} elements, not {count}")
    return list(struct.unpack(f"<{count}{code}", raw))


def shape_of(items: list[Any] | np.ndarray) -> list[int]:
    return list(items.shape) if isinstance(items, np.ndarray) else [len(items)]


def pack(datatype: str, items: list[Any] | np.ndarray) -> bytes:
    if isinstance(items, np.ndarray):
        return items.astype(f"<{_STRUCT_CODES[datatype]}", copy=False).tobytes()
    if datatype == "BYTES":
        return b"".join(part for encoded in map(str.encode, items) for part in (_LENGTH.pack(len(encoded)), encoded))
    return struct.pack(f"<{len(items)}{_STRUCT_CODES[datatype]}", *items)
