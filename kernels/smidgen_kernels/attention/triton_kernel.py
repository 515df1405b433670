"""A program takes the query heads that share a KV head together, so each key is read once for all of them.

A window and a cap each make a variant, so that a model without them pays nothing. Their sizes are run-time arguments.
"""

import math

import torch
import triton
import triton.language as tl

from smidgen_kernels.attention import tiles
from smidgen_kernels.attention.reference import Scoring
from smidgen_kernels.gpu import Gpu, arrival_counters, arrives_last, await_inputs, ceil_div, power_of_two
from smidgen_kernels.paging import PagedBatch

LOG2_E = math.log2(math.e)


@triton.jit
def _attend(
    total: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    q: tl.tensor,
    KEYS: tl.tensor,
    VALUES: tl.tensor,
    pages: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    positions: tl.tensor,
    kv_heads: tl.tensor,
    window: tl.tensor,
    squash: tl.tensor,
    scale: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOWED: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Fold keys start to end into a running softmax in base 2."""
    d = tl.arange(0, q.shape[1])[None, :]
    for first in tl.range(start, end, BLOCK_N):
        n = first + tl.arange(0, BLOCK_N)
        live = d < HEAD_SIZE
        if MASKED:
            page = tl.load(pages + n // PAGE_SIZE, n < end, 0)
            live &= n[:, None] < end
        else:
            page = tl.load(pages + n // PAGE_SIZE)
        at = ((page * PAGE_SIZE + n % PAGE_SIZE).to(tl.int64) * kv_heads)[:, None] * HEAD_SIZE + d
        scores = tl.dot(q, tl.load(KEYS + at, live, 0.0).to(q.dtype).T)
        if CAPPED:
            scores = 1.0 - 2.0 / (tl.exp2(scores * squash) + 1.0)  # tanh
        if MASKED:
            visible = n[None, :] <= positions[:, None]
            if WINDOWED:
                visible &= n[None, :] > (positions - window)[:, None]
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(q.dtype), tl.load(VALUES + at, live, 0.0).to(q.dtype), total * decay[:, None])
    return total, peak, mass


@triton.jit
def _nothing_seen(BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The peak is finite, or a query whose window begins after the first block would subtract infinities."""
    total, mass = tl.zeros((BLOCK_M, BLOCK_D), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    return total, mass - 1e30, mass


@triton.jit
def _with_cache_scales(
    SCALES: tl.tensor,
    kv_head: tl.tensor,
    kv_heads: tl.tensor,
    squash: tl.tensor,
    scale: tl.tensor,
    CAPPED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """`squash` and `scale` for products with stored keys, and the values' scale."""
    value_scale = 1.0
    if SCALES is not None:
        key_scale, value_scale = tl.load(SCALES + kv_head), tl.load(SCALES + kv_heads + kv_head)
        if CAPPED:
            squash *= key_scale
        else:
            scale *= key_scale
    return squash, scale, value_scale


@triton.jit(do_not_specialize=["kv_heads", "group", "table_width", "window"])
def _attend_singles(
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
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOWED: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    MIN_PART: tl.constexpr,
    MAX_SPLIT: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    kv_head, first_member = tl.program_id(0) % kv_heads, tl.program_id(0) // kv_heads * BLOCK_M
    token, part, split = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    length = tl.load(POSITIONS + token) + 1
    pages = PAGE_TABLE + tl.load(ROWS + token) * table_width
    start = 0
    if WINDOWED:
        start = tl.maximum(length - window, 0) // BLOCK_N * BLOCK_N
    part_length = tl.maximum(tl.cdiv(length - start, split * BLOCK_N) * BLOCK_N, MIN_PART)
    parts = tl.cdiv(length - start, part_length)
    OPERAND: tl.constexpr = Q.dtype.element_ty if SCALES is None else tl.float16
    squash, scale, value_scale = _with_cache_scales(SCALES, kv_head, kv_heads, squash, scale, CAPPED)
    await_inputs(CHAINED)
    if part < parts:
        first_head, members = (token * kv_heads + kv_head) * group + first_member, group - first_member
        m, d = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
        at, live = (first_head + m)[:, None] * HEAD_SIZE + d[None, :], (m < members)[:, None] & (d < HEAD_SIZE)[None, :]
        end = tl.minimum(start + (part + 1) * part_length, length)
        total, peak, mass = _nothing_seen(BLOCK_M, BLOCK_D)
        total, peak, mass = _attend(
            total, peak, mass, tl.load(Q + at, live, 0.0).to(OPERAND),
            KEYS + kv_head * HEAD_SIZE, VALUES + kv_head * HEAD_SIZE,
            pages, start + part * part_length, end, tl.full((BLOCK_M,), length - 1, tl.int32), kv_heads,
            window, squash, scale, HEAD_SIZE, PAGE_SIZE, WINDOWED, CAPPED, BLOCK_N, True,
        )  # fmt: skip
        if parts == 1:
            tl.store(OUT + at, total * (value_scale / mass)[:, None], live)
        else:
            slot = (first_head + m) * split + part
            tl.store(
                PARTS + slot[:, None] * BLOCK_D + d[None, :],
                total * (value_scale / mass)[:, None],
                (m < members)[:, None],
            )
            tl.store(PART_WEIGHTS + slot, peak + tl.log2(mass), m < members)
            if arrives_last(ARRIVALS + token * tl.num_programs(0) + tl.program_id(0), parts):
                # Four heads at a time: their loads overlap, and still fit the registers.
                each = tl.arange(0, MAX_SPLIT)[None, :, None]
                for base in range(0, tl.minimum(members, BLOCK_M), 4):
                    member, column = base + tl.arange(0, 4), d[None, None, :]
                    slots = (first_head + member)[:, None, None] * split + each
                    stored = (member < members)[:, None, None] & (each < parts)
                    logs = tl.load(PART_WEIGHTS + slots, stored, -1e30, cache_modifier=".cg")
                    values = tl.load(PARTS + slots * BLOCK_D + column, stored, 0.0, cache_modifier=".cg")
                    shares = tl.exp2(logs - tl.max(logs, 1, keep_dims=True))
                    tl.store(
                        OUT + (first_head + member)[:, None] * HEAD_SIZE + d[None, :],
                        tl.sum(values * shares, 1) / tl.sum(shares, 1),
                        (member < members)[:, None] & (d < HEAD_SIZE)[None, :],
                    )


@triton.jit
def _first_tile(CHUNK_STARTS: tl.tensor, chunk: tl.tensor, group: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Leaves every chunk enough tiles, with no table of them to build."""
    return (tl.load(CHUNK_STARTS + chunk) - tl.load(CHUNK_STARTS)) * group // BLOCK_M + chunk


@triton.jit(do_not_specialize=["chunks", "kv_heads", "group", "table_width", "window"])
def _attend_chunks(
    Q: tl.tensor,
    KEYS: tl.tensor,
    VALUES: tl.tensor,
    SCALES: tl.tensor,
    OUT: tl.tensor,
    POSITIONS: tl.tensor,
    ROWS: tl.tensor,
    PAGE_TABLE: tl.tensor,
    CHUNK_STARTS: tl.tensor,
    chunks: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    squash: tl.tensor,
    scale: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOWED: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    # The last tiles see the most keys, so they start first.
    kv_head, tile = tl.program_id(0) % kv_heads, (tl.num_programs(0) - 1 - tl.program_id(0)) // kv_heads
    chunk, beyond = 0, chunks
    while beyond - chunk > 1:
        middle = (chunk + beyond) // 2
        if _first_tile(CHUNK_STARTS, middle, group, BLOCK_M) <= tile:
            chunk = middle
        else:
            beyond = middle
    first_token = tl.load(CHUNK_STARTS + chunk)
    pairs = (tl.load(CHUNK_STARTS + chunk + 1) - first_token) * group
    first_pair = (tile - _first_tile(CHUNK_STARTS, chunk, group, BLOCK_M)) * BLOCK_M
    OPERAND: tl.constexpr = Q.dtype.element_ty if SCALES is None else tl.float16
    squash, scale, value_scale = _with_cache_scales(SCALES, kv_head, kv_heads, squash, scale, CAPPED)
    await_inputs(CHAINED)
    if first_pair < pairs:
        pages = PAGE_TABLE + tl.load(ROWS + first_token) * table_width
        first_position = tl.load(POSITIONS + first_token)
        pair, d = first_pair + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
        head = ((first_token + pair // group) * kv_heads + kv_head) * group + pair % group
        at, live = head[:, None] * HEAD_SIZE + d, (pair < pairs)[:, None] & (d < HEAD_SIZE)
        q, positions = tl.load(Q + at, live, 0.0).to(OPERAND), first_position + pair // group
        seen_by_all = (first_position + first_pair // group + 1) // BLOCK_N * BLOCK_N
        end = first_position + (tl.minimum(first_pair + BLOCK_M, pairs) - 1) // group + 1
        keys, values = KEYS + kv_head * HEAD_SIZE, VALUES + kv_head * HEAD_SIZE
        total, peak, mass = _nothing_seen(BLOCK_M, BLOCK_D)
        in_every_window = 0
        if WINDOWED:
            start = tl.maximum(first_position + first_pair // group + 1 - window, 0) // BLOCK_N * BLOCK_N
            in_every_window = tl.minimum(tl.cdiv(tl.maximum(end - window, 0), BLOCK_N) * BLOCK_N, seen_by_all)
            total, peak, mass = _attend(
                total, peak, mass, q, keys, values, pages, start, in_every_window, positions, kv_heads,
                window, squash, scale, HEAD_SIZE, PAGE_SIZE, WINDOWED, CAPPED, BLOCK_N, True,
            )  # fmt: skip
        total, peak, mass = _attend(
            total, peak, mass, q, keys, values, pages, in_every_window, seen_by_all, positions, kv_heads,
            window, squash, scale, HEAD_SIZE, PAGE_SIZE, WINDOWED, CAPPED, BLOCK_N, False,
        )  # fmt: skip
        total, peak, mass = _attend(
            total, peak, mass, q, keys, values, pages, seen_by_all, end, positions, kv_heads,
            window, squash, scale, HEAD_SIZE, PAGE_SIZE, WINDOWED, CAPPED, BLOCK_N, True,
        )  # fmt: skip
        tl.store(OUT + at, total * (value_scale / mass)[:, None], live)


def attention(
    queries: torch.Tensor,
    cache: torch.Tensor,
    cache_scales: torch.Tensor | None,
    batch: PagedBatch,
    scoring: Scoring,
    gpu: Gpu,
) -> torch.Tensor:
    tokens, heads, head_size = queries.shape
    kv_heads, table_width = cache.shape[3], batch.page_table.shape[1]
    group, block_d = heads // kv_heads, max(64, power_of_two(head_size))
    scale, window, cap = scoring
    squash = 2 * LOG2_E * scale / cap if cap else 0.0
    settings = (window or 0, squash, LOG2_E * (cap or scale), head_size, batch.page_size, bool(window), bool(cap))
    out = torch.empty_like(queries)
    tensors = (queries, *cache.unbind(), cache_scales, out, batch.positions, batch.rows, batch.page_table)
    if batch.singles:
        head_tiles = kv_heads * ceil_div(group, tiles.SINGLE_QUERIES)
        split = tiles.split_for(gpu, batch.singles * head_tiles)
        tile = tiles.single_tile(gpu, head_size, split)
        slots = batch.singles * heads * split if split > 1 else 1
        _attend_singles[head_tiles, batch.singles, split](
            *tensors, out.new_empty(slots, block_d, dtype=torch.float32), out.new_empty(slots, dtype=torch.float32),
            arrival_counters(out.device), kv_heads, group, table_width, *settings,
            tile.queries, tile.keys, block_d, tiles.MIN_PART, tiles.MAX_SPLIT,
            num_warps=tile.warps, num_stages=tile.stages, **gpu.chaining,
        )  # fmt: skip
    if chunks := len(batch.chunk_starts) - 1:
        tile = tiles.chunk_tile(gpu, head_size)
        _attend_chunks[(((tokens - batch.singles) * group // tile.queries + chunks) * kv_heads,)](
            *tensors, batch.chunk_starts, chunks, kv_heads, group, table_width, *settings,
            tile.queries, tile.keys, block_d,
            num_warps=tile.warps, num_stages=tile.stages, **gpu.chaining,
        )  # fmt: skip
    return out
