import torch

from smidgen_kernels.attention.decode import attend_decodes
from smidgen_kernels.attention.prefill import attend_prefills
from smidgen_kernels.attention.reference import Scoring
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
    if batch.decode_tokens:
        attend_decodes(queries, cache, cache_scales, batch, scoring, out, gpu)
    if batch.decode_tokens < len(queries):
        attend_prefills(queries, cache, cache_scales, batch, scoring, out, gpu)
    return out
