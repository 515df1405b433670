"""The form in which every kernel is handed the matrix, and what the product is."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class IntMatrix:
    codes: torch.Tensor  # uint8 [outputs, ceil(inputs * bits / 8)], low nibble first
    scales: torch.Tensor  # float [outputs, groups]
    zeros: torch.Tensor  # uint8 [outputs, groups]
    inputs: int
    bits: int  # 4 or 8
    group_size: int  # 32, 64 or 128; the last group may be short

    @property
    def outputs(self) -> int:
        return len(self.codes)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes + self.zeros.nbytes

    def grouped_codes(self) -> torch.Tensor:
        """One code to a byte, as [outputs, groups, group_size]."""
        codes = self.codes if self.bits == 8 else torch.stack((self.codes & 15, self.codes >> 4), -1).flatten(1)
        padding = self.scales.shape[1] * self.group_size - codes.shape[1]
        return F.pad(codes, (0, padding)).unflatten(1, (-1, self.group_size))


def int_matmul(x: torch.Tensor, matrix: IntMatrix) -> torch.Tensor:
    weight = matrix.grouped_codes().float().sub_(matrix.zeros[..., None]).mul_(matrix.scales[..., None])
    return F.linear(x, weight.flatten(1)[:, : matrix.inputs].to(x.dtype))
