"""Latent attention (MLA): every head's key and value come from one latent vector, which is all that is cached."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from smidgen.checkpoint import Axis
from smidgen.contracts.cache import FullKV
from smidgen.model.forward import ForwardBatch, KVNeed, LayerCache
from smidgen.model.rope import Rope
from smidgen.model.sharding import RankLimit, Shard, indices, scaled, span
from smidgen.model.site_loader import SiteLoader
from smidgen.model.sites import (
    LinearSite,
    MatrixSite,
    NormSite,
    NormSpec,
    Placement,
    ProjectionSite,
    RopeSite,
    ScratchSite,
)
from smidgen.ops.mla import OPERATIONS, HeadAdapters, LatentHeads, LatentKernels, LatentShape
from smidgen.ops.selection import Operation

_INNER_NORM = NormSpec("rms", eps=1e-6)  # whatever rms_norm_eps says, as in transformers and in DeepSeek's own code


class MlaTensors(NamedTuple):
    rope: RopeSite
    scratch: ScratchSite
    down: ProjectionSite  # its outputs are the queries or their low rank, then the latent and the rope key
    query_norm: NormSite | None
    query_up: ProjectionSite | None
    latent_norm: NormSite
    latent_up: MatrixSite
    output: ProjectionSite


@dataclass(frozen=True, kw_only=True)
class MlaSpec:
    shape: LatentShape
    scale: float
    rope: Rope
    is_interleaved: bool = True  # rope pairs adjacent values
    has_bias: bool = False

    @property
    def operations(self) -> tuple[Operation[Any], ...]:
        return OPERATIONS

    @property
    def rank_limit(self) -> RankLimit:
        return RankLimit(self.shape.heads, "query heads")

    def own_heads(self, shard: Shard) -> range:
        return shard.heads_of(self.shape.heads, 1).queries

    def own_shape(self, shard: Shard) -> LatentShape:
        return replace(self.shape, heads=len(self.own_heads(shard)))

    def describe(self, shard: Shard) -> str:
        return f"latent attention's heads {span(self.own_heads(shard))}"

    def cache(self, shard: Shard, max_context: int) -> KVNeed:
        """Every rank holds all of it."""
        return KVNeed(FullKV(), 1, self.shape.latent + self.shape.rope, is_latent=True)

    def tensors(self, place: Placement) -> MlaTensors:
        shape = self.shape
        own = self.own_heads(place.shard)
        own_queries = indices(own)[:, None] * shape.query_size + self._in_halves(shape.plain)
        queries = Axis(shape.heads * shape.query_size, own_queries.flatten())
        entry = Axis(shape.latent + shape.rope, self._in_halves(shape.latent))
        key_and_value = shape.plain + shape.value_size
        keys_and_values = Axis(shape.heads * key_and_value, indices(scaled(own, key_and_value)))

        def linear(module: str, outputs: Axis, inputs: int, has_bias: bool = False) -> LinearSite:
            return LinearSite(name=place.name(f"self_attn.{module}"), outputs=outputs, inputs=inputs, has_bias=has_bias)

        def norm(module: str, width: int) -> NormSite:
            return NormSite((place.name(f"self_attn.{module}"),), width, _INNER_NORM)

        query_down = linear("q_proj", queries, place.hidden_size)
        if rank := shape.query_rank:
            query_down = linear("q_a_proj", Axis(rank), place.hidden_size, self.has_bias)
        latent_down = linear("kv_a_proj_with_mqa", entry, place.hidden_size, self.has_bias)
        values = shape.heads * shape.value_size
        return MlaTensors(
            rope=RopeSite(self.rope, shape.rope),
            scratch=ScratchSite(
                per_token=self.own_shape(place.shard).absorbed_values,
                per_position=2 * shape.expanded_size,
                heads=len(own),
            ),
            down=ProjectionSite((query_down, latent_down), after_norm=True),
            query_norm=norm("q_a_layernorm", rank) if rank else None,
            query_up=ProjectionSite((linear("q_b_proj", queries, rank),)) if rank else None,
            latent_norm=norm("kv_a_layernorm", shape.latent),
            latent_up=MatrixSite(linear("kv_b_proj", keys_and_values, shape.latent)),
            output=place.writing("self_attn.o_proj", values, scaled(own, shape.value_size), self.has_bias),
        )

    def build(self, place: Placement, loader: SiteLoader) -> "Mla":
        return Mla(self, place, loader)

    def _in_halves(self, unrotated: int) -> torch.Tensor:
        """The order of outputs that end in rope values, so that each pair has one value in each half of those."""
        rope = torch.arange(self.shape.rope)
        if self.is_interleaved:
            rope = rope.view(-1, 2).T.flatten()
        return torch.cat((torch.arange(unrotated), unrotated + rope))


class Mla:
    def __init__(self, spec: MlaSpec, place: Placement, loader: SiteLoader) -> None:
        tensors = spec.tensors(place)
        shape = spec.own_shape(place.shard)
        self._kernels = LatentKernels(loader.ops.selector, shape, loader.scratch(tensors.scratch))
        self._down = loader.projection(tensors.down)
        self._query_norm = loader.norm(tensors.query_norm) if tensors.query_norm else None
        self._query_up = loader.projection(tensors.query_up) if tensors.query_up else None
        self._latent_norm = loader.norm(tensors.latent_norm)
        self._latent_up = loader.matrix(tensors.latent_up)
        self._output = loader.projection(tensors.output)
        self._heads = LatentHeads(
            up=self._latent_up.values.unflatten(0, (shape.heads, -1)),
            plain=shape.plain,
            rotation=loader.rope(tensors.rope),
            scale=spec.scale,
        )

        self.input_order = self._down.input_order
        self.projections = [each for each in (self._down, self._query_up, self._latent_up, self._output) if each]
        self.nbytes = sum(part.nbytes for part in (*self.projections, self._query_norm, self._latent_norm) if part)
        self.core_inputs: tuple[tuple[int, ...], ...] = ((shape.heads, shape.query_size),)
        self.core_output: tuple[int, ...] = (shape.heads, shape.value_size)

    def __call__(self, x: torch.Tensor, batch: ForwardBatch, cache: LayerCache) -> torch.Tensor:
        queries = self.store(x, batch, cache)
        if self._query_up:
            queries = self._query_up(queries, batch.lora)
        inputs = (queries.unflatten(1, self.core_inputs[0]),)
        attended = batch.cut(self, inputs) if batch.cut else self.core(inputs, cache._replace(lora=batch.lora))
        return self._output(attended.flatten(1), batch.lora)

    def store(self, x: torch.Tensor, batch: ForwardBatch, cache: LayerCache) -> torch.Tensor:
        projected = self._down(x, batch.lora)
        return self._kernels.store_latents(
            projected, self._query_norm, self._latent_norm, *cache.tensors, cache.batch, self._heads.rotation
        )

    def core(self, inputs: tuple[torch.Tensor, ...], cache: LayerCache) -> torch.Tensor:
        adapters = None
        if cache.lora and self._latent_up.lora_layer:
            adapters = HeadAdapters(cache.lora.slots.layers[self._latent_up.lora_layer], cache.lora.tiles)
        [queries] = inputs
        [pages] = cache.tensors
        return self._kernels.attend(queries, self._heads, pages, cache.batch, adapters)
