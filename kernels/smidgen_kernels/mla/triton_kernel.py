from collections.abc import Callable

import torch

from smidgen_kernels.gpu import Gpu
from smidgen_kernels.mla.absorbed import attend_entries
from smidgen_kernels.mla.expanded import expand
from smidgen_kernels.mla.heads import multiply_by_head
from smidgen_kernels.mla.reference import HeadAdapters, LatentHeads
from smidgen_kernels.mla.rope import store_latents
from smidgen_kernels.paging import PagedBatch
from smidgen_kernels.spare_rows import new_rows

__all__ = ["attend_absorbed", "expand", "store_latents"]


def attend_absorbed(
    queries: torch.Tensor,
    heads: LatentHeads,
    cache: torch.Tensor,
    batch: PagedBatch,
    adapters: HeadAdapters | None,
    scratch: torch.Tensor,
    gpu: Gpu,
    attend_entries: Callable[..., None] = attend_entries,
) -> torch.Tensor:
    tokens, count, _ = queries.shape
    latent = heads.up.shape[2]
    mixed = scratch[: tokens * count * latent].view(tokens, count, latent)
    absorbed = scratch[mixed.numel() :][: tokens * count * cache.shape[-1]].view(tokens, count, -1)
    out = new_rows(queries, tokens, count, heads.value_size)
    multiply_by_head(queries, heads, batch.positions, adapters, absorbed, gpu)
    attend_entries(absorbed, cache, batch, heads.scale, mixed, gpu)
    multiply_by_head(mixed, heads, None, adapters, out, gpu)
    return out
