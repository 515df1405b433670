"""The GPU kernel's weight layout, and the instructions that expand it.

Weights are the left operand of the dot, so they reach the tensor cores from registers. Codes lie in tiles of 64
outputs by 64 inputs, and a strip of 64 outputs is contiguous along the inputs. An int16 holds codes that are spread
evenly over a tile's row: one thread holds those very inputs in the tensor cores' layout, so expanding them moves
nothing between threads.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from smidgen_kernels.gpu import PTX, ceil_div
from smidgen_kernels.packed_matmul.reference import QuantizedMatrix

OUTPUT_PADDING = 128  # the widest tile
INPUT_PADDING = 128  # the deepest step


@dataclass(frozen=True)
class PackedMatrix:
    codes: torch.Tensor  # int16 [outputs / 64, inputs / 64, 64, 4 * bits], padded
    # int32 [groups, outputs], padded: the scale above the addend that takes an expanded code to code - zero.
    # They share a word because Triton pipelines a load only from 32 bits a thread.
    groups: torch.Tensor
    outputs: int  # of the result, so half the rows when gated
    bits: int
    group_size: int
    gated: bool

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.groups.nbytes


@triton.constexpr_function
def expansion_offset(bits: int, bfloat16: bool) -> int:
    """Setting an exponent above a code makes it the float `code + offset`, with no conversion instruction."""
    return 1024 if not bfloat16 else 128 if bits == 4 else -128


def pack(matrix: QuantizedMatrix, dtype: torch.dtype, gated: bool) -> PackedMatrix:
    """With `gated`, the outputs are gate then up, and the kernel will give silu(gate) * up."""
    outputs = matrix.outputs // 2 if gated else matrix.outputs
    groups = ceil_div(matrix.inputs, INPUT_PADDING) * INPUT_PADDING // matrix.group_size

    def arranged(tensor: torch.Tensor, columns: int) -> torch.Tensor:
        if gated:  # 8 rows of gate, then 8 of up: each pair meets in one thread's accumulator
            halves = F.pad(tensor.unflatten(0, (2, outputs)), (0, 0, 0, -outputs % 8))
            tensor = halves.unflatten(1, (-1, 8)).transpose(0, 1).flatten(0, 2)
        return F.pad(tensor, (0, columns - tensor.shape[1], 0, -len(tensor) % OUTPUT_PADDING))

    codes = arranged(matrix.grouped_codes().flatten(1), groups * matrix.group_size)
    fields = codes.unflatten(1, (-1, 16 // matrix.bits, 4 * matrix.bits)).transpose(2, 3)
    if matrix.bits == 4:
        fields = fields[..., 0::2] | fields[..., 1::2] << 4
    words = fields.contiguous().view(torch.int16).view(len(codes) // 64, 64, -1, 4 * matrix.bits)

    addends = -(matrix.zeros.float() + expansion_offset(matrix.bits, dtype == torch.bfloat16))
    halves = [arranged(half.to(dtype), groups).T for half in (addends, matrix.scales)]
    group_words = torch.stack(halves, -1).contiguous().view(torch.int32).squeeze(-1)
    return PackedMatrix(words.transpose(1, 2).contiguous(), group_words, outputs, matrix.bits, matrix.group_size, gated)


@triton.constexpr_function
def _expansion_ptx(shift: int, bits: int, bfloat16: bool, scaled: bool) -> str:
    """Two weights ($0) from two code words ($1), addends ($2) and scales ($3). sm_80 has only fma for bfloat16."""
    fma, one = ("fma.rn.bf16x2", "0x3f803f80") if bfloat16 else ("fma.rn.f16x2", "0x3c003c00")
    lines = [f"mov.b32 one, {one}", f"shr.b32 t, $1, {shift}"]
    if bfloat16 and bits == 8:
        # bfloat16 has room for 7 bits. The eighth chooses between subtracting 256 and 128.
        lines += ["lop3.b32 u, t, 0x00800080, 0xc380c380, 0x6a", "lop3.b32 t, t, 0x007f007f, 0x43004300, 0xea"]
        lines += [f"{fma} t, t, one, u"]
    else:
        mask = "0x000f000f" if bits == 4 else "0x00ff00ff"
        lines += [f"lop3.b32 t, t, {mask}, {'0x43004300' if bfloat16 else '0x64006400'}, 0xea"]
    lines += [f"{fma} t, t, one, $2"]
    lines += ["mov.b32 u, 0x80008000", f"{fma} $0, t, $3, u"] if scaled else ["mov.b32 $0, t"]
    return "{ .reg .b32 t, u, one; " + "; ".join(lines) + "; }"


@triton.jit
def _halves(group_words: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    return group_words.to(tl.int16).to(DTYPE, bitcast=True), (group_words >> 16).to(tl.int16).to(DTYPE, bitcast=True)


@triton.jit
def scales_of(group_words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return _halves(group_words, DTYPE)[1]


@triton.jit
def _field(
    words: tl.tensor,
    group_words: tl.tensor,
    SHIFT: tl.constexpr,
    BITS: tl.constexpr,
    DTYPE: tl.constexpr,
    SCALED: tl.constexpr,
) -> tl.tensor:
    addend, scale = _halves(tl.broadcast(group_words[:, None], words)[0], DTYPE)
    if PTX:
        weights = tl.inline_asm_elementwise(
            _expansion_ptx(SHIFT, BITS, scale.dtype == tl.bfloat16, SCALED),
            "=r,r,r,r",
            [words, addend, scale],
            scale.dtype,
            True,
            2,
        )
    else:  # the same for Triton's interpreter
        codes = ((words >> SHIFT) & ((1 << BITS) - 1)).to(tl.float32)
        weights = (codes + expansion_offset(BITS, scale.dtype == tl.bfloat16) + addend.to(tl.float32)).to(DTYPE)
        if SCALED:
            weights *= scale
    return weights


@triton.jit
def side_by_side(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(a, b), (0, 2, 1)), (a.shape[0], 2 * a.shape[1]))


@triton.jit
def expand(
    words: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
    BITS: tl.constexpr,
    DTYPE: tl.constexpr,
    SCALED: tl.constexpr,
) -> tl.tensor:
    """One tile's code - zero, times the scale if SCALED. `lower` and `upper` are the group words of 32 inputs each."""
    first = _field(words, lower, 0, BITS, DTYPE, SCALED)
    second = _field(words, upper, 8, BITS, DTYPE, SCALED)
    if BITS == 4:
        first = side_by_side(first, _field(words, lower, 4, BITS, DTYPE, SCALED))
        second = side_by_side(second, _field(words, upper, 12, BITS, DTYPE, SCALED))
    return side_by_side(first, second)
