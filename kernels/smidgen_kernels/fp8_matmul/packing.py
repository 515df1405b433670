"""The GPU kernels' layout. The tensor cores read FP8 from shared memory as it is, so rows are only padded."""

from dataclasses import dataclass

import torch

from smidgen_kernels.fp8_matmul.reference import BLOCK, Fp8Matrix
from smidgen_kernels.packed_matmul.packing import arranged


@dataclass(frozen=True)
class PackedMatrix:
    codes: torch.Tensor  # e4m3 [outputs, inputs], padded
    scales: torch.Tensor  # float32 [blocks of inputs, or 1; outputs], padded
    outputs: int  # of the result, so half the rows when gated
    input_scale: float | None
    input_limit: float
    gate: str | None
    # Whether each block's sum is moved to float32. Hopper's tensor cores add FP8 products with about the precision of
    # bfloat16, which is not enough for float16.
    by_block: bool
    in_squares: bool = False  # it is `blocked`, and 128 outputs in a row share each scale
    before_lora: bool = False  # the next kernel needs only x, and may run beside this one

    @property
    def blocked(self) -> bool:
        return len(self.scales) > 1

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes


def sums_by_block(matrix: Fp8Matrix, dtype: torch.dtype) -> bool:
    return matrix.blocked or dtype == torch.float16


def _in_squares(scales: torch.Tensor, gate: str | None) -> bool:
    if gate and len(scales) % (2 * BLOCK):
        return False
    return torch.equal(scales, scales[::BLOCK].repeat_interleave(BLOCK, 0)[: len(scales)])


def pack(matrix: Fp8Matrix, dtype: torch.dtype, gate: str | None) -> PackedMatrix:
    weights = matrix.weights
    assert weights.output_scales is not None
    scales = (weights.scales if matrix.blocked else weights.scales[:, :1]) * weights.output_scales[:, None]
    return PackedMatrix(
        codes=arranged(weights.codes, weights.scales.shape[1] * BLOCK, gate).contiguous().view(torch.float8_e4m3fn),
        scales=arranged(scales, scales.shape[1], gate).T.contiguous(),
        outputs=len(weights.codes) // (2 if gate else 1),
        input_scale=matrix.input_scale,
        input_limit=matrix.input_limit,
        gate=gate,
        by_block=sums_by_block(matrix, dtype),
        in_squares=matrix.blocked and _in_squares(scales, gate),
    )
