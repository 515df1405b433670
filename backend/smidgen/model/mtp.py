"""Multi-token prediction (MTP): one more layer of the model's own kind, which its checkpoint comes with."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch

from smidgen.checkpoint import Axis, Checkpoint
from smidgen.model.draft_head import Draw, HeadSpec, Served
from smidgen.model.forward import ForwardBatch, Hidden, Storing
from smidgen.model.layer import LayerSpec
from smidgen.model.residual import Residual
from smidgen.model.site_loader import SiteLoader
from smidgen.model.sites import LinearSite, NormSite, NormSpec, Placement, ProjectionSite, TensorSite


@dataclass(frozen=True, kw_only=True)
class MtpNames:
    root: str
    # Under the root:
    layer: str | None  # None: its modules lie beside the others
    embedding_norm: str
    hidden_norm: str
    join: str
    final_norm: str
    unused: tuple[str, ...] = ()  # how the names begin of copies of the model's own tensors, and of further layers

    @property
    def layer_prefix(self) -> str:
        return f"{self.root}.{self.layer}" if self.layer else self.root


class _OuterTensors(NamedTuple):
    embedding_norm: NormSite
    hidden_norm: NormSite
    join: ProjectionSite  # whole on every rank
    final_norm: NormSite


@dataclass(frozen=True, kw_only=True)
class MtpSpec(HeadSpec):
    names: MtpNames
    layer: LayerSpec
    is_declared: bool = field(compare=False)  # config.json says that the files have it, so their lack is logged

    @classmethod
    def of(cls, names: MtpNames, layer: LayerSpec, *, hidden_size: int, norm: NormSpec, is_declared: bool) -> Self:
        assert layer.mixer
        return cls(
            name="MTP head",
            hidden_size=hidden_size,
            norm=norm,
            mixers={names.layer_prefix: layer.mixer},
            names=names,
            layer=layer,
            is_declared=is_declared,
        )

    def is_in(self, checkpoint: Checkpoint) -> bool:
        return any(name.startswith(f"{self.names.root}.") for name in checkpoint.tensors.names)

    def tensors(self, place: Placement) -> list[TensorSite]:
        return [*self.outer_tensors(place), *self.layer.tensors(replace(place, prefix=self.names.layer_prefix))]

    def outer_tensors(self, place: Placement) -> _OuterTensors:
        names = self.names
        place = replace(place, prefix=names.root)
        join = LinearSite(name=place.name(names.join), outputs=Axis(self.hidden_size), inputs=2 * self.hidden_size)
        return _OuterTensors(
            embedding_norm=place.norm_site(names.embedding_norm),
            hidden_norm=place.norm_site(names.hidden_norm),
            join=ProjectionSite((join,), takes_adapters=False),
            final_norm=place.norm_site(names.final_norm),
        )

    def build(self, place: Placement, loader: SiteLoader, served: Served) -> "MtpHead":
        return MtpHead(self, place, loader, served)

    def require_all_read(self, checkpoint: Checkpoint) -> None:
        for prefix in self.names.unused:
            checkpoint.ignore(f"{self.names.root}.{prefix}")
        checkpoint.require_all_read(f"{self.names.root}.")


class MtpHead:
    """Its state is a normed hidden state: at first the model's last, and then its own."""

    def __init__(self, spec: MtpSpec, place: Placement, loader: SiteLoader, served: Served) -> None:
        outer = spec.outer_tensors(place)
        self._ops = loader.ops
        self._group = loader.group
        self._served = served
        self._embedding_norm = loader.norm(outer.embedding_norm)
        self._hidden_norm = loader.norm(outer.hidden_norm)
        self._join = loader.projection(outer.join)
        self._final_norm = loader.norm(outer.final_norm)
        self._layer = spec.layer.build(replace(place, prefix=spec.names.layer_prefix), loader)
        parts = (self._embedding_norm, self._hidden_norm, self._join, self._final_norm, self._layer)
        self.nbytes = sum(part.nbytes for part in parts)

    def store(self, hidden: Hidden, batch: ForwardBatch) -> torch.Tensor:
        mixer = self._layer.mixer
        norm = self._layer.norms.before_mixer
        assert isinstance(mixer, Storing) and norm
        x = self._stream(hidden.last, batch.tokens).normed(norm, mixer.input_order)
        mixer.store(x, batch, batch.caches[0])
        return hidden.last

    def draft(self, states: torch.Tensor, batch: ForwardBatch, draw: Draw) -> torch.Tensor:
        stream = self._stream(states, batch.tokens)
        self._layer(stream, batch, batch.caches[0], layer_embedding=None)
        states = stream.normed(self._final_norm, None)
        draw(self._served.logits(states))
        return states

    def _stream(self, states: torch.Tensor, tokens: torch.Tensor) -> Residual:
        nothing = torch.zeros_like(states)
        embeddings, _ = self._ops.add_norm(self._served.embed(tokens), nothing, None, self._embedding_norm, None, None)
        states, _ = self._ops.add_norm(states, nothing, None, self._hidden_norm, None, None)
        return Residual(self._join(torch.cat((embeddings, states), 1)), self._ops, self._group)
