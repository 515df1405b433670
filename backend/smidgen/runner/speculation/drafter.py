"""What the runner asks of anything that makes drafts on the device."""

from typing import NamedTuple, Protocol

import torch

from smidgen.contracts.step import Step
from smidgen.model.forward import Hidden
from smidgen.runner.graphs.decode import DecodeSizes
from smidgen.runner.kv_cache import CachePlan
from smidgen.runner.sampling.results import Sampled


class Drafted(NamedTuple):
    places: torch.Tensor  # in the step's tokens
    tokens: torch.Tensor


class Cached(Protocol):
    """Layers with their KV cache and their graphs."""

    cache_plan: CachePlan
    pages: dict[int, torch.Tensor]

    def allocate_cache(
        self, blocks: int, state_slots: int, decode_sizes: DecodeSizes, piecewise_sizes: list[int]
    ) -> None: ...


class Drafter(Protocol):
    taps: tuple[int, ...]  # the served model's layers whose inputs it reads
    context: int  # the positions that it can compute

    @property
    def model(self) -> Cached: ...

    def propose(self, step: Step) -> Drafted | None:
        """Before each step's forward pass: the drafts whose places the step holds, if it holds any."""

    def observe(self, step: Step, hidden: Hidden, sampled: Sampled | None) -> None:
        """After each step's sampling. `hidden` has a state for each of its tokens, and lasts until the next step."""
