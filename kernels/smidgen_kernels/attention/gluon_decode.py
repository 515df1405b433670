"""The kernel for single tokens on Hopper. A program takes the query heads of one KV head, and a part of their context.

Given a `Rope`, it also does the work of `rope_and_store`. The cache then has nothing to wait for: pages are copied
while the kernels before this one run, and the new key and value never pass through it.

With a plan, it runs beside the prefill kernel. That one lets it start only once the queries and keys are written, so
just one program waits, at its end, to keep the chain whole.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from smidgen_kernels.attention import tiles
from smidgen_kernels.attention.gluon_pages import PAGE_SIZE, attend_pages, axes, by_rows, copy_block, look_up
from smidgen_kernels.attention.placing import NO_SLOT, keep_the_chain, own_piece, piece_arguments
from smidgen_kernels.attention.reference import Scoring
from smidgen_kernels.attention.softmax import TO_BASE_2, scoring_arguments, with_cache_scales
from smidgen_kernels.attention_plan import PIECE_COLUMNS, Parts, Plan
from smidgen_kernels.gpu import Gpu, arrival_counters, arrives_last
from smidgen_kernels.paging import PagedBatch
from smidgen_kernels.rope.gluon_heads import load_turns, partners_of, turned
from smidgen_kernels.rope.triton_kernel import as_stored, query_scale_at

MIN_PART, PREFETCHED = gl.constexpr(64), gl.constexpr(128)  # keys of each part


class Rope(NamedTuple):
    """What `rope_and_store` takes, as the kernel's arguments."""

    norms: torch.Tensor | None = None
    rotation: torch.Tensor | None = None
    rotation_rows: torch.Tensor | None = None
    eps: float = 0.0
    beta: float | None = None
    period: int | None = None
    normed_values: bool = False
    pairs: int | None = None  # None if the queries are given and the cache is written


NO_ROPE = Rope()


@gluon.jit
def _prefetch(
    source: gl.tuple, pages: gl.tensor, start: gl.tensor, end: gl.tensor, KV_HEADS: gl.constexpr, WORDS: gl.constexpr
) -> None:
    """Into L2, where the writes of the kernels that still run will reach it too."""
    if start < end:
        n = gl.minimum(start + gl.arange(0, PREFETCHED, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), end - 1)
        at = (gl.load(pages + n // PAGE_SIZE) * PAGE_SIZE + n % PAGE_SIZE).to(gl.int64) * (KV_HEADS * WORDS)
        for word in gl.static_range(0, WORDS, 32):
            gl.inline_asm_elementwise(
                "prefetch.global.L2 [$1]; prefetch.global.L2 [$2]; mov.b32 $0, 0;", "=r,l,l",
                [source[0] + at + word, source[1] + at + word], gl.int32, False, 1,
            )  # fmt: skip


@gluon.jit
def _merged(state: gl.tuple, totals: gl.tensor, peaks: gl.tensor, masses: gl.tensor) -> tuple[gl.tensor, ...]:
    """Add the states that lie along the first axis."""
    total, peak, mass = state
    new_peak = gl.maximum(peak, gl.max(peaks, 0, keep_dims=True))
    shares = gl.exp2(peaks - new_peak)
    decay = gl.exp2(peak - new_peak)
    total = total * decay + gl.sum(totals * shares, 0, keep_dims=True)
    return total, new_peak, mass * decay + gl.sum(masses * shares, 0, keep_dims=True)


@gluon.jit(do_not_specialize=["planned", "group", "table_width", "window", "period"])
def _attend_decodes_by_pages(
    Q: gl.tensor,
    KEYS: gl.tensor,
    VALUES: gl.tensor,
    SCALES: gl.tensor,
    OUT: gl.tensor,
    POSITIONS: gl.tensor,
    ROWS: gl.tensor,
    PAGE_TABLE: gl.tensor,
    PARTS: gl.tensor,
    PART_WEIGHTS: gl.tensor,
    ARRIVALS: gl.tensor,
    COUNTS: gl.tensor,
    PIECES: gl.tensor,
    planned: gl.tensor,
    group: gl.tensor,
    table_width: gl.tensor,
    window: gl.tensor,
    squash: gl.tensor,
    scale: gl.tensor,
    SINKS: gl.tensor,
    NORMS: gl.tensor,
    ROTATION: gl.tensor,
    ROTATION_ROWS: gl.tensor,
    eps: gl.tensor,
    beta: gl.tensor,
    period: gl.tensor,
    NORMED_VALUES: gl.constexpr,
    PAIRS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    MEMBERS: gl.constexpr,
    HEAD_SIZE: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    BLOCK: gl.constexpr = WARPS * PAGE_SIZE
    WORDS: gl.constexpr = HEAD_SIZE if SCALES is None else HEAD_SIZE // 2
    OPERAND: gl.constexpr = Q.dtype.element_ty if SCALES is None else gl.float16
    HEADS: gl.constexpr = by_rows(HEAD_SIZE, min(8, MEMBERS * HEAD_SIZE // (32 * WARPS)), [1, WARPS, 1])
    BUFFER: gl.constexpr = gl.SwizzledSharedLayout(8, max(1, 64 // WORDS), min(8, WORDS // 8), [2, 1, 0])

    gdc_launch_dependents()
    kv_head = gl.program_id(0)
    token = gl.program_id(1)
    index = gl.program_id(2)
    split = gl.num_programs(2)
    if PAIRS is None:
        has_piece, token, oldest, bound, planned_slot = own_piece(COUNTS, PIECES, planned)
        if not has_piece:
            keep_the_chain(planned != 0)
            return
        position = gl.minimum(gl.load(POSITIONS + token), bound - 1)
    else:
        oldest = 0
        planned_slot: gl.constexpr = NO_SLOT  # type: ignore[no-redef]
        position = gl.load(POSITIONS + token)
    is_first = (oldest == 0) & (index == 0)
    table = PAGE_TABLE + gl.load(ROWS + token) * table_width
    row = 0 if PAIRS is None else gl.load(ROTATION_ROWS + token)
    scoring, key_scale, value_scale = with_cache_scales(SCALES, kv_head, KV_HEADS, (window, squash, scale), False)
    scale = scoring[2]
    if beta is not None:
        scale *= query_scale_at(position, beta, period)
    oldest = gl.where(window > 0, gl.maximum(position + 1 - window, 0), oldest)
    start = oldest // PAGE_SIZE * PAGE_SIZE
    part_length = gl.cdiv(gl.maximum(gl.cdiv(position + 1 - start, split), MIN_PART), BLOCK) * BLOCK
    parts = gl.cdiv(position + 1 - start, part_length)
    if index >= parts:
        return  # with no wait, so that its place is free for the next kernel
    start += index * part_length
    end = gl.minimum(start + part_length, position + (PAIRS is None))
    source = (KEYS + kv_head * WORDS, VALUES + kv_head * WORDS)
    part = (table, start, end)
    ring = (
        gl.allocate_shared_memory(gl.int16, [STAGES, WARPS, PAGE_SIZE, WORDS], BUFFER),
        gl.allocate_shared_memory(gl.int16, [STAGES, WARPS, PAGE_SIZE, WORDS], BUFFER),
    )
    pages = ()  # type: tuple[gl.tensor, ...]
    for stage in gl.static_range(STAGES + 1):
        pages += (look_up(part, start + stage * BLOCK, WORDS),)
    each, member, d = axes(8, MEMBERS, HEAD_SIZE, HEADS)
    head = (token * KV_HEADS + kv_head) * group + member
    is_member = member < group
    zero = gl.zeros((1, MEMBERS, 1), gl.float32, HEADS)
    nothing = (gl.zeros((1, MEMBERS, HEAD_SIZE), gl.float32, HEADS), zero - 1e30, zero)
    if SINKS is not None:  # in the first part alone, so that they count once
        sinks = gl.load(SINKS + kv_head * group + member, is_member & is_first, float("-inf")) * TO_BASE_2
    if PAIRS is None:
        if planned == 0:
            _prefetch(source, table, start, gl.minimum(start + PREFETCHED, end), KV_HEADS, WORDS)
            gdc_wait()
        q = gl.load(Q + head * HEAD_SIZE + d, is_member, 0.0, cache_modifier=".cg")
        state = nothing
    else:
        slot = gl.load(table + position // PAGE_SIZE) * PAGE_SIZE + position % PAGE_SIZE
        partners = partners_of(d, PAIRS)
        query_turns = load_turns(ROTATION, row, NORMS, d, PAIRS)
        key_turns = query_turns if NORMS is None else load_turns(ROTATION, row, NORMS + HEAD_SIZE, d, PAIRS)
    for stage in gl.static_range(STAGES):
        copy_block(ring, stage, source, pages[stage], start + stage * BLOCK, end, KV_HEADS)
    if PAIRS is not None:
        own = Q + token * KV_HEADS * (group + 2) * HEAD_SIZE
        queries = own + (kv_head * group + member) * HEAD_SIZE
        own = own + (KV_HEADS * group + kv_head) * HEAD_SIZE
        gdc_wait()
        q = gl.load(queries + d, is_member, 0.0)
        query_partners = gl.load(queries + partners, is_member, 0.0)
        key = gl.load(own + d)
        key_partners = gl.load(own + partners)
        value = gl.load(own + KV_HEADS * HEAD_SIZE + d)
        q = turned(q, query_partners, query_turns, eps, NORMS).to(q.dtype)
        key = turned(key, key_partners, key_turns, eps, NORMS)
        if NORMED_VALUES:
            value = turned(value, value, (1.0, 0.0), eps, NORMS)
            if SCALES is None:  # on the way to FP8, a second rounding would change some values
                value = value.to(q.dtype)
        if SCALES is not None:
            key = as_stored(key, key_scale)
            value = as_stored(value.to(gl.float32), value_scale)
        key = key.to(value.dtype)
        new = (slot.to(gl.int64) * KV_HEADS + kv_head) * HEAD_SIZE + d
        is_last = index == parts - 1  # a branch would put off the loads
        gl.store(KEYS.to(gl.pointer_type(value.dtype)) + new, key, is_last)
        gl.store(VALUES.to(gl.pointer_type(value.dtype)) + new, value, is_last)
        score = gl.sum(q.to(gl.float32) * key.to(gl.float32), 2, keep_dims=True) * scale
        state = (nothing[0] + value.to(gl.float32), gl.where(is_last, score, float("-inf")), zero + 1.0)

    of_warps = attend_pages(q.to(OPERAND), ring, source, part, pages[STAGES], oldest, scale, KV_HEADS)
    total, peak, mass = _merged(state, *of_warps)
    if SINKS is not None:
        total, peak, mass = _merged((total, peak, mass), nothing[0], sinks, 1.0)
    result = total * (value_scale / mass)
    if planned_slot != NO_SLOT:
        own_heads = (planned_slot * KV_HEADS + kv_head) * group + member
        gl.store(PARTS + own_heads * HEAD_SIZE + d, result, is_member)
        gl.store(PART_WEIGHTS + own_heads, peak + gl.log2(mass), is_member)
    elif parts == 1:
        gl.store(OUT + head * HEAD_SIZE + d, result, is_member)
    else:
        gl.store(PARTS + (head * split + index) * HEAD_SIZE + d, result, is_member)
        gl.store(PART_WEIGHTS + head * split + index, peak + gl.log2(mass), is_member)
        if arrives_last(ARRIVALS + token * KV_HEADS + kv_head, parts):
            state = nothing
            for first in range(0, parts, each.shape[0]):
                slots = head * split + first + each
                stored = is_member & (first + each < parts)
                results = gl.load(PARTS + slots * HEAD_SIZE + d, stored, 0.0, cache_modifier=".cg")
                logs = gl.load(PART_WEIGHTS + slots, stored, float("-inf"), cache_modifier=".cg")
                state = _merged(state, results, logs, 1.0)
            gl.store(OUT + head * HEAD_SIZE + d, state[0] * (1.0 / state[2]), is_member)
    if PAIRS is None:
        keep_the_chain(planned != 0)


def attend_decodes(
    inputs: torch.Tensor,
    cache: torch.Tensor,
    cache_scales: torch.Tensor | None,
    batch: PagedBatch,
    scoring: Scoring,
    out: torch.Tensor,
    gpu: Gpu,
    plan: Plan | None,
    parts: Parts,
    rope: Rope = NO_ROPE,
) -> None:
    """`inputs` are the queries, or else qkv."""
    kv_heads, head_size = cache.shape[3:]
    group = out.shape[1] // kv_heads
    pieces = len(plan.pieces) // PIECE_COLUMNS if plan else batch.decode_tokens
    tile = tiles.page_tile(
        gpu, tiles.programs_reaching_every_tile(gpu) if plan else pieces * kv_heads, cache_scales is not None
    )
    if tile.split > 1:
        parts = Parts.empty(out, pieces * tile.split, head_size)
    _attend_decodes_by_pages[kv_heads, pieces, tile.split](
        inputs, *cache.view(torch.int16).unbind(), cache_scales, out, batch.positions, batch.rows, batch.page_table,
        *parts, arrival_counters(out.device), *piece_arguments(batch, plan), group, batch.page_table.shape[1],
        *scoring_arguments(scoring), scoring.sinks, *rope, kv_heads, 4 if group <= 4 else 8, head_size, tile.stages,
        num_warps=tile.warps, launch_pdl=True,
    )  # fmt: skip
