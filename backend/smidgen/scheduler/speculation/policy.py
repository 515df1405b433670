"""Which drafts are worth verifying in a step."""

import logging
from collections import Counter
from collections.abc import Collection
from itertools import accumulate, count

from smidgen.contracts.messages import Submit
from smidgen.contracts.step import StepCosts
from smidgen.scheduler.proposers import DrafterProposer, DrafterRecord, LookupProposer, Proposal, Proposer
from smidgen.scheduler.sequence import Sequence

log = logging.getLogger(__name__)

_LEAST_GAIN = 1.05  # chances and costs are estimates, so a smaller one may be a loss
_LEAST_CHANCE = 0.05
_LOOKUPS = 16  # in one step, beside those of requests that are drafting; this bounds the host's time
_RUNS_TO_JUDGE = 30
_USELESS_RATE = 0.1


class SpeculationPolicy:
    def __init__(self, most_drafts: int, costs: StepCosts, *, always: bool = False) -> None:
        """`always` drafts whatever it costs."""
        self.costs = costs
        self.forced: dict[int, list[int]] = {}  # by request: what its grammar forces after the planned steps' tokens
        self._most_drafts = most_drafts
        self._always = always
        self._draft_context = costs.draft_context
        self._turns = count()
        self._record = DrafterRecord()
        self._has_reported = False
        self._drafter = "the draft head" if costs.has_head else "the draft model"

    def log_costs(self) -> None:
        """For one request with a short context. A request that backs off says nothing, so this is the only notice."""
        costs = self.costs
        most = min(self._most_drafts, costs.most_tokens - 1)
        if not most:
            log.warning("speculate has no effect: max_step_tokens leaves no room for a draft.")
            return
        plain = costs.by_tokens[1]
        measured = (
            f"A step with {most} draft{'s' * (most > 1)} costs {costs.by_tokens[1 + most] / plain:.2f} plain steps"
        )
        chances = [1.0] * most
        if self._draft_context:
            per_pass = costs.by_drafting_rows[1] / plain
            measured += f", and {self._drafter} {per_pass:.2f} more{'' if costs.draft_block else ' for each'}"
            chances = DrafterProposer(self._record).propose([], None, most).chances
        pays = any(
            (1 + gained) * plain > _LEAST_GAIN * (costs.by_tokens[1 + drafts] + self._drafting_seconds(1, drafts))
            for drafts, gained in enumerate(accumulate(chances), 1)
        )
        if pays or self._always:
            log.info("%s.", measured)
        else:
            log.warning("%s. That does not pay, so expect no drafts. %s.", measured, self._advice())

    def proposer_for(self, request: Submit) -> Proposer:
        return DrafterProposer(self._record) if self._draft_context else LookupProposer()

    def choose(self, batch: Collection[Sequence], spare_tokens: int) -> dict[Sequence, Proposal]:
        """Drafts for some of a step's requests, which have been given their other tokens."""
        self._record.begin_step()
        self._report_if_useless()
        room = min(spare_tokens, self.costs.most_tokens - len(batch))
        if room <= (0 if self._always else (_LEAST_GAIN - 1) * len(batch)):
            return {}
        proposals = self._proposals(batch)
        drafts = [(chance, sequence) for sequence, proposal in proposals.items() for chance in proposal.chances]
        ranked = sorted(drafts, key=lambda draft: -draft[0])[:room]
        if not self._always:
            ranked = ranked[: self._paying(batch, ranked, proposals)]
        counts = Counter(sequence for _, sequence in ranked)
        return {sequence: proposals[sequence].first(taken) for sequence, taken in counts.items()}

    def _advice(self) -> str:
        if self.costs.has_head:
            return "Set speculate to 0, which also frees its memory"
        if self._draft_context:
            return "Choose a smaller draft_model, or none: its weights and KV cache take memory even so"
        return "Leave out speculate"

    def _report_if_useless(self) -> None:
        """Nothing else would show it, since the answers are right."""
        record = self._record
        if self._has_reported or record.runs < _RUNS_TO_JUDGE or record.good_runs >= _USELESS_RATE * record.runs:
            return
        self._has_reported = True
        log.warning(
            "Nearly all of %s's drafts are rejected: its first was right %d times in %d. It may have been made for "
            "other weights or other text. It is now tried only rarely, and speculate: 0 would free its memory.",
            self._drafter,
            record.good_runs,
            record.runs,
        )

    def _proposals(self, batch: Collection[Sequence]) -> dict[Sequence, Proposal]:
        proposals = {}
        turn = next(self._turns)
        stride = 1 if self._draft_context or self._always else -(-len(batch) // _LOOKUPS)
        for sequence in batch:
            forced = self.forced.get(sequence.request.request_id)
            if not (sequence.drafts or forced or (sequence.row + turn) % stride == 0):
                continue
            proposal = self._proposal(sequence, forced)
            if proposal and (self._always or proposal.chances[0] >= _LEAST_CHANCE):
                proposals[sequence] = proposal
        return proposals

    def _proposal(self, sequence: Sequence, forced: list[int] | None) -> Proposal | None:
        is_decoding = sequence.computed == sequence.length > len(sequence.request.prompt_ids)
        if not (sequence.proposer and is_decoding):
            return None
        length = sequence.length + sequence.unverified_drafts
        most = min(self._most_drafts, sequence.horizon() - length)
        if self._draft_context:
            most = min(most, self._draft_context - length + 1)
        if most <= 0:
            return None
        proposal = sequence.proposer.propose(sequence.tokens, sequence.drafts if sequence.pending else None, most)
        return proposal.with_forced(forced[:most]) if forced else proposal

    def _paying(
        self, batch: Collection[Sequence], ranked: list[tuple[float, Sequence]], proposals: dict[Sequence, Proposal]
    ) -> int:
        """How many of the likeliest drafts give the most tokens a second."""
        if not ranked:
            return 0
        costs = self.costs
        expected = float(len(batch))
        context = sum(sequence.computed for sequence in batch)
        best = 0
        best_rate = _LEAST_GAIN * expected / costs.seconds(len(batch), context)
        by_drafter = Counter[Sequence]()
        longest = 0
        for_drafts = 0  # keys
        for taken, (chance, sequence) in enumerate(ranked, 1):
            if chance < _LEAST_CHANCE:
                break
            expected += chance
            for_drafts = min(for_drafts + sequence.computed, costs.most_keys_for_drafts)
            if proposals[sequence].by_drafter:
                by_drafter[sequence] += 1
                longest = max(longest, by_drafter[sequence])
            seconds = costs.seconds(len(batch) + taken, context + for_drafts)
            seconds += self._drafting_seconds(len(by_drafter), longest)
            if expected / seconds > best_rate:
                best = taken
                best_rate = expected / seconds
        return best

    def _drafting_seconds(self, rows: int, drafts: int) -> float:
        passes = min(drafts, 1) if self.costs.draft_block else drafts
        return passes * self.costs.by_drafting_rows[rows]
