"""The instructions that turn packed codes into 16-bit floats, two at a time. packing.py describes the layout."""

import triton
import triton.language as tl

from smidgen_kernels.gpu import PTX
from smidgen_kernels.packed_matmul import codings

expansion_offset = triton.constexpr_function(codings.expansion_offset)


@triton.constexpr_function
def _table_entry(coding: str, code: int) -> int:
    return int.from_bytes(bytes.fromhex(coding)[2 * code : 2 * code + 2], "little", signed=True)


@triton.constexpr_function
def expansion_ptx(shift: int, bits: int, coding: str, bfloat16: bool, scaled: bool) -> str:
    """Two weights ($0) from two code words ($1), addends ($2) and scales ($3). sm_80 has only fma for bfloat16."""
    fma = "fma.rn.bf16x2" if bfloat16 else "fma.rn.f16x2"
    one = "0x3f803f80" if bfloat16 else "0x3c003c00"
    if coding == "int":
        lines = [f"mov.b32 v, {one}", f"shr.b32 t, $1, {shift}"]
        if bfloat16 and bits == 8:
            # bfloat16 has room for 7 bits. The eighth chooses between subtracting 256 and 128.
            lines += ["lop3.b32 u, t, 0x00800080, 0xc380c380, 0x6a", "lop3.b32 t, t, 0x007f007f, 0x43004300, 0xea"]
            lines += [f"{fma} t, t, v, u"]
        else:
            mask = "0x000f000f" if bits == 4 else "0x00ff00ff"
            lines += [f"lop3.b32 t, t, {mask}, {'0x43004300' if bfloat16 else '0x64006400'}, 0xea"]
        lines += [f"{fma} t, t, v, $2"]
    elif coding == "e4m3":
        lines = [f"shl.b32 t, $1, {8 - shift}", f"shr.b32 u, t, {4 if bfloat16 else 1}"]
        lines += [f"and.b32 u, u, {'0x07f007f0' if bfloat16 else '0x3f803f80'}", "lop3.b32 t, t, 0x80008000, u, 0xea"]
    elif bfloat16 and coding == codings.E2M1_IN_BFLOAT16:
        # One multiplication puts a code both at the sign and at the foot of the exponent. That is 2**126 too small.
        lines = [f"shr.b32 t, $1, {shift // 8 * 8}", f"and.b32 t, t, {0x000F000F << shift % 8}"]
        lines += [f"mul.lo.u32 t, t, {0x1040 >> shift % 8}", "and.b32 t, t, 0x81c081c0"]
        lines += ["mov.b32 v, 0x7e807e80", "mov.b32 u, 0x80008000", f"{fma} t, t, v, u"]
    else:
        # prmt picks four bytes out of eight. So the low and the high bytes of four weights are each looked up in both
        # halves of the table, and bit 3 chooses. The assembler merges what the fields of one word have in common.
        lines = ["prmt.b32 t, $1, $1, 0x3120", "and.b32 u, t, 0x77777777", "shr.b32 v, t, 1"]
        lines += ["lop3.b32 v, v, 0x44444444, 0x32103210, 0xea"]
        lines += [f"shr.b32 {selector}, {selector}, {shift // 8 * 16}" for selector in "uv"]
        for first, result in enumerate(("low", "high")):
            plane = bytes.fromhex(coding)[first::2]
            a, b, c, d = (hex(int.from_bytes(plane[at : at + 4], "little")) for at in range(0, 16, 4))
            lines += [
                f"prmt.b32 t, {a}, {b}, u",
                f"prmt.b32 {result}, {c}, {d}, u",
                f"prmt.b32 {result}, t, {result}, v",
            ]
        lines += [f"prmt.b32 t, low, high, {'0x7351' if shift % 8 else '0x6240'}"]
    lines += ["mov.b32 u, 0x80008000", f"{fma} $0, t, $3, u"] if scaled else ["mov.b32 $0, t"]
    return "{ .reg .b32 t, u, v, low, high; " + "; ".join(lines) + "; }"


@triton.jit
def _halves(group_words: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    return group_words.to(tl.int16).to(DTYPE, bitcast=True), (group_words >> 16).to(tl.int16).to(DTYPE, bitcast=True)


@triton.jit
def scales_of(group_words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Of words that hold one scale."""
    return _halves(group_words, DTYPE)[1]


@triton.jit
def _interpreted(codes: tl.tensor, addend: tl.tensor, BITS: tl.constexpr, CODING: tl.constexpr) -> tl.tensor:
    """What the assembly gives before scaling, for Triton's interpreter, which has float16 only."""
    if CODING == "int":
        weights = (codes.to(tl.float32) + expansion_offset(BITS, False) + addend.to(tl.float32)).to(tl.float16)
    elif CODING == "e4m3":
        weights = ((codes & 127) << 7 | codes >> 7 << 15).to(tl.int16).to(tl.float16, bitcast=True)
    else:
        entries = codes
        for code in tl.static_range(16):
            entries = tl.where(codes == code, _table_entry(CODING, code), entries)
        weights = entries.to(tl.int16).to(tl.float16, bitcast=True)
    return weights


@triton.jit
def _field(
    words: tl.tensor,
    group_words: tl.tensor,
    SHIFT: tl.constexpr,
    BITS: tl.constexpr,
    SPAN: tl.constexpr,
    CODING: tl.constexpr,
    DTYPE: tl.constexpr,
    SCALED: tl.constexpr,
) -> tl.tensor:
    """The weights that begin at input 4 * SHIFT of the tile."""
    lower, scale = _halves(tl.broadcast(group_words[:, None], words)[0], DTYPE)
    if CODING != "int" and SPAN < 128 and 4 * SHIFT % SPAN < SPAN // 2:
        scale = lower
    if PTX:
        weights = tl.inline_asm_elementwise(
            expansion_ptx(SHIFT, BITS, CODING, scale.dtype == tl.bfloat16, SCALED),
            "=r,r,r,r",
            [words, lower, scale],
            scale.dtype,
            True,
            2,
        )
    else:
        weights = _interpreted((words >> SHIFT) & ((1 << BITS) - 1), lower, BITS, CODING)
        if SCALED:
            weights *= scale
    return weights


@triton.jit
def side_by_side(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(a, b), (0, 2, 1)), (a.shape[0], 2 * a.shape[1]))


@triton.jit
def expand(
    words: tl.tensor,
    groups: tl.tuple,
    BITS: tl.constexpr,
    SPAN: tl.constexpr,
    CODING: tl.constexpr,
    DTYPE: tl.constexpr,
    SCALED: tl.constexpr,
) -> tl.tensor:
    """One tile's weights, scaled or not. `groups` has the group words for each 16 of its inputs."""
    first = _field(words, groups[0], 0, BITS, SPAN, CODING, DTYPE, SCALED)
    second = _field(words, groups[2], 8, BITS, SPAN, CODING, DTYPE, SCALED)
    if BITS == 4:
        first = side_by_side(first, _field(words, groups[1], 4, BITS, SPAN, CODING, DTYPE, SCALED))
        second = side_by_side(second, _field(words, groups[3], 12, BITS, SPAN, CODING, DTYPE, SCALED))
    return side_by_side(first, second)
