"""CUDA graphs for steps that have no prefill."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from smidgen.model.forward import Hidden
from smidgen.model.lora import LoraBatch
from smidgen.runner.batch import FlatBatch
from smidgen.runner.graphs.recording import GraphInputs, Recorder
from smidgen.runner.transfer import staged

Forward = Callable[[GraphInputs, bool, LoraBatch | None], Hidden]  # it is told whether the tokens are independent


def decode_graph_sizes(max_batch_size: int) -> list[int]:
    """A step is padded to the next of these."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, max_batch_size, 64)]
    return [size for size in sizes if size < max_batch_size] + [max_batch_size]


def verifying_sizes(sizes: list[int], width: int) -> list[int]:
    """Of these, the few that steps with drafts get, since each adds to start-up. One request's has `width` tokens."""
    return [size for size in sizes if size in (width, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, sizes[-1])]


class DecodeSizes(NamedTuple):
    independent: list[int]  # no token reads a key that another one of the step writes
    verifying: list[int]

    def of(self, is_independent: bool) -> list[int]:
        return self.independent if is_independent else self.verifying


class DecodeGraphs:
    def __init__(self, forward: Forward, recorder: Recorder, sizes: DecodeSizes) -> None:
        self._sizes = sizes
        kinds = [(size, is_independent) for is_independent in (True, False) for size in sizes.of(is_independent)]
        largest, _ = max(kinds)
        self._padding = recorder.padding(largest)
        self._inputs = torch.from_numpy(self._padding).to(recorder.device)
        self.tokens = self._inputs[0]  # of the last run
        self._tiles = recorder.adapter_tiles(largest)
        self._graphs: dict[tuple[int, bool, bool], tuple[torch.cuda.CUDAGraph, Hidden]] = {}
        for size, is_independent in sorted(kinds, reverse=True):
            for lora in self._tiles.to_record(size):
                inputs = GraphInputs(*self._inputs[:, :size])
                run = partial(forward, inputs, is_independent, lora)
                [graph], hidden = recorder.record(run, kind=None if lora else (self, is_independent))
                self._graphs[size, is_independent, bool(lora)] = graph, hidden

    def size_for(self, tokens: int, is_independent: bool) -> int | None:
        sizes = self._sizes.of(is_independent)
        return sizes[bisect_left(sizes, tokens)] if sizes and tokens <= sizes[-1] else None

    def run(self, batch: FlatBatch) -> Hidden:
        count = len(batch.tokens)
        size = self.size_for(count, batch.is_independent)
        assert size
        inputs = self._padding.copy()
        inputs[:3, :count] = batch.tokens, batch.positions, batch.rows
        if batch.shift_rows is not None:
            inputs[3, :count] = batch.shift_rows
        self._inputs.copy_(staged(inputs, self._inputs.device), non_blocking=True)
        if batch.amend:
            batch.amend(self._inputs[0, :count], self._inputs[1, :count])
        if batch.adapter_slots:
            self._tiles.fill(batch.adapter_slots, size)
        graph, hidden = self._graphs[size, batch.is_independent, bool(batch.adapter_slots)]
        graph.replay()
        return hidden.first(count)
