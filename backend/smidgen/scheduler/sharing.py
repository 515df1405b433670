"""Which running requests begin with the same pages, so that attention can read those once for all of them.

The work is done when a request ends its prefill or leaves. A step only takes the result.
"""

from bisect import bisect
from dataclasses import dataclass, field
from typing import NamedTuple

from smidgen.contracts.cache import PAGE_SIZE
from smidgen.contracts.step import SharedPrefix

LEAST_PAGES = 16  # a shorter prefix is not worth a pass of its own


class _Member(NamedTuple):
    pages: list[int]
    row: int


def _in_common(one: _Member, other: _Member) -> int:
    pairs = enumerate(zip(one.pages, other.pages, strict=False))
    return next((index for index, (own, theirs) in pairs if own != theirs), min(len(one.pages), len(other.pages)))


@dataclass
class _Family:
    """Requests with the same first pages, sorted by their pages, so that those of any prefix are neighbours."""

    members: list[_Member] = field(default_factory=list)
    common: list[int] = field(default_factory=list)  # the pages that each has in common with the one before it, or 0

    def add(self, member: _Member) -> None:
        place = bisect(self.members, member)
        self.members.insert(place, member)
        self.common.insert(place, _in_common(self.members[place - 1], member) if place else 0)
        if place + 1 < len(self.members):
            self.common[place + 1] = _in_common(member, self.members[place + 1])

    def remove(self, row: int) -> None:
        place = [member.row for member in self.members].index(row)
        del self.members[place]
        with_previous = self.common.pop(place)
        if place < len(self.members):
            self.common[place] = min(self.common[place], with_previous)

    def prefixes(self) -> list[SharedPrefix]:
        """One for each place at which requests part."""
        rows = [member.row for member in self.members]
        found = []
        opened = [(0, 0)]  # the pages and the first member of each prefix that reaches the member at hand
        for place, pages in enumerate([*self.common[1:], 0], 1):
            first = place - 1
            while pages < opened[-1][0]:
                length, first = opened.pop()
                found.append(SharedPrefix(rows[first:place], length * PAGE_SIZE))
            if pages > opened[-1][0]:
                opened.append((pages, first))
        return found[::-1]


class Sharing:
    """It compares the pages themselves, so it holds for every model that uses the page table, whatever named them."""

    def __init__(self) -> None:
        self._families: dict[tuple[int, ...], _Family] = {}  # by their first pages
        self._keys: dict[int, tuple[int, ...]] = {}  # by row
        self._found: dict[tuple[int, ...], list[SharedPrefix]] = {}  # of the families that have any
        self._changed: set[tuple[int, ...]] = set()
        self._prefixes: list[SharedPrefix] = []

    def add(self, row: int, pages: list[int]) -> None:
        """These are full, and lie before every token that the request has yet to compute."""
        if len(pages) >= LEAST_PAGES:
            key = self._keys[row] = tuple(pages[:LEAST_PAGES])
            family = self._families.setdefault(key, _Family())
            family.add(_Member(pages, row))
            if len(family.members) > 1:
                self._changed.add(key)

    def remove(self, row: int) -> None:
        if key := self._keys.pop(row, None):
            family = self._families[key]
            family.remove(row)
            if family.members:
                self._changed.add(key)
            else:
                del self._families[key]

    def prefixes(self) -> list[SharedPrefix]:
        if self._changed:
            for key in self._changed:
                self._found.pop(key, None)
                if key in self._families and (found := self._families[key].prefixes()):
                    self._found[key] = found
            self._changed.clear()
            self._prefixes = [prefix for found in self._found.values() for prefix in found]
        return self._prefixes
