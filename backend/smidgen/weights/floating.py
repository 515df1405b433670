"""A weight whose codes stand for floats: FP8, or places in a table of 16 values."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from smidgen.weights.grouped import GroupedWeight, in_groups, pack_codes

# Its two NaN codes, which no reader lets through, count as 0 so that the table equals itself.
E4M3 = tuple(torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(0).tolist())
E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
NF4_GROUP_SIZE = 64
_TINY = 1e-30  # the scale of a group of zeros


@dataclass(frozen=True)
class FloatWeight(GroupedWeight):
    """weight[n, k] = table[code[n, k]] * scales[n, groups[k]] * output_scales[n]"""

    codes: torch.Tensor
    scales: torch.Tensor
    groups: torch.Tensor
    table: tuple[float, ...]  # E4M3, or any 16 values among which is 0
    output_scales: torch.Tensor  # float32 [outputs]
    # For E4M3: the scale at which inputs are rounded to FP8 too, on a GPU that has that arithmetic.
    input_scale: float | Literal["dynamic"] | None = None
    input_limit: float | None = None  # inputs are clipped to this magnitude, on any device
    is_stored_in_blocks: bool = False  # it came with several scales for an output, though they may all be equal

    BY_GROUP = ("scales",)
    BY_OUTPUT = ("codes", "output_scales")

    @classmethod
    def to_fp8(cls, values: torch.Tensor) -> "FloatWeight":
        """A scale for each output, and dynamic ones for the inputs."""
        scales = (values.abs().amax(1, keepdim=True).float() / max(E4M3)).clamp(min=_TINY)
        codes = (values / scales).clamp_(min(E4M3), max(E4M3)).to(torch.float8_e4m3fn).view(torch.uint8)
        groups = torch.zeros(values.shape[1], dtype=torch.int64)
        return cls(
            codes=codes,
            scales=scales,
            groups=groups,
            table=E4M3,
            output_scales=scales.new_ones(len(codes)),
            input_scale="dynamic",
        )

    @classmethod
    def to_nf4(cls, values: torch.Tensor) -> "FloatWeight":
        """The nearest value of the table, with each group's largest weight at 1."""
        inputs = values.shape[1]
        grouped = in_groups(values, NF4_GROUP_SIZE)
        scales = grouped.abs().amax(2).clamp(min=_TINY)
        table = torch.tensor(NF4, device=values.device)
        codes = torch.bucketize(grouped / scales[..., None], (table[1:] + table[:-1]) / 2, out_int32=True)
        groups = torch.arange(inputs) // NF4_GROUP_SIZE
        return cls(
            codes=pack_codes(codes.byte().flatten(1)[:, :inputs], 4),
            scales=scales,
            groups=groups,
            table=NF4,
            output_scales=scales.new_ones(len(codes)),
        )

    @property
    def bits(self) -> int:
        return 4 if len(self.table) == 16 else 8

    @property
    def encoding(self) -> tuple[Any, ...]:
        return self.bits, self.table, self.input_scale, self.input_limit

    def _codes_of_zero(self, groups: torch.Tensor) -> torch.Tensor:
        return self.codes.new_full((len(self.codes), len(groups)), self.table.index(0))

    def dequantize(self) -> torch.Tensor:
        values = torch.tensor(self.table, device=self.codes.device)[self._unpacked().int()]
        return values * self.scales[:, self.groups] * self.output_scales[:, None]
