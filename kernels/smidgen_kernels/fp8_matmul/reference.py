"""The torch reference of the FP8 matmul."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from smidgen_kernels.packed_matmul.reference import QuantizedMatrix

LARGEST = 448.0  # of e4m3
SMALLEST_SCALE = 1e-30  # for a row of zeros
BLOCK = 128  # inputs


@dataclass(frozen=True)
class Fp8Matrix:
    weights: QuantizedMatrix  # e4m3, in groups of BLOCK
    input_scale: float | None  # None: from the largest input of each row, or of each of its blocks if `blocked`
    blocked: bool  # the weights have a scale for each block of inputs
    input_limit: float = math.inf  # a row is scaled as if no input were larger, and those that are saturate

    @property
    def nbytes(self) -> int:
        return self.weights.nbytes


def fp8_matmul(x: torch.Tensor, matrix: Fp8Matrix) -> torch.Tensor:
    inputs = x.shape[1]
    blocks = F.pad(x.float(), (0, -inputs % BLOCK)).unflatten(1, (-1, BLOCK))
    if matrix.input_scale is None:
        largest = blocks.abs().amax(2 if matrix.blocked else (1, 2), keepdim=True).clamp(max=matrix.input_limit)
        scales = (largest * (1 / LARGEST)).clamp(min=SMALLEST_SCALE)
    else:
        scales = blocks.new_tensor(matrix.input_scale)
    rounded = (blocks * scales.reciprocal()).clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn).float() * scales
    return F.linear(rounded.flatten(1)[:, :inputs], matrix.weights.dequantize()).to(x.dtype)
