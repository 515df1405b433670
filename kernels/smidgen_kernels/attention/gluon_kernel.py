"""Attention on Hopper: the Gluon kernels for what they cover, and the Triton kernels for the rest."""

import torch

from smidgen_kernels.attention import decode, gluon_decode, gluon_prefill, prefill, tiles
from smidgen_kernels.attention.gluon_decode import Rope
from smidgen_kernels.attention.joining import join_parts
from smidgen_kernels.attention.reference import Scoring
from smidgen_kernels.attention_plan import Parts
from smidgen_kernels.gpu import Gpu
from smidgen_kernels.norm.reference import Norm
from smidgen_kernels.paging import PagedBatch
from smidgen_kernels.rope.reference import HeadOptions
from smidgen_kernels.spare_rows import new_rows


def attention(
    queries: torch.Tensor,
    cache: torch.Tensor,
    cache_scales: torch.Tensor | None,
    batch: PagedBatch,
    scoring: Scoring,
    gpu: Gpu,
) -> torch.Tensor:
    tokens, heads, head_size = queries.shape
    kv_heads = cache.shape[3]
    traits = {"fp8_cache": cache_scales is not None, "capped": bool(scoring.cap)}
    plan = None if scoring.window else batch.plan
    if plan and plan.shape != tiles.plan_shape(gpu, heads, kv_heads, head_size, **traits):
        plan = None  # it was made for other layers
    out = new_rows(queries, *queries.shape)
    parts = Parts.empty(out, plan.slots if plan else 0, head_size)
    if plan:
        gluon_prefill.attend_prefills(queries, cache, batch, scoring, out, gpu, plan, parts)
        if len(plan.pieces):
            gluon_decode.attend_decodes(queries, cache, cache_scales, batch, scoring, out, gpu, plan, parts)
        join_parts(parts, plan, out, gpu)
        return out
    if batch.decode_tokens:
        if tiles.suits_page_kernel(heads // kv_heads, head_size, batch.page_size, bool(scoring.cap)):
            gluon_decode.attend_decodes(queries, cache, cache_scales, batch, scoring, out, gpu, None, parts)
        else:
            decode.attend_decodes(queries, cache, cache_scales, batch, scoring, out, gpu)
    if batch.decode_tokens < tokens:
        if not scoring.window and tiles.suits_gluon_prefill(head_size, **traits):
            gluon_prefill.attend_prefills(queries, cache, batch, scoring, out, gpu, None, parts)
        else:
            prefill.attend_prefills(queries, cache, cache_scales, batch, scoring, out, gpu)
    return out


def rope_and_attend(
    qkv: torch.Tensor,
    qk_norm: Norm | None,
    cache: torch.Tensor,
    cache_scales: torch.Tensor | None,
    batch: PagedBatch,
    rotation: torch.Tensor,
    rotation_rows: torch.Tensor,
    options: HeadOptions,
    scoring: Scoring,
    gpu: Gpu,
) -> torch.Tensor:
    """Only for a batch with `distinct_rows`, heads that `suits_page_kernel` accepts, and a whole qkv.

    It does not take `pairs_span_head`.
    """
    kv_heads, head_size = cache.shape[3:]
    out = new_rows(qkv, len(qkv), qkv.shape[1] // head_size - 2 * kv_heads, head_size)
    pairs = rotation.shape[2]
    norms, eps = (qk_norm.weight, qk_norm.eps) if qk_norm else (None, 0.0)
    beta, period = options.query_scale or (None, None)
    rope = Rope(norms, rotation if pairs else None, rotation_rows, eps, beta, period, options.normed_values, pairs)
    gluon_decode.attend_decodes(
        qkv, cache, cache_scales, batch, scoring, out, gpu, None, Parts.empty(out, 0, head_size), rope
    )
    return out
