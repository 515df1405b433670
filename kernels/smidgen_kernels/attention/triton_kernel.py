import torch

from smidgen_kernels.attention.decode import attend_decodes
from smidgen_kernels.attention.launching import Kernels, launch
from smidgen_kernels.attention.prefill import attend_prefills
from smidgen_kernels.attention.reference import Scoring
from smidgen_kernels.gpu import Gpu
from smidgen_kernels.paging import PagedBatch


def attention(
    queries: torch.Tensor,
    cache: torch.Tensor,
    cache_scales: torch.Tensor | None,
    batch: PagedBatch,
    scoring: Scoring,
    gpu: Gpu,
) -> torch.Tensor:
    return launch(Kernels(attend_decodes, attend_prefills, False), queries, cache, cache_scales, batch, scoring, gpu)
