"""The draft model, which runs whole on rank 0. It draws with the request's own noise, so it often draws alike."""

from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch

from smidgen.config import MAX_DRAFTS
from smidgen.model.decoder import Decoder
from smidgen.model.spec import ModelSpec
from smidgen.ops import Draws
from smidgen.runner.paged_model import PagedModel, Rows
from smidgen.runner.sampler import Sampler, advance
from smidgen.runner.transfer import upload
from smidgen.step import LAST_SAMPLED, Step

_WIDTH = 1 + MAX_DRAFTS


class Drafted(NamedTuple):
    places: torch.Tensor  # in the step's tokens
    tokens: torch.Tensor


def draft_context(draft: ModelSpec, served: ModelSpec, max_context: int) -> int:
    """With longrope, a request is computed again only at the served model's turning point."""
    turning_point = draft.short_context if draft.short_context != served.short_context else None
    return min(max_context, turning_point or draft.max_context)


def _singles(rows: list[int], positions: list[int], tokens: list[int]) -> Step:
    return Step(rows, positions, [1] * len(rows), tokens)


class Drafter:
    def __init__(self, decoder: Decoder, served: ModelSpec, max_context: int, rows: Rows, sampler: Sampler) -> None:
        self.model, self._rows, self._sampler = PagedModel(decoder, rows), rows, sampler
        self._device, self.context = decoder.ops.target.device, draft_context(decoder.spec, served, max_context)
        self._vocab_size = min(served.vocab_size, decoder.spec.vocab_size)  # either may have more padding
        # Of each row's last step with drafts: the token that it began with, then those.
        self._chains = rows.last_tokens.new_zeros(len(rows.last_tokens), _WIDTH)

    def catch_up(self, step: Step) -> None:
        step.tokens = [min(token, self._vocab_size - 1) for token in step.tokens]
        if self.model.has_decode_graph(len(step.tokens), is_independent=False):  # one launch, not two a layer
            runs = list(zip(step.rows, step.starts, step.counts, strict=True))
            rows = [row for row, _, count in runs for _ in range(count)]
            step = _singles(rows, [start + ahead for _, start, count in runs for ahead in range(count)], step.tokens)
        self.model.forward(step, is_independent=False)

    def draft(self, step: Step) -> Drafted:
        assert step.drafts
        counts = [count for count in step.drafts.counts if count]
        firsts = list(accumulate((1 + count for count in counts[:-1]), initial=0))  # the places of their last tokens
        rows, starts = ([column[first] for first in firsts] for column in (step.rows, step.starts))
        drafts = [(index, ahead) for index, count in enumerate(counts) for ahead in range(1, count + 1)]
        device_rows, previous, last, places, sources = upload(
            self._device,
            rows,
            step.drafts.previous,
            [step.tokens[first] for first in firsts],
            [firsts[index] + ahead for index, ahead in drafts],
            [rows[index] * _WIDTH + ahead for index, ahead in drafts],
        )
        is_unsettled = previous == LAST_SAMPLED
        shifts = self._rows.accepted[device_rows] * is_unsettled
        previous = torch.where(is_unsettled, self._chains[device_rows, shifts], previous)
        self._chains[device_rows, 0] = last = torch.where(last < 0, self._rows.last_tokens[device_rows], last)
        draws = self._sampler.draws(rows, starts)
        advance(draws, shifts)
        # The first pass also takes the token before the last: a final draft that was accepted has never been an input.
        inputs = torch.cat((last, previous)).clamp_(max=self._vocab_size - 1)
        run = _singles(rows * 2, starts + [start - 1 for start in starts], [0] * len(inputs))
        hidden = self.model.forward(run, False, amend=partial(_feed, inputs, shifts.repeat(2)))[: len(rows)]
        for ahead in range(1, counts[0] + 1):
            logits = self.model.decoder.logits(hidden)
            assert logits is not None
            advance(draws, 1)
            if logits.shape[1] > self._vocab_size:
                logits[:, self._vocab_size :] = -torch.inf
            drawn = self.model.decoder.ops.sample(logits, draws).clamp_(min=0)  # an invalid one is only a bad guess
            self._chains[device_rows[: len(drawn)], ahead] = drawn
            if going_on := sum(count > ahead for count in counts):
                run = _singles(rows[:going_on], [start + ahead for start in starts[:going_on]], [0] * going_on)
                if going_on < len(drawn):
                    drawn, shifts = drawn[:going_on], shifts[:going_on]
                    draws = Draws(*(column[:going_on] for column in draws))
                hidden = self.model.forward(run, True, amend=partial(_feed, drawn, shifts))
        return Drafted(places, self._chains.view(-1).index_select(0, sources))


def _feed(inputs: torch.Tensor, shifts: torch.Tensor, tokens: torch.Tensor, positions: torch.Tensor) -> None:
    tokens.copy_(inputs)
    positions.add_(shifts)
