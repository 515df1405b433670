"""compressed-tensors. A module's config group gives its encoding, and its tensors must have the shapes that follow."""

import logging

import torch

from smidgen.checkpoint.formats.bit_fields import canonical_bits, canonical_codes, unpack_fields, unsigned, words_for
from smidgen.checkpoint.formats.compressed_tensors_settings import (
    CompressedTensorsSettings,
    ConfigGroup,
    WeightRounding,
)
from smidgen.checkpoint.formats.format_reader import FormatReader, StatedSettings
from smidgen.checkpoint.formats.fp8 import InputScale, read_e4m3, read_static_scale
from smidgen.checkpoint.formats.groups import (
    Block,
    check_grid,
    check_groups,
    read_grid,
    read_scales,
    scale_dtype,
)
from smidgen.checkpoint.json_fields import parse_json
from smidgen.checkpoint.slices import WeightSlice
from smidgen.checkpoint.tensors import FLOATS, INDICES, Tensors
from smidgen.weights import E2M1, FloatWeight, IntWeight, Weight, WeightMetadata, consecutive_groups, pack_codes

ACTIVATION_PARTS = ("input_scale", "input_global_scale", "input_zero_point", "output_scale", "output_zero_point")


def _scale_dtypes(rounding: WeightRounding) -> tuple[torch.dtype, ...]:
    if rounding.type == "int":
        return FLOATS
    return (torch.uint8,) if rounding.has_exponent_scales else (*FLOATS, torch.float8_e4m3fn)


class CompressedTensorsReader(FormatReader):
    name = "compressed-tensors"
    group_index = "weight_g_idx"

    def __init__(self, tensors: Tensors, stated: StatedSettings) -> None:
        super().__init__(tensors, stated)
        source, settings = next(iter(stated.items()))
        nested = settings.get("quantization_config")
        if isinstance(nested, dict):  # SparseML
            settings = settings | nested
        self._settings = parse_json(CompressedTensorsSettings, settings, source)

    @property
    def names(self) -> list[str]:
        has_fp8 = any(group.weights and group.weights.is_fp8 for group in self._settings.weight_groups)
        return [self.name, "fp8"] if has_fp8 else [self.name]

    @property
    def quantizes_weights(self) -> bool:
        return bool(self._settings.weight_groups)  # it may describe only the KV cache

    def holds(self, module: str) -> bool:
        has_part = f"{module}.weight_packed" in self.tensors or f"{module}.weight_scale" in self.tensors
        return has_part or self.tensors.is_stored_as(f"{module}.weight", "I8", "F8_E4M3")

    def _group_of(self, module: str) -> tuple[ConfigGroup, WeightRounding]:
        group = self._settings.group_of(module)
        rounding = group.weights if group else None
        if not group or not rounding:
            raise self.tensors.error(f"{module}.weight_scale", "belongs to a module that no config group quantizes")
        if self.tensors.is_stored_as(f"{module}.weight", "F16", "BF16", "F32"):
            raise self.tensors.error(
                f"{module}.weight",
                "has scales but was not rounded with them: save the model again with save_compressed=True",
            )
        return group, rounding

    def metadata(self, module: str, outputs: int, inputs: int) -> WeightMetadata:
        tensors = self.tensors
        scales = f"{module}.weight_scale"
        group, rounding = self._group_of(module)
        block = rounding.block(outputs, inputs)
        bits = rounding.num_bits
        check_grid(tensors, name=scales, outputs=outputs, inputs=inputs, block=block, dtypes=_scale_dtypes(rounding))
        if rounding.is_fp8 or (rounding.type == "int" and f"{module}.weight" in tensors):
            part = "weight"
            width = inputs
            dtype = torch.float8_e4m3fn if rounding.is_fp8 else torch.int8
        elif rounding.type == "int":
            part = "weight_packed"
            width = words_for(inputs, bits)
            dtype = torch.int32
        else:
            part = "weight_packed"
            width = -(-inputs // 2)
            dtype = torch.uint8
        tensors.checked_shape(f"{module}.{part}", (outputs, width), [dtype])
        return WeightMetadata(
            inputs=inputs,
            dtype=scale_dtype(tensors, scales),
            coding=rounding.type,
            bits=canonical_bits(bits),
            group_size=block[1],
            is_shuffled=rounding.type == "int" and rounding.shuffles_groups,
            rounds_inputs=group.rounds_inputs,
        )

    def read(self, module: str, weight_slice: WeightSlice) -> Weight:
        outputs, inputs = weight_slice.shape
        group, rounding = self._group_of(module)
        block = rounding.block(outputs, inputs)
        input_scale = self._input_scale(module, group)
        if rounding.type == "int":
            return self._read_integers(module, weight_slice, rounding, block)
        scales = self._float_scales(module, outputs, inputs, rounding)
        if rounding.is_fp8:
            return read_e4m3(
                tensors=self.tensors,
                module=module,
                weight_slice=weight_slice,
                scales=scales,
                group_size=block[1],
                input_scale=input_scale,
            )
        codes = self.tensors.read(
            f"{module}.weight_packed", (outputs, -(-inputs // 2)), [torch.uint8], weight_slice.cut(4, 8)
        )
        divisor = self._global_scale(module) if rounding.strategy == "tensor_group" else 1
        output_scales = torch.full((outputs,), 1 / divisor, device=codes.device)
        return FloatWeight(
            codes=codes,
            scales=scales,
            groups=consecutive_groups(inputs, block[1]),
            table=E2M1,
            output_scales=output_scales,
        )

    def _input_scale(self, module: str, group: ConfigGroup) -> InputScale:
        weights = group.weights
        activations = group.input_activations
        self.tensors.skip(*(f"{module}.{part}" for part in ACTIVATION_PARTS))
        if not (weights and activations):
            return None
        if group.rounds_inputs:
            return "dynamic" if activations.dynamic else read_static_scale(self, f"{module}.input_scale")
        scheme = f"{weights.type}{weights.num_bits} weights with {activations.type}{activations.num_bits} activations"
        self.say_once(scheme, f"Running {scheme} weight-only: the activations stay unquantized.", logging.INFO)
        return None

    def _float_scales(self, module: str, outputs: int, inputs: int, rounding: WeightRounding) -> torch.Tensor:
        tensors = self.tensors
        name = f"{module}.weight_scale"
        zeros = f"{module}.weight_zero_point"
        if zeros in tensors and tensors.read_bytes(zeros).any():
            raise tensors.error(zeros, "is not 0, and float weights with zero points are not served")
        block = rounding.block(outputs, inputs)
        return read_scales(tensors, name, outputs=outputs, inputs=inputs, block=block, dtypes=_scale_dtypes(rounding))

    def _global_scale(self, module: str) -> float:
        name = f"{module}.weight_global_scale"
        if (scale := self.tensors.read_number(name)) <= 0:
            raise self.tensors.error(name, f"is {scale:g}; it divides the weights, and must be above 0")
        return scale

    def _read_integers(self, module: str, weight_slice: WeightSlice, rounding: WeightRounding, block: Block) -> Weight:
        outputs, inputs = weight_slice.shape
        tensors = self.tensors
        bits = rounding.num_bits
        shape = f"{module}.weight_shape"
        if shape in tensors:
            stored = tensors.read_on_cpu(shape, (2,), INDICES).tolist()
            if stored != [outputs, inputs]:
                raise tensors.error(shape, f"is {stored}; expected {[outputs, inputs]} from config.json")
        if f"{module}.weight" in tensors:
            values = tensors.read(f"{module}.weight", (outputs, inputs), [torch.int8], weight_slice.cut())
            codes = pack_codes(self._unsigned(f"{module}.weight", values, bits), canonical_bits(bits))
        else:
            name = f"{module}.weight_packed"
            width = words_for(inputs, bits)
            words = tensors.read(name, (outputs, width), [torch.int32], weight_slice.cut(bits, 32))
            codes = canonical_codes(words, bits, weight_slice.inputs.count)
        scales = read_grid(
            tensors,
            name=f"{module}.weight_scale",
            outputs=outputs,
            inputs=inputs,
            block=block,
            dtypes=_scale_dtypes(rounding),
        )
        name = f"{module}.weight_zero_point"
        if rounding.symmetric and name not in tensors:
            zeros = torch.full_like(scales, 2 ** (bits - 1), dtype=torch.uint8)
        elif tensors.is_stored_as(name, "I32"):
            words = tensors.read(name, (words_for(outputs, bits), scales.shape[1]), [torch.int32])
            zeros = unpack_fields(words.T, bits, outputs).T.contiguous()
        else:
            signed = read_grid(tensors, name, outputs=outputs, inputs=inputs, block=block, dtypes=[torch.int8])
            zeros = self._unsigned(name, signed, bits)
        groups = self._groups(module, inputs, rounding=rounding, size=block[1], count=scales.shape[1])
        return IntWeight(codes=codes, scales=scales, zeros=zeros, groups=groups, bits=canonical_bits(bits))

    def _unsigned(self, name: str, values: torch.Tensor, bits: int) -> torch.Tensor:
        codes = unsigned(values, bits)
        if bits < 8 and codes.max() >= 2**bits:
            raise self.tensors.error(name, f"holds values that need more than the {bits} bits of its config group")
        return codes

    def _groups(self, module: str, inputs: int, rounding: WeightRounding, size: int, count: int) -> torch.Tensor:
        name = f"{module}.weight_g_idx"
        if name in self.tensors or (rounding.shuffles_groups and count > 1):
            groups = self.tensors.read_on_cpu(name, (inputs,), INDICES)
            if (groups != -1).any():  # -1 throughout: the writer never put the inputs in another order
                return check_groups(self.tensors, name, groups, count)
        return consecutive_groups(inputs, size)
