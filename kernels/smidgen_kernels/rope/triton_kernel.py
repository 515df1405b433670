import torch
import triton
import triton.language as tl

from smidgen_kernels.gpu import Gpu, await_inputs, ceil_div, power_of_two
from smidgen_kernels.paging import PagedBatch

HEADS_PER_PROGRAM = 16


@triton.jit(do_not_specialize=["heads", "kv_heads", "table_width"])
def _rope_and_store(
    QKV: tl.tensor,
    ROTATION: tl.tensor,
    QUERIES: tl.tensor,
    KEYS: tl.tensor,
    VALUES: tl.tensor,
    POSITIONS: tl.tensor,
    ROWS: tl.tensor,
    PAGE_TABLE: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    table_width: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_SIZE // 2
    token = tl.program_id(0).to(tl.int64)
    head, d = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
    position = tl.load(POSITIONS + token)
    page = tl.load(PAGE_TABLE + tl.load(ROWS + token) * table_width + position // PAGE_SIZE)
    cos = tl.load(ROTATION + position * HEAD_SIZE + d, d < HALF)
    sin = tl.load(ROTATION + position * HEAD_SIZE + HALF + d, d < HALF)
    await_inputs(CHAINED)

    is_query, is_value = head < heads, head >= heads + kv_heads
    live = (head < heads + 2 * kv_heads) & (d < HALF)
    source = QKV + (token * (heads + 2 * kv_heads) + head) * HEAD_SIZE + d
    first, second = tl.load(source, live), tl.load(source + HALF, live)
    rotated_first, rotated_second = first * cos - second * sin, second * cos + first * sin

    query = QUERIES + (token * heads + head) * HEAD_SIZE + d
    tl.store(query, rotated_first, live & is_query)
    tl.store(query + HALF, rotated_second, live & is_query)
    key = ((page.to(tl.int64) * PAGE_SIZE + position % PAGE_SIZE) * kv_heads + head - heads) * HEAD_SIZE + d
    tl.store(KEYS + key, rotated_first, live & ~is_query & ~is_value)
    tl.store(KEYS + key + HALF, rotated_second, live & ~is_query & ~is_value)
    tl.store(VALUES + key - kv_heads * HEAD_SIZE, first, live & is_value)
    tl.store(VALUES + key - kv_heads * HEAD_SIZE + HALF, second, live & is_value)


def rope_and_store(
    qkv: torch.Tensor, rotation: torch.Tensor, cache: torch.Tensor, batch: PagedBatch, gpu: Gpu
) -> torch.Tensor:
    kv_heads, head_size = cache.shape[3:]
    all_heads = qkv.shape[1] // head_size
    queries = qkv.new_empty(len(qkv), all_heads - 2 * kv_heads, head_size)
    _rope_and_store[len(qkv), ceil_div(all_heads, HEADS_PER_PROGRAM)](
        qkv, rotation, queries, *cache.unbind(), batch.positions, batch.rows, batch.page_table,
        queries.shape[1], kv_heads, batch.page_table.shape[1],
        head_size, batch.page_size, HEADS_PER_PROGRAM, power_of_two(head_size // 2), **gpu.chaining,
    )  # fmt: skip
    return queries
