"""AWQ, in AutoAWQ's gemm and gemv layouts."""

from collections import ChainMap
from typing import Any, Literal

import torch
from pydantic import AliasChoices, BaseModel, Field, field_validator

from smidgen.checkpoint.formats.bit_fields import canonical_codes, unpack_fields, words_for
from smidgen.checkpoint.formats.format_reader import FormatReader, StatedSettings
from smidgen.checkpoint.formats.groups import find_group_size, likely_group_size
from smidgen.checkpoint.json_fields import parse_json
from smidgen.checkpoint.slices import WeightSlice
from smidgen.checkpoint.tensors import FLOATS, Tensors
from smidgen.weights import IntWeight, WeightMetadata, consecutive_groups, pack_codes

BITS = 4
GEMM_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the outputs in a word, from its lowest field
AFTER_ACTIVATION = ("c_proj", "dense_4h_to_h")  # the second layer of an MLP that has no gate


class AwqSettings(BaseModel):
    bits: int | None = Field(None, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int | None = Field(None, validation_alias=AliasChoices("group_size", "q_group_size"))
    # exllama and ipex name kernels of transformers that run the gemm layout.
    version: Literal["gemm", "gemv", "exllama", "ipex"] | None = Field(
        None, validation_alias=AliasChoices("version", "checkpoint_format", "format")
    )
    backend: str | None = None

    @field_validator("version", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @field_validator("backend")
    @classmethod
    def _refuse_llm_awq(cls, value: str | None) -> str | None:
        if value == "llm-awq":
            raise ValueError("its layout is not served; gemm and gemv are")
        return value


def _by_output(words: torch.Tensor, outputs: int) -> torch.Tensor:
    """The fields of gemm words, as uint8 [outputs, rows of words]."""
    columns = words.T.contiguous()  # an eighth of the elements that there will be
    fields = [(columns >> BITS * GEMM_ORDER.index(output)).byte() & 15 for output in range(8)]
    return torch.stack(fields, 1).flatten(0, 1)[:outputs]


class AwqReader(FormatReader):
    name = "awq"

    def __init__(self, tensors: Tensors, stated: StatedSettings) -> None:
        super().__init__(tensors, stated)
        self._by_file = {source: parse_json(AwqSettings, each, source) for source, each in stated.items()}
        given = (each.model_dump(exclude_none=True) for each in self._by_file.values())
        self._settings = AwqSettings(**ChainMap(*given))

    def holds(self, module: str) -> bool:
        return f"{module}.qweight" in self.tensors or f"{module}.qzeros" in self.tensors

    def read(self, module: str, weight_slice: WeightSlice) -> IntWeight:
        inputs = weight_slice.inputs.length
        read = self._read_gemv if self._settings.version == "gemv" else self._read_gemm
        codes, scales, zeros, size = read(module, weight_slice)
        for source, settings in self._by_file.items():
            if settings.bits not in (None, BITS):
                self.warn_of_setting(source, "bits", stated=settings.bits, found=BITS, module=module)
            stated = settings.group_size
            if stated and min(inputs if stated == -1 else stated, inputs) != size:
                self.warn_of_setting(source, "group_size", stated=stated, found=size, module=module)
        return IntWeight(codes=codes, scales=scales, zeros=zeros, groups=consecutive_groups(inputs, size), bits=BITS)

    def metadata(self, module: str, outputs: int, inputs: int) -> WeightMetadata:
        tensors = self.tensors
        scales = f"{module}.scales"
        stated = self._settings.group_size
        if self._settings.version == "gemv":
            tensors.checked_shape(f"{module}.qweight", (outputs, words_for(inputs, BITS)), [torch.int32])
            count = tensors.checked_shape(scales, (outputs, None), FLOATS)[1]  # with its padding
            count = min(count, max(-(-inputs // stated), 1)) if stated else count
        else:
            tensors.checked_shape(f"{module}.qweight", (inputs, words_for(outputs, BITS)), [torch.int32])
            count = tensors.checked_shape(scales, (None, outputs), FLOATS)[0]
        return WeightMetadata(
            inputs=inputs,
            dtype=tensors.dtype(scales),
            coding="int",
            bits=BITS,
            group_size=likely_group_size(inputs, count, stated),
        )

    def _read_gemm(
        self, module: str, weight_slice: WeightSlice
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
        tensors = self.tensors
        outputs, inputs = weight_slice.shape
        width = words_for(outputs, BITS)
        cut = (weight_slice.inputs.slices(), weight_slice.outputs.slices(BITS, 32))
        words = tensors.read(f"{module}.qweight", (inputs, width), [torch.int32], cut)
        scales = tensors.read(f"{module}.scales", (None, outputs))
        zeros = tensors.read(f"{module}.qzeros", (len(scales), width), [torch.int32])
        size = find_group_size(
            tensors, name=f"{module}.scales", inputs=inputs, count=len(scales), stated=[self._settings.group_size]
        )
        codes = pack_codes(_by_output(words, weight_slice.outputs.count), BITS)
        return codes, scales.T.contiguous(), _by_output(zeros, outputs), size

    def _read_gemv(
        self, module: str, weight_slice: WeightSlice
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
        """Outputs come first and fields are in order. Scales of 0 pad the groups to a whole number of words."""
        tensors = self.tensors
        outputs, inputs = weight_slice.shape
        words = tensors.read(
            f"{module}.qweight", (outputs, words_for(inputs, BITS)), [torch.int32], weight_slice.cut(BITS, 32)
        )
        scales = tensors.read(f"{module}.scales", (outputs, None))
        zeros = tensors.read(f"{module}.qzeros", (outputs, words_for(scales.shape[1], BITS)), [torch.int32])
        count = max(int(scales.any(0).sum()), 1)
        size = find_group_size(
            tensors, name=f"{module}.scales", inputs=inputs, count=count, stated=[self._settings.group_size]
        )
        zeros = unpack_fields(zeros, BITS, count).contiguous()
        return canonical_codes(words, BITS, weight_slice.inputs.count), scales[:, :count].contiguous(), zeros, size

    def input_scales(self, module: str, inputs: int) -> torch.Tensor | None:
        """With no gate to fold them into, AutoAWQ stores a divisor for each output of the activation function."""
        parent, _, layer = module.rpartition(".")
        name = f"{parent}.act.scales"
        if layer not in AFTER_ACTIVATION or name not in self.tensors:
            return None
        divisors = self.tensors.read(name, (inputs,))
        if not divisors.all():
            raise self.tensors.error(name, "holds 0, which no activation can be divided by")
        return None if (divisors == 1).all() else 1 / divisors.float()
