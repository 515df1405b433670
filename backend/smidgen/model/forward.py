"""What goes into a forward pass and what comes out, and what it asks of a layer's two halves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import torch

from smidgen.contracts.cache import CacheSpec
from smidgen.model.images import ImageBatch
from smidgen.model.lora import LoraBatch, LoraLayer
from smidgen.ops import Accepted, PagedBatch, StateBatch

PREFILL_CHUNK = 64  # tokens that the recurrent mixers' GPU kernels take at once. A plan must not import those


@dataclass(frozen=True)
class KVNeed:
    """What attention keeps of a request."""

    spec: CacheSpec
    kv_heads: int
    head_size: int
    is_latent: bool = False  # one vector serves as both key and value

    @property
    def sides(self) -> int:
        return 1 if self.is_latent else 2

    @property
    def values_per_token(self) -> int:
        return self.sides * self.kv_heads * self.head_size


@dataclass(frozen=True, kw_only=True)
class StateNeed:
    """What a recurrent mixer keeps of a request: float32 matrices, and rings of its latest inputs."""

    matrices: tuple[int, ...]
    ring_widths: tuple[int, ...]
    history: int  # the inputs before its own that a token reads. The rings also have room for a run with drafts


CacheNeed = KVNeed | StateNeed


class LayerCache(NamedTuple):
    tensors: tuple[torch.Tensor, ...]  # its pages, as in `smidgen_kernels.paging`; or its matrices and rings by slot
    batch: PagedBatch  # with the page table of the layer's cache group
    states: StateBatch | None = None  # if the model has recurrent layers
    lora: LoraBatch | None = None  # for a core that has weights of its own


Cut = Callable[["Mixer", tuple[torch.Tensor, ...]], torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class ForwardBatch:
    tokens: torch.Tensor
    positions: torch.Tensor
    caches: Sequence[LayerCache]  # one for each of `ModelSpec.caches`; the tokens' keys and values are written to them
    rope_positions: torch.Tensor | None = None  # rows of the rope tables, where those are not the positions
    embeddings: torch.Tensor | None = None  # in place of those of the tokens, scaled as the model scales its own
    images: ImageBatch | None = None
    lora: LoraBatch | None = None
    taps: tuple[int, ...] = ()  # the layers whose inputs are wanted
    # Takes the place of each mixer's core. Piecewise graphs are cut there.
    cut: Cut | None = None


class Hidden(NamedTuple):
    """The hidden states of a batch's tokens, which are the same on every rank."""

    last: torch.Tensor  # normed, with its columns in the order that the head takes
    taps: tuple[torch.Tensor, ...] = ()

    def first(self, tokens: int) -> "Hidden":
        return Hidden(self.last[:tokens], tuple(tap[:tokens] for tap in self.taps))


class Adaptable(Protocol):
    @property
    def lora_layer(self) -> LoraLayer | None: ...


class Half(Protocol):
    """A mixer or a feed-forward. Its result is the rank's share of a sum."""

    @property
    def input_order(self) -> torch.Tensor | None:
        """The order in which the norm before it must write its columns."""

    @property
    def projections(self) -> Sequence[Adaptable]:
        """Those that adapters can change."""

    @property
    def nbytes(self) -> int: ...


class Mixer(Half, Protocol):
    """Mixes tokens. Only its `core` may depend on how a step's tokens fall into runs."""

    core_inputs: tuple[tuple[int, ...], ...]  # the shapes that `core` takes for one token
    core_output: tuple[int, ...]

    def __call__(self, x: torch.Tensor, batch: ForwardBatch, cache: LayerCache) -> torch.Tensor: ...

    def core(self, inputs: tuple[torch.Tensor, ...], cache: LayerCache) -> torch.Tensor: ...


@runtime_checkable
class Recurrent(Protocol):
    """A mixer with a state. A run with drafts leaves that as it was, until the runner knows which of them stand."""

    def absorb(self, tensors: tuple[torch.Tensor, ...], accepted: Accepted) -> None: ...


@runtime_checkable
class Storing(Mixer, Protocol):
    """A mixer with keys, which can write them without attending."""

    def store(self, x: torch.Tensor, batch: ForwardBatch, cache: LayerCache) -> torch.Tensor:
        """Returns the queries."""


class FeedForward(Half, Protocol):
    @property
    def step_bytes(self) -> int:
        """The weights that one token reads."""

    def __call__(self, x: torch.Tensor, lora: LoraBatch | None) -> torch.Tensor: ...
