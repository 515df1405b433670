"""The GPU kernel. It computes the transposed product, so that a small batch is the cheap dimension of the dot."""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from smidgen_kernels.gpu import PTX, Gpu, arrival_counters, arrives_last, ceil_div
from smidgen_kernels.packed_matmul.output import place_tile, silu_gate, with_aligned_rows
from smidgen_kernels.packed_matmul.packing import PackedMatrix, expand, scales_of, side_by_side
from smidgen_kernels.packed_matmul.tiles import Tile, choose

# A NaN that no arithmetic gives. In the mailboxes it stands for a part that has not arrived.
ABSENT = tl.constexpr(-1)
MAILBOX_WORDS = 1 << 22


@functools.cache
def _mailboxes(device: torch.device) -> torch.Tensor:
    return torch.full((MAILBOX_WORDS,), ABSENT.value, dtype=torch.int32, device=device)


@triton.constexpr_function
def _claim_registers(count: int) -> str:
    """A kernel that has this instruction is given its whole `maxnreg`."""
    return f"setmaxnreg.dec.sync.aligned.u32 {count}; mov.b32 $0, 0;"


@triton.jit
def _prefetch_to_l2(start: tl.tensor, size: tl.tensor) -> None:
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
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
    SCALED: tl.constexpr,
) -> tl.tensor:
    """A step's first or second stored tile. Loads of one group word are written alike, so the compiler merges them."""
    groups += step * DEPTH // GROUP * padded_outputs
    lower = tl.load(groups + 64 * HALF // GROUP * padded_outputs)
    upper = tl.load(groups + (64 * HALF + 32) // GROUP * padded_outputs)
    return expand(tl.load(codes + (step * (DEPTH // 64) + HALF) * (256 * BITS)), lower, upper, BITS, DTYPE, SCALED)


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
    Y += m.to(tl.int64) * width
    if gated:
        half = tl.multiple_of(first_output // 2, 16) + tl.arange(0, product.shape[0] // 2)[:, None]
        tl.store(Y + half, silu_gate(product), (m < rows) & (half < width))
    else:
        n = first_output + tl.arange(0, product.shape[0])[:, None]
        tl.store(Y + n, product, (m < rows) & (n < width))


@triton.jit
def _sum_parts(parts: tl.tensor, live: tl.tensor, split: tl.tensor, MAX_SPLIT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The sum, in a fixed order, and whether a part was absent from it."""
    total, absent = tl.zeros(parts.shape, tl.float32), tl.zeros(parts.shape, tl.int32)
    for part in tl.static_range(MAX_SPLIT):
        bits = tl.load(parts + part * parts.numel, live & (part < split), 0, volatile=True)
        total, absent = total + bits.to(tl.float32, bitcast=True), absent | (bits == ABSENT)
    return total, tl.max(absent) > 0


@triton.jit(do_not_specialize=["rows", "steps", "gated"])
def _packed_matmul(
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
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    MAX_SPLIT: tl.constexpr,
    POLLS: tl.constexpr,
    TMA: tl.constexpr,
    REGISTERS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = Y.dtype.element_ty
    STEP_WORDS: tl.constexpr = 4 * BITS * DEPTH  # in one strip of 64 outputs
    # With few rows, a group's product is smaller than its weights, so it is the cheaper one to scale.
    SCALE_WEIGHTS: tl.constexpr = BLOCK_M > 64 or GROUP < DEPTH or DEPTH < 128
    tile, part, split = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row_tiles = tl.cdiv(rows, BLOCK_M)
    row_tile, output_tile = place_tile(tile, row_tiles, tl.num_programs(0) // row_tiles, 1024 // BLOCK_M)
    first_row, first_output = row_tile * BLOCK_M, output_tile * BLOCK_N
    first_step, end_step = part * steps // split, (part + 1) * steps // split

    m, n = first_row + tl.arange(0, BLOCK_M)[None, :], first_output + tl.arange(0, BLOCK_N)
    strip = steps * STEP_WORDS
    codes = CODES + (n // 64 * strip + n % 64 * (4 * BITS))[:, None] + tl.arange(0, 4 * BITS)[None, :]
    if CHAINED:
        if REGISTERS is not None:
            tl.inline_asm_elementwise(_claim_registers(REGISTERS), "=r", [], tl.int32, False, 1)
        # Weights can travel while the kernel before this one ends. More than two steps' worth slowed that one down.
        for index in tl.static_range(BLOCK_N // 64):
            start = CODES + (first_output // 64 + index) * strip + first_step * STEP_WORDS
            _prefetch_to_l2(start, tl.minimum(2, end_step - first_step) * STEP_WORDS * 2)
        gdc_wait()

    product = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in tl.range(first_step, end_step, num_stages=STAGES):
        weights = _weights(codes, GROUPS + n, padded_outputs, step, 0, DEPTH, BITS, GROUP, DTYPE, SCALE_WEIGHTS)
        if DEPTH == 128:
            second = _weights(codes, GROUPS + n, padded_outputs, step, 1, DEPTH, BITS, GROUP, DTYPE, SCALE_WEIGHTS)
            weights = side_by_side(weights, second)
        if TMA:
            x = X.load([first_row, step * DEPTH]).T
        else:
            k = step * DEPTH + tl.arange(0, DEPTH)[:, None]
            x = tl.load(X + m * inputs + k, (m < rows) & (k < inputs), 0.0)
        if SCALE_WEIGHTS:
            product = tl.dot(weights, x, product)
            if PTX:
                # Using the product makes Triton wait for the dot. On Hopper it otherwise lets the dot run on while
                # the next step overwrites the registers that it reads, which gives garbage.
                product = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [product], tl.float32, True, 1)
        else:
            scales = scales_of(tl.load(GROUPS + n + step * DEPTH // GROUP * padded_outputs), DTYPE)
            product += tl.dot(weights, x) * scales.to(tl.float32)[:, None]
    if CHAINED:
        gdc_launch_dependents()  # any earlier, and the next kernel's programs crowd onto the few free processors

    if MAX_SPLIT == 1 or split == 1:
        _store(Y, product, m, rows, first_output, width, gated)
    else:
        within = tl.arange(0, BLOCK_M)[None, :] * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
        parts = PARTS + tile * split * (BLOCK_M * BLOCK_N) + within
        tl.store(parts + part * (BLOCK_M * BLOCK_N), product.to(tl.int32, bitcast=True), m < rows)
        if POLLS:
            # Watching the mailboxes saves a fence and an atomic, about a microsecond. The last part is started
            # last, so those that it waits for are running.
            if part == split - 1:
                total, incomplete = _sum_parts(parts, m < rows, split, MAX_SPLIT)
                while incomplete:
                    total, incomplete = _sum_parts(parts, m < rows, split, MAX_SPLIT)
                _store(Y, total, m, rows, first_output, width, gated)
                for other in range(split):
                    tl.store(parts + other * (BLOCK_M * BLOCK_N), ABSENT, m < rows)
        elif arrives_last(ARRIVALS + tile, split):
            _store(Y, _sum_parts(parts, m < rows, split, MAX_SPLIT)[0], m, rows, first_output, width, gated)


def packed_matmul(x: torch.Tensor, matrix: PackedMatrix, gpu: Gpu) -> torch.Tensor:
    return packed_matmul_with(x, matrix, gpu, *choose(gpu, len(x), matrix.groups.shape[1], x.shape[1]))


def packed_matmul_with(x: torch.Tensor, matrix: PackedMatrix, gpu: Gpu, tile: Tile, split: int) -> torch.Tensor:
    def launch(x: torch.Tensor, y: torch.Tensor) -> None:
        (rows, inputs), (groups, padded_outputs) = x.shape, matrix.groups.shape
        tiles = ceil_div(rows, tile.rows) * ceil_div(y.shape[1] * (1 + matrix.gated), tile.outputs)
        part_words = tiles * split * tile.rows * tile.outputs if split > 1 else 1
        polls = tile.rows <= 16  # polling larger tiles takes too many registers
        assert not polls or part_words <= MAILBOX_WORDS
        tma = gpu.is_hopper and tile.rows >= 32
        _packed_matmul[tiles, split](
            TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]) if tma else x, matrix.codes, matrix.groups, y,
            _mailboxes(x.device) if polls else x.new_empty(part_words, dtype=torch.int32), arrival_counters(x.device),
            rows, inputs, y.shape[1], padded_outputs, groups * matrix.group_size // tile.depth, int(matrix.gated),
            matrix.bits, matrix.group_size, tile.rows, tile.outputs, tile.depth, tile.stages, tile.max_split,
            polls, tma, tile.registers, maxnreg=tile.registers, **gpu.chaining,
        )  # fmt: skip

    return with_aligned_rows(x, matrix, launch)
