"""The kernel for many rows of stacked 4-bit experts on Hopper, built like that for one matrix.

A tile has up to 128 rows of one expert, and 256 outputs. Each warpgroup takes two strips of 64, and expands the second
while the first is multiplied. A tile with at most 64 rows does half the arithmetic.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from smidgen_kernels.gpu import Gpu, ceil_div
from smidgen_kernels.packed_matmul import triton_kernel
from smidgen_kernels.packed_matmul.expansion import expand
from smidgen_kernels.packed_matmul.expert_rows import list_tiles, unpacked
from smidgen_kernels.packed_matmul.output import GATES, gated, with_aligned_rows
from smidgen_kernels.packed_matmul.packing import PackedMatrix
from smidgen_kernels.packed_matmul.ring import (
    descriptor,
    pass_over,
    reinterpret,
    ring_barriers,
    sync_warpgroup,
    tile_entry,
    tma_load,
)
from smidgen_kernels.packed_matmul.tiles import has_many_rows

ROWS = gl.constexpr(128)
STAGES = gl.constexpr(6)


class _Format(NamedTuple):
    span: int
    coding: str
    is_gated: bool
    limit: float | None
    relu2: bool


@gluon.jit
def _copy_steps(
    X: tma.tensor_descriptor,
    CODES: tma.tensor_descriptor,
    GROUPS: tma.tensor_descriptor,
    ring: gl.tuple,
    work: gl.tuple,
    padded_steps: gl.tensor,
    SPAN: gl.constexpr,
) -> None:
    x_ring, code_ring, group_ring, filled, emptied = ring
    listed, output_tiles, steps, strips = work
    WORDS: gl.constexpr = (SPAN + 63) // SPAN  # group words of each output in a step
    STEP_BYTES: gl.constexpr = X.block_type.nbytes + 4 * CODES.block_type.nbytes + WORDS * GROUPS.block_type.nbytes
    count = 0
    tile = gl.program_id(0)
    entry = tile_entry(listed, tile // output_tiles)
    while entry != 0:
        expert, first_row, end_row = unpacked(entry)
        first_strip = tile % output_tiles * 4
        first_code = (expert.to(gl.int32) * strips + first_strip) * padded_steps
        first_span = expert.to(gl.int32) * (padded_steps * 64 // SPAN)
        is_tall = first_row + 64 < end_row
        tile += gl.num_programs(0)
        entry = tile_entry(listed, tile // output_tiles)
        for step in range(steps):
            stage = count % STAGES
            mbarrier.wait(emptied.index(stage), count // STAGES & 1 ^ 1)
            done = filled.index(stage)
            mbarrier.expect(done, STEP_BYTES, pred=not is_tall)
            mbarrier.expect(done, STEP_BYTES + X.block_type.nbytes, pred=is_tall)
            for strip in gl.static_range(4):
                row = (first_code + strip * padded_steps + step) * CODES.block_shape[0]
                tma_load(CODES, [row, 0], done, code_ring.index(4 * stage + strip))
            for word in gl.static_range(WORDS):
                first_word = ((first_span + step * 64 // SPAN + word) * strips + first_strip) * 64
                tma_load(GROUPS, [first_word], done, group_ring.index(2 * stage + word))
            tma_load(X, [first_row, step * 64], done, x_ring.index(2 * stage))
            tma_load(X, [first_row + 64, step * 64], done, x_ring.index(2 * stage + 1), pred=is_tall)
            count += 1


@gluon.jit
def _weights(
    step: gl.tuple, STRIP: gl.constexpr, OPERAND: gl.constexpr, FORMAT: gl.constexpr, DTYPE: gl.constexpr
) -> gl.tensor:
    code_ring, group_ring, stage = step
    BY_OUTPUT: gl.constexpr = gl.SliceLayout(1, OPERAND)
    lower = group_ring.index(2 * stage).slice(64 * STRIP, 64).load(BY_OUTPUT)
    upper = group_ring.index(2 * stage + 32 // FORMAT.span).slice(64 * STRIP, 64).load(BY_OUTPUT)
    words = code_ring.index(4 * stage + STRIP).load(OPERAND)
    weights = expand(words, (lower, lower, upper, upper), 4, FORMAT.span, gl.constexpr(FORMAT.coding), DTYPE, True)
    return gl.convert_layout(weights, OPERAND, assert_trivial=True)


@gluon.jit
def _store(product: gl.tensor, y: gl.tuple, rows: gl.tuple, strip: gl.tensor, FORMAT: gl.constexpr) -> None:
    """TMA could not stop at the expert's last row."""
    Y, width, linear, cubic = y
    first_row, end_row = rows
    if FORMAT.relu2:
        product *= gl.maximum(product, 0.0)
    if FORMAT.is_gated:
        product = gated(product, linear, cubic, FORMAT.limit)
    OUTPUTS: gl.constexpr = product.shape[0]
    LAYOUT: gl.constexpr = gl.BlockedLayout([8, 1], [OUTPUTS // 8, 256 // OUTPUTS], [1, 4], [0, 1])
    m = first_row + gl.arange(0, product.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    n = strip * OUTPUTS + gl.arange(0, OUTPUTS, gl.SliceLayout(1, LAYOUT))[:, None]
    values = gl.convert_layout(product.to(Y.dtype.element_ty), LAYOUT)
    gl.store(Y + m.to(gl.int64) * width + n, values, (m < end_row) & (n < width))


@gluon.jit
def _multiply_tile(
    y: gl.tuple,
    BIAS: gl.tensor,
    ring: gl.tuple,
    counts: gl.tuple,
    place: gl.tuple,
    GROUP: gl.constexpr,
    HEIGHT: gl.constexpr,
    FORMAT: gl.constexpr,
) -> None:
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEIGHT, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, PRODUCT, 2)
    x_ring, code_ring, group_ring, filled, emptied = ring
    DTYPE: gl.constexpr = x_ring.dtype
    x_ring = reinterpret(x_ring, DTYPE, [STAGES * ROWS // HEIGHT, HEIGHT, 64], x_ring.layout)
    code_ring = reinterpret(code_ring, gl.int16, [4 * STAGES, 64, 16], gl.SwizzledSharedLayout(8, 1, 1, [1, 0]))
    strips_before, strip, rows = place
    first = gl.zeros((64, HEIGHT), gl.float32, PRODUCT)
    second = gl.zeros((64, HEIGHT), gl.float32, PRODUCT)
    if BIAS is not None:
        BIAS += (strips_before + strip) * 64 + gl.arange(0, 64, gl.SliceLayout(1, PRODUCT))
        first_bias = gl.load(BIAS)
        second_bias = gl.load(BIAS + 64)
    for count in range(counts[0], counts[1]):
        stage = count % STAGES
        mbarrier.wait(filled.index(stage), count // STAGES & 1)
        x = x_ring.index(stage * (ROWS // HEIGHT)).permute((1, 0))
        first_weights = _weights((code_ring, group_ring, stage), 2 * GROUP, OPERAND, FORMAT, DTYPE)
        first_running = warpgroup_mma(first_weights, x, first, is_async=True)
        second_weights = _weights((code_ring, group_ring, stage), 2 * GROUP + 1, OPERAND, FORMAT, DTYPE)
        second_running = warpgroup_mma(second_weights, x, second, is_async=True)
        # The first weights are named, so that their registers are not given to the second.
        first, second, _ = warpgroup_mma_wait(0, (first_running, second_running, first_weights))
        sync_warpgroup()  # one thread speaks for all four warps
        mbarrier.arrive(emptied.index(stage))
    if BIAS is not None:
        first += first_bias.to(gl.float32)[:, None]
        second += second_bias.to(gl.float32)[:, None]
    _store(first, y, rows, strip, FORMAT)
    _store(second, y, rows, strip + 1, FORMAT)


@gluon.jit
def _multiply(
    y: gl.tuple, BIAS: gl.tensor, ring: gl.tuple, work: gl.tuple, GROUP: gl.constexpr, FORMAT: gl.constexpr
) -> None:
    listed, output_tiles, steps, strips = work
    count = 0
    tile = gl.program_id(0)
    entry = tile_entry(listed, tile // output_tiles)
    while entry != 0:
        expert, first_row, end_row = unpacked(entry)
        strip = tile % output_tiles * 4 + 2 * GROUP
        place = (expert.to(gl.int32) * strips, strip, (first_row, end_row))
        tile += gl.num_programs(0)
        entry = tile_entry(listed, tile // output_tiles)
        if GROUP == 1 and strip >= strips:
            pass_over(ring[3], ring[4], count, steps)
        elif first_row + 64 < end_row:
            _multiply_tile(y, BIAS, ring, (count, count + steps), place, GROUP, ROWS, FORMAT)
        else:
            _multiply_tile(y, BIAS, ring, (count, count + steps), place, GROUP, 64, FORMAT)
        count += steps


@gluon.jit(do_not_specialize=["row_tiles", "output_tiles", "steps", "padded_steps", "strips"])
def _tall_packed_experts(
    X: tma.tensor_descriptor,
    CODES: tma.tensor_descriptor,
    GROUPS: tma.tensor_descriptor,
    BIAS: gl.tensor,
    Y: gl.tensor,
    TILES: gl.tensor,
    width: gl.tensor,
    row_tiles: gl.tensor,
    output_tiles: gl.tensor,
    steps: gl.tensor,
    padded_steps: gl.tensor,
    strips: gl.tensor,
    linear: gl.tensor,
    cubic: gl.tensor,
    FORMAT: gl.constexpr,
) -> None:
    SPAN: gl.constexpr = FORMAT.span
    filled, emptied = ring_barriers(STAGES)
    ring = (
        gl.allocate_shared_memory(X.dtype, [2 * STAGES, 64, 64], X.layout),
        gl.allocate_shared_memory(gl.int16, [4 * STAGES, CODES.block_shape[0], CODES.block_shape[1]], CODES.layout),
        gl.allocate_shared_memory(gl.int32, [2 * STAGES, 256], GROUPS.layout),
        filled,
        emptied,
    )
    work = ((TILES, row_tiles), output_tiles, steps, strips)
    y = (Y, width, linear, cubic)
    gdc_wait()
    gdc_launch_dependents()
    gl.warp_specialize(
        [
            (_multiply, (y, BIAS, ring, work, 0, FORMAT)),
            (_multiply, (y, BIAS, ring, work, 1, FORMAT)),
            (_copy_steps, (X, CODES, GROUPS, ring, work, padded_steps, SPAN)),
        ],
        [4, 1],  # warps, and then registers, of the last two
        [232, 40],
    )


def tall_expert_matmul(x: torch.Tensor, matrix: PackedMatrix, starts: torch.Tensor, gpu: Gpu) -> torch.Tensor:
    experts, strips, padded_steps = matrix.codes.shape[:3]
    output_tiles = ceil_div(strips, 4)
    format = _Format(matrix.span, matrix.coding, matrix.gate is not None, matrix.limit, matrix.relu2)

    def launch(x: torch.Tensor, y: torch.Tensor) -> None:
        tiles, _ = list_tiles(starts, len(x), experts, ROWS.value, gpu)
        _tall_packed_experts[(min(gpu.processors, len(tiles) * output_tiles),)](
            descriptor(x, 64, 64), descriptor(matrix.codes.view(-1, 128), 8, 128, swizzled=False),
            descriptor(matrix.groups.flatten(), 256), matrix.bias, y, tiles, y.shape[1], len(tiles), output_tiles,
            ceil_div(x.shape[1], 64), padded_steps, strips, *GATES[matrix.gate], format, maxnreg=168, launch_pdl=True,
        )  # fmt: skip

    return with_aligned_rows(x, matrix.outputs, launch)


def expert_matmul(
    x: torch.Tensor, matrix: PackedMatrix, starts: torch.Tensor, gpu: Gpu, own: range | None = None
) -> torch.Tensor:
    """This kernel where it takes the format and the rows are many, and the Triton kernel for the rest."""
    if matrix.bits == 4 and matrix.span >= 32 and has_many_rows(len(x), len(starts) - 1):
        return tall_expert_matmul(x, matrix, starts[own.start :] if own else starts, gpu)
    return triton_kernel.expert_matmul(x, matrix, starts, gpu, own)
