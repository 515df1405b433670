"""Three kernels: one rounds x, one bounds every token's score, and one computes the logits that those leave in doubt.

A score is what the sampler compares: the logit, rounded and capped, and where no filter applies with its noise too.
"""

import torch
import triton
import triton.language as tl

from smidgen_kernels.gpu import Gpu, await_inputs, ceil_div, power_of_two
from smidgen_kernels.head import reference
from smidgen_kernels.sampling.reference import SamplingTensors
from smidgen_kernels.sampling.triton_kernel import INFINITY, gumbel

TILE = tl.constexpr(reference.TILE)
STEP = tl.constexpr(reference.STEP)
ROOM = tl.constexpr(reference.ROOM)
GROUPS = tl.constexpr(2 * reference.MOST_TOP_K)
SCORED_BLOCK = 512  # tokens that a program of the last kernel looks through


@triton.jit
def _round_row(
    X: tl.tensor,
    DIGITS: tl.tensor,
    X_FACTS: tl.tensor,
    INPUTS: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """To two 8-bit digits in base 128. Its facts are their scale, its length and the length of its error."""
    row = tl.program_id(0)
    k = tl.arange(0, BLOCK_K)
    await_inputs(CHAINED)
    x = tl.load(X + row * INPUTS + k, k < INPUTS, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x)) / (127 * 128), 1e-30)
    whole = tl.floor(x / scale + 0.5)
    high = tl.floor(whole / 128 + 0.5)
    tl.store(DIGITS + 2 * row * PADDED + k, high.to(tl.int8), k < PADDED)
    tl.store(DIGITS + (2 * row + 1) * PADDED + k, (whole - 128 * high).to(tl.int8), k < PADDED)
    error = x - whole * scale
    tl.store(X_FACTS + 3 * row, scale)
    tl.store(X_FACTS + 3 * row + 1, tl.sqrt(tl.sum(x * x)))
    tl.store(X_FACTS + 3 * row + 2, tl.sqrt(tl.sum(error * error)))


@triton.jit
def _capped(logits: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    return CAP - 2 * CAP / (1 + tl.exp(logits * (2 / CAP)))


@triton.jit(do_not_specialize=["rows"])
def _bound_scores(
    CODES: tl.tensor,
    FACTS: tl.tensor,
    DIGITS: tl.tensor,
    X_FACTS: tl.tensor,
    TEMPERATURE: tl.tensor,
    TOP_K: tl.tensor,
    KEY_LOW: tl.tensor,
    KEY_HIGH: tl.tensor,
    CEILINGS: tl.tensor,
    FLOORS: tl.tensor,
    rows: tl.tensor,
    VOCAB: tl.constexpr,
    STEPS: tl.constexpr,
    CAP: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """CEILINGS is [rows, tokens]. FLOORS is [rows, tiles]: a score that one of the tile's tokens is sure to reach."""
    TILES: tl.constexpr = (VOCAB + TILE - 1) // TILE
    tile = tl.program_id(0)
    token = tile * TILE + tl.arange(0, TILE)[:, None]
    scales = tl.load(FACTS + token)
    errors = tl.load(FACTS + TILES * TILE + token)
    lengths = tl.load(FACTS + 2 * TILES * TILE + token)
    k = tl.arange(0, STEP)
    codes = CODES + tile.to(tl.int64) * (STEPS * TILE * STEP) + tl.arange(0, TILE)[:, None] * STEP + k[None, :]
    column = tl.arange(0, 2 * BLOCK_M)[None, :]
    digits = DIGITS + column * (STEPS * STEP) + k[:, None]
    await_inputs(CHAINED)
    row = tl.arange(0, BLOCK_M)[None, :]
    live = row < rows
    x_scales = tl.load(X_FACTS + 3 * row, live, 0.0)
    x_lengths = tl.load(X_FACTS + 3 * row + 1, live, 0.0)
    x_errors = tl.load(X_FACTS + 3 * row + 2, live, 0.0)
    heat = tl.where(tl.load(TOP_K + row, live, 1) == 0, tl.load(TEMPERATURE + row, live, 0.0), 0.0)
    product = tl.zeros((TILE, 2 * BLOCK_M), tl.int32)
    for step in tl.range(STEPS, num_stages=4):
        x = tl.load(digits + step * STEP, column < 2 * rows, 0)
        product = tl.dot(tl.load(codes + step * (TILE * STEP)), x, product, out_dtype=tl.int32)

    high, low = tl.split(tl.reshape(product, (TILE, BLOCK_M, 2)))
    estimates = (128 * high.to(tl.float32) + low.to(tl.float32)) * scales * x_scales
    radii = (x_lengths * errors + x_errors * lengths) * ROOM
    radii += (tl.abs(estimates) + radii) * (2.0**-8 * ROOM) + 2.0**-22  # the logit's rounding to 16 bits
    radii = tl.where(tl.abs(estimates) + radii < LARGEST, radii, float("nan"))  # it may overflow, and must be seen
    floors = estimates - radii
    ceilings = estimates + radii
    if CAP is not None:
        floors = _capped(floors, CAP) - CAP * 2.0**-16
        ceilings = _capped(ceilings, CAP) + CAP * 2.0**-16
    if tl.max(heat) > 0:
        key_low = tl.load(KEY_LOW + row, live, 0).to(tl.uint32)
        key_high = tl.load(KEY_HIGH + row, live, 0).to(tl.uint32)
        noise = gumbel(token, key_low, key_high)
        floors += heat * (noise - 2.0**-10)
        ceilings += heat * (noise + 2.0**-10)
    tl.store(CEILINGS + row * VOCAB + token, ceilings, live & (token < VOCAB))
    floors = tl.where((floors == floors) & (token < VOCAB), floors, -INFINITY)
    tl.store(FLOORS + row * TILES + tile, tl.max(floors, 0, keep_dims=True), live)


@triton.jit
def _score_contenders(
    X: tl.tensor,
    HEAD: tl.tensor,
    TEMPERATURE: tl.tensor,
    TOP_K: tl.tensor,
    FLOORS: tl.tensor,
    LOGITS: tl.tensor,
    VOCAB: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """LOGITS holds the ceilings until this. Each group of tiles has a token of its own that reaches its best floor."""
    TILES: tl.constexpr = (VOCAB + TILE - 1) // TILE
    row = tl.program_id(0)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tile = tl.arange(0, BLOCK_TILES // GROUPS)[:, None] * GROUPS + tl.arange(0, GROUPS)[None, :]
    k = tl.arange(0, BLOCK_K)
    await_inputs(CHAINED)
    top_k = tl.where(tl.load(TEMPERATURE + row) > 0, tl.load(TOP_K + row), 0)
    ceilings = tl.load(LOGITS + row * VOCAB + token, token < VOCAB)
    x = tl.load(X + row * INPUTS + k, k < INPUTS, 0.0)
    floors = tl.max(tl.load(FLOORS + row * TILES + tile, tile < TILES, -INFINITY), 0)
    if top_k > 1:
        reaching = tl.sum((floors[:, None] >= floors[None, :]).to(tl.int32), 0)
        floors = tl.where(reaching >= top_k, floors, -INFINITY)
    waiting = tl.where((ceilings < tl.max(floors)) | (token >= VOCAB), VOCAB, token)  # a NaN contends
    logits = tl.full((BLOCK,), -INFINITY, tl.float32)
    contender = tl.min(waiting)
    while contender < VOCAB:
        weights = tl.load(HEAD + contender.to(tl.int64) * INPUTS + k, k < INPUTS, 0.0)
        is_own = token == contender
        waiting = tl.where(is_own, VOCAB, waiting)
        contender = tl.min(waiting)
        logit = tl.sum(weights.to(tl.float32) * x.to(tl.float32))
        logits = tl.where(is_own, logit.to(x.dtype).to(tl.float32), logits)
    tl.store(LOGITS + row * VOCAB + token, logits, token < VOCAB)


def contending_logits(x: torch.Tensor, screen: reference.Screen, sampling: SamplingTensors, gpu: Gpu) -> torch.Tensor:
    rows, inputs = x.shape
    vocab = len(screen.head)
    tiles, steps = screen.codes.shape[:2]
    padded = steps * reference.STEP
    digits = x.new_empty(rows, 2, padded, dtype=torch.int8)
    x_facts = x.new_empty(rows, 3, dtype=torch.float32)
    floors = x_facts.new_empty(rows, tiles)
    logits = x_facts.new_empty(rows, vocab)
    block_k = power_of_two(padded)
    block_m = reference.FEW_ROWS if rows <= reference.FEW_ROWS else reference.MOST_ROWS
    _round_row[(rows,)](x, digits, x_facts, inputs, padded, block_k, num_warps=8, **gpu.chaining)
    _bound_scores[(tiles,)](
        screen.codes, screen.facts, digits, x_facts, sampling.temperature, sampling.top_k, sampling.key_low,
        sampling.key_high, logits, floors, rows, vocab, steps, screen.cap, torch.finfo(x.dtype).max,
        block_m, **gpu.chaining,
    )  # fmt: skip
    _score_contenders[rows, ceil_div(vocab, SCORED_BLOCK)](
        x, screen.head, sampling.temperature, sampling.top_k, floors, logits, vocab, inputs,
        max(GROUPS.value, power_of_two(tiles)), block_k, SCORED_BLOCK, **gpu.chaining,
    )  # fmt: skip
    return logits
