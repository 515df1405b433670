"""The form in which every kernel is handed the matrix, and what the product is."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

_VALUES_AT_ONCE = 2**27  # in float32, a whole output matrix would take gigabytes


@dataclass(frozen=True)
class QuantizedMatrix:
    """A weight is (code - zero) * scale, or else table[code] * scale * output scale."""

    codes: torch.Tensor  # uint8 [outputs, ceil(inputs * bits / 8)], low nibble first
    scales: torch.Tensor  # float [outputs, groups]
    inputs: int
    bits: int  # 4 or 8
    group_size: int  # 32, 64 or 128, or 16 at 4 bits; the last group may be short
    zeros: torch.Tensor | None = None  # uint8 [outputs, groups]
    table: tuple[float, ...] | None = None  # at 8 bits it is FP8's, e4m3
    output_scales: torch.Tensor | None = None  # float32 [outputs]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    @property
    def nbytes(self) -> int:
        return sum(
            part.nbytes for part in (self.codes, self.scales, self.zeros, self.output_scales) if part is not None
        )

    def take_out(self, outputs: slice) -> "QuantizedMatrix":
        parts = {name: getattr(self, name) for name in ("codes", "scales", "zeros", "output_scales")}
        return replace(self, **{name: part[outputs] for name, part in parts.items() if part is not None})

    def grouped_codes(self) -> torch.Tensor:
        """One code to a byte, as [outputs, groups, group_size]."""
        codes = self.codes if self.bits == 8 else torch.stack((self.codes & 15, self.codes >> 4), -1).flatten(1)
        padding = self.scales.shape[1] * self.group_size - codes.shape[1]
        return F.pad(codes, (0, padding)).unflatten(1, (-1, self.group_size))

    def dequantize(self) -> torch.Tensor:
        codes = self.grouped_codes()
        values = torch.tensor(self.table, device=codes.device)[codes.int()] if self.table else codes.float()
        if self.zeros is not None:
            values -= self.zeros[..., None]
        if self.output_scales is not None:
            values *= self.output_scales[:, None, None]
        return values.mul_(self.scales[..., None]).flatten(1)[:, : self.inputs]


def packed_matmul(x: torch.Tensor, matrix: QuantizedMatrix) -> torch.Tensor:
    outputs, inputs = matrix.shape
    step = _VALUES_AT_ONCE // inputs
    parts = (matrix.take_out(slice(first, first + step)) for first in range(0, outputs, step))
    return torch.cat([F.linear(x, part.dequantize().to(x.dtype)) for part in parts], -1)
