"""The GPU kernel. It computes the transposed product, so that a small batch is the cheap dimension of the dot."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from smidgen_kernels.gpu import PTX, Gpu, ceil_div, claim_registers, power_of_two
from smidgen_kernels.packed_matmul.expansion import expand, scales_of, side_by_side
from smidgen_kernels.packed_matmul.expert_rows import expert_rows, most_row_tiles
from smidgen_kernels.packed_matmul.output import GATES, finish, place_tile, room_for_parts, with_aligned_rows
from smidgen_kernels.packed_matmul.packing import PackedMatrix
from smidgen_kernels.packed_matmul.tiles import Tile, choose, choose_for_experts
from smidgen_kernels.spare_rows import with_spare_rows


@triton.jit
def prefetch_to_l2(start: tl.tensor, size: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.eq.u32 p, $3, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r,r",
        [start, size, tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, True, 1)],
        tl.int32,
        False,
        1,
    )


@triton.jit
def _weights(
    codes: tl.tensor,
    groups: tl.tensor,
    padded_outputs: tl.tensor,
    step: tl.tensor,
    HALF: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    SPAN: tl.constexpr,
    CODING: tl.constexpr,
    DTYPE: tl.constexpr,
    SCALED: tl.constexpr,
) -> tl.tensor:
    """A step's first or second stored tile. Loads of one group word are written alike, so the compiler merges them."""
    words = tl.load(codes + (step * (DEPTH // 64) + HALF) * (256 * BITS))
    if CODING == "dense":
        weights = words.to(DTYPE, bitcast=True)
    else:
        groups += step * DEPTH // SPAN * padded_outputs
        group_words = (
            tl.load(groups + 64 * HALF // SPAN * padded_outputs),
            tl.load(groups + (64 * HALF + 16) // SPAN * padded_outputs),
            tl.load(groups + (64 * HALF + 32) // SPAN * padded_outputs),
            tl.load(groups + (64 * HALF + 48) // SPAN * padded_outputs),
        )
        weights = expand(words, group_words, BITS, SPAN, CODING, DTYPE, SCALED)
    return weights


@triton.jit(do_not_specialize=["rows", "row_tiles", "steps", "experts", "before_lora"])
def _packed_matmul(
    X: tl.tensor,
    CODES: tl.tensor,
    GROUPS: tl.tensor,
    BIAS: tl.tensor,
    Y: tl.tensor,
    STARTS: tl.tensor,
    PARTS: tl.tensor,
    ARRIVALS: tl.tensor,
    rows: tl.tensor,
    row_tiles: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    padded_outputs: tl.tensor,
    steps: tl.tensor,
    experts: tl.tensor,
    linear: tl.tensor,
    cubic: tl.tensor,
    before_lora: tl.tensor,
    BITS: tl.constexpr,
    SPAN: tl.constexpr,
    CODING: tl.constexpr,
    LIMIT: tl.constexpr,
    RELU2: tl.constexpr,
    MAY_BE_IDLE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_E: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    MAX_SPLIT: tl.constexpr,
    TMA: tl.constexpr,
    REGISTERS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = Y.dtype.element_ty
    STEP_WORDS: tl.constexpr = 4 * BITS * DEPTH  # in one strip of 64 outputs
    # With few rows, a group's product is smaller than its weights, so it is the cheaper one to scale.
    SCALED: tl.constexpr = CODING != "int" or BLOCK_M > 64 or SPAN < DEPTH or DEPTH < 128
    part = tl.program_id(1)
    split = tl.num_programs(1)
    row_tile, output_tile = place_tile(tl.program_id(0), row_tiles, tl.num_programs(0) // row_tiles, 1024 // BLOCK_M)
    first_row = row_tile * BLOCK_M
    end_row = rows
    first_output = output_tile * BLOCK_N
    first_step = part * steps // split
    end_step = (part + 1) * steps // split
    strip = steps * STEP_WORDS
    if STARTS is not None:
        # Read before the wait below: `dispatch` lets no kernel start until the routing is written.
        expert, first_row, end_row = expert_rows(STARTS, experts, row_tile, BLOCK_M, BLOCK_E)
        CODES += expert * (padded_outputs // 64) * strip
        GROUPS += expert * (steps * DEPTH // SPAN) * padded_outputs
        if BIAS is not None:
            BIAS += expert * padded_outputs
        if end_row == 0:
            if MAY_BE_IDLE and CHAINED:  # noqa: SIM102 (the first test is made while compiling)
                # The kernels after this one wait for those before it through this one, even if no tile has rows.
                if tl.program_id(0) + part == 0:
                    gdc_wait()
            return

    m = first_row + tl.arange(0, BLOCK_M)[None, :]
    n = first_output + tl.arange(0, BLOCK_N)
    codes = CODES + (n // 64 * strip + n % 64 * (4 * BITS))[:, None] + tl.arange(0, 4 * BITS)[None, :]
    if BIAS is not None:
        bias = tl.load(BIAS + n, part == 0, 0.0)  # once, however the inputs are split
    if CHAINED:
        claim_registers(REGISTERS)
        # The next kernel's programs then take each place as it comes free. After other tiles they would crowd onto the
        # few processors that have room now, so they start after the loop.
        if REGISTERS is not None and STARTS is None and before_lora == 0:
            gdc_launch_dependents()
        # Weights can travel while the kernel before this one ends. More than two steps' worth slowed that one down.
        for index in tl.static_range(BLOCK_N // 64):
            start = CODES + (first_output // 64 + index) * strip + first_step * STEP_WORDS
            prefetch_to_l2(start, tl.minimum(2, end_step - first_step) * STEP_WORDS * 2)
        gdc_wait()
        if before_lora:
            gdc_launch_dependents()

    product = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    if BIAS is not None:
        product += bias.to(tl.float32)[:, None]
    for step in tl.range(first_step, end_step, num_stages=STAGES):
        weights = _weights(codes, GROUPS + n, padded_outputs, step, 0, DEPTH, BITS, SPAN, CODING, DTYPE, SCALED)
        if DEPTH == 128:
            second = _weights(codes, GROUPS + n, padded_outputs, step, 1, DEPTH, BITS, SPAN, CODING, DTYPE, SCALED)
            weights = side_by_side(weights, second)
        if TMA:
            x = X.load([first_row, step * DEPTH]).T
        else:
            k = step * DEPTH + tl.arange(0, DEPTH)[:, None]
            x = tl.load(X + m * inputs + k, (m < end_row) & (k < inputs), 0.0)
        if SCALED:
            product = tl.dot(weights, x, product)
            if PTX:
                # Using the product makes Triton wait for the dot. On Hopper it otherwise lets the dot run on while
                # the next step overwrites the registers that it reads, which gives garbage.
                product = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [product], tl.float32, True, 1)
        else:
            scales = scales_of(tl.load(GROUPS + n + step * DEPTH // SPAN * padded_outputs), DTYPE)
            product += tl.dot(weights, x) * scales.to(tl.float32)[:, None]
    if CHAINED:
        gdc_launch_dependents()
    finish(product, (Y, m, end_row, first_output, width, linear, cubic), PARTS, ARRIVALS, MAX_SPLIT, LIMIT, RELU2)


def packed_matmul(x: torch.Tensor, matrix: PackedMatrix, gpu: Gpu) -> torch.Tensor:
    return packed_matmul_with(x, matrix, gpu, *choose(gpu, len(x), matrix.groups.shape[1], x.shape[1]))


def expert_matmul(
    x: torch.Tensor, matrix: PackedMatrix, starts: torch.Tensor, gpu: Gpu, own: range | None = None
) -> torch.Tensor:
    """Each of the stacked matrices times its own rows of x, which begin at its place in `starts`.

    If the stack has only the experts of `own`, the other rows of the result are not written.
    """
    choice = choose_for_experts(gpu, len(x), matrix.groups.shape[2], x.shape[1], len(starts) - 1)
    if own:
        return packed_matmul_with(x, matrix, gpu, *choice, starts[own.start :], may_be_idle=True)
    return packed_matmul_with(x, matrix, gpu, *choice, starts)


def packed_matmul_with(
    x: torch.Tensor,
    matrix: PackedMatrix,
    gpu: Gpu,
    tile: Tile,
    split: int,
    starts: torch.Tensor | None = None,
    may_be_idle: bool = False,
) -> torch.Tensor:
    def launch(x: torch.Tensor, y: torch.Tensor) -> None:
        rows, inputs = x.shape
        experts = 1 if starts is None else len(matrix.codes)
        row_tiles = most_row_tiles(rows, experts, tile.rows)
        tiles = row_tiles * ceil_div(y.shape[1] * (2 if matrix.gate else 1), tile.outputs)
        tma = gpu.is_hopper and tile.rows >= 32
        # Dense weights are so large that half a step, and fewer of them, fill the shared memory.
        is_dense = matrix.coding == "dense"
        depth = 64 if is_dense else tile.depth
        stages = min(4, tile.stages) if is_dense else tile.stages
        _packed_matmul[tiles, split](
            TensorDescriptor.from_tensor(with_spare_rows(x), [tile.rows, depth]) if tma else x,
            matrix.codes, matrix.groups, matrix.bias, y, starts,
            *room_for_parts(y, tile, tiles, split), rows, row_tiles, inputs, y.shape[1], matrix.groups.shape[-1],
            matrix.codes.shape[-3] * 64 // depth, experts, *GATES[matrix.gate], int(matrix.before_lora),
            matrix.bits, matrix.span, matrix.coding, matrix.limit, matrix.relu2, may_be_idle,
            tile.rows, tile.outputs, max(128, power_of_two(experts)), depth,
            stages, tile.max_split, tma, tile.registers, maxnreg=tile.registers, **gpu.chaining,
        )  # fmt: skip

    return with_aligned_rows(x, matrix.outputs, launch)
