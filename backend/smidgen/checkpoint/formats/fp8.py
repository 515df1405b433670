"""`quant_method: fp8` and `fbgemm_fp8`: E4M3 weights, with a scale for each tensor, output or block."""

import math
from dataclasses import replace
from typing import Literal

import torch
from pydantic import BaseModel, PositiveFloat, PositiveInt

from smidgen.checkpoint.formats.format_reader import FormatReader, StatedSettings
from smidgen.checkpoint.formats.groups import (
    Block,
    check_grid,
    read_scales,
    scale_dtype,
)
from smidgen.checkpoint.json_fields import parse_json
from smidgen.checkpoint.slices import WeightSlice
from smidgen.checkpoint.tensors import FLOATS, Tensors
from smidgen.weights import E4M3, FloatWeight, WeightMetadata, consecutive_groups

InputScale = float | Literal["dynamic"] | None

DEFAULT_BLOCK = (128, 128)  # what transformers takes where weight_block_size is left out
SCALES = ("weight_scale", "weight_scale_inv")
SCALE_DTYPES = (*FLOATS, torch.float8_e8m0fnu)
INPUT_SCALES = ("input_scale", "act_scale", "activation_scale")  # AutoFP8's, its first version's, and transformers'


def read_e4m3(
    tensors: Tensors,
    module: str,
    weight_slice: WeightSlice,
    scales: torch.Tensor,
    group_size: int,
    input_scale: InputScale,
) -> FloatWeight:
    values = tensors.read(f"{module}.weight", weight_slice.shape, [torch.float8_e4m3fn], weight_slice.cut())
    codes = values.view(torch.uint8)
    ones = torch.ones(len(scales), device=codes.device)
    return FloatWeight(
        codes=codes,
        scales=scales,
        groups=consecutive_groups(weight_slice.inputs.length, group_size),
        table=E4M3,
        output_scales=ones,
        input_scale=input_scale,
        is_stored_in_blocks=scales.shape[1] > 1,
    )


def read_static_scale(reader: FormatReader, name: str) -> InputScale:
    if (scale := reader.tensors.read_number(name)) > 0:
        return scale
    reader.say_once(
        "uncalibrated",
        f"{name} is {scale:g}: calibration never reached it. Such modules scale their inputs dynamically.",
    )
    return "dynamic"


class Fp8Settings(BaseModel):
    quant_method: str = "fp8"
    activation_scale_ub: PositiveFloat | None = 1200.0  # fbgemm's, with the default of transformers
    activation_scheme: Literal["dynamic", "static", "none"] | None = "dynamic"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    fmt: Literal["e4m3", "float8_e4m3fn"] | None = None
    # Only GPTQModel says this. Its weight_scale_inv really is an inverse; that of every other writer multiplies.
    weight_scale_semantics: Literal["inverse"] | None = None

    @property
    def input_limit(self) -> float | None:
        """fbgemm scales a row as if no input were larger than this, and those that are saturate."""
        return self.activation_scale_ub if self.quant_method.lower() == "fbgemm_fp8" else None


class Fp8Reader(FormatReader):
    name = "fp8"

    def __init__(self, tensors: Tensors, stated: StatedSettings) -> None:
        super().__init__(tensors, stated)
        source, settings = next(iter(stated.items()))
        self._settings = parse_json(Fp8Settings, settings, source)

    def holds(self, module: str) -> bool:
        has_scale = any(f"{module}.{part}" in self.tensors for part in SCALES)
        return has_scale or self.tensors.is_stored_as(f"{module}.weight", "F8_E4M3")

    def read(self, module: str, weight_slice: WeightSlice) -> FloatWeight:
        outputs, inputs = weight_slice.shape
        name = self._scales_name(module)
        block = self._block(self.tensors.shape(name), outputs, inputs)
        scales = read_scales(self.tensors, name, outputs=outputs, inputs=inputs, block=block, dtypes=SCALE_DTYPES)
        if self._settings.weight_scale_semantics == "inverse":
            if not scales.all():
                raise self.tensors.error(name, "holds 0, which no weight can be divided by")
            scales = 1 / scales.float()
        weight = read_e4m3(
            tensors=self.tensors,
            module=module,
            weight_slice=weight_slice,
            scales=scales,
            group_size=block[1],
            input_scale=self._input_scale(module),
        )
        return replace(weight, input_limit=self._settings.input_limit)

    def metadata(self, module: str, outputs: int, inputs: int) -> WeightMetadata:
        tensors = self.tensors
        name = self._scales_name(module)
        block = self._block(tensors.shape(name), outputs, inputs)
        check_grid(tensors, name, outputs=outputs, inputs=inputs, block=block, dtypes=SCALE_DTYPES)
        tensors.checked_shape(f"{module}.weight", (outputs, inputs), [torch.float8_e4m3fn])
        dtype = torch.float32 if self._settings.weight_scale_semantics else scale_dtype(tensors, name)
        rounds_inputs = self._settings.activation_scheme in ("static", "dynamic")
        return WeightMetadata(
            inputs=inputs, dtype=dtype, coding="float", bits=8, group_size=block[1], rounds_inputs=rounds_inputs
        )

    def _scales_name(self, module: str) -> str:
        return self.tensors.first_stored(module, SCALES[::-1] if self._settings.weight_block_size else SCALES)

    def _block(self, scales: tuple[int, ...], outputs: int, inputs: int) -> Block:
        if self._settings.weight_block_size:
            return self._settings.weight_block_size
        if math.prod(scales) == 1:
            return outputs, inputs
        return (1, inputs) if len(scales) == 1 or scales[0] == outputs else DEFAULT_BLOCK

    def _input_scale(self, module: str) -> InputScale:
        if self._settings.activation_scheme == "static":
            return read_static_scale(self, self.tensors.first_stored(module, INPUT_SCALES))
        self.tensors.skip(*(f"{module}.{part}" for part in (*INPUT_SCALES, "input_scale_ub")))
        return "dynamic" if self._settings.activation_scheme == "dynamic" else None
