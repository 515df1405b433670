"""Single tokens read the pages where they lie. Chunks are worth gathering them for, so they go to the reference."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch

from smidgen_kernels.attention.reference import attend_chunks
from smidgen_kernels.cpu import parallel_for
from smidgen_kernels.paging import PagedBatch


@functools.cache
def _attend_singles(head_size: int) -> Callable[..., None]:
    """Compiled for one head size, so that the inner loops have a known length."""

    @parallel_for(head_size)
    def attend(queries: Any, cache: Any, positions: Any, rows: Any, page_table: Any, out: Any) -> None:
        heads = queries.shape[1]
        page_size, group, scale = cache.shape[2], heads // cache.shape[3], np.float32(head_size**-0.5)
        for task in numba.prange(len(queries) * heads):
            token, head = np.int64(task) // heads, np.int64(task) % heads
            row, kv_head, length = rows[token], np.uint64(head // group), positions[token] + 1
            scores = np.empty(length, np.float32)
            for first in range(0, length, page_size):
                page = np.uint64(page_table[row, first // page_size])
                for place in range(min(page_size, length - first)):
                    score = np.float32(0)
                    for d in range(head_size):
                        score += queries[token, head, d] * cache[0, page, place, kv_head, d]
                    scores[first + place] = score * scale
            peak, mass, total = scores.max(), np.float32(0), np.zeros(head_size, np.float32)
            for first in range(0, length, page_size):
                page = np.uint64(page_table[row, first // page_size])
                for place in range(min(page_size, length - first)):
                    weight = np.exp(scores[first + place] - peak)
                    mass += weight
                    for d in range(head_size):
                        total[d] += weight * cache[1, page, place, kv_head, d]
            for d in range(head_size):
                out[token, head, d] = total[d] / mass

    return attend


def attention(queries: torch.Tensor, cache: torch.Tensor, batch: PagedBatch) -> torch.Tensor:
    out = torch.empty_like(queries)
    if batch.singles:
        tensors = (queries[: batch.singles], cache, batch.positions, batch.rows, batch.page_table, out)
        _attend_singles(queries.shape[2])(*(tensor.numpy() for tensor in tensors))
    attend_chunks(queries, cache, batch, out)
    return out
