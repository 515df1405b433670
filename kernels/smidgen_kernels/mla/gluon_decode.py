"""`absorbed.py`'s attention for a step of decode tokens on Hopper, with two blocks of the cache in shared memory.

It copies the first two before its wait. One that may hold an entry of this very step is copied again after it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from smidgen_kernels.mla.absorbed import first_key
from smidgen_kernels.packed_matmul.ring import async_load, sync_warpgroup

KEYS = gl.constexpr(64)
LATENT = gl.constexpr(512)
ROPE = gl.constexpr(64)
ENTRY = gl.constexpr(LATENT + ROPE)
BY_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
BUFFER = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))


@gluon.jit
def _copy_rows(latents: gl.shared_memory_descriptor, ropes: gl.shared_memory_descriptor, rows: gl.tuple) -> None:
    """Rows that are not live become zeros, since a slot may hold NaN."""
    starts, live = rows
    async_load(latents, starts + gl.arange(0, LATENT, gl.SliceLayout(0, BY_ROWS))[None, :], live)
    async_load(ropes, starts + LATENT + gl.arange(0, ROPE, gl.SliceLayout(0, BY_ROWS))[None, :], live)


@gluon.jit
def _look_up(CACHE: gl.tensor, pages: gl.tensor, first: gl.tensor, end: gl.tensor, PAGE_SIZE: gl.constexpr) -> gl.tuple:
    """The rows of the block that begins there."""
    n = first + gl.arange(0, KEYS, gl.SliceLayout(1, BY_ROWS))[:, None]
    slot = gl.load(pages + n // PAGE_SIZE, n < end, 0) * PAGE_SIZE + n % PAGE_SIZE
    return CACHE + slot.to(gl.int64) * ENTRY, n < end


@gluon.jit(do_not_specialize=["table_width", "turn", "distinct_rows"])
def attend_decoded_entries(
    Q: gl.tensor,
    CACHE: gl.tensor,
    PARTS: gl.tensor,
    PART_WEIGHTS: gl.tensor,
    POSITIONS: gl.tensor,
    ROWS: gl.tensor,
    PAGE_TABLE: gl.tensor,
    table_width: gl.tensor,
    turn: gl.tensor,
    distinct_rows: gl.tensor,
    scale: gl.tensor,
    HEADS: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    BLOCK_M: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = Q.dtype.element_ty
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_M, 16])
    TILES_A_TOKEN: gl.constexpr = (HEADS + BLOCK_M - 1) // BLOCK_M
    token = gl.program_id(0) // TILES_A_TOKEN
    first_head = gl.program_id(0) % TILES_A_TOKEN * BLOCK_M
    part = gl.program_id(1)
    split = gl.num_programs(1)
    end = gl.load(POSITIONS + token) + 1
    pages = PAGE_TABLE + gl.load(ROWS + token) * table_width
    if part * turn >= end:
        return  # with no wait, so that its place is free. The first part always has work
    gdc_launch_dependents()
    latents = gl.allocate_shared_memory(DTYPE, [2, KEYS, LATENT], BUFFER)
    ropes = gl.allocate_shared_memory(DTYPE, [2, KEYS, ROPE], BUFFER)
    q_latent = gl.allocate_shared_memory(DTYPE, [BLOCK_M, LATENT], BUFFER)
    q_rope = gl.allocate_shared_memory(DTYPE, [BLOCK_M, ROPE], BUFFER)
    firsts = (first_key(0, turn), first_key(KEYS, turn))
    blocks = (_look_up(CACHE, pages, firsts[0], end, PAGE_SIZE), _look_up(CACHE, pages, firsts[1], end, PAGE_SIZE))
    for stage in gl.static_range(2):
        if firsts[stage] < end:
            _copy_rows(latents.index(stage), ropes.index(stage), blocks[stage])
    async_copy.commit_group()
    async_copy.wait_group(0)
    gdc_wait()

    head = first_head + gl.arange(0, BLOCK_M, gl.SliceLayout(1, BY_ROWS))[:, None]
    _copy_rows(q_latent, q_rope, (Q + (token.to(gl.int64) * HEADS + head) * ENTRY, head < HEADS))
    for stage in gl.static_range(2):
        if (firsts[stage] < end) & ((firsts[stage] + KEYS >= end) | (distinct_rows == 0)):
            _copy_rows(latents.index(stage), ropes.index(stage), blocks[stage])
        async_copy.commit_group()
    total = gl.zeros((LATENT, BLOCK_M), gl.float32, PRODUCT)
    masses = gl.zeros((KEYS, BLOCK_M), gl.float32, PRODUCT)
    peak = gl.full((1, BLOCK_M), -1e30, gl.float32, PRODUCT)
    rounds = (end - part * turn) // (split * turn)
    own_keys = rounds * turn + gl.minimum(end - part * turn - rounds * split * turn, turn)
    for done in range(0, own_keys, KEYS):
        slot = done // KEYS % 2
        upcoming = first_key(done + 2 * KEYS, turn)
        rows = _look_up(CACHE, pages, upcoming, end, PAGE_SIZE)
        async_copy.wait_group(1)
        fence_async_shared()
        sync_warpgroup()
        scores = gl.zeros_like(masses)
        scores = warpgroup_mma(ropes.index(slot), q_rope.permute((1, 0)), scores, use_acc=False, is_async=True)
        scores = warpgroup_mma(latents.index(slot), q_latent.permute((1, 0)), scores, is_async=True)
        scores = warpgroup_mma_wait(0, (scores,))
        n = first_key(done, turn) + gl.arange(0, KEYS, gl.SliceLayout(1, PRODUCT))[:, None]
        scores = gl.where(n < end, scores * scale, float("-inf"))
        new_peak = gl.maximum(peak, gl.max(scores, 0, keep_dims=True))
        weights = gl.exp2(scores - new_peak)
        decay = gl.exp2(peak - new_peak)
        peak = new_peak
        masses = masses * decay + weights
        BY_KEYS: gl.constexpr = gl.NVMMASharedLayout(2 * BLOCK_M, 16, 2)
        shared_weights = gl.allocate_shared_memory(DTYPE, [KEYS, BLOCK_M], BY_KEYS, weights.to(DTYPE))
        fence_async_shared()
        sync_warpgroup()
        total = warpgroup_mma(latents.index(slot).permute((1, 0)), shared_weights, total * decay)
        sync_warpgroup()
        if upcoming < end:
            _copy_rows(latents.index(slot), ropes.index(slot), rows)
        async_copy.commit_group()

    mass = gl.sum(masses, 0, keep_dims=True)
    result = gl.convert_layout((total * (1.0 / mass)).to(DTYPE).permute(1, 0), BY_ROWS)
    column = gl.arange(0, LATENT, gl.SliceLayout(0, BY_ROWS))[None, :]
    gl.store(PARTS + ((token.to(gl.int64) * HEADS + head) * split + part) * LATENT + column, result, head < HEADS)
    own_head = first_head + gl.arange(0, BLOCK_M, gl.SliceLayout(0, PRODUCT))[None, :]
    at = (token.to(gl.int64) * HEADS + own_head) * split + part
    gl.store(PART_WEIGHTS + at, peak + gl.log2(mass), own_head < HEADS)
