"""bitsandbytes: nf4, fp4 and int8. Each module's tensors say all about it, so the settings are not needed."""

import json
import math

import torch
from pydantic import BaseModel, FiniteFloat, PositiveInt

from smidgen.checkpoint.formats.bit_fields import unsigned
from smidgen.checkpoint.formats.format_reader import FormatReader
from smidgen.checkpoint.formats.groups import likely_group_size
from smidgen.checkpoint.json_fields import parse_json
from smidgen.checkpoint.slices import WeightSlice
from smidgen.checkpoint.tensors import INDICES
from smidgen.weights import FloatWeight, IntWeight, Weight, WeightMetadata, consecutive_groups, pack_codes, unpack_codes

STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
INT8_ORDERS = ("row", "col32", "col_turing", "col_ampere")  # by weight_format


class QuantState(BaseModel):
    shape: list[int]
    blocksize: PositiveInt
    nested_blocksize: PositiveInt | None = None
    nested_offset: FiniteFloat = 0


class BitsAndBytesReader(FormatReader):
    name = "bitsandbytes"

    @property
    def names(self) -> list[str]:
        """Also the scheme that it already has, since TGI's --quantize means either."""
        marks = {"nf4": STATES[0], "int8": "SCB"}
        held = [scheme for scheme, mark in marks.items() if any(n.endswith(f".{mark}") for n in self.tensors.names)]
        return [self.name, *held]

    def holds(self, module: str) -> bool:
        has_part = any(f"{module}.{part}" in self.tensors for part in ("SCB", "weight.absmax", *STATES))
        return has_part or self.tensors.is_stored_as(f"{module}.weight", "I8", "U8")

    def read(self, module: str, weight_slice: WeightSlice) -> Weight:
        return self._read_int8(module, weight_slice) if self._is_int8(module) else self._read_4bit(module, weight_slice)

    def metadata(self, module: str, outputs: int, inputs: int) -> WeightMetadata:
        if self._is_int8(module):
            self.tensors.checked_shape(f"{module}.weight", (outputs, inputs), [torch.int8])
            return WeightMetadata(inputs=inputs, dtype=torch.float32, coding="int", bits=8, group_size=inputs)
        self._check_4bit_size(f"{module}.weight", outputs, inputs)
        blocks = max(math.prod(self.tensors.shape(f"{module}.weight.absmax")), 1)
        block_size = likely_group_size(outputs * inputs, blocks, None)
        return WeightMetadata(
            inputs=inputs, dtype=torch.float32, coding="float", bits=4, group_size=math.gcd(inputs, block_size)
        )

    def _is_int8(self, module: str) -> bool:
        name = f"{module}.weight"
        has_int8_rows = self.tensors.is_stored_as(name, "I8") and f"{name}.absmax" not in self.tensors
        return has_int8_rows or f"{module}.SCB" in self.tensors

    def _read_int8(self, module: str, weight_slice: WeightSlice) -> IntWeight:
        tensors = self.tensors
        name = f"{module}.weight_format"
        outputs, inputs = weight_slice.shape
        order = int(tensors.read_number(name, [torch.uint8, *INDICES])) if name in tensors else 0
        if order:
            label = dict(enumerate(INT8_ORDERS)).get(order, "unknown")
            raise tensors.error(name, f"is {order} ({label}); only weights in row order, 0, are served")
        codes = unsigned(tensors.read(f"{module}.weight", (outputs, inputs), [torch.int8], weight_slice.cut()), 8)
        scales = tensors.read(f"{module}.SCB", (outputs,)).float()[:, None] / 127
        zeros = torch.full_like(scales, 128, dtype=torch.uint8)
        return IntWeight(codes=codes, scales=scales, zeros=zeros, groups=consecutive_groups(inputs, inputs), bits=8)

    def _read_4bit(self, module: str, weight_slice: WeightSlice) -> FloatWeight:
        outputs, inputs = weight_slice.shape
        tensors = self.tensors
        name = f"{module}.weight"
        count = outputs * inputs
        state = self._state(module, outputs, inputs)
        codes = self._4bit_codes(name, weight_slice)
        table = tuple(tensors.read_on_cpu(f"{name}.quant_map", (16,)).tolist())
        if 0 not in table:
            raise tensors.error(f"{name}.quant_map", "has no 0, so it is neither nf4 nor fp4")
        # Blocks run on from one row into the next. Groups of this size never cross a block or a row.
        size = math.gcd(inputs, state.blocksize)
        absmax = self._absmax(name, -(-count // state.blocksize), state)
        scales = absmax.repeat_interleave(state.blocksize // size)[: count // size].view(outputs, -1)
        return FloatWeight(
            codes=codes,
            scales=scales,
            groups=consecutive_groups(inputs, size),
            table=table,
            output_scales=scales.new_ones(outputs),
        )

    def _check_4bit_size(self, name: str, outputs: int, inputs: int) -> None:
        """The tensor's type is quant_storage, which may be any."""
        size = self.tensors.size_in_bytes(name)
        expected = -(-outputs * inputs // 2)
        if size != expected:
            raise self.tensors.error(name, f"has {size} bytes; expected {expected} from config.json")

    def _4bit_codes(self, name: str, weight_slice: WeightSlice) -> torch.Tensor:
        outputs, inputs = weight_slice.shape
        self._check_4bit_size(name, outputs, inputs)
        is_ragged = inputs % 2  # every other row begins in the middle of a byte, so all are read
        if is_ragged:
            stream = self.tensors.read_bytes(name)
        else:
            stream = self.tensors.read_bytes(name, outputs, weight_slice.cut(4, 8))
        stream = stream << 4 | stream >> 4  # the high nibble was first
        if not is_ragged:
            return stream
        codes = unpack_codes(stream, 4, outputs * inputs).reshape(outputs, inputs)
        return pack_codes(codes[weight_slice.outputs.read][:, weight_slice.inputs.read], 4)

    def _state(self, module: str, outputs: int, inputs: int) -> QuantState:
        names = [f"{module}.{part}" for part in STATES]
        name = next((name for name in names if name in self.tensors), names[0])
        try:
            content = json.loads(self.tensors.read_on_cpu(name, (None,), [torch.uint8]).numpy().tobytes())
        except ValueError as error:
            raise self.tensors.error(name, f"does not hold JSON: {error}") from None
        state = parse_json(QuantState, content, f"{self.tensors.folder}: tensor {name}")
        if state.shape != [outputs, inputs]:
            raise self.tensors.error(
                name, f"gives the shape {state.shape}; expected {[outputs, inputs]} from config.json"
            )
        return state

    def _absmax(self, weight: str, blocks: int, state: QuantState) -> torch.Tensor:
        tensors = self.tensors
        if not state.nested_blocksize:
            return tensors.read(f"{weight}.absmax", (blocks,)).float()
        codes = tensors.read(f"{weight}.absmax", (blocks,), [torch.uint8])
        table = tensors.read(f"{weight}.nested_quant_map", (256,)).float()
        scales = tensors.read(f"{weight}.nested_absmax", (-(-blocks // state.nested_blocksize),)).float()
        return table[codes.int()] * scales.repeat_interleave(state.nested_blocksize)[:blocks] + state.nested_offset
