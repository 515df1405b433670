"""EAGLE-3: a layer that reads a token's embedding beside the state before it, and feeds its own state back."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from smidgen.model.draft_head import Draw, Served
from smidgen.model.forward import ForwardBatch, Hidden
from smidgen.model.heads.parts import DraftVocabulary, JoinedPlacement, SeparateHeadSpec, rms_norm
from smidgen.model.layer import LayerSpec
from smidgen.model.layers import AttentionSpec
from smidgen.model.residual import Residual
from smidgen.model.site_loader import SiteLoader
from smidgen.model.sites import NormSite, Placement, TensorSite


class _FirstLayer(NamedTuple):
    attention: AttentionSpec
    rest: LayerSpec  # its feed-forward
    place: Placement

    @property
    def joined(self) -> Placement:
        return JoinedPlacement.of(self.place, parts=2)

    @property
    def norms(self) -> list[NormSite]:
        """Of the embedding, and of the state."""
        return [self.place.norm_site(name) for name in ("input_layernorm", "hidden_norm")]


@dataclass(frozen=True, kw_only=True)
class Eagle3Spec(SeparateHeadSpec):
    normed_taps: Literal["each", "together"] | None = None
    norm_before_residual: bool = False
    feeds_back_normed: bool = False

    def first_layer(self, place: Placement) -> _FirstLayer:
        [(prefix, layer)] = self.layers.items()
        assert isinstance(layer.mixer, AttentionSpec)
        return _FirstLayer(layer.mixer, replace(layer, mixer=None), replace(place, prefix=prefix))

    @property
    def taps_norm(self) -> NormSite | None:
        if self.normed_taps == "each":
            return NormSite(tuple(f"fc_norm.{index}" for index in range(len(self.taps))), self.hidden_size, self.norm)
        return self.norm_site("input_norm", parts=len(self.taps)) if self.normed_taps else None

    def own_tensors(self, place: Placement) -> list[TensorSite | None]:
        layer = self.first_layer(place)
        return [*layer.attention.tensors(layer.joined), *layer.rest.tensors(layer.place), *layer.norms, self.taps_norm]

    def build(self, place: Placement, loader: SiteLoader, served: Served) -> "Eagle3":
        return Eagle3(self, place, loader, served)


class Eagle3:
    def __init__(self, spec: Eagle3Spec, place: Placement, loader: SiteLoader, served: Served) -> None:
        layer = spec.first_layer(place)
        self._spec = spec
        self._ops = loader.ops
        self._group = loader.group
        self._attention = layer.attention.build(layer.joined, loader)
        self._feed_forward = layer.rest.build(layer.place, loader)
        self._embedding_norm, self._state_norm = map(loader.norm, layer.norms)
        self._taps_norm = loader.norm(spec.taps_norm) if spec.taps_norm else None
        self._fc = loader.projection(spec.fc)
        self._final_norm = loader.norm(spec.norm_site("norm"))
        self._vocabulary = DraftVocabulary(spec, place, loader, served)
        norms = (self._embedding_norm, self._state_norm, self._taps_norm, self._final_norm)
        parts = (self._attention, self._feed_forward, self._fc, self._vocabulary, *norms)
        self.nbytes = sum(part.nbytes for part in parts if part is not None)

    def store(self, hidden: Hidden, batch: ForwardBatch) -> torch.Tensor:
        taps = torch.cat(hidden.taps, 1)
        if norm := self._taps_norm:
            taps = rms_norm(taps.unflatten(1, norm.weight.shape), norm.weight, norm.eps).flatten(1)
        states = self._fc(taps)
        joined, _ = self._inputs(states, batch)
        self._attention.store(joined, batch, batch.caches[0])
        return states

    def draft(self, states: torch.Tensor, batch: ForwardBatch, draw: Draw) -> torch.Tensor:
        joined, stream = self._inputs(states, batch)
        stream.add(self._attention(joined, batch, batch.caches[0]), None)
        self._feed_forward(stream, batch, cache=None, layer_embedding=None)
        normed = stream.normed(self._final_norm, None)
        draw(self._vocabulary.widened(self._vocabulary.logits(normed)))
        return normed if self._spec.feeds_back_normed else stream.value(self._final_norm)

    def _inputs(self, states: torch.Tensor, batch: ForwardBatch) -> tuple[torch.Tensor, Residual]:
        """What attention reads, and the stream that it adds to."""
        embeddings = Residual(self._vocabulary.embed(batch.tokens), self._ops, self._group)
        stream = Residual(states, self._ops, self._group)
        normed = stream.normed(self._state_norm, None)
        joined = torch.cat((embeddings.normed(self._embedding_norm, None), normed), 1)
        if self._spec.norm_before_residual:
            stream = Residual(normed, self._ops, self._group)
            stream.value(self._state_norm)  # a branch can be added only to a stream that has been read
        return joined, stream
