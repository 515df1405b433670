"""Attention over the cache's entries as they are, for decode tokens and short prefills in one launch.

A tile's columns are pairs of a token and a head, which all share one read of the entries. The products are transposed,
which makes the few heads the cheap dimension. The context is split into parts, which a second kernel joins: one token
may have a part on every processor, and that is too many for the last of them to join alone.

Shared memory has no room to copy a block while the one before it is multiplied. So on Hopper the next two are fetched
into the L2 cache meanwhile, and the first two while the kernels before this one still run.
"""

import torch
import triton
import triton.language as tl

from smidgen_kernels.attention.placing import place_tile, tile_count
from smidgen_kernels.attention.softmax import LOG2_E
from smidgen_kernels.gpu import Gpu, await_inputs, ceil_div
from smidgen_kernels.mla import tiles
from smidgen_kernels.paging import PagedBatch


@triton.jit
def load_rows(rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """That many values from each of these pointers, and zeros for the rest."""
    column = tl.arange(0, BLOCK)[None, :]
    wanted = column < WIDTH
    if live is not None:
        wanted &= live[:, None]
    return tl.load(rows[:, None] + column, wanted, 0.0)


@triton.jit
def entries_at(
    CACHE: tl.tensor, pages: tl.tensor, n: tl.tensor, end: tl.tensor, ENTRY: tl.constexpr, PAGE_SIZE: tl.constexpr
) -> tl.tensor:
    """From `end` on, a slot may hold NaN, so the last entry stands in. Masks would spill the registers."""
    held = tl.minimum(n, end - 1).to(tl.uint32)
    slot = tl.load(pages + held // PAGE_SIZE) * PAGE_SIZE + (held % PAGE_SIZE).to(tl.int32)
    return CACHE + slot.to(tl.int64) * ENTRY


@triton.jit
def first_key(done: tl.tensor, turn: tl.tensor) -> tl.tensor:
    """Of the block that follows this many keys of the program's part."""
    return (done // turn * tl.num_programs(1) + tl.program_id(1)) * turn + done % turn


@triton.constexpr_function
def _prefetch_ptx(size: int) -> str:
    return f"{{ .reg .pred p; setp.ne.u32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], {size}; mov.b32 $0, 0; }}"


@triton.jit
def _pages_to_prefetch(
    pages: tl.tensor, first: tl.tensor, end: tl.tensor, PAGE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """A block's pages, each in the first lane of a warp. The other lanes have -1."""
    lane = tl.arange(0, 32 * BLOCK_N // PAGE_SIZE)
    n = first + lane // 32 * PAGE_SIZE
    return tl.load(pages + n // PAGE_SIZE, (lane % 32 == 0) & (n < end), -1)


@triton.jit
def _prefetch(CACHE: tl.tensor, pages: tl.tensor, PAGE_VALUES: tl.constexpr) -> None:
    """Into Hopper's L2 cache. It is only a hint, and the cache stays coherent, so it may come before the wait."""
    addresses = (CACHE + pages.to(tl.int64) * PAGE_VALUES).to(tl.int64, bitcast=True)
    is_wanted = (pages >= 0).to(tl.int32)
    tl.inline_asm_elementwise(_prefetch_ptx(2 * PAGE_VALUES), "=r,l,r", [addresses, is_wanted], tl.int32, False, 1)


@triton.jit(do_not_specialize=["decode_tiles", "prefills", "table_width", "turn"])
def _attend_entries(
    Q: tl.tensor,
    CACHE: tl.tensor,
    PARTS: tl.tensor,
    PART_WEIGHTS: tl.tensor,
    POSITIONS: tl.tensor,
    ROWS: tl.tensor,
    PAGE_TABLE: tl.tensor,
    PREFILL_STARTS: tl.tensor,
    decode_tiles: tl.tensor,
    prefills: tl.tensor,
    table_width: tl.tensor,
    turn: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    ENTRY: tl.constexpr = LATENT + ROPE
    TILES_A_TOKEN: tl.constexpr = (HEADS + BLOCK_M - 1) // BLOCK_M
    tile = tl.program_id(0)
    part = tl.program_id(1)
    split = tl.num_programs(1)
    first_token = tile // TILES_A_TOKEN
    first_pair = tile % TILES_A_TOKEN * BLOCK_M
    pairs = HEADS
    if PREFILL_STARTS is not None:  # noqa: SIM102 (this one is decided when compiling)
        if tile >= decode_tiles:
            first_token, pairs, first_pair = place_tile(tile - decode_tiles, PREFILL_STARTS, prefills, HEADS, BLOCK_M)
    first_position = tl.load(POSITIONS + first_token)
    pages = PAGE_TABLE + tl.load(ROWS + first_token) * table_width
    end = first_position + (tl.minimum(first_pair + BLOCK_M, pairs) - 1) // HEADS + 1
    own_start = part * turn
    if (first_pair >= pairs) | (own_start >= end):
        return  # with no wait, so that its place is free. The first part of the first tile always has work
    # It loops over its own keys as if they lay end to end.
    rounds = (end - own_start) // (split * turn)
    own_keys = rounds * turn + tl.minimum(end - own_start - rounds * split * turn, turn)
    pair = first_pair + tl.arange(0, BLOCK_M)
    positions = tl.minimum(first_position + pair // HEADS, end - 1)
    at = first_token.to(tl.int64) * HEADS + pair
    total = tl.zeros((BLOCK_L, BLOCK_M), tl.float32)
    mass = tl.zeros((BLOCK_M,), tl.float32)
    peak = mass - 1e30  # finite, since a prefill's first tokens may see none of this part's keys
    if CHAINED:
        _prefetch(CACHE, _pages_to_prefetch(pages, own_start, end, PAGE_SIZE, BLOCK_N), PAGE_SIZE * ENTRY)
        second = _pages_to_prefetch(pages, first_key(BLOCK_N, turn), end, PAGE_SIZE, BLOCK_N)
        _prefetch(CACHE, second, PAGE_SIZE * ENTRY)
    await_inputs(CHAINED)
    q_latent = load_rows(Q + at * ENTRY, pair < pairs, LATENT, BLOCK_L)
    q_rope = load_rows(Q + at * ENTRY + LATENT, pair < pairs, ROPE, BLOCK_R)
    for done in tl.range(0, own_keys, BLOCK_N):
        if CHAINED:
            upcoming = _pages_to_prefetch(pages, first_key(done + 2 * BLOCK_N, turn), end, PAGE_SIZE, BLOCK_N)
        n = first_key(done, turn) + tl.arange(0, BLOCK_N)
        entries = entries_at(CACHE, pages, n, end, ENTRY, PAGE_SIZE)
        latents = load_rows(entries, None, LATENT, BLOCK_L)
        rope_keys = load_rows(entries + LATENT, None, ROPE, BLOCK_R)
        scores = tl.dot(latents, q_latent.T, tl.dot(rope_keys, q_rope.T))
        if CHAINED:
            _prefetch(CACHE, upcoming, PAGE_SIZE * ENTRY)
        scores = tl.where(n[:, None] <= positions[None, :], scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0))
        weights = tl.exp2(scores - new_peak[None, :])
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        mass = mass * decay + tl.sum(weights, 0)
        total = tl.dot(latents.T, weights.to(latents.dtype), total * decay[None, :])
    mass = tl.maximum(mass, 1e-30)
    slot = at * split + part
    column = tl.arange(0, BLOCK_L)[:, None]
    result = total * (1.0 / mass)[None, :]
    tl.store(PARTS + slot[None, :] * LATENT + column, result, (pair < pairs)[None, :] & (column < LATENT))
    tl.store(PART_WEIGHTS + slot, peak + tl.log2(mass), pair < pairs)


@triton.jit(do_not_specialize=["split", "turn"])
def _join_parts(
    PARTS: tl.tensor,
    PART_WEIGHTS: tl.tensor,
    OUT: tl.tensor,
    POSITIONS: tl.tensor,
    split: tl.tensor,
    turn: tl.tensor,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_L: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_L + tl.arange(0, BLOCK_L)
    part = tl.arange(0, BLOCK_P)
    has_work = part < tl.minimum(split, tl.load(POSITIONS + pair // HEADS) // turn + 1)
    slots = pair * split + part
    await_inputs(CHAINED)
    logs = tl.load(PART_WEIGHTS + slots, has_work, float("-inf"))
    results = tl.load(PARTS + slots[:, None] * LATENT + column, has_work[:, None] & (column < LATENT), 0.0)
    shares = tl.exp2(logs - tl.max(logs))
    tl.store(OUT + pair * LATENT + column, tl.sum(results * shares[:, None], 0) / tl.sum(shares), column < LATENT)


def room_for_parts(out: torch.Tensor, split: tiles.Split) -> tuple[torch.Tensor, torch.Tensor]:
    """For their results, and the logarithms of their weights."""
    tokens, heads, latent = out.shape
    parts = out.new_empty(tokens, heads, split.parts, latent) if split.parts > 1 else out
    return parts, out.new_empty(tokens, heads, split.parts, dtype=torch.float32)


def join_parts(
    parts: torch.Tensor, part_weights: torch.Tensor, out: torch.Tensor, batch: PagedBatch, split: tiles.Split, gpu: Gpu
) -> None:
    tokens, heads, latent = out.shape
    if split.parts > 1:
        block_parts, block_columns, warps = tiles.join_tile(split.parts)
        _join_parts[tokens * heads, ceil_div(latent, block_columns)](
            parts, part_weights, out, batch.positions, *split, heads, latent, block_parts, block_columns,
            num_warps=warps, **gpu.chaining,
        )  # fmt: skip


def attend_entries(
    queries: torch.Tensor, cache: torch.Tensor, batch: PagedBatch, scale: float, out: torch.Tensor, gpu: Gpu
) -> None:
    """From queries of [tokens, heads, entry] to each head's mix of the latents."""
    _, heads, latent = out.shape
    rope = cache.shape[-1] - latent
    prefills = len(batch.prefill_starts) - 1
    tile = tiles.attention_tile(gpu, heads, prefills > 0)
    decode_tiles = batch.decode_tokens * ceil_div(heads, tile.queries)
    all_tiles = decode_tiles + tile_count(batch, heads, tile.queries)
    split = tiles.split_for(gpu, all_tiles, tile)
    parts, part_weights = room_for_parts(out, split)
    _attend_entries[all_tiles, split.parts](
        queries, cache, parts, part_weights, batch.positions, batch.rows, batch.page_table,
        batch.prefill_starts if prefills else None, decode_tiles, prefills, batch.page_table.shape[1], split.turn,
        scale * LOG2_E, heads, latent, rope, batch.page_size, tile.queries, tile.keys, tiles.dot_size(latent),
        tiles.dot_size(rope), num_warps=tile.warps, num_stages=tile.stages, **gpu.chaining,
    )  # fmt: skip
    join_parts(parts, part_weights, out, batch, split, gpu)
