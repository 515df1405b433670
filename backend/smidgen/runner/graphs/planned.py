"""CUDA graphs whose attention follows a plan: for decode steps with shared keys, and for short steps with a prefill."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch

from smidgen.model.forward import Hidden
from smidgen.model.lora import LoraBatch
from smidgen.ops import Plan, PlanShape, Span, make_plan, room_for
from smidgen.runner.batch import FlatBatch
from smidgen.runner.graphs.decode import DecodeGraphs, DecodeSizes
from smidgen.runner.graphs.piecewise import piecewise_graph_sizes
from smidgen.runner.graphs.recording import GraphInputs, Recorder
from smidgen.runner.transfer import staged

Forward = Callable[[GraphInputs, bool, LoraBatch | None, Plan], Hidden]


def planned_graph_sizes(decode_sizes: list[int], prefill_sizes: list[int]) -> list[int]:
    """Half as many as the plain decode graphs, since each takes time to record."""
    most = max(decode_sizes + prefill_sizes, default=0)
    ladder = sorted({min(size, most) for size in (8, 48, 96, *piecewise_graph_sizes(most))})
    return sorted({ladder[bisect_left(ladder, size)] for size in decode_sizes} | set(prefill_sizes))


class _Room:
    """For the plans of one size, in memory whose address its graph keeps."""

    def __init__(self, shape: PlanShape, size: int, decodes: int, device: torch.device) -> None:
        slots, lengths = room_for(shape, size, decodes)
        self._size = size
        self._starts = list(accumulate((length + -length % 4 for length in lengths), initial=0))  # on 16 bytes
        self._lists = torch.zeros(self._starts.pop(), dtype=torch.int32, device=device)
        lists = (self._lists[start:][:length] for start, length in zip(self._starts, lengths, strict=True))
        self.plan = Plan(shape, slots, *lists)
        self.fill(FlatBatch.decoding([], [], []), [])

    def fill(self, batch: FlatBatch, spans: list[Span]) -> None:
        _, lists = make_plan(self.plan.shape, batch.positions, batch.prefill_starts.tolist(), spans, self._size)
        flat = np.empty(len(self._lists), np.int32)
        for start, each in zip(self._starts, lists, strict=True):
            flat[start : start + len(each)] = each
        self._lists.copy_(staged(flat, self._lists.device), non_blocking=True)


class PlannedGraphs:
    def __init__(
        self, forward: Forward, recorder: Recorder, shape: PlanShape, *, sizes: list[int], most_decodes: int
    ) -> None:
        self._most_decodes = most_decodes
        self._rooms = {size: _Room(shape, size, min(size, most_decodes), recorder.device) for size in sizes}

        def with_plan(inputs: GraphInputs, is_independent: bool, lora: LoraBatch | None) -> Hidden:
            return forward(inputs, is_independent, lora, self._rooms[len(inputs.tokens)].plan)

        self._graphs = DecodeGraphs(with_plan, recorder, DecodeSizes([], sizes))
        self.tokens = self._graphs.tokens

    def size_for(self, batch: FlatBatch) -> int | None:
        return self._graphs.size_for(len(batch.tokens), False) if batch.decode_tokens <= self._most_decodes else None

    def run(self, batch: FlatBatch, spans: list[Span]) -> Hidden:
        size = self.size_for(batch)
        assert size
        self._rooms[size].fill(batch, spans)
        return self._graphs.run(replace(batch, is_independent=False))
