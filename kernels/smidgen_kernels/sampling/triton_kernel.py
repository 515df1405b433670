"""The reference's draw with no sort. Many programs survey a row's blocks, and draw in each as if nothing were filtered.

One program then finishes the row. Top-k bisects for the k-th logit. Top-p is checked after the draw: if the winner lies
outside the nucleus, so does all below it, and the draw is repeated with the same noise among the likelier tokens.
"""

import torch
import triton
import triton.language as tl

from smidgen_kernels.gpu import PTX, Gpu, await_inputs, ceil_div, power_of_two
from smidgen_kernels.sampling import reference

BLOCK = 4096
FACTS = tl.constexpr(5)  # that the survey notes of each block
INFINITY = tl.constexpr(float("inf"))
INVALID_TOKEN = tl.constexpr(reference.INVALID_TOKEN)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@triton.jit
def _log(x: tl.tensor) -> tl.tensor:
    """The hardware's logarithm: tl.log takes over 30 instructions, which would double the time of a draw."""
    if PTX:
        log2 = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        log2 = tl.log2(x)
    return log2 * 0.6931471805599453


@triton.jit
def gumbel(token: tl.tensor, key_low: tl.tensor, key_high: tl.tensor) -> tl.tensor:
    uniform = (_mix(_mix(token.to(tl.uint32) + key_low) ^ key_high).to(tl.float32) + 0.5) * 2.0**-32
    # Small values win the draw, and 1 - uniform would round them away. The series keeps them.
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3)))
    return -_log(tl.where(uniform < 0.01, series, -_log(tl.maximum(1 - uniform, 2.0**-32))))


@triton.jit
def _block(row: tl.tensor, first: tl.tensor, vocab: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    token = first + tl.arange(0, BLOCK)
    return token, tl.load(row + token, token < vocab, -INFINITY)


@triton.jit
def _scaled(logits: tl.tensor, peak: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    """A huge temperature has a sharpness of 0, which must not meet an infinity."""
    return tl.where(logits > -INFINITY, (logits - peak) * sharpness, -INFINITY)


@triton.jit
def _best_token(scores: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, ...]:
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, tokens, 0x7FFFFFFF))


@triton.jit
def _kth_largest(
    row: tl.tensor, vocab: tl.tensor, k: tl.tensor, low: tl.tensor, high: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Both bounds move to logits that occur, so ties end the search."""
    while low < high:
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where((low <= pivot) & (pivot < high), pivot, low)
        count = tl.zeros((BLOCK,), tl.int32)
        next_above = tl.full((BLOCK,), INFINITY, tl.float32)
        next_below = tl.full((BLOCK,), -INFINITY, tl.float32)
        for first in tl.range(0, vocab, BLOCK, num_stages=4):
            _, logits = _block(row, first, vocab, BLOCK)
            count += logits > pivot
            next_above = tl.where(logits > pivot, tl.minimum(next_above, logits), next_above)
            next_below = tl.where(logits > pivot, next_below, tl.maximum(next_below, logits))
        above = tl.sum(count)
        low = tl.where(above >= k, tl.min(next_above), low)
        high = tl.where(above < k, tl.max(next_below), tl.where(above == k, low, high))
    return low


@triton.jit
def _survey(
    LOGITS: tl.tensor,
    TEMPERATURE: tl.tensor,
    KEY_LOW: tl.tensor,
    KEY_HIGH: tl.tensor,
    SURVEY: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    block = tl.program_id(0)
    index = tl.program_id(1)
    facts = SURVEY + (index * tl.num_programs(0) + block) * FACTS
    temperature = tl.load(TEMPERATURE + index)
    key_low = tl.load(KEY_LOW + index).to(tl.uint32)
    key_high = tl.load(KEY_HIGH + index).to(tl.uint32)
    token, logits = _block(LOGITS + index.to(tl.int64) * vocab, block * BLOCK, vocab, BLOCK)
    logits = tl.where(logits == logits, logits, INFINITY)
    peak = tl.max(logits)
    scores = logits
    least = INFINITY
    mass = 0.0
    if (temperature > 0) & (tl.abs(peak) < INFINITY):
        scaled = _scaled(logits, peak, 1 / temperature)
        scores = scaled + gumbel(token, key_low, key_high)
        mass = tl.sum(tl.exp(scaled))
        least = tl.min(tl.where(logits > -INFINITY, logits, INFINITY))
    best, winner = _best_token(scores, token)
    tl.store(facts, peak)
    tl.store(facts + 1, least)
    tl.store(facts + 2, mass)  # this and the score are relative to the block's own peak
    tl.store(facts + 3, best)
    tl.store(facts + 4, winner.to(tl.float32))


@triton.jit
def _draw(
    row: tl.tensor, vocab: tl.tensor, scaling: tl.tuple, floors: tl.tuple, keys: tl.tuple, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The winner among the logits that pass all three floors, and the mass of those that pass top-k."""
    peak, sharpness = scaling
    kth, rejected, least_scaled = floors
    best = tl.full((BLOCK,), -INFINITY, tl.float32)
    winners = tl.zeros((BLOCK,), tl.int32)
    mass = tl.zeros((BLOCK,), tl.float32)
    for first in tl.range(0, vocab, BLOCK, num_stages=4):
        token, logits = _block(row, first, vocab, BLOCK)
        scaled = tl.where(logits >= kth, (logits - peak) * sharpness, -INFINITY)
        mass += tl.exp(scaled)
        allowed = (logits > rejected) & (scaled >= least_scaled)
        scores = tl.where(allowed, scaled + gumbel(token, keys[0], keys[1]), -INFINITY)
        winners = tl.where(scores > best, token, winners)
        best = tl.maximum(best, scores)
    return _best_token(best, winners)[1], tl.sum(mass)


@triton.jit
def _mass_above(
    row: tl.tensor, vocab: tl.tensor, scaling: tl.tuple, logit: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    above = tl.zeros((BLOCK,), tl.float32)
    for first in tl.range(0, vocab, BLOCK, num_stages=4):
        _token, logits = _block(row, first, vocab, BLOCK)
        above += tl.where(logits > logit, tl.exp((logits - scaling[0]) * scaling[1]), 0.0)
    return tl.sum(above)


@triton.jit
def _sample(
    LOGITS: tl.tensor,
    TEMPERATURE: tl.tensor,
    TOP_K: tl.tensor,
    TOP_P: tl.tensor,
    MIN_P: tl.tensor,
    KEY_LOW: tl.tensor,
    KEY_HIGH: tl.tensor,
    SURVEY: tl.tensor,
    TOKENS: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
    MAX_BLOCKS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    index = tl.program_id(0)
    blocks = tl.cdiv(vocab, BLOCK)
    row = LOGITS + index.to(tl.int64) * vocab
    temperature = tl.load(TEMPERATURE + index)
    top_k = tl.load(TOP_K + index)
    top_p = tl.load(TOP_P + index)
    min_p = tl.load(MIN_P + index)
    keys = (tl.load(KEY_LOW + index).to(tl.uint32), tl.load(KEY_HIGH + index).to(tl.uint32))
    facts = SURVEY + (index * blocks + tl.arange(0, MAX_BLOCKS)) * FACTS
    live = tl.arange(0, MAX_BLOCKS) < blocks
    peaks = tl.load(facts, live, -INFINITY)
    leasts = tl.load(facts + 1, live, INFINITY)
    masses = tl.load(facts + 2, live, 0.0)
    bests = tl.load(facts + 3, live, -INFINITY)
    winners = tl.load(facts + 4, live, 0.0).to(tl.int32)
    peak, winner = _best_token(peaks, winners)

    if tl.abs(peak) == INFINITY:
        winner = INVALID_TOKEN
    elif temperature > 0:
        # Not `_log`, which may be above 0 just below 1. No token would then be allowed.
        sharpness = 1 / temperature
        least_scaled = tl.where(min_p > 0, tl.log(tl.maximum(min_p, 1e-37)), -INFINITY)
        scaling = (peak, sharpness)
        shifts = _scaled(peaks, peak, sharpness)
        winner = _best_token(bests + shifts, winners)[1]
        mass = tl.sum(masses * tl.exp(shifts))
        kth = tl.min(leasts)
        rejected = tl.full((), -INFINITY, tl.float32)
        drawing = (tl.load(row + winner) - peak) * sharpness < least_scaled
        if (top_k > 0) & (top_k < vocab):
            kth = _kth_largest(row, vocab, top_k, kth, peak, BLOCK)
            drawing = tl.full((), True, tl.int1)
        unsettled = tl.full((), True, tl.int1)
        while unsettled:
            if drawing:
                winner, mass = _draw(row, vocab, scaling, (kth, rejected, least_scaled), keys, BLOCK)
            rejected = tl.load(row + winner)
            unsettled = (top_p < 1) & (rejected < peak)
            if unsettled:
                unsettled = _mass_above(row, vocab, scaling, rejected, BLOCK) >= top_p * mass
            drawing = unsettled
    tl.store(TOKENS + index, winner)


def sample(logits: torch.Tensor, sampling: reference.SamplingTensors, gpu: Gpu) -> torch.Tensor:
    rows, vocab = logits.shape
    blocks = ceil_div(vocab, BLOCK)
    survey = logits.new_empty(rows, blocks, FACTS.value)
    tokens = logits.new_empty(rows, dtype=torch.int32)
    _survey[blocks, rows](
        logits,
        sampling.temperature,
        sampling.key_low,
        sampling.key_high,
        survey,
        vocab,
        BLOCK,
        num_warps=8,
        **gpu.chaining,
    )
    _sample[(rows,)](
        logits, *sampling, survey, tokens, vocab, BLOCK, power_of_two(blocks), num_warps=16, **gpu.chaining
    )
    return tokens
