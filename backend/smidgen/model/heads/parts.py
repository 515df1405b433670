"""What the heads that come in folders of their own have in common: their first matrix, and their vocabulary."""

from abc import abstractmethod
from dataclasses import dataclass, field, fields, replace
from typing import Self

import torch
import torch.nn.functional as F

from smidgen.checkpoint import Axis, Checkpoint
from smidgen.model.draft_head import HeadSpec, Served
from smidgen.model.embedding import own_rows
from smidgen.model.layer import LayerSpec
from smidgen.model.site_loader import SiteLoader
from smidgen.model.sites import EmbeddingSite, LinearSite, NormSite, Placement, ProjectionSite, TensorSite


@dataclass(frozen=True, kw_only=True)
class JoinedPlacement(Placement):
    """Of a mixer whose input no single norm writes. It has `parts` hidden states side by side."""

    parts: int

    @classmethod
    def of(cls, place: Placement, parts: int) -> Self:
        return cls(**{each.name: getattr(place, each.name) for each in fields(Placement)}, parts=parts)

    def reading(self, modules: tuple[str, ...], parts: list[Axis], has_bias: bool) -> ProjectionSite:
        linears = super().reading(modules, parts, has_bias).linears
        return ProjectionSite(tuple(replace(linear, inputs=self.parts * linear.inputs) for linear in linears))


def whole_linear(
    name: str, outputs: int, inputs: int, *, has_bias: bool = False, gives_logits: bool = False
) -> ProjectionSite:
    """One that every rank holds whole."""
    linear = LinearSite(name=name, outputs=Axis(outputs), inputs=inputs, has_bias=has_bias)
    return ProjectionSite((linear,), takes_adapters=False, gives_logits=gives_logits)


@dataclass(frozen=True, kw_only=True)
class SeparateHeadSpec(HeadSpec):
    """A head that is published apart from its model."""

    layers: dict[str, LayerSpec] = field(hash=False)  # by prefix
    vocab_size: int  # the served model's
    draft_vocab_size: int
    # The served model's token for each of a smaller draft vocabulary's. A plan reads no values, and has none.
    draft_tokens: torch.Tensor | None = None
    has_own_embedding: bool = False

    @abstractmethod
    def own_tensors(self, place: Placement) -> list[TensorSite | None]:
        """Beside those that all such heads have."""

    def tensors(self, place: Placement) -> list[TensorSite]:
        shared = (self.fc, self.norm_site("norm"), self.embedding(place), self.output)
        return [site for site in (*self.own_tensors(place), *shared) if site]

    def require_all_read(self, checkpoint: Checkpoint) -> None:
        checkpoint.tensors.skip("t2d", "d2t")  # the first is the second's inverse, for training
        checkpoint.require_all_read()

    def norm_site(self, module: str, parts: int = 1) -> NormSite:
        return NormSite((module,), parts * self.hidden_size, self.norm)

    @property
    def fc(self) -> ProjectionSite:
        return whole_linear("fc", self.hidden_size, len(self.taps) * self.hidden_size)

    @property
    def output(self) -> ProjectionSite | None:
        if not self.has_own_output:
            return None
        return whole_linear("lm_head", self.draft_vocab_size, self.hidden_size, gives_logits=True)

    def embedding(self, place: Placement) -> EmbeddingSite | None:
        if not self.has_own_embedding:
            return None
        tokens = place.shard.part_of(self.vocab_size)
        return EmbeddingSite(name="embed_tokens", vocab_size=self.vocab_size, width=self.hidden_size, tokens=tokens)


class DraftVocabulary:
    """A head's embedding and output matrix: its own where it has them, and else the served model's."""

    def __init__(self, spec: SeparateHeadSpec, place: Placement, loader: SiteLoader, served: Served) -> None:
        self._served = served
        self._group = loader.group
        self._dtype = loader.ops.target.dtype
        self._vocab_size = spec.vocab_size
        self._first_token = place.shard.part_of(spec.vocab_size).start
        embedding = spec.embedding(place)
        self._embedding = loader.embedding(embedding) if embedding else None
        self._output = loader.projection(spec.output) if spec.output else None
        self._tokens = None if spec.draft_tokens is None else spec.draft_tokens.to(loader.ops.target.device)
        self.nbytes = sum(part.nbytes for part in (self._embedding, self._output) if part is not None)

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        if self._embedding is None:
            return self._served.embed(tokens)
        _, rows = own_rows(self._embedding, tokens, self._first_token, self._group)
        return self._group.all_reduce(rows.to(self._dtype))

    def logits(self, normed: torch.Tensor) -> torch.Tensor | None:
        """Over the draft vocabulary, in float32, and only on rank 0."""
        if self._output is None:
            return self._served.logits(normed)
        return self._output(normed).float() if self._group.rank == 0 else None

    def widened(self, logits: torch.Tensor | None) -> torch.Tensor | None:
        """To the served vocabulary, so that each token is drawn with the noise that it will be verified with."""
        if logits is None or self._tokens is None:
            return logits
        return logits.new_full((len(logits), self._vocab_size), -torch.inf).index_copy_(1, self._tokens, logits)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """For inputs that are no residual stream. `weight` may have a row for each of their last but one dimension."""
    return (F.rms_norm(x.float(), x.shape[-1:], eps=eps) * weight).to(x.dtype)
