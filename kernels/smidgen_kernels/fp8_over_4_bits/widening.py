"""What the GPU kernels need beside the packed matrix, and how its group words take them to FP8.

FP8 products are summed over all inputs at once, so an output can have only one scale. A group's own scale is therefore
multiplied into its weights, in float16, and they are then rounded.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from smidgen_kernels.fp8_matmul.reference import SMALLEST_SCALE
from smidgen_kernels.fp8_over_4_bits.reference import widened_scales
from smidgen_kernels.packed_matmul.expansion import expansion_offset, table_coding
from smidgen_kernels.packed_matmul.packing import PackedMatrix, arranged
from smidgen_kernels.packed_matmul.reference import QuantizedMatrix


@dataclass(frozen=True)
class NarrowMatrix:
    packed: PackedMatrix  # shared with the exact kernels
    scales: torch.Tensor  # float32 [outputs], padded: those of the widened matrix
    coding: str  # as in `packed`, but a table is in float16
    outputs: int
    gate: str | None
    before_lora: bool = False  # it changes nothing here: these kernels let no other start before they end

    @property
    def nbytes(self) -> int:
        """Beside those of `packed`."""
        return self.scales.nbytes


def narrow_matrix(matrix: QuantizedMatrix, packed: PackedMatrix, dtype: torch.dtype) -> NarrowMatrix:
    scales = arranged(widened_scales(matrix, dtype)[:, None], 1, packed.gate).clamp(min=SMALLEST_SCALE)
    coding = table_coding(torch.tensor(matrix.table, dtype=dtype).tolist(), torch.float16) if matrix.table else "int"
    return NarrowMatrix(packed, scales.flatten(), coding, packed.outputs, packed.gate)


@triton.jit
def reciprocal(scales: tl.tensor) -> tl.tensor:
    """Rounded as torch's is: one step of FP8 is far more than any tolerance."""
    return tl.inline_asm_elementwise("rcp.rn.f32 $0, $1;", "=f,f", [scales], tl.float32, True, 1)


@triton.jit
def rescaled(group_words: tl.tensor, reciprocals: tl.tensor, CODING: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Group words in float16, with which `expand` gives the weights over their output's scale."""
    lower = group_words.to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
    upper = (group_words >> 16).to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32) * reciprocals
    if CODING == "int":
        lower += expansion_offset(4, tl.bfloat16 == DTYPE) - expansion_offset(4, False)
    else:
        lower *= reciprocals
    return tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $1, $2;", "=r,f,f", [upper, lower], tl.int32, True, 1)
