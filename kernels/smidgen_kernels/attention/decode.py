"""Attention for single tokens. A program takes the query heads that share a KV head, and a part of their context."""

import torch
import triton
import triton.language as tl

from smidgen_kernels.attention import tiles
from smidgen_kernels.attention.reference import Scoring
from smidgen_kernels.attention.softmax import (
    attend,
    in_order,
    nothing_seen,
    scoring_arguments,
    with_cache_scales,
    with_sinks,
)
from smidgen_kernels.gpu import Gpu, arrival_counters, arrives_last, await_inputs, ceil_div
from smidgen_kernels.paging import PagedBatch


@triton.jit
def _join_parts(
    OUT: tl.tensor,
    PARTS: tl.tensor,
    PART_WEIGHTS: tl.tensor,
    first_head: tl.tensor,
    members: tl.tensor,
    parts: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Four heads and eight parts at a time: their loads overlap, and no sum crosses threads."""
    d = tl.arange(0, BLOCK_D)[None, None, :]
    for first_member in tl.range(0, members, 4, num_stages=1):
        member = first_member + tl.arange(0, 4)[:, None, None]
        total = tl.zeros((4, 1, BLOCK_D), tl.float32)
        mass = tl.zeros((4, 1, 1), tl.float32)
        peak = mass - 1e30
        for first_part in tl.range(0, parts, 8, num_stages=1):
            part = first_part + tl.arange(0, 8)[None, :, None]
            slots = (first_head + member) * tl.num_programs(2) + part
            stored = (member < members) & (part < parts)
            values = tl.load(PARTS + slots * BLOCK_D + d, stored, 0.0, cache_modifier=".cg")
            logs = tl.load(PART_WEIGHTS + slots, stored, -1e30, cache_modifier=".cg")
            new_peak = tl.maximum(peak, tl.max(logs, 1, keep_dims=True))
            shares = tl.exp2(logs - new_peak)
            decay = tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(values * shares, 1, keep_dims=True)
            peak = new_peak
            mass = mass * decay + tl.sum(shares, 1, keep_dims=True)
        tl.store(OUT + (first_head + member) * HEAD_SIZE + d, total / mass, (member < members) & (d < HEAD_SIZE))


@triton.jit(do_not_specialize=["kv_heads", "group", "table_width", "window"])
def _attend_decodes(
    Q: tl.tensor,
    KEYS: tl.tensor,
    VALUES: tl.tensor,
    SCALES: tl.tensor,
    OUT: tl.tensor,
    POSITIONS: tl.tensor,
    ROWS: tl.tensor,
    PAGE_TABLE: tl.tensor,
    PARTS: tl.tensor,
    PART_WEIGHTS: tl.tensor,
    ARRIVALS: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    squash: tl.tensor,
    scale: tl.tensor,
    SINKS: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOWED: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    MIN_PART: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    OPERAND: tl.constexpr = Q.dtype.element_ty if SCALES is None else tl.float16
    kv_head = tl.program_id(0) % kv_heads
    first_member = tl.program_id(0) // kv_heads * BLOCK_M
    token = tl.program_id(1)
    part = tl.program_id(2)
    split = tl.num_programs(2)
    position = tl.load(POSITIONS + token)
    source = (KEYS, VALUES, PAGE_TABLE + tl.load(ROWS + token) * table_width, kv_head, kv_heads)
    scoring, _key_scale, value_scale = with_cache_scales(SCALES, kv_head, kv_heads, (window, squash, scale), CAPPED)
    oldest = 0
    start = 0
    if WINDOWED:
        oldest = tl.maximum(position + 1 - window, 0)
        start = oldest // BLOCK_N * BLOCK_N
    part_length = tl.maximum(tl.cdiv(position + 1 - start, split * BLOCK_N) * BLOCK_N, MIN_PART)
    parts = tl.cdiv(position + 1 - start, part_length)
    if part >= parts:
        return  # with no wait, so that its place is free for the next kernel
    start += part * part_length
    end = tl.minimum(start + part_length, position + 1)
    first_head = (token * kv_heads + kv_head) * group + first_member
    members = group - first_member
    m = tl.arange(0, BLOCK_M)
    d = tl.arange(0, BLOCK_D)[None, :]
    at = (first_head + m)[:, None] * HEAD_SIZE + d
    live = (m < members)[:, None] & (d < HEAD_SIZE)
    state = nothing_seen(BLOCK_M, BLOCK_D)
    if SINKS is not None:  # in the first part alone, so that they count once
        sinks = tl.load(SINKS + kv_head * group + first_member + m, (m < members) & (part == 0), float("-inf"))
    await_inputs(CHAINED)
    q = tl.load(Q + at, live, 0.0).to(OPERAND)
    total, peak, mass = attend(
        state, q, source, start, end, oldest, position, scoring, HEAD_SIZE, PAGE_SIZE, WINDOWED, CAPPED, BLOCK_N
    )
    if SINKS is not None:
        total, peak, mass = with_sinks((total, peak, mass), sinks)
    result = total * (value_scale / mass)[:, None]
    if SCALES is not None:
        result = in_order(result)
    if parts == 1:
        tl.store(OUT + at, result, live)
    else:
        slot = (first_head + m) * split + part
        tl.store(PARTS + slot[:, None] * BLOCK_D + d, result, (m < members)[:, None])
        tl.store(PART_WEIGHTS + slot, peak + tl.log2(mass), m < members)
        if arrives_last(ARRIVALS + token * tl.num_programs(0) + tl.program_id(0), parts):
            _join_parts(OUT, PARTS, PART_WEIGHTS, first_head, tl.minimum(members, BLOCK_M), parts, HEAD_SIZE, BLOCK_D)


def attend_decodes(
    queries: torch.Tensor,
    cache: torch.Tensor,
    cache_scales: torch.Tensor | None,
    batch: PagedBatch,
    scoring: Scoring,
    out: torch.Tensor,
    gpu: Gpu,
) -> None:
    kv_heads, head_size = cache.shape[3:]
    group = out.shape[1] // kv_heads
    block_d = tiles.padded_head(head_size)
    head_tiles = kv_heads * ceil_div(group, tiles.DECODE_QUERIES)
    split = tiles.split_for(gpu, batch.decode_tokens * head_tiles)
    slots = batch.decode_tokens * out.shape[1] * split if split > 1 else 1
    tile = tiles.decode_tile(gpu, head_size, split)
    keys, values = cache.unbind()
    _attend_decodes[head_tiles, batch.decode_tokens, split](
        queries, keys, values if cache_scales is None else values.view(torch.int16), cache_scales, out,
        batch.positions, batch.rows, batch.page_table,
        out.new_empty(slots, block_d, dtype=torch.float32), out.new_empty(slots, dtype=torch.float32),
        arrival_counters(out.device), kv_heads, group, batch.page_table.shape[1], *scoring_arguments(scoring),
        scoring.sinks, head_size, batch.page_size, bool(scoring.window), bool(scoring.cap), tile.queries, tile.keys,
        block_d, tiles.MIN_PART, num_warps=tile.warps, num_stages=tile.stages, **gpu.chaining,
    )  # fmt: skip
