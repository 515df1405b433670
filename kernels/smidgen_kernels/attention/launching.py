"""The order of a layer's kernels, whichever of them are Triton's or Gluon's."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from smidgen_kernels.attention import tiles
from smidgen_kernels.attention.joining import join_parts
from smidgen_kernels.attention.reference import Scoring
from smidgen_kernels.attention_plan import Parts
from smidgen_kernels.gpu import Gpu
from smidgen_kernels.paging import PagedBatch
from smidgen_kernels.spare_rows import new_rows


class Kernels(NamedTuple):
    decodes: Callable[..., None]
    prefills: Callable[..., None]
    in_gluon: bool  # where it has kernels for the layer


def launch(
    kernels: Kernels,
    queries: torch.Tensor,
    cache: torch.Tensor,
    cache_scales: torch.Tensor | None,
    batch: PagedBatch,
    scoring: Scoring,
    gpu: Gpu,
) -> torch.Tensor:
    tokens, heads, head_size = queries.shape
    plan = None if scoring.window else batch.plan
    if plan:
        traits = {"fp8_cache": cache_scales is not None, "capped": bool(scoring.cap), "in_gluon": kernels.in_gluon}
        plan = plan if plan.shape == tiles.plan_shape(gpu, heads, *cache.shape[3:], **traits) else None
    out = new_rows(queries, *queries.shape)
    parts = Parts.empty(out, plan.slots if plan else 0, head_size)
    arguments = (queries, cache, cache_scales, batch, scoring, out, gpu, plan, parts)
    if plan:
        kernels.prefills(*arguments)
        if len(plan.pieces):
            kernels.decodes(*arguments)
        join_parts(parts, plan, out, gpu)
        return out
    if batch.decode_tokens:
        kernels.decodes(*arguments)
    if batch.decode_tokens < tokens:
        kernels.prefills(*arguments)
    return out
