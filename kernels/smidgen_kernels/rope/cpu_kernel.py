from typing import Any

import numpy as np
import torch

from smidgen_kernels.cpu import serial
from smidgen_kernels.paging import PagedBatch


@serial
def _rope_and_store(qkv: Any, rotation: Any, cache: Any, positions: Any, slots: Any) -> Any:
    _, _, page_size, kv_heads, head_size = cache.shape
    source, half = qkv.reshape(len(qkv), -1, head_size), head_size // 2
    heads = source.shape[1] - 2 * kv_heads
    queries = np.empty((len(qkv), heads, head_size), np.float32)
    for token in range(len(qkv)):
        page, place = divmod(slots[token], page_size)
        cos, sin = rotation[positions[token], 0], rotation[positions[token], 1]
        for head in range(heads + kv_heads):
            target = queries[token, head] if head < heads else cache[0, page, place, head - heads]
            for d in range(half):
                first, second = source[token, head, d], source[token, head, half + d]
                target[d], target[half + d] = first * cos[d] - second * sin[d], second * cos[d] + first * sin[d]
        for head in range(kv_heads):
            for d in range(head_size):
                cache[1, page, place, head, d] = source[token, heads + kv_heads + head, d]
    return queries


def rope_and_store(qkv: torch.Tensor, rotation: torch.Tensor, cache: torch.Tensor, batch: PagedBatch) -> torch.Tensor:
    tensors = (qkv, rotation, cache, batch.positions, batch.slots)
    return torch.from_numpy(_rope_and_store(*(tensor.numpy() for tensor in tensors)))
