"""The kernel for few rows. It computes the transposed product, and rounds its own inputs, to save a launch."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from smidgen_kernels.fp8_experts.packing import Fp8Stack
from smidgen_kernels.fp8_experts.tiles import choose
from smidgen_kernels.fp8_matmul.rounding import BLOCK, rounded_at, scale_for
from smidgen_kernels.gpu import Gpu, power_of_two
from smidgen_kernels.packed_matmul.expert_rows import expert_rows, most_row_tiles
from smidgen_kernels.packed_matmul.output import GATES, finish, room_for_parts
from smidgen_kernels.packed_matmul.tiles import Tile
from smidgen_kernels.packed_matmul.triton_kernel import prefetch_to_l2

STEP_BYTES = tl.constexpr(2 * BLOCK * BLOCK)  # of a pair


@triton.jit(do_not_specialize=["pairs", "steps", "experts"])
def _fp8_experts(
    X: tl.tensor,
    CODES: tl.tensor,
    SCALES: tl.tensor,
    OUTPUT_SCALES: tl.tensor,
    Y: tl.tensor,
    STARTS: tl.tensor,
    PARTS: tl.tensor,
    ARRIVALS: tl.tensor,
    inputs: tl.tensor,
    half: tl.tensor,
    width: tl.tensor,
    pairs: tl.tensor,
    steps: tl.tensor,
    experts: tl.tensor,
    linear: tl.tensor,
    cubic: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_E: tl.constexpr,
    STAGES: tl.constexpr,
    MAX_SPLIT: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    STRIPS: tl.constexpr = 2 * BLOCK // BLOCK_N  # in a pair
    part = tl.program_id(1)
    split = tl.num_programs(1)
    strip = tl.program_id(0) % STRIPS
    pair = tl.program_id(0) // STRIPS % pairs
    # Read before the wait below: `dispatch` lets no kernel start until the routing is written.
    expert, first_row, end_row = expert_rows(STARTS, experts, tl.program_id(0) // STRIPS // pairs, BLOCK_M, BLOCK_E)
    if end_row == 0:
        # The kernels after this one wait for those before it through this one, even if no tile has rows.
        if CHAINED and tl.program_id(0) + part == 0:
            gdc_wait()
        return

    n = tl.arange(0, BLOCK_N)[:, None]
    if linear != 0:  # 8 of gate, then 8 of up, as `finish` wants them
        in_pair = n // 8 % 2 * BLOCK + strip * (BLOCK_N // 2) + n // 16 * 8 + n % 8
        first_output = (pair * STRIPS + strip) * BLOCK_N
        end_output = width
    else:
        in_pair = strip * BLOCK_N + n
        is_second = strip * BLOCK_N // BLOCK
        first_output = is_second * half + pair * BLOCK + strip * BLOCK_N % BLOCK
        end_output = tl.where(is_second == 1, width, half)
    CODES += (expert * pairs + pair) * steps * STEP_BYTES
    SCALES += (expert * pairs + pair) * steps * 2
    output_scales = tl.load(OUTPUT_SCALES + (expert * pairs + pair) * (2 * BLOCK) + in_pair)
    first_step = part * steps // split
    end_step = (part + 1) * steps // split
    if CHAINED:
        for step in range(first_step, tl.minimum(end_step, first_step + 2)):  # the pair's strips share this work
            prefetch_to_l2(
                CODES + step * STEP_BYTES + strip * (BLOCK_N * BLOCK), tl.full((), BLOCK_N * BLOCK, tl.int32)
            )
        gdc_wait()
        gdc_launch_dependents()  # no sooner: `combine` reads the routing before its wait, and an adapter reads x

    m = first_row + tl.arange(0, BLOCK_M)
    k = tl.arange(0, BLOCK)[None, :]
    X += m[:, None].to(tl.int64) * inputs + k
    product = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in tl.range(first_step, end_step, num_stages=STAGES):
        weights = tl.load(CODES + step * STEP_BYTES + in_pair * BLOCK + k)
        w_scales = tl.load(SCALES + 2 * step + in_pair // BLOCK)
        x = tl.load(X + step * BLOCK, (m[:, None] < end_row) & (step * BLOCK + k < inputs), 0.0).to(tl.float32)
        x_scales = scale_for(tl.max(tl.abs(x), 1))
        product += tl.dot(weights, rounded_at(x, x_scales[:, None]).T) * (w_scales * x_scales[None, :])
    Y += m[None, :].to(tl.int64) * (width - end_output)  # `finish` takes the end of the outputs for the rows' stride
    place = (Y, m[None, :], end_row, first_output, end_output, linear, cubic)
    finish(product * output_scales, place, PARTS, ARRIVALS, MAX_SPLIT)


def multiply_with(
    x: torch.Tensor, stack: Fp8Stack, starts: torch.Tensor, gpu: Gpu, tile: Tile, split: int
) -> torch.Tensor:
    experts, pairs, steps = stack.codes.shape[:3]
    y = x.new_empty(len(x), stack.width)
    tiles = most_row_tiles(len(x), experts, tile.rows) * pairs * (2 * BLOCK.value // tile.outputs)
    _fp8_experts[tiles, split](
        x, stack.codes, stack.scales, stack.output_scales, y, starts, *room_for_parts(y, tile, tiles, split),
        x.shape[1], stack.half, stack.width, pairs, steps, experts, *GATES[stack.gate],
        tile.rows, tile.outputs, max(128, power_of_two(experts)), tile.stages, tile.max_split,
        **gpu.chaining,
    )  # fmt: skip
    return y


def expert_matmul(
    x: torch.Tensor, stack: Fp8Stack, starts: torch.Tensor, gpu: Gpu, own: range | None = None
) -> torch.Tensor:
    """As `packed_matmul.triton_kernel.expert_matmul`."""
    choice = choose(gpu, len(x), stack.outputs, x.shape[1], len(starts) - 1)
    return multiply_with(x, stack, starts[own.start :] if own else starts, gpu, *choice)
