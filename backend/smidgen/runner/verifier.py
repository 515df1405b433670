"""Puts a step's drafts in their places, and accepts those that the model would have drawn itself.

The noise of a draw depends on the position alone, so the tokens are those that plain steps would give. The next step is
queued before the host hears how many were accepted, so that count stays on the device and moves its positions there.
"""

from itertools import accumulate

import numpy as np
import torch

from smidgen.group import Group
from smidgen.runner.drafter import Drafter
from smidgen.runner.graphs import Amend
from smidgen.runner.paged_model import Rows
from smidgen.runner.transfer import upload
from smidgen.step import Step

_NO_DRAFT = -1  # follows a request's last place, and equals no token


class Verifier:
    """Only rank 0 knows what was accepted. It sends the others each step's tokens and positions."""

    def __init__(self, rows: Rows, group: Group, drafter: Drafter | None) -> None:
        self._rows, self._group, self._drafter = rows, group, drafter
        self._accepted = torch.zeros_like(rows.last_tokens, dtype=torch.int64)  # in each row's last verification
        self._layout: list[torch.Tensor] = []
        self.shifts: torch.Tensor | None = None  # how far the step's first tokens lie beyond where the host put them

    def begin(self, step: Step) -> Amend:
        """What makes the step's tokens and positions the true ones."""
        if self._group.rank:
            return self._share
        assert step.drafts
        counts, firsts = step.drafts.counts, list(accumulate((count + 1 for count in step.drafts.counts), initial=0))
        total, drafts, shift_rows = firsts.pop(), list[int](), []
        for first, count, is_unsettled in zip(firsts, counts, step.drafts.unsettled, strict=True):
            drafts += (*step.tokens[first + 1 : first + 1 + count], _NO_DRAFT)
            shift_rows += [step.rows[first] if is_unsettled else self._rows.padding_row] * (count + 1)
        places = np.minimum(np.arange(counts[0] + 1), np.array(counts)[:, None]) + np.array(firsts)[:, None]
        rows = [step.rows[first] for first in firsts]
        shifted, *self._layout = upload(self._group.device, shift_rows, rows, firsts, places.ravel(), drafts)
        self.shifts = shifts = self._accepted.index_select(0, shifted) if any(step.drafts.unsettled) else None
        drafted = self._drafter.draft(step, firsts, self._accepted) if self._drafter and step.drafts.previous else None

        def amend(tokens: torch.Tensor, positions: torch.Tensor) -> None:
            if shifts is not None:
                positions[:total].add_(shifts)
            if drafted:
                self._layout[-1][drafted.places - 1] = tokens[drafted.places] = drafted.tokens
            self._share(tokens, positions)

        return amend

    def accept(self, drawn: torch.Tensor) -> torch.Tensor:
        """How many of each request's drafts stand, given the tokens that the step drew."""
        rows, firsts, places, drafts = self._layout
        differs = drawn[: len(drafts)] != drafts
        accepted = differs.index_select(0, places).view(len(rows), -1).max(1).indices  # the first that does
        self._accepted[rows] = accepted
        self._rows.last_tokens[rows] = drawn.index_select(0, firsts + accepted).clamp_(min=0)
        return accepted

    def _share(self, tokens: torch.Tensor, positions: torch.Tensor) -> None:
        self._group.broadcast(tokens)
        self._group.broadcast(positions)
