"""What a draft head is to the loader, the planner and the drafter.

A head's keys at a position depend only on the served model's hidden states there, and on the token that follows.
So they are stored after every step, at the cost of a few matmuls, and a request can begin to draft at any time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch

from smidgen.checkpoint import Checkpoint
from smidgen.model.forward import CacheNeed, ForwardBatch, Hidden
from smidgen.model.layers import MixerSpec
from smidgen.model.sharding import Shard
from smidgen.model.site_loader import SiteLoader
from smidgen.model.sites import NormSpec, Placement, TensorSite


class Served(NamedTuple):
    """What a head may borrow of the served model. All ranks must make the same calls."""

    embed: Callable[[torch.Tensor], torch.Tensor]
    logits: Callable[[torch.Tensor], torch.Tensor | None]  # of normed states; in float32, and only on rank 0


class Draw(Protocol):
    wanted: int  # how many drafts a pass draws for each request

    def __call__(self, logits: torch.Tensor | None, count: int = 1) -> torch.Tensor:
        """Each request's next `count` drafts, on every rank, from rank 0's logits: [requests * count, vocabulary]."""


class Head(Protocol):
    """One rank's part. Its methods are recorded in CUDA graphs."""

    @property
    def nbytes(self) -> int: ...

    def store(self, hidden: Hidden, batch: ForwardBatch) -> torch.Tensor:
        """Writes the keys of a step's positions, and attends to none. `batch.tokens` are those that follow them.

        Returns a state for each position, from which `draft` could begin.
        """

    def draft(self, states: torch.Tensor, batch: ForwardBatch, draw: Draw) -> torch.Tensor:
        """One pass, from a state for each request. Returns the states for the next one.

        `batch.tokens` are the requests' latest, and lie at the position before their own, as in `store`.
        With a `block`, each is repeated that often, at its own position and those after it.
        """


@dataclass(frozen=True, kw_only=True)
class HeadSpec(ABC):
    name: str  # for the log
    hidden_size: int
    norm: NormSpec
    mixers: Mapping[str, MixerSpec] = field(hash=False)  # by their layers' prefixes, in the order of `batch.caches`
    taps: tuple[int, ...] = ()  # the served model's layers whose inputs it reads
    block: int = 0  # the tokens that its one pass takes for each request. 0: it makes a pass for each draft
    usual_drafts: int = 3  # where `speculate` is not set
    most_drafts: int | None = None
    has_own_output: bool = False  # it never calls `Served.logits`

    @abstractmethod
    def tensors(self, place: Placement) -> list[TensorSite]:
        """`place` has no prefix."""

    @abstractmethod
    def build(self, place: Placement, loader: SiteLoader, served: Served) -> Head: ...

    @abstractmethod
    def require_all_read(self, checkpoint: Checkpoint) -> None:
        """Once it is built. A tensor of the head that nothing used means that we have misread it."""

    def placement(self, checkpoint: Checkpoint, shard: Shard) -> Placement:
        return Placement(
            prefix="",
            hidden_size=self.hidden_size,
            norm=self.norm,
            shard=shard,
            holds=lambda name: name in checkpoint.tensors or checkpoint.holds(name),
        )

    def caches(self, shard: Shard, max_context: int) -> list[CacheNeed]:
        return [mixer.cache(shard, max_context) for mixer in self.mixers.values()]


class StoredHead(NamedTuple):
    spec: HeadSpec
    checkpoint: Checkpoint
    is_optional: bool = False  # nobody has asked for it, so the model is served even if it cannot be read


class LoadedHead(NamedTuple):
    spec: HeadSpec
    head: Head
