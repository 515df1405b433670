"""The layout of stacked FP8 experts.

A matrix's outputs are cut into two halves, which are gate and up if it has both. A *pair* is a block of 128 outputs
from each half, so a gated pair gives a whole block of the next matrix's inputs. A *step* is a block of 128 inputs.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from smidgen_kernels.fp8_matmul.reference import BLOCK
from smidgen_kernels.packed_matmul.reference import QuantizedMatrix


@dataclass(frozen=True)
class Fp8Stack:
    """A weight is its code, times the scale of its block, times that of its output."""

    codes: torch.Tensor  # e4m3 [experts, pairs, steps, 2, BLOCK outputs, BLOCK inputs], padded
    scales: torch.Tensor  # float32 [experts, pairs, steps, 2]
    output_scales: torch.Tensor  # float32 [experts, pairs, 2, BLOCK]
    by_output: bool  # otherwise those are all 1, and need not be read
    half: int  # the outputs in the first half
    outputs: int  # in both
    gate: str | None  # the kernel gives this function of the first half, times the second

    @property
    def width(self) -> int:
        """Of the result."""
        return self.half if self.gate else self.outputs

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes + self.output_scales.nbytes


class Packer:
    """Takes the experts one at a time. Their scales are examined together, so that `put` need not wait for the GPU."""

    def __init__(self, like: QuantizedMatrix, count: int, gate: str | None) -> None:
        self._gate = gate
        self._outputs = len(like.codes)
        self._pairs = -(-self._outputs // (2 * BLOCK))
        self._half = self._outputs // 2 if gate else min(self._pairs * BLOCK, self._outputs)
        self._steps = like.scales.shape[1]
        self._codes = like.codes.new_empty(count, self._pairs, self._steps, 2, BLOCK, BLOCK)
        self._scales = like.codes.new_zeros(count, self._outputs, self._steps, dtype=torch.float32)

    def put(self, index: int, matrix: QuantizedMatrix) -> None:
        assert (matrix.bits, matrix.group_size) == (8, BLOCK)
        assert matrix.output_scales is not None
        codes = self._in_pairs(matrix.grouped_codes())
        self._codes[index] = codes.permute(1, 3, 0, 2, 4)
        torch.mul(matrix.scales, matrix.output_scales[:, None], out=self._scales[index])

    def stack(self) -> Fp8Stack | None:
        """None unless each block has one scale, or each output has."""
        scales = self._in_pairs(self._scales.transpose(0, 1)).permute(3, 1, 4, 0, 2)
        is_output = self._in_pairs(scales.new_ones(self._outputs, 1, 1)).permute(3, 1, 4, 0, 2) > 0
        of_blocks = scales[..., :1]
        of_outputs = scales[:, :, :1]
        by_output = bool(((scales != of_blocks) & is_output).any())
        if by_output and bool((scales != of_outputs).any()):
            return None
        return Fp8Stack(
            codes=self._codes.view(torch.float8_e4m3fn),
            scales=(torch.ones_like(of_blocks) if by_output else of_blocks).squeeze(4).contiguous(),
            output_scales=(of_outputs if by_output else torch.ones_like(of_outputs)).squeeze(2).contiguous(),
            by_output=by_output,
            half=self._half,
            outputs=self._outputs,
            gate=self._gate,
        )

    def _in_pairs(self, by_output: torch.Tensor) -> torch.Tensor:
        """From [outputs, a, b] to [2, pairs, BLOCK, a, b], padded with zeros."""
        room = self._pairs * BLOCK
        if self._outputs != 2 * room:
            halves = (by_output[: self._half], by_output[self._half :])
            by_output = torch.cat([F.pad(half, (0, 0, 0, 0, 0, room - len(half))) for half in halves])
        return by_output.unflatten(0, (2, self._pairs, BLOCK))
