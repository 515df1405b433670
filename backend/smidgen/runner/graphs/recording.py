"""What both kinds of CUDA graph need: the recording itself, and fixed places for a batch and its adapters."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from smidgen.model.lora import AdapterSlots, LoraBatch
from smidgen.ops.lora import most_tiles, tiles_of
from smidgen.ranks.group import Group
from smidgen.runner.transfer import staged

Result = TypeVar("Result")


class GraphInputs(NamedTuple):
    """The columns of a `FlatBatch`, in memory whose address a graph keeps."""

    tokens: torch.Tensor
    positions: torch.Tensor
    rows: torch.Tensor
    shift_rows: torch.Tensor


class Recorder:
    """Its recordings share their memory, so each must be replayed to its end before another begins.

    Record the largest first, and the others find room in what it took.
    """

    def __init__(self, group: Group, padding_row: int, slots: AdapterSlots | None) -> None:
        self.device = group.device
        self._has_collectives = group.size > 1
        self._warm_kinds: set[Hashable] = set()
        self._padding_row = padding_row
        self._slots = slots
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # of the recording under way

    def padding(self, tokens: int) -> np.ndarray:
        """`GraphInputs` with no token of any request. Each column starts on 16 bytes."""
        columns = np.zeros((len(GraphInputs._fields), -(-tokens // 4) * 4), np.int32)
        columns[GraphInputs._fields.index("rows") :] = self._padding_row
        return columns

    def adapter_tiles(self, most_tokens: int) -> "AdapterTiles":
        return AdapterTiles(self._slots, most_tokens, self.device)

    def record(self, run: Callable[[], Result], kind: Hashable = None) -> tuple[list[torch.cuda.CUDAGraph], Result]:
        """One graph, and another for each `cut` in `run`. Replaying them fills the result anew.

        Whatever is set up on first use must not be recorded, so `run` is warmed up. That takes as long as recording,
        and runs that set up the same things can share one by naming a `kind`. The self-tests have set up every size's
        kernels, but not NCCL's connections or the adapters' memory.
        """
        if kind is None or kind not in self._warm_kinds or self._has_collectives:
            run()
            self._warm_kinds.add(kind)
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            self._begin()
            result = run()
            self._graphs[-1].capture_end()
        graphs = self._graphs
        self._graphs = []
        return graphs, result

    def cut(self) -> None:
        if self._graphs:
            self._graphs[-1].capture_end()
            self._begin()

    def _begin(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        self._graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")


class AdapterTiles:
    """With adapter slots, each size is recorded twice, so that a step with no adapter pays nothing for them."""

    def __init__(self, slots: AdapterSlots | None, most_tokens: int, device: torch.device) -> None:
        self._slots = slots
        self._tiles = torch.from_numpy(self._tiles_of([], most_tokens)).to(device)

    def to_record(self, size: int) -> list[LoraBatch | None]:
        return [LoraBatch(self._slots, self._tiles[: len(self._tiles_of([], size))]), None] if self._slots else [None]

    def fill(self, slots: list[int], size: int) -> None:
        tiles = self._tiles_of(slots, size)
        self._tiles[: len(tiles)].copy_(staged(tiles, self._tiles.device), non_blocking=True)

    def _tiles_of(self, slots: list[int], size: int) -> np.ndarray:
        """As many as any step of that size can need. The padding is in none, and its results mean nothing."""
        count = most_tiles(size, self._slots.count if self._slots else 0)
        return np.array(tiles_of(slots, count), np.int32)
