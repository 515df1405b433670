"""One kernel from the residual stream to a few tokens' experts: the sum, the norm, the router and top-k.

Each program norms the token for itself, and posts a few logits. The last one watches the mailboxes, and chooses.
"""

import functools

import torch
import triton
import triton.language as tl

from smidgen_kernels.carveout import use_common_carveout
from smidgen_kernels.dense_matmul.triton_kernel import TILE_WEIGHTS
from smidgen_kernels.experts.limits import MOST_LOGITS
from smidgen_kernels.experts.ranking import expert_numbers, rank_experts
from smidgen_kernels.experts.reference import Router
from smidgen_kernels.experts.triton_kernel import FEW_TOKENS, routing_variant
from smidgen_kernels.gpu import Gpu, await_inputs, ceil_div, power_of_two
from smidgen_kernels.norm.reference import Norm
from smidgen_kernels.packed_matmul.output import ABSENT

WARPS = tl.constexpr(4)


@triton.jit(do_not_specialize=["normalize"])
def _norm_and_choose(
    X: tl.tensor,
    RESIDUAL: tl.tensor,
    BRANCH_WEIGHT: tl.tensor,
    WEIGHTS: tl.tuple,
    ROUTER: tl.tensor,
    MAILBOXES: tl.tensor,
    NORMED: tl.tuple,
    TOTAL: tl.tensor,
    EXPERTS: tl.tensor,
    SHARES: tl.tensor,
    eps: tl.tensor,
    normalize: tl.tensor,
    WIDTH: tl.constexpr,
    LOGITS: tl.constexpr,
    TOP_K: tl.constexpr,
    BIAS: tl.tensor,
    SCALES: tl.tensor,
    SHARED: tl.constexpr,
    UNGATED: tl.constexpr,
    SIGMOID: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_G: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    ROUTED: tl.constexpr = LOGITS if UNGATED else LOGITS - SHARED
    token = tl.program_id(1)
    MAILBOXES += token * ((LOGITS + 15) // 16 * 16)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)[None, :]
    live = k < WIDTH
    at = token * WIDTH + k
    router = tl.load(ROUTER + n[:, None] * WIDTH + k, (n < LOGITS)[:, None] & live, 0.0)
    weights = ()  # type: tuple[tl.tensor, ...]
    for index in tl.static_range(len(WEIGHTS)):
        weights += (tl.load(WEIGHTS[index] + k, live, 0.0),)
    if BRANCH_WEIGHT is not None:
        branch_weight = tl.load(BRANCH_WEIGHT + k, live, 0.0)
    await_inputs(CHAINED)

    x = tl.load(X + at, live, 0.0).to(tl.float32)
    residual = tl.load(RESIDUAL + at, live, 0.0)
    if BRANCH_WEIGHT is not None:
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps) * branch_weight
    total = (x + residual).to(residual.dtype)
    wide = total.to(tl.float32)
    factor = tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / WIDTH + eps)
    for index in tl.static_range(len(WEIGHTS)):
        normed = (wide * (factor * weights[index])).to(residual.dtype)
        tl.store(NORMED[index] + at, normed, live & (tl.program_id(0) == 0))
    tl.store(TOTAL + at, total, live & (tl.program_id(0) == 0))
    own = tl.sum(router.to(tl.float32) * normed.to(tl.float32), 1)
    tl.store(MAILBOXES + n, own.to(tl.int32, bitcast=True), n < ROUTED)

    if tl.program_id(0) == tl.num_programs(0) - 1:  # it is started last, so those that it waits for are running
        # Each warp ranks all the experts, which takes no shared memory.
        copy = tl.arange(0, WARPS)[:, None]
        expert = expert_numbers(BLOCK_E, GROUP_SIZE, BLOCK_G)
        posted = tl.load(MAILBOXES + expert + 0 * copy, expert < ROUTED, 0, volatile=True)
        while tl.max((posted == ABSENT).to(tl.int32)) > 0:
            posted = tl.load(MAILBOXES + expert + 0 * copy, expert < ROUTED, 0, volatile=True)
        logits = tl.where(expert < ROUTED, posted.to(tl.float32, bitcast=True), float("-inf"))
        if not SIGMOID:
            logits = logits.to(residual.dtype)
        ranks, shares = rank_experts(
            logits, BIAS, SCALES, expert, ROUTED, TOP_K - SHARED, normalize, SIGMOID, TOP_GROUPS, BLOCK_G, SCALE
        )
        tl.store(EXPERTS + token * TOP_K + ranks, expert, (ranks >= 0) & (copy == 0))
        tl.store(SHARES + token * TOP_K + ranks, shares, (ranks >= 0) & (copy == 0))
        if SHARED:
            gate = tl.sum(tl.where(n == ROUTED, own, 0.0))  # the last logit, if it has one
            share = 1.0 if UNGATED else tl.sigmoid(gate if SIGMOID else gate.to(residual.dtype).to(tl.float32))
            tl.store(EXPERTS + token * TOP_K + TOP_K - 1, ROUTED)
            tl.store(SHARES + token * TOP_K + TOP_K - 1, share)
        mailbox = tl.arange(0, BLOCK_E)
        tl.store(MAILBOXES + mailbox, ABSENT, mailbox < ROUTED)


@functools.cache
def _mailboxes(device: torch.device) -> torch.Tensor:
    return torch.full((FEW_TOKENS * MOST_LOGITS,), ABSENT.value, dtype=torch.int32, device=device)


def norm_and_choose(
    x: torch.Tensor,
    residual: torch.Tensor,
    branch_weight: torch.Tensor | None,
    norms: tuple[Norm, ...],
    router: Router,
    gpu: Gpu,
) -> tuple[torch.Tensor, ...]:
    tokens, width = x.shape
    matrix, rule = router
    assert tokens <= FEW_TOKENS and len(matrix) <= MOST_LOGITS
    normed = tuple(torch.empty_like(x) for _ in norms)
    total = torch.empty_like(x)
    experts = x.new_empty(tokens, rule.top_k, dtype=torch.int32)
    shares = torch.empty_like(experts, dtype=torch.float32)
    block_k = max(1024, power_of_two(width))
    block_n = max(1, TILE_WEIGHTS // block_k)
    kernel = _norm_and_choose[ceil_div(len(matrix), block_n), tokens](
        x, residual, branch_weight, tuple(norm.weight for norm in norms), matrix, _mailboxes(x.device), normed, total,
        experts, shares, norms[0].eps, int(rule.normalize), width, len(matrix), rule.top_k,
        **routing_variant(rule, len(matrix) + rule.ungated), BLOCK_N=block_n, BLOCK_K=block_k,
        num_warps=WARPS.value, **gpu.chaining,
    )  # fmt: skip
    use_common_carveout(kernel)
    return total, experts, shares, *normed
