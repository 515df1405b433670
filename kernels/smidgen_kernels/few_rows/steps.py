"""A warp's share of a tile, a step at a time: 16 outputs by 128 inputs, loaded straight into the tensor cores' layout.

Tensors are [warps, 2 runs, 8 outputs, 4 lanes, 8 words of 16 bits], so a thread loads 16 bytes of each of two outputs.
The order of a step's inputs is free, if x has the same. So the weights stay where they were loaded, and x is permuted.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from smidgen_kernels.packed_matmul.expansion import expansion_ptx


@gluon.constexpr_function
def tile_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1, 1, 1, 8], [1, 1, 8, 4, 1], [warps, 1, 1, 1, 1], [4, 3, 2, 1, 0])


@gluon.constexpr_function
def _only(axis: int, warps: int) -> gl.SliceLayout:
    layout = tile_layout(warps)
    for other in (4, 3, 2, 1, 0):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def along(AXIS: gl.constexpr, SIZE: gl.constexpr) -> gl.tensor:
    """The indexes of one axis."""
    index = gl.arange(0, SIZE, _only(AXIS, gl.num_warps()))
    for other in gl.static_range(5):
        if other != AXIS:
            index = gl.expand_dims(index, other)
    return index


@gluon.jit
def load_live(pointers: gl.tensor, live: gl.tensor) -> gl.tensor:
    """Of weights, which are read once and should not push anything else out of the L2 cache. `live` may be None."""
    if live is None:
        values = gl.load(pointers, eviction_policy="evict_first")
    else:
        values = gl.load(pointers, live, 0, eviction_policy="evict_first")
    return values


@gluon.jit
def load_words(
    CODES: gl.tensor,
    n: gl.tensor,
    step: gl.tensor,
    live: gl.tensor,
    KIND: gl.constexpr,
    BITS: gl.constexpr,
    INPUTS: gl.constexpr,
) -> gl.tuple:
    """A step's pieces of 64 bytes for each output. `n` is the place of each output in its matrix."""
    STEPS: gl.constexpr = (INPUTS + 127) // 128
    ROW: gl.constexpr = 4 * BITS if KIND == "packed" else 8 * BITS  # words that lie side by side
    word = 8 * along(3, 4)
    if KIND == "packed":
        at = ((n // 64 * STEPS + step) * 2 + word // ROW) * (64 * ROW) + n % 64 * ROW + word % ROW
    elif KIND == "fp8_stack":
        at = ((n // 256 * STEPS + step) * 256 + n % 256) * ROW + word
    elif KIND == "fp8":
        at = (n * STEPS + step) * ROW + word
    else:
        at = n * INPUTS + step * ROW + word
    first = CODES + (gl.multiple_of(at, [8, 8, 8, 8, 8]) + along(4, 8))
    pieces = ()  # type: tuple[gl.tensor, ...]
    for piece in gl.static_range(BITS // 4):
        if KIND == "rows" and INPUTS % 128:
            live = step * ROW + 32 * piece + word < INPUTS
        pieces += (load_live(first + (32 * piece // ROW * 64 * ROW + 32 * piece % ROW), live),)
    return pieces


@gluon.jit
def load_groups(
    GROUPS: gl.tensor,
    n: gl.tensor,
    step: gl.tensor,
    live: gl.tensor,
    padded_outputs: gl.tensor,
    BITS: gl.constexpr,
    SPAN: gl.constexpr,
) -> gl.tuple:
    """The group words for each of a packed step's four operands."""
    SPACING: gl.constexpr = 4 * BITS  # from one operand's inputs to the next one's
    first = step * 128
    if BITS == 4 and SPAN < 128:  # its lanes reach into both of the step's stored tiles
        first = first + along(3, 4) // 2 * 64
    groups = ()  # type: tuple[gl.tensor, ...]
    for operand in gl.static_range(4):
        if operand * SPACING % SPAN == 0:
            words = load_live(GROUPS + (first + operand * SPACING) // SPAN * padded_outputs + n, live)
        groups += (words,)
    return groups


@gluon.jit
def half_of(group_words: gl.tensor, UPPER: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    return (group_words >> 16 * UPPER).to(gl.int16).to(DTYPE, bitcast=True)


@gluon.jit
def _operand(
    pieces: gl.tuple, groups: gl.tuple, INDEX: gl.constexpr, FORMAT: gl.constexpr, DTYPE: gl.constexpr
) -> gl.tensor:
    """The weights of a quarter of a step."""
    KIND: gl.constexpr = FORMAT[0]
    BITS: gl.constexpr = FORMAT[1]
    SPAN: gl.constexpr = FORMAT[2]
    CODING: gl.constexpr = FORMAT[3]
    words = pieces[INDEX * BITS // 16]
    if BITS == 16:
        weights = words.to(DTYPE, bitcast=True)
    elif KIND == "packed":
        SHIFT: gl.constexpr = INDEX * BITS % 16
        IS_LOWER: gl.constexpr = CODING != "int" and SPAN < 128 and 4 * SHIFT % SPAN < SPAN // 2
        SCALED: gl.constexpr = CODING != "int" or SPAN < 128
        addend = half_of(groups[INDEX], 0, DTYPE)
        scale = half_of(groups[INDEX], 0 if IS_LOWER else 1, DTYPE)
        PTX: gl.constexpr = expansion_ptx(SHIFT, BITS, CODING, addend.dtype == gl.bfloat16, SCALED)
        weights = gl.inline_asm_elementwise(PTX, "=r,r,r,r", [words, addend, scale], addend.dtype, True, 2)
    else:
        weights = gl.inline_asm_elementwise(
            "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }",
            "=r,=r,r",
            [words],
            (gl.float16, gl.float16),
            True,
            2,
        )[INDEX % 2]
    return weights


@gluon.jit
def share_inputs(x: gl.tensor, KIND: gl.constexpr, BITS: gl.constexpr) -> gl.shared_memory_descriptor:
    """A step's inputs in the order of the operands. Here the second axis is the rows, and a thread has four of each."""
    WARPS: gl.constexpr = x.shape[0]
    ROWS: gl.constexpr = x.shape[1]
    if BITS == 4:
        x = x.reshape(WARPS * ROWS, 2, 4, 16).permute(0, 2, 1, 3)
    elif BITS == 8 and KIND != "packed":
        x = x.reshape(WARPS * ROWS, 2, 16, 2, 2).permute(0, 1, 3, 2, 4)
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [3, 2, 1, 0])
    return gl.allocate_shared_memory(x.dtype, [WARPS, ROWS, 1, 128], PLAIN, x.reshape(WARPS, ROWS, 1, 128))


@gluon.jit
def multiply_step(
    pieces: gl.tuple, groups: gl.tuple, inputs: gl.shared_memory_descriptor, FORMAT: gl.constexpr
) -> gl.tensor:
    """Each output's sums. A lane has that of one row, which takes two of the matrix instruction's eight columns."""
    WARPS: gl.constexpr = inputs.shape[0]
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    BY_COLUMN: gl.constexpr = gl.BlockedLayout([1, 1, 1, 8], [1, 4, 2, 4], [WARPS, 1, 1, 1], [3, 2, 1, 0])
    product = gl.zeros((WARPS, 16, 8), gl.float32, PRODUCT)
    for index in gl.static_range(4):
        weights = _operand(pieces, groups, index, FORMAT, inputs.dtype).reshape(WARPS, 16, 32)
        weights = gl.convert_layout(weights, gl.DotOperandLayout(0, PRODUCT, 8), assert_trivial=True)
        x = inputs.slice(32 * index, 32, dim=3).load(BY_COLUMN).broadcast_to(WARPS, 4, 2, 32)
        x = x.reshape(WARPS, 8, 32).permute(0, 2, 1)
        product = mma_v2(
            weights, gl.convert_layout(x, gl.DotOperandLayout(1, PRODUCT, 8), assert_trivial=True), product
        )
    sums = gl.split(product.reshape(WARPS, 2, 8, 4, 2))[0]
    return gl.expand_dims(gl.convert_layout(sums, gl.SliceLayout(4, tile_layout(WARPS)), assert_trivial=True), 4)
