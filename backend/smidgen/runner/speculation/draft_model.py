"""The draft model, which runs whole on rank 0. It draws with the request's own noise, so it often draws alike."""

from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np
import torch

from smidgen.contracts.config import MAX_DRAFTS
from smidgen.contracts.step import LAST_SAMPLED, Drafts, Step
from smidgen.model.forward import Hidden
from smidgen.model.spec import ModelSpec
from smidgen.ops import SamplingTensors
from smidgen.runner.batch import FlatBatch
from smidgen.runner.paged_model import PagedModel
from smidgen.runner.rows import Rows
from smidgen.runner.sampling.results import Sampled
from smidgen.runner.sampling.sampler import Sampler, advance
from smidgen.runner.speculation.drafter import Drafted
from smidgen.runner.transfer import upload

_WIDTH = 1 + MAX_DRAFTS


def draft_context(draft: ModelSpec, served: ModelSpec, max_context: int) -> int:
    """With longrope, a request is computed again only at the served model's turning point."""
    turning_point = draft.short_context if draft.short_context != served.short_context else None
    return min(max_context, turning_point or draft.max_context)


class DraftModel:
    """A `Drafter` that reads only tokens, so it can catch up on a request whenever that first drafts."""

    def __init__(self, model: PagedModel, rows: Rows, sampler: Sampler, served_vocab_size: int) -> None:
        self.model = model
        self.taps: tuple[int, ...] = ()
        self.context = model.decoder.max_context
        self._rows = rows
        self._sampler = sampler
        self._device = model.decoder.ops.target.device
        self._vocab_size = min(served_vocab_size, model.decoder.spec.vocab_size)  # either may have more padding
        # Of each row's last step with drafts: the token that it began with, then those.
        self._chains = rows.last_tokens.new_zeros(len(rows.last_tokens), _WIDTH)
        self._before_last = torch.zeros_like(rows.last_tokens)  # the last of that chain that stands
        self._drafting_rows: torch.Tensor | None = None  # in the step under way

    def propose(self, step: Step) -> Drafted | None:
        if step.catch_up:
            self._catch_up(step.catch_up)
        return self._draft(step, step.drafts) if step.drafts and step.drafts.previous else None

    def observe(self, step: Step, hidden: Hidden, sampled: Sampled | None) -> None:
        """The next step is planned before the host knows which draft was the last to stand."""
        if (rows := self._drafting_rows) is not None:
            self._before_last[rows] = self._chains[rows, self._rows.accepted[rows]]
            self._drafting_rows = None

    def _catch_up(self, runs: Step) -> None:
        tokens = [min(token, self._vocab_size - 1) for token in runs.tokens]
        batch = replace(FlatBatch.of(runs, self._rows.padding_row), tokens=tokens)
        if self.model.has_decode_graph(len(tokens), is_independent=False):  # one launch, not two a layer
            batch.prefill_starts = np.array([len(tokens)])
        self.model.forward(batch)

    def _draft(self, step: Step, drafts: Drafts) -> Drafted:
        counts = drafts.counts[: len(drafts.previous)]
        rows = step.rows[: len(counts)]
        starts = step.starts[: len(counts)]
        firsts = list(accumulate(step.counts[: len(counts) - 1], initial=0))  # the places of their last tokens
        wanted = [(run, ahead) for run, count in enumerate(counts) for ahead in range(1, count + 1)]
        device_rows, previous, last, places, sources = upload(
            self._device,
            rows,
            drafts.previous,
            [step.tokens[first] for first in firsts],
            [firsts[run] + ahead for run, ahead in wanted],
            [rows[run] * _WIDTH + ahead for run, ahead in wanted],
        )
        self._drafting_rows = device_rows
        is_unsettled = previous == LAST_SAMPLED
        shifts = self._rows.accepted[device_rows] * is_unsettled
        previous = torch.where(is_unsettled, self._before_last[device_rows], previous)
        last = torch.where(last == LAST_SAMPLED, self._rows.last_tokens[device_rows], last)
        self._chains[device_rows, 0] = last
        tensors = self._sampler.tensors(rows, starts)
        advance(tensors, shifts)

        # The first pass also takes the token before the last: a final draft that was accepted has never been an input.
        inputs = torch.cat((last, previous)).clamp_(max=self._vocab_size - 1)
        positions = starts + [start - 1 for start in starts]
        hidden = self._pass(inputs, positions, rows * 2, shifts.repeat(2), is_independent=False)[: len(rows)]
        for ahead in range(1, counts[0] + 1):
            advance(tensors, 1)
            drawn = self._draw(hidden, tensors)
            self._chains[device_rows[: len(drawn)], ahead] = drawn
            going_on = sum(count > ahead for count in counts)
            if not going_on:
                break
            if going_on < len(drawn):
                drawn = drawn[:going_on]
                shifts = shifts[:going_on]
                tensors = SamplingTensors(*(column[:going_on] for column in tensors))
            positions = [start + ahead for start in starts[:going_on]]
            hidden = self._pass(drawn, positions, rows[:going_on], shifts, is_independent=True)
        return Drafted(places, self._chains.view(-1).index_select(0, sources))

    def _pass(
        self, tokens: torch.Tensor, positions: list[int], rows: list[int], shifts: torch.Tensor, *, is_independent: bool
    ) -> torch.Tensor:
        batch = FlatBatch.decoding([0] * len(rows), positions, rows)
        batch.is_independent = is_independent
        batch.amend = partial(_feed, tokens, shifts)
        return self.model.forward(batch).last

    def _draw(self, hidden: torch.Tensor, tensors: SamplingTensors) -> torch.Tensor:
        logits = self.model.decoder.logits(hidden)
        assert logits is not None
        if logits.shape[1] > self._vocab_size:
            logits[:, self._vocab_size :] = -torch.inf
        return self.model.decoder.ops.sample(logits, tensors).clamp_(min=0)  # an invalid one is only a bad draft


def _feed(inputs: torch.Tensor, shifts: torch.Tensor, tokens: torch.Tensor, positions: torch.Tensor) -> None:
    tokens.copy_(inputs)
    positions.add_(shifts)
