"""What both kinds of CUDA graph need: the recording itself, and a fixed place for each token's adapter."""

from collections.abc import Callable

import numpy as np
import torch

from smidgen.model.adapter_slots import AdapterSlots, Adapting
from smidgen.ops.lora import most_tiles, tiles_of
from smidgen.runner.transfer import staged


class Recorder:
    """Its recordings share their memory, so each must be replayed to its end before another begins.

    Record the largest first, and the others find room in what it took.
    """

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # of the recording under way

    def record(self, run: Callable[[], torch.Tensor]) -> tuple[list[torch.cuda.CUDAGraph], torch.Tensor]:
        """One graph, and another for each `cut` in `run`. Replaying them fills the tensor anew."""
        run()  # whatever is set up on first use must not be recorded
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            self._begin()
            result = run()
            self._graphs[-1].capture_end()
        graphs, self._graphs = self._graphs, []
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

    def to_record(self, size: int) -> list[Adapting | None]:
        return [Adapting(self._slots, self._tiles[: len(self._tiles_of([], size))]), None] if self._slots else [None]

    def fill(self, slots: list[int], size: int) -> None:
        tiles = self._tiles_of(slots, size)
        self._tiles[: len(tiles)].copy_(staged(tiles, self._tiles.device), non_blocking=True)

    def _tiles_of(self, slots: list[int], size: int) -> np.ndarray:
        """As many as any step of that size can need. The padding is in none, and its results mean nothing."""
        count = most_tiles(size, self._slots.count if self._slots else 0)
        return np.array(tiles_of(slots, count), np.int32)
