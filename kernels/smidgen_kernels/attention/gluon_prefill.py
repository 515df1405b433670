"""The kernel for chunks on Hopper, over tiles of 128 pairs.

One warp copies blocks of keys and of values, page by page, into two rings of buffers. Two warpgroups take 64 pairs
each, and while one has the tensor cores, the other computes its softmax. Blocks come from the last to the first.
A block's values are used a step after its keys, so each ring has its own barriers, and two stages are enough.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from smidgen_kernels.attention.gluon_softmax import as_operand, decayed, for_rows, weigh_lazily
from smidgen_kernels.attention.placing import (
    NO_SLOT,
    await_inputs_first,
    member_of,
    own_tiles,
    slot_of,
    tile_arguments,
    tile_at,
    tile_count,
)
from smidgen_kernels.attention.reference import Scoring
from smidgen_kernels.attention.softmax import TO_BASE_2, scoring_arguments, weigh
from smidgen_kernels.attention.tiles import GLUON_PAIRS
from smidgen_kernels.attention_plan import Parts, Plan
from smidgen_kernels.gpu import Gpu
from smidgen_kernels.packed_matmul.ring import descriptor, reinterpret, ring_barriers, sync_warpgroup, tma_load
from smidgen_kernels.paging import PagedBatch

PAIRS = gl.constexpr(GLUON_PAIRS)
STRIP = gl.constexpr(64)  # the values of a head that one copy takes, which is as wide as the swizzle
BUFFER = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))
LONG_CHUNK = 1024  # tokens


@gluon.jit
def _copy_block(
    CACHE: tma.tensor_descriptor,
    ring: gl.tuple,
    count: gl.tensor,
    pages: gl.tuple,
    first_page: gl.tensor,
    filled_slots: gl.tensor,
    kv_head: gl.tensor,
) -> None:
    """A slot past the tile's end may hold a NaN, which a weight of 0 would not hide.

    So the last page is copied from before its start, where the copy gives zeros, and ends with the tile's last key.
    """
    buffers, filled, emptied = ring
    STAGES: gl.constexpr = buffers.shape[0]
    HEAD_SIZE: gl.constexpr = buffers.shape[2]
    PAGE_SIZE: gl.constexpr = CACHE.block_shape[1]
    PAGES: gl.constexpr = buffers.shape[1] // PAGE_SIZE
    COPIES: gl.constexpr = [HEAD_SIZE // STRIP * PAGES, 1, PAGE_SIZE, STRIP]
    stage = count % STAGES
    copies = reinterpret(buffers.index(stage), CACHE.dtype, COPIES, CACHE.layout)
    done = filled.index(stage)
    mbarrier.wait(emptied.index(stage), count // STAGES & 1 ^ 1)
    mbarrier.expect(done, COPIES[0] * CACHE.block_type.nbytes)
    for page in gl.static_range(PAGES):
        slot = gl.minimum(filled_slots - (page + 1) * PAGE_SIZE, 0)
        for strip in gl.static_range(HEAD_SIZE // STRIP):
            column = kv_head * HEAD_SIZE + strip * STRIP
            tma_load(CACHE, [first_page + pages[page], slot, column], done, copies.index(strip * PAGES + page))


@gluon.jit
def _copy_blocks(CACHE: tma.tensor_descriptor, rings: gl.tuple, work: gl.tuple, table: gl.tuple) -> None:
    key_ring, value_ring = rings
    ROWS, PAGE_TABLE, table_width, cache_pages = table
    PAGE_SIZE: gl.constexpr = CACHE.block_shape[1]
    KEYS: gl.constexpr = key_ring[0].shape[1]
    count = 0
    first_index, beyond, stride = own_tiles(work)
    for index in range(first_index, beyond, stride):
        kv_head = index % work[4]
        rows, keys, _result = tile_at(work, index, PAIRS)
        start, end, _first_position = keys
        row = PAGE_TABLE + gl.load(ROWS + rows[0]) * table_width + start // PAGE_SIZE
        blocks = gl.cdiv(end, KEYS)
        for step in range(blocks):
            first = (blocks - 1 - step) * KEYS
            pages = ()  # type: tuple[gl.tensor, ...]
            for page in gl.static_range(KEYS // PAGE_SIZE):
                pages += (gl.load(row + gl.minimum(first + page * PAGE_SIZE, end - 1) // PAGE_SIZE),)
            _copy_block(CACHE, key_ring, count, pages, 0, end - first, kv_head)
            _copy_block(CACHE, value_ring, count, pages, cache_pages, end - first, kv_head)
            count += 1


@gluon.jit
def _await_block(ring: gl.tuple, count: gl.tensor) -> gl.shared_memory_descriptor:
    buffers, filled, _emptied = ring
    STAGES: gl.constexpr = buffers.shape[0]
    mbarrier.wait(filled.index(count % STAGES), count // STAGES & 1)
    return buffers.index(count % STAGES)


@gluon.jit
def _release(ring: gl.tuple, count: gl.tensor) -> None:
    """One thread speaks for all four warps, so `sync_warpgroup` comes first."""
    buffers, _filled, emptied = ring
    mbarrier.arrive(emptied.index(count % buffers.shape[0]))


@gluon.jit
def _start_scores(q: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor, SCORES: gl.constexpr) -> gl.tensor:
    KEYS: gl.constexpr = keys.shape[0]
    zeros = gl.zeros((PAIRS // 2, KEYS), gl.float32, SCORES)
    return warpgroup_mma(q, keys.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def _step(
    state: gl.tuple,
    q: gl.shared_memory_descriptor,
    rings: gl.tuple,
    count: gl.tensor,
    visible: gl.tensor,
    scale: gl.tensor,
    SCORES: gl.constexpr,
) -> tuple[gl.tensor, ...]:
    """Weigh one block, while the values of the one before it are added."""
    total, weights, peak, mass = state
    key_ring, value_ring = rings
    operand = as_operand(weights, total, q.dtype)
    scoring = _start_scores(q, _await_block(key_ring, count), SCORES)
    adding = warpgroup_mma(operand, value_ring[0].index((count - 1) % value_ring[0].shape[0]), total, is_async=True)
    scores = warpgroup_mma_wait(1, (scoring,))
    if visible is not None:
        scores = gl.where(visible, scores, float("-inf"))
    weights, decay, peak, mass = weigh_lazily(scores, peak, mass, scale)
    _await_block(value_ring, count)  # here, since its loop keeps ptxas from moving the next wait above the softmax
    total, operand, weights = warpgroup_mma_wait(0, (adding, operand, weights))  # the operand's registers last till now
    sync_warpgroup()
    _release(key_ring, count)
    _release(value_ring, count - 1)
    return decayed(total, decay), weights, peak, mass


@gluon.jit
def _visible_in_last_block(n: gl.tensor, positions: gl.tensor, end: gl.tensor, PAGE_SIZE: gl.constexpr) -> gl.tensor:
    """The keys of the last page lie `gap` places late."""
    KEYS: gl.constexpr = n.shape[1]
    last_page = (end - 1) % KEYS // PAGE_SIZE * PAGE_SIZE
    gap = -end & PAGE_SIZE - 1
    newest = gl.minimum(positions, end - 1) - (end - 1) // KEYS * KEYS
    newest += gl.where(newest >= last_page, gap, 0)
    return (n <= newest) & ((n < last_page) | (n >= last_page + gap))


@gluon.jit
def _attend_tiles(
    tensors: gl.tuple,
    q: gl.shared_memory_descriptor,
    rings: gl.tuple,
    work: gl.tuple,
    scale: gl.tensor,
    SINKS: gl.tensor,
    PAGE_SIZE: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    Q, OUT, PARTS, PART_WEIGHTS, MEMBERS = tensors
    key_ring, value_ring = rings
    KEYS: gl.constexpr = key_ring[0].shape[1]
    OWN: gl.constexpr = q.shape[0]
    HEAD_SIZE: gl.constexpr = q.shape[1]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    TOTAL: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEAD_SIZE, 16])
    HEADS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    _positions, _starts, _tiles, chunks, kv_heads, group, _count = work
    n = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))[None, :]
    d = gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, HEADS))[None, :]
    count = 0
    first_index, beyond, stride = own_tiles(work)
    for index in range(first_index, beyond, stride):
        kv_head = index % kv_heads
        rows, keys, result = tile_at(work, index, PAIRS)
        first_token, first_pair, pairs = rows
        start, end, first_position = keys
        if end > 0:
            first_pair += HALF * OWN
            pair = first_pair + gl.arange(0, OWN, gl.SliceLayout(1, HEADS))[:, None]
            token = member_of(MEMBERS, result[0], pair // group, (pair < pairs) & (chunks == 0), first_token)
            head = (token * kv_heads + kv_head) * group + pair % group
            scored_pair = first_pair + gl.arange(0, OWN, gl.SliceLayout(1, SCORES))
            is_part = result[1] != NO_SLOT
            slot = slot_of(MEMBERS, result, scored_pair // group, is_part & (scored_pair < pairs))
            mass = gl.zeros((OWN,), gl.float32, gl.SliceLayout(1, SCORES))
            peak = mass - 1e30
            if SINKS is not None:  # in the first part alone, so that they count once
                sinks = gl.load(SINKS + kv_head * group + scored_pair % group, start == 0, float("-inf"))
                peak = gl.maximum(peak, sinks * TO_BASE_2)
                mass += gl.where(start == 0, 1.0, 0.0)
            q.store(gl.load(Q + head * HEAD_SIZE + d, pair < pairs, 0.0))
            fence_async_shared()
            sync_warpgroup()
            positions = first_position + scored_pair[:, None] // group
            last = (end - 1) // KEYS
            scores = warpgroup_mma_wait(0, (_start_scores(q, _await_block(key_ring, count), SCORES),))
            sync_warpgroup()
            _release(key_ring, count)
            scores = gl.where(_visible_in_last_block(n, positions, end, PAGE_SIZE), scores, float("-inf"))
            weights, _decay, peak, mass = weigh(scores, peak, mass, scale)
            _await_block(value_ring, count)
            state = (gl.zeros((OWN, HEAD_SIZE), gl.float32, TOTAL), weights, peak, mass)
            seen_by_all = gl.minimum((first_position + first_pair // group + 1) // KEYS, last)
            for step in range(last - seen_by_all):
                count += 1
                visible = n <= positions - (last - 1 - step) * KEYS
                state = _step(state, q, rings, count, visible, scale, SCORES)
            for _block in range(seen_by_all):
                count += 1
                state = _step(state, q, rings, count, None, scale, SCORES)
            total, weights, peak, mass = state
            operand = as_operand(weights, total, q.dtype)
            adding = warpgroup_mma(operand, _await_block(value_ring, count), total, is_async=True)
            total = warpgroup_mma_wait(0, (adding,))
            sync_warpgroup()
            _release(value_ring, count)
            count += 1
            total *= for_rows(1.0 / mass, total)
            if is_part:
                at = (slot * kv_heads + kv_head) * group + scored_pair % group
                column = gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, TOTAL))[None, :]
                gl.store(PARTS + for_rows(at, total) * HEAD_SIZE + column, total, for_rows(scored_pair, total) < pairs)
                gl.store(PART_WEIGHTS + at, peak + gl.log2(mass), scored_pair < pairs)
            else:
                q.store(total.to(q.dtype))
                gl.store(OUT + head * HEAD_SIZE + d, q.load(HEADS), pair < pairs)


@gluon.jit
def _new_ring(DTYPE: gl.constexpr, HEAD_SIZE: gl.constexpr) -> gl.tuple:
    """Heads of 256 leave neither registers nor shared memory for more."""
    STAGES: gl.constexpr = 3 if HEAD_SIZE <= 128 else 2
    KEYS: gl.constexpr = 128 if HEAD_SIZE <= 128 else 64
    filled, emptied = ring_barriers(STAGES)
    return gl.allocate_shared_memory(DTYPE, [STAGES, KEYS, HEAD_SIZE], BUFFER), filled, emptied


@gluon.jit(do_not_specialize=["chunks", "kv_heads", "group", "tiles", "table_width", "cache_pages"])
def _attend_prefills_by_pages(
    Q: gl.tensor,
    CACHE: tma.tensor_descriptor,
    OUT: gl.tensor,
    PARTS: gl.tensor,
    PART_WEIGHTS: gl.tensor,
    POSITIONS: gl.tensor,
    ROWS: gl.tensor,
    PAGE_TABLE: gl.tensor,
    STARTS: gl.tensor,
    TILES: gl.tensor,
    MEMBERS: gl.tensor,
    chunks: gl.tensor,
    kv_heads: gl.tensor,
    group: gl.tensor,
    tiles: gl.tensor,
    table_width: gl.tensor,
    cache_pages: gl.tensor,
    scale: gl.tensor,
    SINKS: gl.tensor,
    HEAD_SIZE: gl.constexpr,
) -> None:
    PAGE_SIZE: gl.constexpr = CACHE.block_shape[1]
    rings = (_new_ring(CACHE.dtype, HEAD_SIZE), _new_ring(CACHE.dtype, HEAD_SIZE))
    queries = gl.allocate_shared_memory(CACHE.dtype, [2, PAIRS // 2, HEAD_SIZE], BUFFER)
    work = (POSITIONS, STARTS, TILES, chunks, kv_heads, group, tiles)
    tensors = (Q, OUT, PARTS, PART_WEIGHTS, MEMBERS)
    await_inputs_first()
    gl.warp_specialize(
        [
            (_attend_tiles, (tensors, queries.index(0), rings, work, scale, SINKS, PAGE_SIZE, 0)),
            (_attend_tiles, (tensors, queries.index(1), rings, work, scale, SINKS, PAGE_SIZE, 1)),
            (_copy_blocks, (CACHE, rings, work, (ROWS, PAGE_TABLE, table_width, cache_pages))),
        ],
        [4, 1],  # warps, and then registers, of the last two
        [232, 40],
    )


def attend_prefills(
    queries: torch.Tensor,
    cache: torch.Tensor,
    batch: PagedBatch,
    scoring: Scoring,
    out: torch.Tensor,
    gpu: Gpu,
    plan: Plan | None,
    parts: Parts,
) -> None:
    _, pages, page_size, kv_heads, head_size = cache.shape
    group = queries.shape[1] // kv_heads
    tiles = (len(plan.lane_starts) - 1 if plan else tile_count(batch, group, PAIRS.value)) * kv_heads
    by_pages = descriptor(cache.view(2 * pages, page_size, -1), 1, page_size, STRIP.value)
    # Short tiles gain from a program that copies for its next one. Long ones are better handed out as programs end.
    are_long = len(queries) - batch.decode_tokens >= LONG_CHUNK * (len(batch.prefill_starts) - 1)
    _attend_prefills_by_pages[(tiles if plan or are_long else min(tiles, gpu.processors),)](
        queries, by_pages, out, *parts, batch.positions, batch.rows, batch.page_table, *tile_arguments(batch, plan),
        kv_heads, group, tiles, batch.page_table.shape[1], pages, scoring_arguments(scoring)[2], scoring.sinks,
        head_size, maxnreg=168, launch_pdl=True,
    )  # fmt: skip
