"""The reference's draw with no sort: one program makes a few passes over each row.

Top-k bisects for the k-th logit. Top-p draws first and checks afterwards: if the winner lies outside the nucleus, so
does all below it, and the draw is repeated with the same noise among the likelier tokens.
"""

import torch
import triton
import triton.language as tl

from smidgen_kernels.gpu import PTX, Gpu
from smidgen_kernels.sampling import reference

BLOCK = 4096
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
def _gumbel(token: tl.tensor, key_low: tl.tensor, key_high: tl.tensor) -> tl.tensor:
    uniform = (_mix(_mix(token.to(tl.uint32) + key_low) ^ key_high).to(tl.float32) + 0.5) * 2.0**-32
    # Small values win the draw, and 1 - uniform would round them away. The series keeps them.
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3)))
    return -_log(tl.where(uniform < 0.01, series, -_log(tl.maximum(1 - uniform, 2.0**-32))))


@triton.jit
def _block(row: tl.tensor, first: tl.tensor, vocab: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    token = first + tl.arange(0, BLOCK)
    return token, tl.load(row + token, token < vocab, -INFINITY)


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
        next_above, next_below = tl.full((BLOCK,), INFINITY, tl.float32), tl.full((BLOCK,), -INFINITY, tl.float32)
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
def _sample(
    LOGITS: tl.tensor,
    TEMPERATURE: tl.tensor,
    TOP_K: tl.tensor,
    TOP_P: tl.tensor,
    MIN_P: tl.tensor,
    KEY_LOW: tl.tensor,
    KEY_HIGH: tl.tensor,
    TOKENS: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row = LOGITS + index.to(tl.int64) * vocab
    temperature, top_k = tl.load(TEMPERATURE + index), tl.load(TOP_K + index)
    top_p, min_p = tl.load(TOP_P + index), tl.load(MIN_P + index)
    key_low, key_high = tl.load(KEY_LOW + index).to(tl.uint32), tl.load(KEY_HIGH + index).to(tl.uint32)

    best, winners = tl.full((BLOCK,), -INFINITY, tl.float32), tl.zeros((BLOCK,), tl.int32)
    least = tl.full((BLOCK,), INFINITY, tl.float32)
    for first in tl.range(0, vocab, BLOCK, num_stages=4):
        token, logits = _block(row, first, vocab, BLOCK)
        logits = tl.where(logits == logits, logits, INFINITY)
        winners, best = tl.where(logits > best, token, winners), tl.maximum(best, logits)
        least = tl.where(logits > -INFINITY, tl.minimum(least, logits), least)
    peak, winner = _best_token(best, winners)

    if tl.abs(peak) == INFINITY:
        winner = INVALID_TOKEN
    elif temperature > 0:
        kth = tl.min(least)
        if (top_k > 0) & (top_k < vocab):
            kth = _kth_largest(row, vocab, top_k, kth, peak, BLOCK)
        sharpness, least_scaled = 1 / temperature, tl.where(min_p > 0, _log(tl.maximum(min_p, 1e-37)), -INFINITY)
        rejected, drawing = tl.full((), -INFINITY, tl.float32), tl.full((), True, tl.int1)
        while drawing:
            best, mass = tl.full((BLOCK,), -INFINITY, tl.float32), tl.zeros((BLOCK,), tl.float32)
            for first in tl.range(0, vocab, BLOCK, num_stages=4):
                token, logits = _block(row, first, vocab, BLOCK)
                scaled = tl.where(logits >= kth, (logits - peak) * sharpness, -INFINITY)
                mass += tl.exp(scaled)
                allowed = (logits > rejected) & (scaled >= least_scaled)
                scores = tl.where(allowed, scaled + _gumbel(token, key_low, key_high), -INFINITY)
                winners, best = tl.where(scores > best, token, winners), tl.maximum(best, scores)
            _, winner = _best_token(best, winners)
            rejected = tl.load(row + winner)
            drawing = (top_p < 1) & (rejected < peak)
            if drawing:
                above = tl.zeros((BLOCK,), tl.float32)
                for first in tl.range(0, vocab, BLOCK, num_stages=4):
                    _token, logits = _block(row, first, vocab, BLOCK)
                    above += tl.where(logits > rejected, tl.exp((logits - peak) * sharpness), 0.0)
                drawing = tl.sum(above) >= top_p * tl.sum(mass)
    tl.store(TOKENS + index, winner)


def sample(logits: torch.Tensor, draws: reference.Draws, gpu: Gpu) -> torch.Tensor:
    tokens = logits.new_empty(len(logits), dtype=torch.int32)
    _sample[(len(logits),)](logits, *draws, tokens, logits.shape[1], BLOCK, num_warps=16)
    return tokens
