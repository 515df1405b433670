"""Which drafts are worth verifying in a step."""

import logging
from collections.abc import Collection
from itertools import accumulate, count

from smidgen.messages import Submit
from smidgen.scheduler.guessers import DraftModel, Guesser, Lookup, Offer
from smidgen.scheduler.sequence import Sequence
from smidgen.step import StepCosts

log = logging.getLogger(__name__)

_LEAST_GAIN = 1.05  # chances and costs are estimates, so a smaller one may be a loss
_LEAST_CHANCE = 0.05
_LOOKUPS = 16  # in one step, beside those of requests that are drafting; this bounds the host's time


class Speculation:
    def __init__(self, most_drafts: int, costs: StepCosts, always: bool = False) -> None:
        """`always` drafts whatever it costs."""
        self._most_drafts, self._costs, self._always = most_drafts, costs, always
        self._draft_context = costs.draft_context
        self._turns = count()

    def log_costs(self) -> None:
        """For one request with a short context. A request that backs off says nothing, so this is the only notice."""
        costs, most = self._costs, min(self._most_drafts, self._costs.most_tokens - 1)
        if not most:
            log.warning("speculate has no effect: max_step_tokens leaves no room for a draft.")
            return
        plain, per_pass = costs.by_tokens[1], costs.by_drafting_rows[1]
        measured = (
            f"A step with {most} draft{'s' * (most > 1)} costs {costs.by_tokens[1 + most] / plain:.2f} plain steps"
        )
        chances, advice = [1.0] * most, "Leave out speculate"
        if self._draft_context:
            measured += f", and the draft model {per_pass / plain:.2f} more for each"
            chances = DraftModel().offer([], None, most).chances
            advice = "Choose a smaller draft_model, or none: its weights and KV cache take memory even so"
        if self._always or any(
            (1 + gained) * plain > _LEAST_GAIN * (costs.by_tokens[1 + drafts] + drafts * per_pass)
            for drafts, gained in enumerate(accumulate(chances), 1)
        ):
            log.info("%s.", measured)
        else:
            log.warning("%s. That does not pay, so expect no drafts. %s.", measured, advice)

    def guesser_for(self, request: Submit) -> Guesser | None:
        """Grammars and penalties need each token before the next can be chosen."""
        sampling = request.sampling
        penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
        if request.grammar or penalties != (1, 0, 0):
            return None
        return DraftModel() if self._draft_context else Lookup()

    def choose(self, batch: Collection[Sequence], spare_tokens: int) -> dict[Sequence, list[int]]:
        """Drafts for some of a step's requests, which have been given their other tokens."""
        room = min(spare_tokens, self._costs.most_tokens - len(batch))
        if room <= 0:
            return {}
        offers = self._offers(batch)
        ranked = sorted(
            ((chance, sequence) for sequence, offer in offers.items() for chance in offer.chances),
            key=lambda draft: -draft[0],
        )[:room]
        counts: dict[Sequence, int] = {}
        for _, sequence in ranked if self._always else ranked[: self._paying(batch, ranked)]:
            counts[sequence] = counts.get(sequence, 0) + 1
        return {sequence: offers[sequence].tokens[:drafts] for sequence, drafts in counts.items()}

    def _offers(self, batch: Collection[Sequence]) -> dict[Sequence, Offer]:
        offers, turn = {}, next(self._turns)
        stride = 1 if self._draft_context or self._always else -(-len(batch) // _LOOKUPS)
        for sequence in batch:
            if not sequence.guesser or ((sequence.row + turn) % stride and not sequence.drafts):
                continue
            length = sequence.length + sequence.in_doubt
            if sequence.computed != sequence.length or sequence.length <= len(sequence.request.prompt_ids):
                continue
            most = min(self._most_drafts, sequence.horizon() - length)
            if self._draft_context:
                most = min(most, self._draft_context - length + 1)
            if most > 0:
                offer = sequence.guesser.offer(sequence.tokens, sequence.drafts if sequence.unseen else None, most)
                if self._always or offer.chances[0] >= _LEAST_CHANCE:
                    offers[sequence] = offer
        return offers

    def _paying(self, batch: Collection[Sequence], ranked: list[tuple[float, Sequence]]) -> int:
        """How many of the likeliest drafts give the most tokens a second."""
        if not ranked:
            return 0
        costs, expected, context = self._costs, float(len(batch)), sum(sequence.computed for sequence in batch)
        best, best_rate = 0, _LEAST_GAIN * expected / costs.seconds(len(batch), context)
        counts: dict[Sequence, int] = {}
        passes = 0
        for taken, (chance, sequence) in enumerate(ranked, 1):
            if chance < _LEAST_CHANCE:
                break
            counts[sequence] = drafts = counts.get(sequence, 0) + 1
            expected, context, passes = expected + chance, context + sequence.computed, max(passes, drafts)
            seconds = costs.seconds(len(batch) + taken, context) + passes * costs.by_drafting_rows[len(counts)]
            if (rate := expected / seconds) > best_rate:
                best, best_rate = taken, rate
        return best
