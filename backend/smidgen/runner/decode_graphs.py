"""CUDA graphs for steps that have only runs of one token."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from smidgen.model.adapter_slots import AdapterSlots, Adapting
from smidgen.runner.recording import AdapterTiles, Recorder
from smidgen.runner.transfer import staged
from smidgen.step import Step

# tokens, positions, rows and, unless the tokens are independent, shift rows, to hidden states
Forward = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, Adapting | None], torch.Tensor]
# Changes tokens and positions on the device, where the host does not know them yet.
Amend = Callable[[torch.Tensor, torch.Tensor], None]


def decode_graph_sizes(max_batch_size: int) -> list[int]:
    """A step is padded to the next of these."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, max_batch_size, 64)]
    return [size for size in sizes if size < max_batch_size] + [max_batch_size]


def shift_rows_of(step: Step, tokens: int, padding_row: int) -> list[int]:
    """For its first tokens, the row whose accepted drafts each one's position lacks. The padding row has none."""
    assert step.drafts
    rows: list[int] = []
    for count, is_unsettled in zip(step.drafts.counts, step.drafts.unsettled, strict=True):
        rows += [step.rows[len(rows)] if is_unsettled else padding_row] * (1 + count)
    return rows + [padding_row] * (tokens - len(rows))


class DecodeGraphs:
    """`sizes` are keyed by whether the tokens are independent: none reads a key that another one of the step writes."""

    def __init__(
        self,
        forward: Forward,
        device: torch.device,
        sizes: dict[bool, list[int]],
        padding_row: int,
        recorder: Recorder,
        slots: AdapterSlots | None,
    ) -> None:
        self._sizes = sizes
        kinds = sorted(
            ((size, is_independent) for is_independent, each in sizes.items() for size in each), reverse=True
        )
        self._padding = np.zeros((4, -(-kinds[0][0] // 4) * 4), np.int32)  # each column starts on 16 bytes
        self._padding[2:] = padding_row
        self._inputs = torch.from_numpy(self._padding).to(device)
        self.tokens = self._inputs[0]  # of the last run
        self._tiles = AdapterTiles(slots, kinds[0][0], device)
        self._graphs: dict[tuple[int, bool, bool], tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        for size, is_independent in kinds:
            for adapting in self._tiles.to_record(size):
                tokens, positions, rows, shift_rows = self._inputs[:, :size]
                run = partial(forward, tokens, positions, rows, None if is_independent else shift_rows, adapting)
                [graph], hidden = recorder.record(run)
                self._graphs[size, is_independent, bool(adapting)] = graph, hidden

    def fits(self, tokens: int, is_independent: bool) -> bool:
        return bool(sizes := self._sizes[is_independent]) and tokens <= sizes[-1]

    def run(self, step: Step, is_independent: bool, slots: list[int] | None, amend: Amend | None) -> torch.Tensor:
        """The hidden states, which last until the next run."""
        count, sizes = len(step.tokens), self._sizes[is_independent]
        inputs, size = self._padding.copy(), sizes[bisect_left(sizes, count)]
        inputs[:3, :count] = step.tokens, step.starts, step.rows
        if step.drafts:
            inputs[3, :count] = shift_rows_of(step, count, int(self._padding[3, 0]))
        self._inputs.copy_(staged(inputs, self._inputs.device), non_blocking=True)
        if amend:
            amend(self._inputs[0, :count], self._inputs[1, :count])
        if slots:
            self._tiles.fill(slots, size)
        graph, hidden = self._graphs[size, is_independent, bool(slots)]
        graph.replay()
        return hidden[:count]
