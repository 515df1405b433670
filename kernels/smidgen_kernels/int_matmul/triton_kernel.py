"""The GPU kernel. It computes the transposed product, so that a small batch is the cheap dimension of the dot."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from smidgen_kernels.gpu import INTERPRETED, Gpu, arrival_counters, arrives_last, ceil_div
from smidgen_kernels.int_matmul.packing import PackedMatrix, expand, scales_of, side_by_side
from smidgen_kernels.int_matmul.tiles import Tile, choose


@triton.jit
def _prefetch(start: tl.tensor, count: tl.tensor, LINES: tl.constexpr) -> None:
    """Ask L2 for the first `count` int16 at `start`, one line of 128 bytes to a thread."""
    for first in range(0, count, LINES * 64):
        line = start + tl.minimum(first + tl.arange(0, LINES) * 64, count - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [line], tl.int32, False, 1)


@triton.jit
def _store(
    Y: tl.tensor,
    product: tl.tensor,
    m: tl.tensor,
    rows: tl.tensor,
    first_output: tl.tensor,
    width: tl.tensor,
    gated: tl.tensor,
) -> None:
    BLOCK_N: tl.constexpr = product.shape[0]
    if gated:
        gate, up = tl.split(tl.permute(tl.reshape(product, (BLOCK_N // 16, 2, 8, m.shape[0])), (0, 2, 3, 1)))
        activated = tl.reshape(gate * tl.sigmoid(gate) * up, (BLOCK_N // 2, m.shape[0]))
        half = tl.multiple_of(first_output // 2, 16) + tl.arange(0, BLOCK_N // 2)[:, None]
        tl.store(Y + m[None, :] * width + half, activated, (m[None, :] < rows) & (half < width))
    else:
        n = first_output + tl.arange(0, BLOCK_N)[:, None]
        tl.store(Y + m[None, :] * width + n, product, (m[None, :] < rows) & (n < width))


@triton.jit
def _activations(
    X: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    first_input: tl.tensor,
    inputs: tl.tensor,
    BLOCK_M: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    if TMA:
        x = X.load([first_row, first_input]).T
    else:
        m, k = first_row + tl.arange(0, BLOCK_M)[None, :], first_input + tl.arange(0, DEPTH)[:, None]
        x = tl.load(X + m * inputs + k, (m < rows) & (k < inputs), 0.0)
    return x


@triton.jit
def _weights(
    codes: tl.tensor,
    groups: tl.tensor,
    padded_outputs: tl.tensor,
    step: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
    SCALED: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """A step's first or second stored tile. Loads of one group word are written alike, so the compiler merges them."""
    groups += step * DEPTH // GROUP * padded_outputs
    lower = tl.load(groups + 64 * TILE // GROUP * padded_outputs)
    upper = tl.load(groups + (64 * TILE + 32) // GROUP * padded_outputs)
    return expand(tl.load(codes + (step * (DEPTH // 64) + TILE) * (256 * BITS)), lower, upper, BITS, DTYPE, SCALED, PTX)


@triton.jit(do_not_specialize=["rows", "steps", "gated", "prefetch"])
def _int_matmul(
    X: tl.tensor,
    CODES: tl.tensor,
    GROUPS: tl.tensor,
    Y: tl.tensor,
    PARTS: tl.tensor,
    ARRIVALS: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    padded_outputs: tl.tensor,
    steps: tl.tensor,
    gated: tl.tensor,
    prefetch: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    MAX_SPLIT: tl.constexpr,
    MODE: tl.constexpr,
    TMA: tl.constexpr,
    PTX: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = Y.dtype.element_ty
    STEP_WORDS: tl.constexpr = 4 * BITS * DEPTH  # in one strip of 64 outputs
    first_row, first_output = tl.program_id(0) * BLOCK_M, tl.program_id(1) * BLOCK_N
    part, split = tl.program_id(2), tl.num_programs(2)
    first_step, end_step = part * steps // split, (part + 1) * steps // split

    m, n = first_row + tl.arange(0, BLOCK_M), first_output + tl.arange(0, BLOCK_N)
    strip = steps * STEP_WORDS
    codes = CODES + (n // 64 * strip + n % 64 * (4 * BITS))[:, None] + tl.arange(0, 4 * BITS)[None, :]
    if CHAINED:
        # Weights do not depend on the kernel before this one, so they can travel while it runs.
        ahead = tl.minimum(prefetch, end_step - first_step) * STEP_WORDS
        for index in tl.static_range(BLOCK_N // 64):
            _prefetch(CODES + (first_output // 64 + index) * strip + first_step * STEP_WORDS, ahead, 128)
        gdc_wait()

    product = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in tl.range(first_step, end_step, num_stages=STAGES):
        if MODE == 3:
            for half in tl.static_range(2):
                weights = _weights(codes, GROUPS + n, padded_outputs, step, half, DEPTH, BITS, GROUP, DTYPE, True, PTX)
                x = _activations(X, first_row, rows, step * 128 + half * 64, inputs, BLOCK_M, 64, TMA)
                product = tl.dot(weights, x, product)
        else:
            weights = _weights(codes, GROUPS + n, padded_outputs, step, 0, DEPTH, BITS, GROUP, DTYPE, MODE != 0, PTX)
            if DEPTH == 128:
                second = _weights(codes, GROUPS + n, padded_outputs, step, 1, DEPTH, BITS, GROUP, DTYPE, MODE != 0, PTX)
                weights = side_by_side(weights, second)
            x = _activations(X, first_row, rows, step * DEPTH, inputs, BLOCK_M, DEPTH, TMA)
            if MODE == 0:
                scales = scales_of(tl.load(GROUPS + n + step * DEPTH // GROUP * padded_outputs), DTYPE)
                product += tl.dot(weights, x) * scales.to(tl.float32)[:, None]
            else:
                product = tl.dot(weights, x, product)
                if MODE == 2 and PTX:
                    # Using the product makes Triton wait for the dot. On Hopper it otherwise lets the dot run on
                    # while the next step overwrites the registers that it reads, which can give garbage.
                    product = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [product], tl.float32, True, 1)
    if CHAINED:
        gdc_launch_dependents()

    if MAX_SPLIT == 1 or split == 1:
        _store(Y, product, m, rows, first_output, width, gated)
    else:
        parts, live = PARTS + m[None, :] * padded_outputs + n[:, None], m[None, :] < rows
        tl.store(parts + part * rows * padded_outputs, product, live)
        if arrives_last(ARRIVALS + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), split):
            total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
            for other in tl.static_range(MAX_SPLIT):
                total += tl.load(
                    parts + other * rows * padded_outputs, live & (other < split), 0.0, cache_modifier=".cg"
                )
            _store(Y, total, m, rows, first_output, width, gated)


def int_matmul(x: torch.Tensor, matrix: PackedMatrix, gpu: Gpu) -> torch.Tensor:
    tile, split = choose(gpu, len(x), matrix.groups.shape[1], x.shape[1], matrix.bits)
    return int_matmul_with(x, matrix, gpu, tile, split)


def int_matmul_with(x: torch.Tensor, matrix: PackedMatrix, gpu: Gpu, tile: Tile, split: int) -> torch.Tensor:
    # Rows of x and y are kept at multiples of 16 elements: accesses are then wide, and odd shapes need no variant.
    if x.shape[1] % 16:
        x = F.pad(x, (0, -x.shape[1] % 16))
    (rows, inputs), (groups, padded_outputs) = x.shape, matrix.groups.shape
    width = ceil_div(matrix.outputs, 16) * 16
    y = x.new_empty(rows, width)
    parts = x.new_empty((split, rows, padded_outputs) if split > 1 else 1, dtype=torch.float32)
    grid = (ceil_div(rows, tile.rows), ceil_div(width * (1 + matrix.gated), tile.outputs), split)
    mode = 2 if tile.mode == 0 and matrix.group_size < tile.depth else tile.mode
    _int_matmul[grid](
        TensorDescriptor.from_tensor(x, [tile.rows, 64 if mode == 3 else tile.depth]) if tile.tma else x,
        matrix.codes, matrix.groups, y, parts, arrival_counters(x.device),
        rows, inputs, width, padded_outputs, groups * matrix.group_size // tile.depth, int(matrix.gated),
        tile.prefetch, matrix.bits, matrix.group_size, tile.rows, tile.outputs, tile.depth,
        tile.stages, tile.max_split, mode, tile.tma, not INTERPRETED,
        num_warps=tile.warps, **gpu.chaining,
    )  # fmt: skip
    return y if width == matrix.outputs else y[:, : matrix.outputs].contiguous()
