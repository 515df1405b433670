"""Puts drafts into a step, and keeps the books of what became of them."""

from smidgen.scheduler.guessers import DraftModel
from smidgen.scheduler.pages import PagePool
from smidgen.scheduler.sequence import Sequence
from smidgen.step import LAST_SAMPLED, PAGE_SIZE, Drafts, Step


class Drafting:
    def __init__(self, pool: PagePool, max_step_tokens: int) -> None:
        self._pool, self._max_step_tokens = pool, max_step_tokens
        self.verifications = self.drafted = self.accepted = 0

    def begin(self, step: Step, singles: list[Sequence], chosen: dict[Sequence, list[int]]) -> list[Sequence]:
        """Begin the step with the requests that have drafts, new or in doubt. Returns them, in the step's order."""
        leading = []
        for sequence in singles:
            is_unsettled, drafts = sequence.in_doubt > 0, chosen.get(sequence)
            sequence.drafts = self._possible(sequence, drafts, step) if drafts else []
            if sequence.drafts or is_unsettled:
                leading.append((sequence, is_unsettled))
        leading.sort(key=lambda each: -len(each[0].drafts))
        for sequence, is_unsettled in leading:
            self._add_runs(step, sequence, is_unsettled)
        return [sequence for sequence, _ in leading]

    def settle(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """Before the step's tokens are added to it."""
        if sequence.is_over or not (drafted and sequence.guesser):
            return
        sequence.guesser.note(drafted, accepted, len(sequence.tokens))
        sequence.unseen += accepted
        sequence.computed += accepted
        if isinstance(sequence.guesser, DraftModel):
            self._note_in_draft_cache(sequence, len(sequence.tokens) + accepted - 1)
        self.verifications += 1
        self.drafted += drafted
        self.accepted += accepted

    def _possible(self, sequence: Sequence, drafts: list[int], step: Step) -> list[int]:
        """No request is preempted for a draft."""
        reach = sequence.length + sequence.in_doubt
        if reach + len(drafts) > len(sequence.pages) * PAGE_SIZE and self._pool.available:
            sequence.add_page(self._pool.take(), step)
        if isinstance(sequence.guesser, DraftModel) and not (sequence.in_doubt or self._catch_up(sequence, step)):
            return []
        return drafts[: len(sequence.pages) * PAGE_SIZE - reach]

    def _add_runs(self, step: Step, sequence: Sequence, is_unsettled: bool) -> None:
        last, count = sequence.computed - 1, 1 + len(sequence.drafts)
        step.sampled += range(len(step.rows), len(step.rows) + count)
        step.rows += [sequence.row] * count
        step.starts += range(last, last + count)
        step.counts += [1] * count
        step.tokens += (LAST_SAMPLED if sequence.unseen else sequence.tokens[last], *sequence.drafts)
        step.drafts = drafts = step.drafts or Drafts([], [])
        drafts.counts.append(len(sequence.drafts))
        drafts.unsettled.append(is_unsettled)
        if sequence.drafts and isinstance(sequence.guesser, DraftModel):
            drafts.previous.append(LAST_SAMPLED if is_unsettled else sequence.tokens[last - 1])
        sequence.unseen += 1

    def _catch_up(self, sequence: Sequence, step: Step) -> bool:
        """Have the draft model compute all but the last two tokens. False if that takes more steps.

        It computes nothing for a request until that drafts, so a batch that is too large to gain pays nothing.
        """
        start, end = sequence.in_draft_cache, sequence.length - 2
        while start < end and sequence.pages[start // PAGE_SIZE] in self._pool.in_draft_cache:
            start += PAGE_SIZE - start % PAGE_SIZE
        runs = step.catch_up or Step()
        if (count := min(end - start, self._max_step_tokens - len(runs.tokens))) > 0:
            run, place = (0, 0) if count == 1 else (len(runs.rows), len(runs.tokens))  # single tokens come first
            runs.rows.insert(run, sequence.row)
            runs.starts.insert(run, start)
            runs.counts.insert(run, count)
            runs.tokens[place:place] = sequence.tokens[start : start + count]
            step.catch_up, start = runs, start + count
        self._note_in_draft_cache(sequence, start)
        return start >= end

    def _note_in_draft_cache(self, sequence: Sequence, positions: int) -> None:
        self._pool.in_draft_cache.update(sequence.pages[sequence.in_draft_cache // PAGE_SIZE : positions // PAGE_SIZE])
        sequence.in_draft_cache = positions
