"""The kernel for many rows on Hopper. Each processor runs one program, which works through tiles of 128 outputs."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.language.extra.cuda import gdc_wait

from smidgen_kernels.fp8_matmul import triton_kernel
from smidgen_kernels.fp8_matmul.gluon_blocks import Blocks, Layout, Strides, multiply_into
from smidgen_kernels.fp8_matmul.packing import PackedMatrix
from smidgen_kernels.fp8_matmul.reference import BLOCK
from smidgen_kernels.fp8_matmul.rounding import Rounded
from smidgen_kernels.fp8_matmul.tiles import choose, halves_for
from smidgen_kernels.gpu import Gpu, ceil_div
from smidgen_kernels.packed_matmul.output import GATES, place_tile
from smidgen_kernels.packed_matmul.ring import (
    await_stores,
    descriptor,
    ring_barriers,
    store_product,
    sync_warpgroup,
    tma_load,
)
from smidgen_kernels.packed_matmul.tiles import Tile
from smidgen_kernels.spare_rows import with_spare_rows


@gluon.jit
def _copy_steps(X: tma.tensor_descriptor, W: tma.tensor_descriptor, ring: gl.tuple, work: gl.tuple) -> None:
    x_ring, weight_ring, filled, emptied = ring
    row_tiles, output_tiles, steps = work
    STAGES: gl.constexpr = x_ring.shape[0]
    ROWS: gl.constexpr = x_ring.shape[1]
    count = 0
    for tile in range(gl.program_id(0), row_tiles * output_tiles, gl.num_programs(0)):
        row_tile, output_tile = place_tile(tile, row_tiles, output_tiles, 2048 // ROWS)
        for step in range(steps):
            stage = count % STAGES
            mbarrier.wait(emptied.index(stage), count // STAGES & 1 ^ 1)
            done = filled.index(stage)
            mbarrier.expect(done, X.block_type.nbytes + 2 * W.block_type.nbytes)
            for half in gl.static_range(2):
                tma_load(W, [(2 * output_tile + half) * 64, step * 128], done, weight_ring.index(2 * stage + half))
            tma_load(X, [row_tile * ROWS, step * 128], done, x_ring.index(stage))
            count += 1


@gluon.jit
def store_in_pieces(
    Y: tma.tensor_descriptor,
    buffer: gl.shared_memory_descriptor,
    product: gl.tensor,
    first_row: gl.tensor,
    strip: gl.tensor,
    gate: gl.tuple,
) -> None:
    ROWS: gl.constexpr = product.shape[1]
    if Y.block_shape[0] == ROWS:
        store_product(Y, buffer, product, first_row, strip, gate)
    else:  # a whole tile's buffer would cost a stage
        first, second = gl.split(gl.permute(gl.reshape(product, (64, 2, ROWS // 2)), (0, 2, 1)))
        store_product(Y, buffer, first, first_row, strip, gate)
        store_product(Y, buffer, second, first_row + ROWS // 2, strip, gate)


@gluon.jit
def _multiply(
    Y: tma.tensor_descriptor,
    buffer: gl.shared_memory_descriptor,
    ring: gl.tuple,
    work: gl.tuple,
    scales: gl.tuple,
    gate: gl.tuple,
    HALF: gl.constexpr,
) -> None:
    x_ring, weight_ring, filled, emptied = ring
    row_tiles, output_tiles, steps = work
    X_SCALES, W_SCALES, padded_rows = scales
    STAGES: gl.constexpr = x_ring.shape[0]
    ROWS: gl.constexpr = x_ring.shape[1]
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 32])
    count = 0
    for tile in range(gl.program_id(0), row_tiles * output_tiles, gl.num_programs(0)):
        row_tile, output_tile = place_tile(tile, row_tiles, output_tiles, 2048 // ROWS)
        first_row = row_tile * ROWS
        strip = 2 * output_tile + HALF
        m = first_row + gl.arange(0, ROWS, gl.SliceLayout(0, PRODUCT))
        x_scales = gl.load(X_SCALES + m, m < padded_rows, 0.0)
        w_scales = gl.load(W_SCALES + strip * 64 + gl.arange(0, 64, gl.SliceLayout(1, PRODUCT)))
        product = gl.zeros((64, ROWS), gl.float32, PRODUCT)
        for _step in range(steps):
            stage = count % STAGES
            mbarrier.wait(filled.index(stage), count // STAGES & 1)
            weights = weight_ring.index(2 * stage + HALF)
            x = x_ring.index(stage).permute((1, 0))
            product = warpgroup_mma_wait(0, (warpgroup_mma(weights, x, product, is_async=True),))
            sync_warpgroup()  # one thread speaks for all four warps
            mbarrier.arrive(emptied.index(stage))
            count += 1
        store_in_pieces(Y, buffer, product * w_scales[:, None] * x_scales[None, :], first_row, strip, gate)
    await_stores()


@gluon.jit(do_not_specialize=["row_tiles", "output_tiles", "steps"])
def _tall_fp8_matmul(
    X: tma.tensor_descriptor,
    W: tma.tensor_descriptor,
    Y: tma.tensor_descriptor,
    X_SCALES: gl.tensor,
    W_SCALES: gl.tensor,
    padded_rows: gl.tensor,
    row_tiles: gl.tensor,
    output_tiles: gl.tensor,
    steps: gl.tensor,
    linear: gl.tensor,
    cubic: gl.tensor,
    STAGES: gl.constexpr,
) -> None:
    filled, emptied = ring_barriers(STAGES)
    ring = (
        gl.allocate_shared_memory(X.dtype, [STAGES, X.block_shape[0], 128], X.layout),
        gl.allocate_shared_memory(W.dtype, [2 * STAGES, 64, 128], W.layout),
        filled,
        emptied,
    )
    buffers = gl.allocate_shared_memory(Y.dtype, [2, Y.block_shape[0], Y.block_shape[1]], Y.layout)
    work = (row_tiles, output_tiles, steps)
    scales = (X_SCALES, W_SCALES, padded_rows)
    gate = (linear, cubic)
    gdc_wait()
    gl.warp_specialize(
        [
            (_multiply, (Y, buffers.index(0), ring, work, scales, gate, 0)),
            (_multiply, (Y, buffers.index(1), ring, work, scales, gate, 1)),
            (_copy_steps, (X, W, ring, work)),
        ],
        [4, 1],  # warps, and then registers, of the last two
        [232, 40],
    )


def multiply_with(x: Rounded, matrix: PackedMatrix, gpu: Gpu, tile: Tile) -> torch.Tensor:
    rows, inputs = x.codes.shape
    block_width = 32 if matrix.gate else 64  # of y, for one warpgroup
    y = x.codes.new_empty(rows, ceil_div(matrix.outputs, 16) * 16, dtype=x.dtype)
    row_tiles = ceil_div(rows, tile.rows)
    output_tiles = ceil_div(y.shape[1], 2 * block_width)
    _tall_fp8_matmul[(min(gpu.processors, row_tiles * output_tiles),)](
        descriptor(with_spare_rows(x.codes), tile.rows, 128), descriptor(matrix.codes, 64, 128),
        descriptor(y, min(tile.rows, 8192 // block_width), block_width), x.scales, matrix.scales, x.scales.shape[1],
        row_tiles, output_tiles, inputs // 128, *GATES[matrix.gate], tile.stages, maxnreg=168, launch_pdl=True,
    )  # fmt: skip
    return y if y.shape[1] == matrix.outputs else y[:, : matrix.outputs].contiguous()


def multiply_squares(x: Rounded, matrix: PackedMatrix, gpu: Gpu, halves: int) -> torch.Tensor:
    """For a matrix `in_squares`, with tiles of one or two blocks of outputs."""
    outputs, inputs = matrix.codes.shape
    span = halves * BLOCK
    y = x.codes.new_empty(len(x.codes), matrix.outputs, dtype=x.dtype)
    layout = Layout(
        pairs=outputs // span,
        halves=halves,
        steps=inputs // BLOCK,
        runs=Strides(16, 0, 0) if matrix.gate else Strides(16 * halves, 0, 16),
        half_rows=8 if matrix.gate else 0,  # gate and up take turns, in runs of 8
        step_inputs=BLOCK,
        scales=Strides(span, outputs, 8 if matrix.gate else BLOCK),
        columns=Strides(BLOCK if matrix.gate else span, 0, BLOCK),
        first_end=matrix.outputs,
    )
    codes = matrix.codes.view(-1, 16 if matrix.gate else 8, inputs)
    multiply_into(y, x, Blocks(codes, matrix.scales, layout, matrix.gate), gpu)
    return y


def multiply(x: Rounded, matrix: PackedMatrix, gpu: Gpu) -> torch.Tensor:
    """A Gluon kernel in place of the widest tiles, and the Triton kernel for the rest."""
    if matrix.in_squares:
        halves = halves_for(gpu, len(x.codes), len(matrix.codes), matrix.gate is not None)
        if halves:
            return multiply_squares(x, matrix, gpu, halves)
    tile, split = choose(gpu, len(x.codes), *matrix.codes.shape, matrix.by_block)
    if tile.outputs == 128 and not matrix.by_block:
        return multiply_with(x, matrix, gpu, tile)
    return triton_kernel.multiply_with(x, matrix, gpu=gpu, tile=tile, split=split)
