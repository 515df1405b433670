from itertools import pairwise

import torch
import torch.nn.functional as F

from smidgen_kernels.paging import PagedBatch

QUERIES_AT_ONCE = 256  # bounds the mask and the scores over a long context


def attend_run(queries: torch.Tensor, cache: torch.Tensor, batch: PagedBatch, start: int, end: int) -> torch.Tensor:
    """Attention for the tokens start to end, which belong to one request."""
    positions = batch.positions[start:end]
    length = int(positions[-1]) + 1
    pages = batch.page_table[int(batch.rows[start]), : -(-length // batch.page_size)]
    keys, values = cache.index_select(1, pages).flatten(1, 2)[:, None, :length].transpose(2, 3).float()
    visible = torch.arange(length, device=queries.device) <= positions[:, None]
    run = queries[None, start:end].transpose(1, 2).float()
    return F.scaled_dot_product_attention(run, keys, values, visible, enable_gqa=True)[0].transpose(0, 1)


def attend_chunks(queries: torch.Tensor, cache: torch.Tensor, batch: PagedBatch, out: torch.Tensor) -> None:
    for chunk_start, chunk_end in pairwise(batch.chunk_starts.tolist()):
        for start in range(chunk_start, chunk_end, QUERIES_AT_ONCE):
            end = min(start + QUERIES_AT_ONCE, chunk_end)
            out[start:end] = attend_run(queries, cache, batch, start, end)


def attention(queries: torch.Tensor, cache: torch.Tensor, batch: PagedBatch) -> torch.Tensor:
    """[tokens, heads, head size], from queries of that shape. The cache already holds the step's own keys."""
    out = torch.empty_like(queries)
    for token in range(batch.singles):
        out[token] = attend_run(queries, cache, batch, token, token + 1)[0]
    attend_chunks(queries, cache, batch, out)
    return out
