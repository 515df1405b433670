import torch

from smidgen_kernels.attention.chunks import attend_chunks
from smidgen_kernels.attention.reference import Scoring
from smidgen_kernels.attention.singles import attend_singles
from smidgen_kernels.gpu import Gpu
from smidgen_kernels.paging import PagedBatch
from smidgen_kernels.spare_rows import new_rows


def attention(
    queries: torch.Tensor,
    cache: torch.Tensor,
    cache_scales: torch.Tensor | None,
    batch: PagedBatch,
    scoring: Scoring,
    gpu: Gpu,
) -> torch.Tensor:
    out = new_rows(queries, *queries.shape)
    if batch.singles:
        attend_singles(queries, cache, cache_scales, batch, scoring, out, gpu)
    if batch.singles < len(queries):
        attend_chunks(queries, cache, cache_scales, batch, scoring, out, gpu)
    return out
