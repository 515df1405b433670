"""A step's runs spelt out token by token, on the host."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Self

import numpy as np
import torch

from smidgen.contracts.step import SharedPrefix, Step
from smidgen.model.images import ImageBatch
from smidgen.ops import Prefill

# Changes a batch's tokens and positions on the device, where the host does not know them yet.
Amend = Callable[[torch.Tensor, torch.Tensor], None]


@dataclass(kw_only=True)
class FlatBatch:
    """First come the decode tokens, each of which attends on its own, and then the prefills."""

    tokens: list[int]
    positions: np.ndarray
    rows: np.ndarray
    prefill_starts: np.ndarray  # places in `tokens`, ending in their number
    is_independent: bool = False  # no token reads a key that another one writes
    # For each token, the row whose accepted drafts its position lacks. The padding row has none.
    shift_rows: np.ndarray | None = None
    adapter_slots: list[int] | None = None  # for each token, unless none has an adapter
    amend: Amend | None = None
    shared: list[SharedPrefix] = field(default_factory=list)
    images: ImageBatch | None = None
    # By prefill: the place in `tokens` before which its recurrent state is copied, and the slot for that.
    snapshots: dict[int, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def decoding(cls, tokens: list[int], positions: list[int], rows: list[int]) -> Self:
        return cls(
            tokens=tokens,
            positions=np.array(positions),
            rows=np.array(rows),
            prefill_starts=np.array([len(tokens)]),
        )

    @classmethod
    def of(cls, step: Step, padding_row: int) -> Self:
        if len(step.tokens) == len(step.rows):
            batch = cls.decoding(step.tokens, step.starts, step.rows)
        else:
            firsts = np.cumsum([0, *step.counts])
            batch = cls(
                tokens=step.tokens,
                positions=np.arange(firsts[-1]) + np.repeat(step.starts - firsts[:-1], step.counts),
                rows=np.repeat(step.rows, step.counts),
                prefill_starts=firsts[step.decode_runs :],
            )
        batch.shared = step.shared
        for prefill, run in enumerate(range(step.decode_runs, len(step.rows)) if step.snapshots else ()):
            if snapshot := step.snapshots.get(step.rows[run]):
                place = batch.prefill_starts[prefill] + snapshot.position - step.starts[run]
                batch.snapshots[prefill] = place, snapshot.slot
        if step.drafts and any(step.drafts.unsettled):
            is_unsettled = step.drafts.unsettled + [False] * (len(step.rows) - len(step.drafts.unsettled))
            batch.shift_rows = np.where(is_unsettled, step.rows, padding_row).repeat(step.counts)
        return batch

    @property
    def prefills(self) -> tuple[Prefill, ...]:
        runs = pairwise(self.prefill_starts.tolist())
        return tuple(Prefill(int(self.positions[start]), end - start) for start, end in runs)

    @property
    def decode_tokens(self) -> int:
        return int(self.prefill_starts[0])

    def pieces(self) -> tuple[np.ndarray, np.ndarray]:
        """The `piece_starts` and `snapshot_slots` of a `StateBatch`."""
        starts = self.prefill_starts.repeat(2)[1:]
        slots = np.zeros(len(self.prefill_starts) - 1, np.int32)
        for prefill, (place, slot) in self.snapshots.items():
            starts[2 * prefill + 1] = place
            slots[prefill] = slot
        return starts, slots
