"""Softmax attention with grouped queries and rope, and optionally a sliding window, sinks or a gate on its result."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from smidgen.checkpoint import Axis
from smidgen.contracts.cache import FullKV, WindowKV
from smidgen.model.forward import ForwardBatch, KVNeed, LayerCache
from smidgen.model.images import ImageBatch
from smidgen.model.layers.qk_norm import NormAcrossHeads
from smidgen.model.rope import Rope
from smidgen.model.sharding import Heads, RankLimit, Shard, indices, scaled, span
from smidgen.model.site_loader import SiteLoader
from smidgen.model.sites import NormSite, ParameterSite, Placement, ProjectionSite, RopeSite
from smidgen.ops import HeadOptions, Projected, QueryScale, Scoring
from smidgen.ops.attention import ATTENTION, OUTPUT_GATE, ROPE, AttentionKernels, AttentionShape
from smidgen.ops.qk_norm import NORMALIZE_QK
from smidgen.ops.selection import Operation


class AttentionTensors(NamedTuple):
    rope: RopeSite
    qk_norm: NormSite | None  # of each head
    query_norm: ParameterSite | None  # across all heads
    key_norm: ParameterSite | None
    sinks: ParameterSite | None
    qkv: ProjectionSite  # its outputs are the rank's gates if it has any, then its queries, keys and values
    output: ProjectionSite


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None = None
    window: int | None = None
    cap: float | None = None
    sinks: str | None = None  # a tensor with a score for each head, which joins its softmax and has no value
    query_scale: QueryScale | None = None  # which grows with the position
    projected: Projected = "qkv"  # what `qkv` gives. With "qk" keys are values too; "q" needs `LayerSpec.cache_of`
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one that fuses them
    qkv_by_kv_head: bool = False  # a fused qkv repeats (queries, key, value) for each KV head
    qkv_bias: bool = False
    qk_norms: tuple[str, str] | None = None
    norms_span_heads: bool = False  # each of those is one norm across all heads, and not one for each head
    normed_values: bool = False  # head by head, with no weight; only beside norms of each head
    output: str = "self_attn.o_proj"
    output_bias: bool = False
    has_output_gate: bool = False  # each head's query is followed by as many values, whose sigmoid scales its result

    @property
    def operations(self) -> tuple[Operation[Any], ...]:
        """Beside the matmuls."""
        return (ROPE, ATTENTION, *[OUTPUT_GATE] * self.has_output_gate, *[NORMALIZE_QK] * self.norms_span_heads)

    @property
    def head_options(self) -> HeadOptions:
        return HeadOptions(
            projected=self.projected,
            normed_values=self.normed_values,
            pairs_span_head=bool(self.rope and self.rope.pairs_span_head),
            query_scale=self.query_scale,
        )

    @property
    def rank_limit(self) -> RankLimit:
        return RankLimit(self.heads, "query heads")

    def own_heads(self, shard: Shard) -> Heads:
        return shard.heads_of(self.heads, self.kv_heads)

    def describe(self, shard: Shard) -> str:
        own = self.own_heads(shard)
        return f"heads {span(own.queries)}, KV heads {span(own.kv)}"

    def window_within(self, max_context: int) -> int | None:
        """A window that no sequence can fill hides nothing."""
        return self.window if self.window and self.window < max_context else None

    def cache(self, shard: Shard, max_context: int) -> KVNeed:
        window = self.window_within(max_context)
        return KVNeed(WindowKV(window) if window else FullKV(), len(self.own_heads(shard).kv), self.head_size)

    def tensors(self, place: Placement) -> AttentionTensors:
        own = self.own_heads(place.shard)
        own_queries = scaled(own.queries, self.head_size)
        queries = Axis(self.heads * self.head_size, indices(own_queries))
        keys = Axis(self.kv_heads * self.head_size, indices(scaled(own.kv, self.head_size)))
        parts = [queries, keys, keys][: len(self.projected)]
        if self.has_output_gate:
            both = Axis.interleave([queries, queries], self.heads)
            parts[0] = both.take(torch.arange(len(both.indices)).roll(len(own_queries)))  # the gates first
        if self.qkv_by_kv_head:
            parts = [Axis.interleave(parts, self.kv_heads)]
        qk_norm = query_norm = key_norm = None
        if self.qk_norms and self.norms_span_heads:
            query_norm = ParameterSite(place.name(f"{self.qk_norms[0]}.weight"), queries)
            key_norm = ParameterSite(place.name(f"{self.qk_norms[1]}.weight"), keys)
        elif self.qk_norms:
            qk_norm = place.norm_site(*self.qk_norms[: len(self.projected)], width=self.head_size)
        return AttentionTensors(
            rope=RopeSite(self.rope, self.head_size),
            qk_norm=qk_norm,
            query_norm=query_norm,
            key_norm=key_norm,
            sinks=ParameterSite(place.name(self.sinks), Axis(self.heads, indices(own.queries))) if self.sinks else None,
            qkv=place.reading(self.qkv, parts, self.qkv_bias),
            output=place.writing(self.output, queries.length, own_queries, self.output_bias),
        )

    def build(self, place: Placement, loader: SiteLoader) -> "Attention":
        return Attention(self, place, loader)


class Attention:
    def __init__(self, spec: AttentionSpec, place: Placement, loader: SiteLoader) -> None:
        tensors = spec.tensors(place)
        own = spec.own_heads(place.shard)
        window = spec.window_within(loader.max_context)
        shape = AttentionShape(
            heads=len(own.queries),
            kv_heads=len(own.kv),
            head_size=spec.head_size,
            unrotated=spec.head_size - tensors.rope.rotated,
            qk_norm=bool(tensors.qk_norm),
            options=spec.head_options,
            windowed=bool(window),
            capped=bool(spec.cap),
            sinks=bool(spec.sinks),
        )
        self._options = shape.options
        self._is_windowed = bool(spec.window)  # even if no sequence can fill it
        self._kernels = AttentionKernels.bind(loader.ops.selector, shape)
        self._gate_output = loader.ops.selector.choose(OUTPUT_GATE, shape, shape) if spec.has_output_gate else None
        self._rope_table = loader.rope(tensors.rope)
        self._qk_norm = loader.norm(tensors.qk_norm) if tensors.qk_norm else None
        self._norm_across_heads = None
        if tensors.query_norm and tensors.key_norm:
            is_first_sharer = own.queries.start % (spec.heads // spec.kv_heads) == 0
            self._norm_across_heads = NormAcrossHeads(
                tensors.query_norm,
                tensors.key_norm,
                loader,
                shape=shape,
                eps=place.norm.eps,
                counts_keys=is_first_sharer,
            )
        sinks = loader.parameter(tensors.sinks) if tensors.sinks else None
        self._scoring = Scoring(spec.scale, window, spec.cap, sinks)
        self._qkv = loader.projection(tensors.qkv)
        self._output = loader.projection(tensors.output)
        self._cache_scales = None
        if (scales := loader.cache_scales.get(place.prefix)) is not None:
            # A copy, with the alignment that the kernels were compiled for.
            self._cache_scales = scales[:, list(own.kv)].contiguous().to(loader.ops.target.device)

        self.input_order = self._qkv.input_order
        self.projections = (self._qkv, self._output)
        parts = (self._qk_norm, self._norm_across_heads, sinks, self._qkv, self._output)
        self.nbytes = sum(part.nbytes for part in parts if part is not None)
        self.plan_shape = self._kernels.plan_shape
        self.core_output: tuple[int, ...] = (shape.heads, shape.head_size)
        self.core_inputs: tuple[tuple[int, ...], ...] = (self.core_output,)

    def __call__(self, x: torch.Tensor, batch: ForwardBatch, cache: LayerCache) -> torch.Tensor:
        projected = self._qkv(x, batch.lora)
        attended = self._attend(projected, batch, cache).flatten(1)
        return self._output(self._gate_output(attended, projected) if self._gate_output else attended, batch.lora)

    def store(self, x: torch.Tensor, batch: ForwardBatch, cache: LayerCache) -> torch.Tensor:
        return self.store_projected(self._qkv(x, batch.lora), batch, cache)

    def store_projected(self, projected: torch.Tensor, batch: ForwardBatch, cache: LayerCache) -> torch.Tensor:
        return self._kernels.rope_and_store(*self._rope_arguments(projected, batch, cache))

    def core(self, inputs: tuple[torch.Tensor, ...], cache: LayerCache) -> torch.Tensor:
        return self._kernels.attend(*inputs, *cache.tensors, self._cache_scales, cache.batch, self._scoring)

    def _attend(self, projected: torch.Tensor, batch: ForwardBatch, cache: LayerCache) -> torch.Tensor:
        of_rope = self._rope_arguments(projected, batch, cache)
        if self._kernels.rope_and_attend and cache.batch.distinct_rows:
            return self._kernels.rope_and_attend(*of_rope, self._scoring)
        queries = self._kernels.rope_and_store(*of_rope)
        if batch.images and not batch.cut:
            return self._attend_with_images(queries, batch.images, cache)
        return batch.cut(self, (queries,)) if batch.cut else self.core((queries,), cache)

    def _attend_with_images(self, queries: torch.Tensor, images: ImageBatch, cache: LayerCache) -> torch.Tensor:
        attended = self.core((queries,), cache)
        [pages] = cache.tensors
        of_attention = (queries, pages, self._cache_scales, cache.batch, self._scoring)
        for block in images.windowed_blocks if self._is_windowed else images.full_blocks:
            attended[block.places] = block.attend(self._kernels.attend, *of_attention)
        return attended

    def _rope_arguments(self, projected: torch.Tensor, batch: ForwardBatch, cache: LayerCache) -> tuple[Any, ...]:
        qkv = projected[:, math.prod(self.core_output) :].contiguous() if self._gate_output else projected
        if self._norm_across_heads:
            qkv = self._norm_across_heads(qkv)
        rope_positions = batch.positions if batch.rope_positions is None else batch.rope_positions
        rope_table = self._rope_table
        if batch.images:
            rope_table, rope_positions = batch.images.rotation(rope_table, rope_positions)
        return (
            qkv,
            self._qk_norm,
            *cache.tensors,
            self._cache_scales,
            cache.batch,
            rope_table,
            rope_positions,
            self._options,
        )
