"""CUDA graphs for steps in which every request has one token."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch

from smidgen.model.adapter_slots import AdapterSlots, Adapting
from smidgen.ops.lora import most_tiles, tiles_of
from smidgen.runner.transfer import Ints, staged

# tokens, positions and rows to hidden states
Forward = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Adapting | None], torch.Tensor]


def graph_sizes(max_batch_size: int) -> list[int]:
    """A step is padded to the next of these."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, max_batch_size, 64)]
    return [size for size in sizes if size < max_batch_size] + [max_batch_size]


class DecodeGraphs:
    """With adapter slots, each size has two graphs, so that a step with no adapter pays nothing for them."""

    def __init__(
        self, forward: Forward, sizes: list[int], padding_row: int, device: torch.device, slots: AdapterSlots | None
    ) -> None:
        self._sizes, self._slots = sizes, slots
        self._padding = np.zeros((3, -(-sizes[-1] // 4) * 4), np.int32)  # each column starts on 16 bytes
        self._padding[2] = padding_row
        self._inputs = torch.from_numpy(self._padding).to(device)
        self._tiles = torch.from_numpy(self._tiles_of([], sizes[-1])).to(device)
        self._graphs: dict[tuple[int, bool], tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        for size in reversed(sizes):  # the smaller graphs reuse the memory of the largest
            tiles = self._tiles[: len(self._tiles_of([], size))]
            for adapting in (Adapting(slots, tiles), None) if slots else (None,):
                tokens, positions, rows = self._inputs[:, :size]
                forward(tokens, positions, rows, adapting)  # whatever is set up on first use must not be recorded
                torch.cuda.synchronize()
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.stream(stream):
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    hidden = forward(tokens, positions, rows, adapting)
                    graph.capture_end()
                self._graphs[size, bool(adapting)] = graph, hidden

    def run(self, tokens: Ints, positions: Ints, rows: Ints, slots: list[int] | None) -> torch.Tensor:
        """The hidden states, which last until the next run."""
        inputs, size = self._padding.copy(), self._sizes[bisect_left(self._sizes, len(tokens))]
        inputs[:, : len(tokens)] = tokens, positions, rows
        self._inputs.copy_(staged(inputs, self._inputs.device), non_blocking=True)
        if slots:
            tiles = self._tiles_of(slots, size)
            self._tiles[: len(tiles)].copy_(staged(tiles, self._tiles.device), non_blocking=True)
        graph, hidden = self._graphs[size, bool(slots)]
        graph.replay()
        return hidden[: len(tokens)]

    def _tiles_of(self, slots: list[int], size: int) -> np.ndarray:
        """As many as any step of that size can need. The padding is in none, and its results mean nothing."""
        count = most_tiles(size, self._slots.count if self._slots else 0)
        return np.array(tiles_of(slots, count), np.int32)
