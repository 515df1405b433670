"""Puts drafts into a step, and keeps the books of what became of them."""

from typing import NamedTuple

from smidgen.contracts.cache import PAGE_SIZE
from smidgen.contracts.step import LAST_SAMPLED, Drafts, Step, StepCosts
from smidgen.scheduler.cache.manager import CacheManager
from smidgen.scheduler.proposers import DrafterProposer, Proposal
from smidgen.scheduler.sequence import NO_ROW, Sequence


class _Run(NamedTuple):
    sequence: Sequence
    is_unsettled: bool
    by_drafter: bool


class Drafting:
    def __init__(self, cache: CacheManager, max_step_tokens: int, costs: StepCosts | None) -> None:
        self._cache = cache
        self._max_step_tokens = max_step_tokens
        self._has_draft_model = bool(costs and costs.draft_context and not costs.has_head)
        self._block = costs.draft_block if costs else 0
        self.verifications = 0
        self.drafted = 0
        self.accepted = 0

    def begin(self, step: Step, decoding: list[Sequence], chosen: dict[Sequence, Proposal]) -> list[Sequence]:
        """Begin the step with the requests that have drafts, new or unverified. Returns them, in the step's order."""
        runs = []
        for sequence in decoding:
            had_drafts = sequence.unverified_drafts > 0
            proposal = chosen.get(sequence)
            sequence.drafts = self._possible(sequence, proposal, step) if proposal else []
            if sequence.drafts or had_drafts:
                by_drafter = bool(proposal and proposal.by_drafter and sequence.drafts)
                runs.append(_Run(sequence, had_drafts, by_drafter))
        runs.sort(key=lambda run: (not run.by_drafter, -len(run.sequence.drafts)))
        for run in runs:
            self._add_run(step, run)
        return [run.sequence for run in runs]

    def settle(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """Before the step's tokens are added to it."""
        if sequence.is_over or not drafted:
            return
        sequence.pending += accepted
        sequence.computed += accepted
        if isinstance(sequence.proposer, DrafterProposer) and sequence.proposer.in_flight.popleft():
            sequence.proposer.note(drafted, accepted, len(sequence.tokens))
            if self._has_draft_model and sequence.row != NO_ROW:
                self._note_in_draft_cache(sequence, len(sequence.tokens) + accepted - 1)
        self.verifications += 1
        self.drafted += drafted
        self.accepted += accepted

    def _possible(self, sequence: Sequence, proposal: Proposal, step: Step) -> list[int]:
        """No request is preempted for a draft."""
        reach = sequence.length + sequence.unverified_drafts
        block_end = reach + self._block - 1 if proposal.by_drafter else 0
        end = max(reach + len(proposal.tokens), block_end)
        if end > sequence.capacity and self._cache.can_allocate(sequence, end):
            self._cache.allocate(sequence, end, step)
        if block_end > sequence.capacity:
            return []
        if proposal.by_drafter and self._has_draft_model and not self._is_caught_up(sequence, step):
            return []
        return proposal.tokens[: sequence.capacity - reach]

    def _add_run(self, step: Step, run: _Run) -> None:
        sequence = run.sequence
        last = sequence.computed - 1
        count = 1 + len(sequence.drafts)
        step.rows.append(sequence.row)
        step.starts.append(last)
        step.counts.append(count)
        step.sampled += range(len(step.tokens), len(step.tokens) + count)
        step.tokens += (LAST_SAMPLED if sequence.pending else sequence.tokens[last], *sequence.drafts)
        step.drafts = step.drafts or Drafts(counts=[], unsettled=[])
        step.drafts.counts.append(len(sequence.drafts))
        step.drafts.unsettled.append(run.is_unsettled)
        if run.by_drafter:
            step.drafts.previous.append(LAST_SAMPLED if run.is_unsettled else sequence.tokens[last - 1])
            step.drafts.are_masked |= sequence.request.grammar is not None
        if sequence.drafts and isinstance(sequence.proposer, DrafterProposer):
            sequence.proposer.in_flight.append(run.by_drafter)
        sequence.pending += 1

    def _is_caught_up(self, sequence: Sequence, step: Step) -> bool:
        """The draft model follows its own unverified drafts on the device, but knows nothing of forced ones."""
        assert isinstance(sequence.proposer, DrafterProposer)
        return sequence.proposer.in_flight[-1] if sequence.unverified_drafts else self._catch_up(sequence, step)

    def _catch_up(self, sequence: Sequence, step: Step) -> bool:
        """Have the draft model compute all but the last two tokens. False if that takes more steps.

        It computes nothing for a request until that drafts, so a batch that is too large to gain pays nothing.
        """
        group = self._cache.full_group
        start = sequence.in_draft_cache
        end = sequence.length - 2
        while start < end and group.is_in_draft_cache(sequence, start // PAGE_SIZE):
            start += PAGE_SIZE - start % PAGE_SIZE
        runs = step.catch_up or Step()
        count = min(end - start, self._max_step_tokens - len(runs.tokens))
        if count > 0:
            run = 0 if count == 1 else len(runs.rows)  # runs of one token come first
            place = sum(runs.counts[:run])
            runs.rows.insert(run, sequence.row)
            runs.starts.insert(run, start)
            runs.counts.insert(run, count)
            runs.tokens[place:place] = sequence.tokens[start : start + count]
            step.catch_up = runs
            start += count
        self._note_in_draft_cache(sequence, start)
        return start >= end

    def _note_in_draft_cache(self, sequence: Sequence, positions: int) -> None:
        pages = slice(sequence.in_draft_cache // PAGE_SIZE, positions // PAGE_SIZE)
        self._cache.full_group.note_in_draft_cache(sequence, pages)
        sequence.in_draft_cache = positions
