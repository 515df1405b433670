"""Where a request's drafts come from, and how likely each is to be accepted."""

import sys
from bisect import bisect_right
from collections import deque
from typing import NamedTuple

from smidgen.contracts.step import FROM_DRAFTER

_MATCH_LENGTHS = (1, 2, 3, 5, 8)  # that n-gram lookup tells apart
_USUAL_RATES = (0.15, 0.3, 0.45, 0.6, 0.85)  # how often the token after each is right in usual text
_USUAL_DRAFTER_RATE = 0.8
_FIRST_BACKOFF = 32  # tokens of a request, or steps of the model
_LONGEST_BACKOFF = 1024


class Proposal(NamedTuple):
    tokens: list[int]
    chances: list[float]  # for each, that it and all before it are accepted
    by_drafter: bool = False  # `tokens` only hold their places

    def first(self, count: int) -> "Proposal":
        return Proposal(self.tokens[:count], self.chances[:count], self.by_drafter)

    def with_forced(self, forced: list[int]) -> "Proposal":
        """The better proposal, given that a grammar leaves no choice but these tokens next."""
        sure = len(forced)
        if self.by_drafter and sum(self.chances) > sure:
            return self
        if self.by_drafter or self.tokens[:sure] != forced or not self.chances[sure - 1]:
            return Proposal(forced, [1.0] * sure)
        return Proposal(self.tokens, [min(chance / self.chances[sure - 1], 1.0) for chance in self.chances])


class AcceptanceRate:
    """Of about the last `memory` tries. What is expected counts for three."""

    def __init__(self, expected: float, memory: int = 20) -> None:
        self.expected = expected
        self._decay = 1 - 1 / memory
        self._accepted = 0.0
        self.tries = 0.0

    @property
    def chance(self) -> float:
        return (self._accepted + 3 * self.expected) / (self.tries + 3)

    def note(self, is_accepted: bool) -> None:
        self._accepted = self._decay * self._accepted + is_accepted
        self.tries = self._decay * self.tries + 1

    def forget(self) -> None:
        self._accepted = 0.0
        self.tries = 0.0


class LookupProposer:
    """N-gram lookup: expects a text to go on as it did where its last tokens occurred before.

    It checks each proposal against the tokens that come, verified or not, so it learns while nothing is drafted.
    """

    def __init__(self) -> None:
        self._text = ""  # a character for each token, since strings are searched fast
        self._source = 0  # where the token lies that is expected next, if anything is matched
        self._matched = 0
        self._rates = [AcceptanceRate(0), *map(AcceptanceRate, _USUAL_RATES)]

    def propose(self, tokens: list[int], in_flight: list[int] | None, most: int) -> Proposal:
        """`in_flight` are the drafts of a step that has not been heard of, if there is such a step."""
        self._follow(tokens)
        source = self._source if self._matched else len(tokens) - 1
        expected = tokens[source : source + most + 1 + len(in_flight or ())]
        skipped = 0
        if in_flight is not None:  # that step will accept those of its drafts that are right, and add a token
            while skipped < len(in_flight) and in_flight[skipped] == expected[skipped % len(expected)]:
                skipped += 1
            skipped += 1
        chance = float(self._matched > 0)
        chances = []
        for ahead in range(skipped + most):
            chance *= self._rate(self._matched + ahead).chance
            chances.append(chance)
        # A match that runs into the text's end is a loop.
        drafts = [expected[ahead % len(expected)] for ahead in range(skipped, skipped + most)]
        return Proposal(drafts, chances[skipped:])

    def _rate(self, matched: int) -> AcceptanceRate:
        return self._rates[bisect_right(_MATCH_LENGTHS, matched)]

    def _follow(self, tokens: list[int]) -> None:
        new = tokens[len(self._text) :]
        self._text += "".join([chr(token % sys.maxunicode) for token in new])
        for token in new if self._matched else ():
            is_right = tokens[self._source] == token
            self._rate(self._matched).note(is_right)
            if not is_right:
                self._matched = 0
                break
            self._source += 1
            self._matched += 1
        if new:
            self._search()

    def _search(self) -> None:
        """For a longer match. After an edit, a copy mostly goes on a little beyond where it broke off."""
        text = self._text
        broke_off = self._source
        for length in _MATCH_LENGTHS[bisect_right(_MATCH_LENGTHS, self._matched) :]:
            ending = text[-length:]
            found = text.find(ending, max(broke_off - length, 0), -1)
            if found < 0:
                found = text.rfind(ending, 0, min(broke_off, len(text) - 1))
            if found < 0:
                return
            self._source = found + length
            self._matched = length


class _RetriedRate(AcceptanceRate):
    """Only a verified draft says how good a drafter is, so a rate that keeps it from drafting is forgotten at times."""

    def __init__(self, memory: int) -> None:
        super().__init__(_USUAL_DRAFTER_RATE, memory)
        self._tried_at = 0
        self._backoff = _FIRST_BACKOFF

    def retry_if_due(self, now: int) -> None:
        if self.tries and now - self._tried_at > self._backoff:
            self.forget()
            self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF)

    def note_run(self, drafted: int, accepted: int, now: int) -> None:
        self._tried_at = now
        for ahead in range(min(accepted + 1, drafted)):
            self.note(ahead < accepted)


class DrafterRecord:
    """How the drafter does on all requests. Each begins with that rate, so few pay to learn that it is bad."""

    def __init__(self) -> None:
        self._rate = _RetriedRate(memory=200)
        self._steps = 0
        self.runs = 0  # that were verified
        self.good_runs = 0  # whose first draft was accepted

    @property
    def chance(self) -> float:
        return self._rate.chance

    def begin_step(self) -> None:
        self._steps += 1
        self._rate.retry_if_due(self._steps)

    def note(self, drafted: int, accepted: int) -> None:
        self._rate.note_run(drafted, accepted, self._steps)
        self.runs += 1
        self.good_runs += accepted > 0


class DrafterProposer:
    """Holds the places of the drafts that the runner's drafter makes on the device."""

    def __init__(self, record: DrafterRecord) -> None:
        self._record = record
        self._rate = _RetriedRate(memory=20)
        # For each of the request's unverified runs with drafts: whether they are the drafter's, and not forced ones.
        self.in_flight: deque[bool] = deque()

    def propose(self, tokens: list[int], in_flight: list[int] | None, most: int) -> Proposal:
        self._rate.expected = self._record.chance
        self._rate.retry_if_due(len(tokens))
        chance = self._rate.chance
        return Proposal([FROM_DRAFTER] * most, [chance ** (1 + ahead) for ahead in range(most)], by_drafter=True)

    def note(self, drafted: int, accepted: int, length: int) -> None:
        self._rate.note_run(drafted, accepted, length)
        self._record.note(drafted, accepted)


Proposer = LookupProposer | DrafterProposer
