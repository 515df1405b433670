"""Attention for runs of tokens. A tile's rows are pairs of a token and a query head, all of one KV head."""

import torch
import triton
import triton.language as tl

from smidgen_kernels.attention import tiles
from smidgen_kernels.attention.placing import place_tile, tile_count
from smidgen_kernels.attention.reference import Scoring
from smidgen_kernels.attention.softmax import attend, nothing_seen, scoring_arguments, with_cache_scales, with_sinks
from smidgen_kernels.gpu import Gpu, await_inputs
from smidgen_kernels.paging import PagedBatch


@triton.jit(do_not_specialize=["chunks", "kv_heads", "group", "table_width", "window"])
def _attend_prefills(
    Q: tl.tensor,
    KEYS: tl.tensor,
    VALUES: tl.tensor,
    SCALES: tl.tensor,
    OUT: tl.tensor,
    POSITIONS: tl.tensor,
    ROWS: tl.tensor,
    PAGE_TABLE: tl.tensor,
    PREFILL_STARTS: tl.tensor,
    chunks: tl.tensor,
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
    BLOCK_V: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    # The last tiles see the most keys, so they start first.
    kv_head = tl.program_id(0) % kv_heads
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // kv_heads
    first_token, pairs, first_pair = place_tile(tile, PREFILL_STARTS, chunks, group, BLOCK_M)
    scoring, _key_scale, value_scale = with_cache_scales(SCALES, kv_head, kv_heads, (window, squash, scale), CAPPED)
    await_inputs(CHAINED)
    if BLOCK_V < BLOCK_D:  # the second program has the last columns. In a padded head, both have those in the middle
        first_column = tl.program_id(1) * (HEAD_SIZE - BLOCK_V)
        VALUES += first_column
        OUT += first_column
    if first_pair < pairs:
        source = (KEYS, VALUES, PAGE_TABLE + tl.load(ROWS + first_token) * table_width, kv_head, kv_heads)
        first_position = tl.load(POSITIONS + first_token)
        pair = first_pair + tl.arange(0, BLOCK_M)[:, None]
        d = tl.arange(0, BLOCK_D)[None, :]
        head = ((first_token + pair // group) * kv_heads + kv_head) * group + pair % group
        at = head * HEAD_SIZE + d
        live = (pair < pairs) & (d < HEAD_SIZE)
        q = tl.load(Q + at, live, 0.0)
        positions = first_position + pair // group
        if SCALES is not None:
            q = q.to(tl.float16)
        seen_by_all = (first_position + first_pair // group + 1) // BLOCK_N * BLOCK_N
        end = first_position + (tl.minimum(first_pair + BLOCK_M, pairs) - 1) // group + 1
        state = nothing_seen(BLOCK_M, BLOCK_V)
        oldest = 0
        in_every_window = 0
        if WINDOWED:
            oldest = tl.maximum(first_position + first_pair // group + 1 - window, 0)
            start = oldest // BLOCK_N * BLOCK_N
            in_every_window = tl.minimum(tl.cdiv(tl.maximum(end - window, 0), BLOCK_N) * BLOCK_N, seen_by_all)
            state = attend(
                state, q, source, start, in_every_window, oldest, positions, scoring,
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
        if SINKS is not None:
            state = with_sinks(state, tl.load(SINKS + kv_head * group + (first_pair + tl.arange(0, BLOCK_M)) % group))
        total, _peak, mass = state
        if BLOCK_V < BLOCK_D:
            at = head * HEAD_SIZE + tl.arange(0, BLOCK_V)[None, :]
            live = pair < pairs
        tl.store(OUT + at, total * (value_scale / mass)[:, None], live)


def attend_prefills(
    queries: torch.Tensor,
    cache: torch.Tensor,
    cache_scales: torch.Tensor | None,
    batch: PagedBatch,
    scoring: Scoring,
    out: torch.Tensor,
    gpu: Gpu,
) -> None:
    kv_heads, head_size = cache.shape[3:]
    group = queries.shape[1] // kv_heads
    tile = tiles.prefill_tile(gpu, head_size, cache_scales is not None)
    block_d = tiles.padded_head(head_size)
    _attend_prefills[tile_count(batch, group, tile.queries) * kv_heads, tile.value_parts](
        queries, *cache.unbind(), cache_scales, out, batch.positions, batch.rows, batch.page_table,
        batch.prefill_starts, len(batch.prefill_starts) - 1, kv_heads, group, batch.page_table.shape[1],
        *scoring_arguments(scoring), scoring.sinks, head_size, batch.page_size, bool(scoring.window), bool(scoring.cap),
        tile.queries, tile.keys, block_d, block_d // tile.value_parts,
        num_warps=tile.warps, num_stages=tile.stages, **gpu.chaining,
    )  # fmt: skip
