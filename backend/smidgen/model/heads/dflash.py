"""DFlash and DSpark: a few layers that draft a whole block in one pass, from the last token and masks.

Their context is not their own: each layer's keys and values are projected from the served model's states.
"""

import math
from dataclasses import dataclass, replace
from typing import cast

import torch

from smidgen.model.draft_head import Draw, Served
from smidgen.model.forward import ForwardBatch, Hidden
from smidgen.model.heads.markov import MarkovSpec
from smidgen.model.heads.parts import DraftVocabulary, JoinedPlacement, SeparateHeadSpec
from smidgen.model.layers.attention import Attention, AttentionSpec
from smidgen.model.residual import Residual
from smidgen.model.site_loader import SiteLoader
from smidgen.model.sites import Placement, ProjectionSite, TensorSite


@dataclass(frozen=True, kw_only=True)
class DFlashSpec(SeparateHeadSpec):
    mask_token: int
    causal: tuple[bool, ...]  # for each layer. In the others, every token of a block sees all of it
    first_drafting: int  # the place in a block whose result is the first draft. 1: each mask predicts itself
    markov: MarkovSpec | None = None  # DSpark's

    def places(self, place: Placement) -> list[Placement]:
        """One for each layer. They all read the one context, so no norm may order it for any of them."""
        return [JoinedPlacement.of(replace(place, prefix=prefix), parts=1) for prefix in self.layers]

    def context_projection(self, place: Placement) -> ProjectionSite:
        """A second copy of all the layers' keys and values, so that a step's context takes one matmul."""
        mixers = zip(self.mixers.values(), self.places(place), strict=True)
        sites = [cast(AttentionSpec, mixer).tensors(own_place).qkv for mixer, own_place in mixers]
        return ProjectionSite(tuple(linear for site in sites for linear in site.linears[1:]), takes_adapters=False)

    def own_tensors(self, place: Placement) -> list[TensorSite | None]:
        layers = zip(self.layers.values(), self.places(place), strict=True)
        sites = [site for layer, own_place in layers for site in layer.tensors(own_place)]
        context = (self.norm_site("hidden_norm"), self.context_projection(place))
        return [*sites, *context, *(self.markov.tensors if self.markov else ())]

    def build(self, place: Placement, loader: SiteLoader, served: Served) -> "DFlash":
        return DFlash(self, place, loader, served)


class DFlash:
    def __init__(self, spec: DFlashSpec, place: Placement, loader: SiteLoader, served: Served) -> None:
        self._spec = spec
        self._ops = loader.ops
        self._group = loader.group
        layers = zip(spec.layers.values(), spec.places(place), strict=True)
        self._layers = [layer.build(own_place, loader) for layer, own_place in layers]
        self._fc = loader.projection(spec.fc)
        self._context_norm = loader.norm(spec.norm_site("hidden_norm"))
        self._project_context = loader.projection(spec.context_projection(place))
        self._final_norm = loader.norm(spec.norm_site("norm"))
        self._vocabulary = DraftVocabulary(spec, place, loader, served)
        self._markov = spec.markov.build(loader) if spec.markov else None
        self._is_mask = torch.arange(spec.block, device=loader.ops.target.device) > 0
        of_context = (self._fc, self._context_norm, self._project_context)
        parts = (*self._layers, *of_context, self._final_norm, self._vocabulary, self._markov)
        self.nbytes = sum(part.nbytes for part in parts if part is not None)

    def store(self, hidden: Hidden, batch: ForwardBatch) -> torch.Tensor:
        context = Residual(self._fc(torch.cat(hidden.taps, 1)), self._ops, self._group).normed(self._context_norm, None)
        mixers = [cast(Attention, layer.mixer) for layer in self._layers]
        by_layer = self._project_context(context).chunk(len(mixers), 1)
        query_width = math.prod(mixers[0].core_output)
        projected = context.new_empty(len(context), query_width + by_layer[0].shape[1])  # its queries are never used
        for mixer, keys_and_values, cache in zip(mixers, by_layer, batch.caches, strict=True):
            projected[:, query_width:] = keys_and_values
            mixer.store_projected(projected, batch, cache)
        return context

    def draft(self, states: torch.Tensor, batch: ForwardBatch, draw: Draw) -> torch.Tensor:
        spec = self._spec
        tokens = batch.tokens.view(-1, spec.block)
        masked = tokens.masked_fill(self._is_mask, spec.mask_token)
        normed = self._through_layers(self._vocabulary.embed(masked.flatten()), batch)
        drafting = normed.unflatten(0, tokens.shape)[:, spec.first_drafting :][:, : draw.wanted].contiguous()
        logits = self._vocabulary.logits(drafting.flatten(0, 1))
        if self._markov:
            self._markov.draw_in_turn(tokens[:, 0], drafting, logits, lambda each: draw(self._vocabulary.widened(each)))
        else:
            draw(self._vocabulary.widened(logits), draw.wanted)
        return states

    def _through_layers(self, embeddings: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """A token sees its whole block if it attends from the block's last position, once all keys are stored."""
        block = self._spec.block
        ends = batch.positions.view(-1, block)[:, -1:].repeat(1, block).flatten()
        stream = Residual(embeddings, self._ops, self._group)
        for layer, cache, is_causal in zip(self._layers, batch.caches, self._spec.causal, strict=True):
            seen = cache if is_causal else cache._replace(batch=replace(cache.batch, positions=ends))
            seeing = replace(batch, cut=lambda mixer, queries, seen=seen: mixer.core(queries, seen))  # type: ignore[misc]
            layer(stream, seeing, cache, layer_embedding=None)
        return stream.normed(self._final_norm, None)
