"""Attention for runs of tokens. A tile's rows are pairs of a token and a query head, all of one KV head."""

import torch
import triton
import triton.language as tl

from smidgen_kernels.attention import tiles
from smidgen_kernels.attention.placing import (
    NO_SLOT,
    await_inputs_first,
    member_of,
    own_tiles,
    place_tile,  # noqa: F401
    slot_of,
    tile_arguments,
    tile_at,
    tile_count,
)
from smidgen_kernels.attention.reference import Scoring
from smidgen_kernels.attention.softmax import attend, nothing_seen, scoring_arguments, with_cache_scales, with_sinks
from smidgen_kernels.attention_plan import Parts, Plan
from smidgen_kernels.gpu import Gpu
from smidgen_kernels.paging import PagedBatch


@triton.jit(do_not_specialize=["chunks", "kv_heads", "group", "count", "table_width", "window"])
def _attend_prefills(
    Q: tl.tensor,
    KEYS: tl.tensor,
    VALUES: tl.tensor,
    SCALES: tl.tensor,
    OUT: tl.tensor,
    PARTS: tl.tensor,
    PART_WEIGHTS: tl.tensor,
    POSITIONS: tl.tensor,
    ROWS: tl.tensor,
    PAGE_TABLE: tl.tensor,
    STARTS: tl.tensor,
    TILES: tl.tensor,
    MEMBERS: tl.tensor,
    chunks: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    count: tl.tensor,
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
    BLOCK_V: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    if BLOCK_V < BLOCK_D:  # the second program has the last columns. In a padded head, both have those in the middle
        first_column = tl.program_id(1) * (HEAD_SIZE - BLOCK_V)
        VALUES += first_column
        OUT += first_column
    kv_head = tl.program_id(0) % kv_heads
    scoring, _key_scale, value_scale = with_cache_scales(SCALES, kv_head, kv_heads, (window, squash, scale), CAPPED)
    work = (POSITIONS, STARTS, TILES, chunks, kv_heads, group, count)
    first, beyond, stride = own_tiles(work)
    if CHAINED:
        await_inputs_first()
    for index in tl.range(first, beyond, stride, num_stages=1, disable_licm=True):
        rows, keys, result = tile_at(work, index, BLOCK_M)
        first_token, first_pair, pairs = rows
        start, end, first_position = keys
        if end > 0:
            pages = PAGE_TABLE + tl.load(ROWS + first_token) * table_width + start // PAGE_SIZE
            source = (KEYS, VALUES, pages, kv_head, kv_heads)
            pair = first_pair + tl.arange(0, BLOCK_M)[:, None]
            d = tl.arange(0, BLOCK_D)[None, :]
            token = member_of(MEMBERS, result[0], pair // group, (pair < pairs) & (chunks == 0), first_token)
            head = (token * kv_heads + kv_head) * group + pair % group
            q = tl.load(Q + head * HEAD_SIZE + d, (pair < pairs) & (d < HEAD_SIZE), 0.0)
            positions = tl.minimum(first_position + pair // group, end - 1)
            if SCALES is not None:
                q = q.to(tl.float16)
            seen_by_all = tl.minimum(first_position + first_pair // group + 1, end) // BLOCK_N * BLOCK_N
            state = nothing_seen(BLOCK_M, BLOCK_V)
            oldest = 0
            in_every_window = 0
            if WINDOWED:
                oldest = tl.maximum(first_position + first_pair // group + 1 - window, 0)
                in_every_window = tl.minimum(tl.cdiv(tl.maximum(end - window, 0), BLOCK_N) * BLOCK_N, seen_by_all)
                state = attend(
                    state, q, source, oldest // BLOCK_N * BLOCK_N, in_every_window, oldest, positions, scoring,
                    HEAD_SIZE, PAGE_SIZE, WINDOWED, CAPPED, BLOCK_N,
                )  # fmt: skip
            state = attend(
                state, q, source, in_every_window, seen_by_all, oldest, None, scoring,
                HEAD_SIZE, PAGE_SIZE, WINDOWED, CAPPED, BLOCK_N,
            )  # fmt: skip
            state = attend(
                state, q, source, seen_by_all, end, oldest, positions, scoring,
                HEAD_SIZE, PAGE_SIZE, WINDOWED, CAPPED, BLOCK_N,
            )  # fmt: skip
            if SINKS is not None:  # in the first part alone, so that they count once
                own_heads = kv_head * group + (first_pair + tl.arange(0, BLOCK_M)) % group
                state = with_sinks(state, tl.load(SINKS + own_heads, start == 0, float("-inf")))
            total, peak, mass = state
            total *= (value_scale / mass)[:, None]
            column = tl.arange(0, BLOCK_V)[None, :]
            live = (pair < pairs) & (column < HEAD_SIZE)
            if result[1] == NO_SLOT:
                tl.store(OUT + head * HEAD_SIZE + column, total, live)
            elif not WINDOWED and BLOCK_V == BLOCK_D:  # the others follow no plan
                at = (slot_of(MEMBERS, result, pair // group, pair < pairs) * kv_heads + kv_head) * group + pair % group
                tl.store(PARTS + at * HEAD_SIZE + column, total, live)
                tl.store(PART_WEIGHTS + at, (peak + tl.log2(mass))[:, None], pair < pairs)


def attend_prefills(
    queries: torch.Tensor,
    cache: torch.Tensor,
    cache_scales: torch.Tensor | None,
    batch: PagedBatch,
    scoring: Scoring,
    out: torch.Tensor,
    gpu: Gpu,
    plan: Plan | None,
    parts: Parts,
) -> None:
    kv_heads, head_size = cache.shape[3:]
    group = queries.shape[1] // kv_heads
    tile = tiles.prefill_tile(gpu, head_size, cache_scales is not None)
    block_d = tiles.padded_head(head_size)
    programs = (len(plan.lane_starts) - 1 if plan else tile_count(batch, group, tile.queries)) * kv_heads
    _attend_prefills[programs, tile.value_parts](
        queries, *cache.unbind(), cache_scales, out, *parts, batch.positions, batch.rows, batch.page_table,
        *tile_arguments(batch, plan), kv_heads, group, programs, batch.page_table.shape[1],
        *scoring_arguments(scoring), scoring.sinks, head_size, batch.page_size, bool(scoring.window), bool(scoring.cap),
        tile.queries, tile.keys, block_d, block_d // tile.value_parts,
        num_warps=tile.warps, num_stages=tile.stages, **gpu.chaining,
    )  # fmt: skip
