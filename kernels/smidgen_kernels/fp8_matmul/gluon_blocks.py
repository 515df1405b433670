"""The Hopper kernel for many rows, and a scale for each block of 128 by 128 weights: one matrix, or stacked experts.

Each processor runs one program, which works through tiles of 128 rows by a *pair* of blocks of outputs. Four warps copy
steps of 128 inputs into a ring of buffers. They fetch x row by row, so it need not be sorted by expert first. Two
warpgroups take 64 rows each, and while one scales a block's sum, the other has the tensor cores.

Unlike the other matmuls, this one has the rows on the left of the product. A thread then holds only two rows, so it
needs few scales, and it can round a gated result for the next matrix with the help of three neighbours.
"""

import math
from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from smidgen_kernels.fp8_matmul.rounding import BLOCK, Rounded, rounded_at, scale_for
from smidgen_kernels.gpu import Gpu, ceil_div
from smidgen_kernels.packed_matmul.expert_rows import unpacked
from smidgen_kernels.packed_matmul.output import GATES, place_tile
from smidgen_kernels.packed_matmul.ring import (
    async_load,
    descriptor,
    pass_over,
    reinterpret,
    ring_barriers,
    sync_warpgroup,
    tile_entry,
    tma_load,
)

ROWS = gl.constexpr(128)
BAND = gl.constexpr(16)
PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
BY_ROW = gl.constexpr(gl.SliceLayout(1, PRODUCT.value))
BYTES = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))  # 16 for each thread
HALF_WORDS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
LOG2_E = gl.constexpr(math.log2(math.e))
SIGMOID = gl.constexpr("{ .reg .f32 t; ex2.approx.ftz.f32 t, $1; add.f32 t, t, 1.0; rcp.approx.ftz.f32 $0, t; }")


class Strides(NamedTuple):
    pair: int
    step: int
    half: int


class Layout(NamedTuple):
    """Where a matrix's blocks lie. It is compiled in, because the sums leave too few registers to hold it."""

    pairs: int  # of one matrix
    halves: int  # 2, or 1 for a lone block in place of each pair
    steps: int
    # The codes are seen as three dimensions, of which a block is [16, 8, 128].
    runs: Strides  # along the first
    half_rows: int  # along the second, from the first half to the other
    step_inputs: int  # along the third
    scales: Strides
    columns: Strides  # of y
    first_end: int  # of the first halves' columns


@gluon.jit
def _entry(work: gl.tuple, tile: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """As in `list_tiles`. One matrix needs no list."""
    TILES, row_tiles, rows = work
    if TILES is None:
        last = row_tiles * LAYOUT.pairs - 1
        first_row = place_tile(gl.minimum(tile, last), row_tiles, LAYOUT.pairs, BAND)[0].to(gl.int64) * ROWS
        entry = gl.where(tile <= last, first_row << 24 | rows, 0)
    else:
        entry = tile_entry((TILES, row_tiles), tile // LAYOUT.pairs)
    return entry


@gluon.jit
def _pair(work: gl.tuple, tile: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    TILES, row_tiles, _rows = work
    return place_tile(tile, row_tiles, LAYOUT.pairs, BAND)[1] if TILES is None else tile % LAYOUT.pairs


@gluon.jit
def _sources(TOKENS: gl.tensor, rows: gl.tensor, end_row: gl.tensor) -> gl.tensor:
    """The rows of x. Past the expert's end its last is repeated, so that no copy needs a mask."""
    rows = gl.minimum(rows, end_row - 1)
    if TOKENS is not None:
        rows = gl.load(TOKENS + rows)
    return rows


@gluon.jit
def _copy_steps(
    x: gl.tuple, W: tma.tensor_descriptor, W_SCALES: gl.tensor, ring: gl.tuple, work: gl.tuple, LAYOUT: gl.constexpr
) -> None:
    X, X_SCALES, TOKENS, padded_rows = x
    x_ring, weight_ring, x_scale_ring, w_scale_ring, filled, emptied = ring
    STAGES: gl.constexpr = filled.shape[0]
    HALVES: gl.constexpr = LAYOUT.halves
    weight_ring = reinterpret(weight_ring, W.dtype, [HALVES * STAGES, 16, 8, BLOCK], W.layout)
    row = gl.arange(0, 64, gl.SliceLayout(1, BYTES))
    column = gl.arange(0, BLOCK, gl.SliceLayout(0, BYTES))[None, :]
    each = gl.arange(0, ROWS, ONE_EACH)
    W_SCALES += each // 64 % HALVES * LAYOUT.scales.half
    count = 0
    tile = gl.program_id(0)
    entry = _entry(work, tile, LAYOUT)
    while entry != 0:
        expert, first_row, end_row = unpacked(entry)
        pair = expert.to(gl.int32) * LAYOUT.pairs + _pair(work, tile, LAYOUT)
        tile += gl.num_programs(0)
        entry = _entry(work, tile, LAYOUT)
        upper = _sources(TOKENS, first_row + row, end_row)[:, None] * LAYOUT.steps
        lower = _sources(TOKENS, first_row + 64 + row, end_row)[:, None] * LAYOUT.steps
        scaled = _sources(TOKENS, first_row + each, end_row)
        for step in range(LAYOUT.steps):
            stage = count % STAGES
            mbarrier.wait(emptied.index(stage), count // STAGES & 1 ^ 1)
            done = filled.index(stage)
            mbarrier.expect(done, HALVES * W.block_type.nbytes)
            for half in gl.static_range(HALVES):
                run = pair * LAYOUT.runs.pair + step * LAYOUT.runs.step + half * LAYOUT.runs.half
                block = [run, half * LAYOUT.half_rows, step * LAYOUT.step_inputs]
                tma_load(W, block, done, weight_ring.index(HALVES * stage + half))
            async_load(x_ring.index(2 * stage), X + (upper + step).to(gl.int64) * BLOCK + column)
            if first_row + 64 < end_row:
                async_load(x_ring.index(2 * stage + 1), X + (lower + step).to(gl.int64) * BLOCK + column)
            async_load(x_scale_ring.index(stage), X_SCALES + (step * padded_rows + scaled))
            async_load(w_scale_ring.index(stage), W_SCALES + (pair * LAYOUT.scales.pair + step * LAYOUT.scales.step))
            async_copy.mbarrier_arrive(done, increment_count=False)
            count += 1


@gluon.jit
def _block_sum(x: gl.shared_memory_descriptor, weights: gl.shared_memory_descriptor, last: gl.tensor) -> gl.tensor:
    """It takes the registers of the last one."""
    return warpgroup_mma(x, weights.permute((1, 0)), last, use_acc=False, is_async=True)


@gluon.jit
def _add_scaled(total: gl.tensor, block_sum: gl.tensor, scales: gl.tensor) -> gl.tensor:
    """In assembly, or the compiler may put this off until the next block's sum is there too, and spill registers."""
    operands = [block_sum, scales[:, None], total]
    return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, False, 1)


@gluon.jit
def _products(
    ring: gl.tuple, first_count: gl.tensor, GROUP: gl.constexpr, LAYOUT: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """With each half of the pair."""
    x_ring, weight_ring, x_scale_ring, w_scale_ring, filled, emptied = ring
    STAGES: gl.constexpr = filled.shape[0]
    HALVES: gl.constexpr = LAYOUT.halves
    first = gl.zeros((64, BLOCK), gl.float32, PRODUCT)
    second = gl.zeros((64, BLOCK), gl.float32, PRODUCT)
    block_sum = gl.zeros((64, BLOCK), gl.float32, PRODUCT)
    for count in range(first_count, first_count + LAYOUT.steps):
        stage = count % STAGES
        mbarrier.wait(filled.index(stage), count // STAGES & 1)
        x = x_ring.index(2 * stage + GROUP)
        for half in gl.static_range(HALVES):
            running = _block_sum(x, weight_ring.index(HALVES * stage + half), block_sum)
            scales = x_scale_ring.index(stage).slice(64 * GROUP, 64).load(BY_ROW)
            scales *= w_scale_ring.index(stage).slice(64 * half, 64).load(BY_ROW)
            block_sum = warpgroup_mma_wait(0, (running,))
            if half == HALVES - 1:
                sync_warpgroup()  # one thread speaks for all four warps
                mbarrier.arrive(emptied.index(stage))
            if half == 0:
                first = _add_scaled(first, block_sum, scales)
            else:
                second = _add_scaled(second, block_sum, scales)
    return first, second


@gluon.jit
def _store_piece(values: gl.tensor, rows: gl.tuple, first: gl.tensor, end: gl.tensor, SPREAD: gl.constexpr) -> None:
    """TMA could not stop at the expert's last row."""
    Y, width, first_row, end_row = rows
    m = first_row + gl.arange(0, 64, gl.SliceLayout(1, SPREAD))[:, None]
    n = first + gl.arange(0, values.shape[1], gl.SliceLayout(0, SPREAD))[None, :]
    gl.store(Y + m.to(gl.int64) * width + n, gl.convert_layout(values, SPREAD), (m < end_row) & (n < end))


@gluon.jit
def _store(block: gl.tensor, rows: gl.tuple, first: gl.tensor, end: gl.tensor) -> None:
    """In two pieces, since a whole block's way through shared memory would cost a stage."""
    left, right = gl.split(gl.permute(gl.reshape(block, (64, 2, 64)), (0, 2, 1)))
    _store_piece(left, rows, first, end, HALF_WORDS)
    _store_piece(right, rows, first + 64, end, HALF_WORDS)


@gluon.jit
def _gated(gate: gl.tensor, up: gl.tensor, LINEAR: gl.constexpr, CUBIC: gl.constexpr) -> gl.tensor:
    """As `open_gate`, in half the instructions, since these do not guard against subnormal numbers."""
    slope = -LOG2_E * LINEAR
    if CUBIC != 0:
        slope -= LOG2_E * CUBIC * gate * gate
    return gate * up * gl.inline_asm_elementwise(SIGMOID, "=f,f", [gate * slope], gl.float32, True, 1)


@gluon.jit
def _multiply(
    y: gl.tuple,
    OUTPUT_SCALES: gl.tensor,
    ring: gl.tuple,
    work: gl.tuple,
    GROUP: gl.constexpr,
    LAYOUT: gl.constexpr,
    WIDTH: gl.constexpr,
    LINEAR: gl.constexpr,
    CUBIC: gl.constexpr,
    DTYPE: gl.constexpr,
) -> None:
    Y, Y_SCALES, padded_rows = y
    count = 0
    tile = gl.program_id(0)
    entry = _entry(work, tile, LAYOUT)
    while entry != 0:
        expert, first_row, end_row = unpacked(entry)
        first_row += 64 * GROUP
        if first_row < end_row:
            first, second = _products(ring, count, GROUP, LAYOUT)
            pair = _pair(work, tile, LAYOUT)
            entry = _entry(work, tile + gl.num_programs(0), LAYOUT)  # no sooner, for want of registers
            if OUTPUT_SCALES is not None:
                scales = OUTPUT_SCALES + (expert * LAYOUT.pairs + pair) * (2 * BLOCK)
                n = gl.arange(0, BLOCK, gl.SliceLayout(0, PRODUCT))
                first *= gl.load(scales + n)[None, :]
                second *= gl.load(scales + BLOCK + n)[None, :]
            rows = (Y, WIDTH, first_row, end_row)
            column = pair * LAYOUT.columns.pair
            if LINEAR == 0:
                _store(first.to(DTYPE), rows, column, LAYOUT.first_end)
                if LAYOUT.halves == 2:
                    _store(second.to(DTYPE), rows, column + LAYOUT.columns.half, WIDTH)
            elif Y_SCALES is None:
                _store(_gated(first, second, LINEAR, CUBIC).to(DTYPE), rows, column, WIDTH)
            else:  # by way of 16 bits, as when a kernel of its own rounds it
                result = _gated(first, second, LINEAR, CUBIC).to(DTYPE).to(gl.float32)
                y_scales = scale_for(gl.max(gl.abs(result), 1))
                m = first_row + gl.arange(0, 64, BY_ROW)
                gl.store(Y_SCALES + pair * padded_rows + m, y_scales, m < end_row)
                _store_piece(rounded_at(result, y_scales[:, None]), rows, column, WIDTH, BYTES)
        else:
            entry = _entry(work, tile + gl.num_programs(0), LAYOUT)
            pass_over(ring[4], ring[5], count, LAYOUT.steps)
        tile += gl.num_programs(0)
        count += LAYOUT.steps


@gluon.jit(do_not_specialize=["row_tiles", "rows"])
def _fp8_by_blocks(
    X: gl.tensor,
    X_SCALES: gl.tensor,
    TOKENS: gl.tensor,
    W: tma.tensor_descriptor,
    W_SCALES: gl.tensor,
    OUTPUT_SCALES: gl.tensor,
    Y: gl.tensor,
    Y_SCALES: gl.tensor,
    TILES: gl.tensor,
    padded_x_rows: gl.tensor,
    padded_y_rows: gl.tensor,
    row_tiles: gl.tensor,
    rows: gl.tensor,
    LAYOUT: gl.constexpr,
    WIDTH: gl.constexpr,
    LINEAR: gl.constexpr,
    CUBIC: gl.constexpr,
    DTYPE: gl.constexpr,
) -> None:
    STAGES: gl.constexpr = 4 if LAYOUT.halves == 2 else 6  # as many as shared memory holds
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, 8, 2)
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    filled, emptied = ring_barriers(STAGES, 1 + 128)  # TMA's copies, and those of each thread
    ring = (
        gl.allocate_shared_memory(W.dtype, [2 * STAGES, 64, BLOCK], SWIZZLED),
        gl.allocate_shared_memory(W.dtype, [LAYOUT.halves * STAGES, BLOCK, BLOCK], SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [STAGES, ROWS], FLAT),
        gl.allocate_shared_memory(gl.float32, [STAGES, 2 * 64], FLAT),  # each half's, once for each row
        filled,
        emptied,
    )
    gdc_wait()
    gdc_launch_dependents()
    y = (Y, Y_SCALES, padded_y_rows)
    work = (TILES, row_tiles, rows)
    gl.warp_specialize(
        [
            (_multiply, (y, OUTPUT_SCALES, ring, work, 0, LAYOUT, WIDTH, LINEAR, CUBIC, DTYPE)),
            (_multiply, (y, OUTPUT_SCALES, ring, work, 1, LAYOUT, WIDTH, LINEAR, CUBIC, DTYPE)),
            (_copy_steps, ((X, X_SCALES, TOKENS, padded_x_rows), W, W_SCALES, ring, work, LAYOUT)),
        ],
        [4, 4],  # warps, and then registers, of the last two
        [232, 40],
    )


class Blocks(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    layout: Layout
    gate: str | None
    output_scales: torch.Tensor | None = None  # [all pairs, 2, 128]


def multiply_into(
    y: torch.Tensor | Rounded,
    x: Rounded,
    blocks: Blocks,
    gpu: Gpu,
    tiles: torch.Tensor | None = None,
    tokens: torch.Tensor | None = None,
) -> None:
    """Only a gated result can be rounded. Stacked experts need what `list_tiles` gives."""
    values, y_scales = (y.codes, y.scales) if isinstance(y, Rounded) else (y, None)
    rows, width = values.shape
    row_tiles = ceil_div(rows, ROWS.value) if tiles is None else len(tiles)
    _fp8_by_blocks[(min(gpu.processors, row_tiles * blocks.layout.pairs),)](
        x.codes, x.scales, tokens, descriptor(blocks.codes, 16, 8, BLOCK.value), blocks.scales, blocks.output_scales,
        values, y_scales, tiles, x.scales.shape[1], 0 if y_scales is None else y_scales.shape[1], row_tiles, rows,
        blocks.layout, width, *GATES[blocks.gate], gl.float16 if x.dtype == torch.float16 else gl.bfloat16,
        maxnreg=168, launch_pdl=True,
    )  # fmt: skip
