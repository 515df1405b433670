"""Routing on the GPU. No count reaches the host, so a CUDA graph can record it."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from smidgen_kernels.experts.ranking import expert_numbers, rank_experts
from smidgen_kernels.experts.reference import Routing, Rule
from smidgen_kernels.experts.sorting import sort_pairs
from smidgen_kernels.gpu import Gpu, await_inputs, ceil_div, power_of_two

BLOCK = 1024
FEW_TOKENS = 8  # up to here, `route_and_dispatch` is one launch


@triton.jit
def _shared_share(LOGITS: tl.tensor, routed: tl.tensor, UNGATED: tl.constexpr) -> tl.tensor:
    """From one token's logits."""
    return 1.0 if UNGATED else tl.sigmoid(tl.load(LOGITS + routed).to(tl.float32))


@triton.jit(do_not_specialize=["experts", "top_k", "normalize"])
def _choose_experts(
    LOGITS: tl.tensor,
    EXPERTS: tl.tensor,
    SHARES: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    normalize: tl.tensor,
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
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    token = tl.program_id(0)
    routed = experts - SHARED
    stride = routed if UNGATED else experts
    expert = expert_numbers(BLOCK_E, GROUP_SIZE, BLOCK_G)
    logits = tl.load(LOGITS + token * stride + expert, expert < routed, float("-inf"))
    if SHARED:
        last = token * top_k + top_k - 1
        tl.store(SHARES + last, _shared_share(LOGITS + token * stride, routed, UNGATED))
        tl.store(EXPERTS + last, routed)
    ranks, shares = rank_experts(
        logits, BIAS, SCALES, expert, routed, top_k - SHARED, normalize, SIGMOID, TOP_GROUPS, BLOCK_G, SCALE
    )
    tl.store(EXPERTS + token * top_k + ranks, expert, ranks >= 0)
    tl.store(SHARES + token * top_k + ranks, shares, ranks >= 0)


@triton.jit(do_not_specialize=["top_k"])
def _dispatch(
    X: tl.tensor,
    EXPERTS: tl.tensor,
    ROWS: tl.tensor,
    ORDERS: tl.tensor,
    Y: tl.tensor,
    top_k: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    if CHAINED:  # in this order, so that the matmul may read the routing as soon as it starts
        gdc_wait()
        gdc_launch_dependents()
    pair = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = column
    live = column < outputs
    if ORDERS is not None:
        source = tl.load(ORDERS + tl.load(EXPERTS + pair) * outputs + column, live, 0)
    row = tl.load(ROWS + pair).to(tl.int64)
    tl.store(Y + row * outputs + column, tl.load(X + pair // top_k * inputs + source, live), live)


@triton.jit(do_not_specialize=["tokens", "experts", "top_k", "normalize"])
def _route_and_dispatch(
    X: tl.tensor,
    LOGITS: tl.tensor,
    ORDERS: tl.tensor,
    Y: tl.tensor,
    EXPERTS: tl.tensor,
    SHARES: tl.tensor,
    ROWS: tl.tensor,
    STARTS: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    normalize: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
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
    BLOCK_T: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Each program routes all the tokens for itself, and copies a part of one pair's row. One more writes STARTS."""
    pair = tl.program_id(0)
    is_pair = pair < tokens * top_k
    is_first_part = tl.program_id(1) == 0
    if CHAINED:
        if is_pair or not is_first_part:  # the matmul starts once every program has said so
            gdc_launch_dependents()
        gdc_wait()
    routed = experts - SHARED
    stride = routed if UNGATED else experts
    token = tl.arange(0, BLOCK_T)[:, None]
    expert = expert_numbers(BLOCK_E, GROUP_SIZE, BLOCK_G)
    logits = tl.load(LOGITS + token * stride + expert, (token < tokens) & (expert < routed), float("-inf"))
    ranks, shares = rank_experts(
        logits, BIAS, SCALES, expert, routed, top_k - SHARED, normalize, SIGMOID, TOP_GROUPS, BLOCK_G, SCALE
    )
    is_chosen = (ranks >= 0) & (token < tokens)
    if is_pair:
        own_token = pair // top_k
        is_own = (token == own_token) & (ranks == pair % top_k)
        own_expert = tl.sum(tl.where(is_own, expert, 0))
        is_before = expert * BLOCK_T + token < own_expert * BLOCK_T + own_token
        row = tl.sum((is_chosen & is_before).to(tl.int32))
        if SHARED:  # its rows follow those of all the others
            is_shared = pair % top_k == top_k - 1
            own_expert = tl.where(is_shared, routed, own_expert)
            row = tl.where(is_shared, tokens * (top_k - 1) + own_token, row)
        column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        live = column < outputs
        source = column
        if ORDERS is not None:
            source = tl.load(ORDERS + own_expert * outputs + column, live, 0)
        tl.store(Y + row * outputs + column, tl.load(X + own_token * inputs + source, live), live)
        tl.store(EXPERTS + pair, own_expert, is_first_part)
        tl.store(ROWS + pair, row, is_first_part)
        tl.store(SHARES + pair + tl.zeros_like(ranks), shares, is_own & is_first_part)
        if SHARED:
            share = _shared_share(LOGITS + own_token * stride, routed, UNGATED)
            tl.store(SHARES + pair, share, is_shared & is_first_part)
    elif is_first_part:
        ends = tl.cumsum(tl.sum(is_chosen.to(tl.int32), 0, keep_dims=True), 1)
        tl.store(STARTS, 0)
        tl.store(STARTS + 1 + expert, ends, expert < routed)
        if SHARED:
            tl.store(STARTS + experts, tokens * top_k)
        if CHAINED:  # the matmul reads STARTS before its wait
            tl.inline_asm_elementwise("fence.acq_rel.gpu; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)
            tl.debug_barrier()
            gdc_launch_dependents()


@triton.jit
def _combine(
    Y: tl.tensor,
    ROWS: tl.tensor,
    SHARES: tl.tensor,
    OUT: tl.tensor,
    width: tl.tensor,
    EXPERTS: tl.tensor,
    FIRST_OWN: tl.constexpr,
    END_OWN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The routing is read before the wait, since the matmul before it lets no kernel start until that is written."""
    token = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    chosen = ()  # type: tuple[tl.tensor, ...]
    for rank in tl.static_range(TOP_K):
        row = tl.load(ROWS + token * TOP_K + rank).to(tl.int64)
        share = tl.load(SHARES + token * TOP_K + rank)
        if EXPERTS is not None:
            expert = tl.load(EXPERTS + token * TOP_K + rank)
            row = tl.where((expert >= FIRST_OWN) & (expert < END_OWN), row, -1)
        chosen += ((row, share),)
    await_inputs(CHAINED)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        row, share = chosen[rank]
        if EXPERTS is None:
            total += tl.load(Y + row * width + column, column < width, 0.0) * share
        else:  # nothing wrote the rows of another rank's experts
            total += tl.load(Y + row * width + column, (column < width) & (row >= 0), 0.0) * share
    tl.store(OUT + token * width + column, total, column < width)


def _empty_routing(logits: torch.Tensor, rule: Rule) -> Routing:
    tokens, count = logits.shape
    experts = logits.new_empty(tokens, rule.top_k, dtype=torch.int32)
    shares = torch.empty_like(experts, dtype=torch.float32)
    return Routing(experts, shares, rows=torch.empty_like(experts), starts=experts.new_empty(count + rule.ungated + 1))


def routing_variant(rule: Rule, count: int) -> dict[str, Any]:
    """The arguments that decide a routing kernel's variant."""
    scores = rule.scores
    routed = count - rule.shared
    group_size = routed // scores.groups if scores.groups > 1 else None
    group_block = group_size and power_of_two(group_size)
    return {
        "BIAS": rule.bias,
        "SCALES": rule.scales,
        "SHARED": int(rule.shared),
        "UNGATED": rule.ungated,
        "SIGMOID": scores.sigmoid,
        "TOP_GROUPS": scores.top_groups,
        "GROUP_SIZE": group_size,
        "BLOCK_G": group_block,
        "SCALE": scores.scale,
        "BLOCK_E": max(32, power_of_two(scores.groups * group_block if group_block else routed)),
    }


def route(logits: torch.Tensor, rule: Rule, gpu: Gpu) -> Routing:
    routing = _empty_routing(logits, rule)
    count = len(routing.starts) - 1
    _choose_experts[(len(logits),)](
        logits, routing.experts, routing.shares, count, rule.top_k, int(rule.normalize), **routing_variant(rule, count),
        num_warps=1, **gpu.chaining,
    )  # fmt: skip
    sort_pairs(routing, gpu)
    return routing


def dispatch(x: torch.Tensor, routing: Routing, orders: torch.Tensor | None, gpu: Gpu) -> torch.Tensor:
    y = x.new_empty(routing.rows.numel(), (x if orders is None else orders).shape[1])
    _dispatch[len(y), ceil_div(y.shape[1], BLOCK)](
        x, routing.experts, routing.rows, orders, y, routing.rows.shape[1], x.shape[1], y.shape[1], BLOCK,
        **gpu.chaining,
    )  # fmt: skip
    return y


def route_and_dispatch(
    x: torch.Tensor, logits: torch.Tensor, rule: Rule, orders: torch.Tensor | None, gpu: Gpu
) -> tuple[torch.Tensor, ...]:
    tokens = len(logits)
    if tokens > FEW_TOKENS:
        routing = route(logits, rule, gpu)
        return dispatch(x, routing, orders, gpu), *routing
    routing = _empty_routing(logits, rule)
    count = len(routing.starts) - 1
    y = x.new_empty(routing.rows.numel(), (x if orders is None else orders).shape[1])
    token_block, warps = (1, 1) if tokens == 1 else (FEW_TOKENS, 4)  # one warp reduces without shared memory
    _route_and_dispatch[len(y) + 1, ceil_div(y.shape[1], BLOCK)](
        x, logits, orders, y, *routing, tokens, count, rule.top_k, int(rule.normalize), x.shape[1], y.shape[1],
        **routing_variant(rule, count), BLOCK_T=token_block, BLOCK=BLOCK, num_warps=warps, **gpu.chaining,
    )  # fmt: skip
    return y, *routing


def combine(y: torch.Tensor, routing: Routing, own: range | None, gpu: Gpu) -> torch.Tensor:
    tokens, top_k = routing.rows.shape
    width = y.shape[1]
    out = y.new_empty(tokens, width)
    of_own = (routing.experts, own.start, own.stop) if own else (None, None, None)
    _combine[tokens, ceil_div(width, BLOCK)](
        y, routing.rows, routing.shares, out, width, *of_own, top_k, BLOCK, **gpu.chaining
    )
    return out
