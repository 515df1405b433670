"""NVIDIA's ModelOpt. The type of a module's `weight` gives its encoding, and the shape of its scales the blocks."""

import logging
import math
from typing import NamedTuple

import torch

from smidgen.checkpoint.formats.bit_fields import unsigned
from smidgen.checkpoint.formats.format_reader import FormatReader, StatedSettings
from smidgen.checkpoint.formats.fp8 import DEFAULT_BLOCK, SCALES, InputScale, read_static_scale
from smidgen.checkpoint.formats.groups import (
    Block,
    check_grid,
    find_group_size,
    read_scales,
    scale_dtype,
)
from smidgen.checkpoint.formats.modelopt_settings import ModelOptSettings
from smidgen.checkpoint.slices import WeightSlice
from smidgen.checkpoint.tensors import FLOATS, Tensors
from smidgen.weights import E2M1, E4M3, FloatWeight, IntWeight, Weight, WeightMetadata, consecutive_groups

_FP4 = torch.uint8  # two E2M1 codes to a byte
_FP8 = torch.float8_e4m3fn
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_SCALE_DTYPES = {_FP4: (_FP8, *_EXPONENTS), _FP8: (*FLOATS, *_EXPONENTS), torch.int8: FLOATS}  # by the weight's
_DYNAMIC_FP8 = ("FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB")
_FP8_WITH_FLOAT_SCALES = ("FP8", "FP8_PB_WO", "W8A16_FP8", *_DYNAMIC_FP8)
_RUN_WEIGHT_ONLY = ("NVFP4", "W4A8_NVFP4_FP8", "MXFP4", "W4A8_MXFP4_FP8", "MXFP8")


class _Layout(NamedTuple):
    dtype: torch.dtype  # of the tensor `weight`
    shape: tuple[int, int]
    bits: int
    scales: str  # the tensor's name
    block: Block
    has_global_scale: bool  # NVFP4's weight_scale_2


class ModelOptReader(FormatReader):
    name = "modelopt"

    def __init__(self, tensors: Tensors, stated: StatedSettings) -> None:
        super().__init__(tensors, stated)
        self._settings = ModelOptSettings.merge(stated)

    @property
    def names(self) -> list[str]:
        has_fp8 = self._settings.algorithms.intersection(_FP8_WITH_FLOAT_SCALES)
        return [self.name, "fp8"] if has_fp8 else [self.name]

    @property
    def quantizes_weights(self) -> bool:
        return bool(self._settings.algorithms)  # it may describe only the KV cache

    def holds(self, module: str) -> bool:
        has_scale = any(f"{module}.{part}" in self.tensors for part in SCALES)
        return has_scale or self.tensors.is_stored_as(f"{module}.weight", "U8", "I8", "F8_E4M3")

    def metadata(self, module: str, outputs: int, inputs: int) -> WeightMetadata:
        layout = self._layout(module, outputs, inputs)
        return WeightMetadata(
            inputs=inputs,
            dtype=scale_dtype(self.tensors, layout.scales),
            coding="int" if layout.dtype == torch.int8 else "float",
            bits=layout.bits,
            group_size=layout.block[1],
            rounds_inputs=self._rounds_inputs(module, layout),
        )

    def read(self, module: str, weight_slice: WeightSlice) -> Weight:
        outputs, inputs = weight_slice.shape
        layout = self._layout(module, outputs, inputs)
        values = self.tensors.read(f"{module}.weight", layout.shape, [layout.dtype], weight_slice.cut(layout.bits, 8))
        scales = read_scales(
            self.tensors,
            layout.scales,
            outputs=outputs,
            inputs=inputs,
            block=layout.block,
            dtypes=_SCALE_DTYPES[layout.dtype],
        )
        groups = consecutive_groups(inputs, layout.block[1])
        input_scale = self._input_scale(module, layout)
        if layout.dtype == torch.int8:
            zeros = torch.full_like(scales, 128, dtype=torch.uint8)
            return IntWeight(codes=unsigned(values, 8), scales=scales, zeros=zeros, groups=groups, bits=8)
        # A scale for each output, so that modules whose global scales differ still fuse.
        global_scale = self.tensors.read_number(f"{module}.weight_scale_2") if layout.has_global_scale else 1.0
        return FloatWeight(
            codes=values.view(torch.uint8),
            scales=scales,
            groups=groups,
            table=E2M1 if layout.dtype == _FP4 else E4M3,
            output_scales=torch.full((outputs,), global_scale, device=values.device),
            input_scale=input_scale,
        )

    def _layout(self, module: str, outputs: int, inputs: int) -> _Layout:
        """From the headers, which it checks."""
        tensors = self.tensors
        weight = f"{module}.weight"
        dtype = tensors.dtype(weight)
        bits = 4 if dtype == _FP4 else 8
        shape = (outputs, -(-inputs * bits // 8))
        tensors.checked_shape(weight, shape, _SCALE_DTYPES.keys())
        scales = tensors.first_stored(module, SCALES)
        block = self._block(module, scales, outputs=outputs, inputs=inputs)
        check_grid(tensors, scales, outputs=outputs, inputs=inputs, block=block, dtypes=_SCALE_DTYPES[dtype])
        has_global_scale = tensors.dtype(scales) == _FP8
        return _Layout(
            dtype=dtype, shape=shape, bits=bits, scales=scales, block=block, has_global_scale=has_global_scale
        )

    def _block(self, module: str, scales: str, *, outputs: int, inputs: int) -> Block:
        shape = self.tensors.shape(scales)
        count = math.prod(shape)
        stated = self._settings.scheme_of(module).group_size
        if count <= 1:
            return outputs, inputs
        if shape[0] == outputs:
            return 1, find_group_size(self.tensors, scales, inputs=inputs, count=count // outputs, stated=[stated])
        return (stated, stated) if stated else DEFAULT_BLOCK

    def _rounds_inputs(self, module: str, layout: _Layout) -> bool:
        """To FP8. Other roundings of activations are left out."""
        algorithm = self._settings.scheme_of(module).quant_algo
        if layout.dtype != _FP8 or self.tensors.dtype(layout.scales) in _EXPONENTS or algorithm == "W8A16_FP8":
            return False
        return f"{module}.input_scale" in self.tensors or algorithm in _DYNAMIC_FP8

    def _input_scale(self, module: str, layout: _Layout) -> InputScale:
        name = f"{module}.input_scale"
        if self._rounds_inputs(module, layout):
            return read_static_scale(self, name) if name in self.tensors else "dynamic"
        self.tensors.skip(name)
        algorithm = self._settings.scheme_of(module).quant_algo
        if algorithm and algorithm in _RUN_WEIGHT_ONLY:
            self.say_once(
                algorithm, f"Running {algorithm} weight-only: the activations stay unquantized.", logging.INFO
            )
        return None
