"""A decoder layer: a mixer, then a feed-forward, each of which reads the residual stream and adds to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, runtime_checkable

import torch

from smidgen.checkpoint import Axis
from smidgen.model.forward import Adaptable, FeedForward, ForwardBatch, LayerCache, Mixer
from smidgen.model.layers import BranchSpec, FeedForwardSpec, MixerSpec
from smidgen.model.lora import LoraBatch
from smidgen.model.residual import Residual
from smidgen.model.sharding import RankLimit
from smidgen.model.site_loader import SiteLoader
from smidgen.model.sites import NormSite, ParameterSite, Placement, TensorSite
from smidgen.ops import Norm


class Branch(Protocol):
    """A part of a layer that is more than a norm, a half and a norm. It reads the stream, and adds to it, itself."""

    @property
    def projections(self) -> Sequence[Adaptable]: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def step_bytes(self) -> int: ...

    def __call__(self, stream: Residual, lora: LoraBatch | None, layer_embedding: torch.Tensor | None) -> None: ...


@runtime_checkable
class ReadsStream(Protocol):
    """A feed-forward that applies the norm before it, which saves a launch."""

    def from_stream(self, stream: Residual, norm: Norm, lora: LoraBatch | None) -> torch.Tensor: ...


class _Norms(NamedTuple):
    before_mixer: Norm | None
    after_mixer: Norm | None
    before_feed_forward: Norm | None
    after_feed_forward: Norm | None


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """Either half may be missing, and its norms then are too."""

    mixer: MixerSpec | None
    feed_forward: FeedForwardSpec | None
    before_mixer: str = "input_layernorm"
    before_feed_forward: str = "post_attention_layernorm"
    after_mixer: str | None = None  # an RMSNorm of the branch's result, before it is added
    after_feed_forward: str | None = None
    is_parallel: bool = False  # the feed-forward reads the layer's input, as the mixer does
    branches: tuple[BranchSpec, ...] = ()  # which follow the halves
    scalar: str | None = None  # a tensor of one value, by which the layer ends in multiplying the whole stream
    cache_of: int | None = None  # the earlier layer whose keys and values the mixer reads, in place of any of its own
    masks: tuple[str, ...] = ()  # how the names begin of tensors that old writers saved, and nothing reads

    @property
    def has_own_cache(self) -> bool:
        return self.mixer is not None and self.cache_of is None

    @property
    def rank_limit(self) -> RankLimit:
        limits = (part.rank_limit for part in (self.mixer, self.feed_forward, *self.branches) if part)
        return min(limit for limit in limits if limit)

    def tensors(self, place: Placement) -> list[TensorSite]:
        """In the order in which `build` reads them."""
        parts = (self.mixer, self.feed_forward, *self.branches)
        sites = [site for part in parts if part for site in part.tensors(place)]
        return [site for site in (*sites, *self._norms(place), self._scalar(place)) if site]

    def build(self, place: Placement, loader: SiteLoader) -> "Layer":
        scalar = self._scalar(place)
        return Layer(
            mixer=self.mixer.build(place, loader) if self.mixer else None,
            feed_forward=self.feed_forward.build(place, loader) if self.feed_forward else None,
            branches=[branch.build(place, loader) for branch in self.branches],
            norms=_Norms(*(loader.norm(site) if site else None for site in self._norms(place))),
            scalar=loader.parameter(scalar) if scalar else None,
            is_parallel=self.is_parallel,
        )

    def _scalar(self, place: Placement) -> ParameterSite | None:
        return ParameterSite(place.name(self.scalar), Axis(1)) if self.scalar else None

    def _norms(self, place: Placement) -> list[NormSite | None]:
        """In the order of `_Norms`."""
        of_mixer = (self.before_mixer, self.after_mixer) if self.mixer else (None, None)
        of_feed_forward = (self.before_feed_forward, self.after_feed_forward) if self.feed_forward else (None, None)
        return [place.norm_site(name) if name else None for name in (*of_mixer, *of_feed_forward)]


@dataclass(frozen=True, kw_only=True)
class Layer:
    mixer: Mixer | None
    feed_forward: FeedForward | None
    branches: Sequence[Branch]
    norms: _Norms
    scalar: torch.Tensor | None
    is_parallel: bool

    @property
    def projections(self) -> list[Adaptable]:
        parts = (self.mixer, self.feed_forward, *self.branches)
        return [projection for part in parts if part for projection in part.projections]

    @property
    def nbytes(self) -> int:
        parts = (self.mixer, self.feed_forward, *self.branches, *self.norms, self.scalar)
        return sum(part.nbytes for part in parts if part is not None)

    @property
    def step_bytes(self) -> int:
        """The weights that one token reads."""
        idle_experts = sum(part.nbytes - part.step_bytes for part in (self.feed_forward, *self.branches) if part)
        return self.nbytes - idle_experts

    @cached_property
    def _reader(self) -> ReadsStream | None:
        return self.feed_forward if isinstance(self.feed_forward, ReadsStream) else None

    def __call__(
        self, stream: Residual, batch: ForwardBatch, cache: LayerCache | None, layer_embedding: torch.Tensor | None
    ) -> None:
        norms = self.norms
        if self.mixer:
            assert norms.before_mixer and cache
            mixed = self.mixer(stream.normed(norms.before_mixer, self.mixer.input_order), batch, cache)
            if not self.is_parallel:
                stream.add(mixed, norms.after_mixer)
        if self.feed_forward:
            assert norms.before_feed_forward
            if self._reader:
                fed = self._reader.from_stream(stream, norms.before_feed_forward, batch.lora)
            else:
                x = stream.normed(norms.before_feed_forward, self.feed_forward.input_order)
                fed = self.feed_forward(x, batch.lora)
            stream.add(fed.add_(mixed) if self.is_parallel else fed, norms.after_feed_forward)
        for branch in self.branches:
            branch(stream, batch.lora, layer_embedding)
        if self.scalar is not None:
            stream.scale(self.scalar)
