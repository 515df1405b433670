"""Where a request's drafts come from, and how likely each is to be accepted."""

import sys
from bisect import bisect_right
from typing import NamedTuple

from smidgen.step import FROM_DRAFT_MODEL

# The lengths of the matches that lookup tells apart, and how often the token after each is right in usual text.
_MATCH_LENGTHS, _USUAL_HITS = (1, 2, 3, 5, 8), (0.15, 0.3, 0.45, 0.6, 0.85)
_USUAL_DRAFT_MODEL_HITS = 0.8
_FIRST_PATIENCE, _LONGEST_PATIENCE = 32, 1024  # tokens


class Offer(NamedTuple):
    tokens: list[int]
    chances: list[float]  # for each, that it and all before it are accepted


class HitRate:
    """Of the last twenty tries or so. What was expected at first counts for three."""

    def __init__(self, expected: float) -> None:
        self._prior_hits, self._hits, self.tries = 3 * expected, 0.0, 0.0
        self.chance = expected

    def note(self, is_hit: bool) -> None:
        self._hits, self.tries = 0.95 * self._hits + is_hit, 0.95 * self.tries + 1
        self.chance = (self._hits + self._prior_hits) / (self.tries + 3)


class Lookup:
    """Expects a text to go on as it did where its last tokens occurred before.

    It checks every guess against the tokens that come, verified or not, so it learns while the request drafts nothing.
    """

    def __init__(self) -> None:
        self._text = ""  # a character for each token, since strings are searched fast
        self._source = 0  # where the token lies that is expected next, if anything is matched
        self._matched = 0
        self._rates = [HitRate(0), *map(HitRate, _USUAL_HITS)]

    def offer(self, tokens: list[int], in_flight: list[int] | None, most: int) -> Offer:
        """`in_flight` are the drafts of a step that has not been heard of, if there is such a step."""
        self._follow(tokens)
        # That step will accept those of its drafts that are right, and add a token.
        skipped, source = 0, self._source if self._matched else len(tokens) - 1
        expected = tokens[source : source + most + 1 + len(in_flight or ())]
        if in_flight is not None:
            while skipped < len(in_flight) and in_flight[skipped] == expected[skipped % len(expected)]:
                skipped += 1
            skipped += 1
        chance, chances = float(self._matched > 0), []
        for ahead in range(skipped + most):
            chance *= self._rate(self._matched + ahead).chance
            chances.append(chance)
        # A match that runs into the text's end is a loop.
        return Offer([expected[ahead % len(expected)] for ahead in range(skipped, skipped + most)], chances[skipped:])

    def note(self, drafted: int, accepted: int, length: int) -> None:
        pass

    def _rate(self, matched: int) -> HitRate:
        return self._rates[bisect_right(_MATCH_LENGTHS, matched)]

    def _follow(self, tokens: list[int]) -> None:
        new = tokens[len(self._text) :]
        self._text += "".join([chr(token % sys.maxunicode) for token in new])
        for token in new if self._matched else ():
            self._rate(self._matched).note(is_hit := tokens[self._source] == token)
            if not is_hit:
                self._matched = 0
                break
            self._source, self._matched = self._source + 1, self._matched + 1
        if new:
            self._search()

    def _search(self) -> None:
        """For a longer match. After an edit, a copy mostly goes on a little beyond where it broke off."""
        text, broke_off = self._text, self._source
        for length in _MATCH_LENGTHS[bisect_right(_MATCH_LENGTHS, self._matched) :]:
            end, cut = text[-length:], max(broke_off - length, 0)
            if (at := text.find(end, cut, -1)) < 0 and (at := text.rfind(end, 0, min(broke_off, len(text) - 1))) < 0:
                return
            self._source, self._matched = at + length, length


class DraftModel:
    """Only a verified draft says how good the draft model is, so a request that has backed off tries anew at times."""

    def __init__(self) -> None:
        self._rate = HitRate(_USUAL_DRAFT_MODEL_HITS)
        self._tried_at, self._patience = 0, _FIRST_PATIENCE

    def offer(self, tokens: list[int], in_flight: list[int] | None, most: int) -> Offer:
        if self._rate.tries and len(tokens) - self._tried_at > self._patience:
            self._rate, self._patience = HitRate(_USUAL_DRAFT_MODEL_HITS), min(2 * self._patience, _LONGEST_PATIENCE)
        return Offer([FROM_DRAFT_MODEL] * most, [self._rate.chance ** (1 + ahead) for ahead in range(most)])

    def note(self, drafted: int, accepted: int, length: int) -> None:
        self._tried_at = length
        for ahead in range(min(accepted + 1, drafted)):
            self._rate.note(ahead < accepted)


Guesser = Lookup | DraftModel
