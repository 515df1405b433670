"""CUDA graphs for steps in which every request has one token."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch

from smidgen.runner.transfer import Ints, staged

# tokens, positions and rows to hidden states
Forward = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def graph_sizes(max_batch_size: int) -> list[int]:
    """A step is padded to the next of these."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, max_batch_size, 64)]
    return [size for size in sizes if size < max_batch_size] + [max_batch_size]


class DecodeGraphs:
    def __init__(self, forward: Forward, sizes: list[int], padding_row: int, device: torch.device) -> None:
        self._sizes = sizes
        self._padding = np.zeros((3, -(-sizes[-1] // 4) * 4), np.int32)  # each column starts on 16 bytes
        self._padding[2] = padding_row
        self._inputs = torch.from_numpy(self._padding).to(device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        for size in reversed(sizes):  # the smaller graphs reuse the memory of the largest
            forward(*self._inputs[:, :size])  # whatever is set up on first use must not be recorded
            torch.cuda.synchronize()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                hidden = forward(*self._inputs[:, :size])
                graph.capture_end()
            self._graphs[size] = graph, hidden

    def run(self, tokens: Ints, positions: Ints, rows: Ints) -> torch.Tensor:
        """The hidden states, which last until the next run."""
        inputs = self._padding.copy()
        inputs[:, : len(tokens)] = tokens, positions, rows
        self._inputs.copy_(staged(inputs, self._inputs.device), non_blocking=True)
        graph, hidden = self._graphs[self._sizes[bisect_left(self._sizes, len(tokens))]]
        graph.replay()
        return hidden[: len(tokens)]
