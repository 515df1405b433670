"""All of a model's cache groups, as one cache with a prefix cache."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from smidgen.contracts.cache import PAGE_SIZE, CacheGroup, CacheLayout, FullKV, HostSize, WindowKV
from smidgen.contracts.step import Step
from smidgen.scheduler.cache.full import FullGroup
from smidgen.scheduler.cache.group import PagedGroup
from smidgen.scheduler.cache.host import HostTier
from smidgen.scheduler.cache.pool import BlockPool
from smidgen.scheduler.cache.state import StateGroup
from smidgen.scheduler.cache.window import WindowGroup
from smidgen.scheduler.sequence import Sequence

_BRIEF_TOKENS = 1024  # whose pages cross to or from the host in less time than a step takes


class Hit(NamedTuple):
    """A request's leading pages that the prefix cache has."""

    pages: int  # in every group, so they are skipped
    paged: int  # in the groups that have pages; a state's snapshot may lie further back


@dataclass(frozen=True)
class _Refusal:
    """Of the request that was last refused for lack of blocks."""

    sequence: Sequence
    needed: int
    first_missing: int  # the page that would lengthen its hit in the first group


def _group_for(index: int, layout: CacheGroup, pool: BlockPool) -> PagedGroup:
    match layout.spec:
        case FullKV():
            return FullGroup(index, layout, pool)
        case WindowKV(window):
            return WindowGroup(index, layout, pool, window)


def _longest_hit(
    groups: Collection[PagedGroup | StateGroup], sequence: Sequence, at_most: int, device_only: bool = False
) -> int:
    """It must hold in every group, and one that holds at some length may not at a shorter one."""
    hit = at_most
    while True:
        before = hit
        for group in groups:
            hit = group.longest_hit(sequence, hit, device_only)
        if hit == before:
            return hit


class CacheManager:
    def __init__(
        self,
        layout: CacheLayout,
        blocks: int,
        *,
        state_slots: int = 0,
        prefix_cache: bool = True,
        host: HostSize | None = None,
    ) -> None:
        self._layout = layout
        self.lookahead = layout.lookahead
        brief_blocks = layout.blocks_for_tokens(_BRIEF_TOKENS)
        self._host = HostTier(host, blocks, state_slots, brief_blocks=brief_blocks) if host else None
        self._pool = self._host.pages if self._host else BlockPool(blocks)
        self._groups = [_group_for(index, group, self._pool) for index, group in enumerate(layout.groups)]
        self._sliding = [group for group in self._groups if isinstance(group, WindowGroup)]
        self._states = StateGroup(state_slots, self._host) if state_slots else None
        self._prefix_cache = prefix_cache
        self._refusal: _Refusal | None = None
        self.host_hit_tokens = 0  # by which the host's tier has lengthened hits

    @property
    def blocks(self) -> int:
        return self._pool.total

    @property
    def blocks_in_use(self) -> int:
        return self._pool.total - self._pool.available

    @property
    def host_bytes_in_use(self) -> int:
        return self._host.bytes_in_use if self._host else 0

    @property
    def full_group(self) -> FullGroup:
        """A model has one if it has a draft model."""
        [group] = (group for group in self._groups if isinstance(group, FullGroup))
        return group

    def find_room(self, sequence: Sequence, *, step_tokens: int, reserve: int) -> Hit | None:
        """None unless a waiting request should start now, and fits with `reserve` blocks to spare."""
        if self.lacks_slot():
            return None
        room = self._pool.available - reserve
        if self._is_still_refused(sequence, room):
            return None
        reusable = self._reusable_pages(sequence)
        hit = paged = _longest_hit(self._groups, sequence, reusable)
        if self._states:
            hit = _longest_hit([self._states, *self._groups], sequence, paged)
            if self._states.is_worth_waiting(sequence, hit, paged):
                return None
        needed = sum(group.needed_to_admit(sequence, hit, step_tokens) for group in self._groups)
        if needed <= room:
            return Hit(hit, paged)
        if not self.blocks_in_use:
            return Hit(0, paged)  # its hit lies in too many partly used blocks, and waiting would not change that
        self._refusal = _Refusal(sequence, needed, self._groups[0].longest_hit(sequence, reusable))
        return None

    def cached_tokens(self, sequence: Sequence) -> int:
        """About how many a waiting request would not have to compute, if it started now."""
        return _longest_hit(self._groups, sequence, self._reusable_pages(sequence)) * PAGE_SIZE

    def lacks_slot(self) -> bool:
        return self._states is not None and not self._states.has_room

    def lacks_blocks_for(self, sequence: Sequence) -> bool:
        """Whether that is why `find_room` has just refused it."""
        return self._refusal is not None and self._refusal.sequence is sequence

    def admit(self, sequence: Sequence, hit: Hit, step: Step) -> None:
        self._refusal = None
        held = self._bring_back(sequence, hit.pages) if self._host else []
        for group in self._groups:
            group.admit(sequence, hit.pages, step)
        self._pool.release(held)
        for window in self._sliding:
            parting = max(group.longest_hit(sequence, self._reusable_pages(sequence)) for group in self._groups)
            window.note_parting(sequence, parting)
        if self._states:
            self._states.admit(sequence, hit.pages, step)
            if self._prefix_cache:
                self._states.choose_snapshots(sequence, *hit)
        sequence.published = hit.pages
        sequence.computed = sequence.capacity = hit.pages * PAGE_SIZE
        if self._host:
            self._host.charge(sequence)

    def is_copying(self, sequence: Sequence) -> bool:
        """Whether so many of its blocks are under way that it should be left out of a step which has other work.

        It may run all the same, and the step then waits for them.
        """
        return self._host is not None and self._host.is_delayed(sequence)

    def note_copied(self, number: int) -> None:
        """The device has made the `HostCopies` up to this one."""
        if self._host:
            self._host.finished = number

    def can_allocate(self, sequence: Sequence, end: int) -> bool:
        return sum(group.needed(sequence, end) for group in self._groups) <= self._pool.available

    def allocate(self, sequence: Sequence, end: int, step: Step) -> None:
        sequence.capacity = min(group.allocate(sequence, end, step) for group in self._groups)
        if self._host:
            self._host.charge(sequence)

    def plan_prefill(self, sequence: Sequence, count: int, step: Step) -> int:
        """How many of its next `count` tokens the step computes."""
        if self._states:
            count = self._states.plan_run(sequence, count, step)
        if self._host:
            self._host.charge(sequence)
        return count

    def publish(self, sequence: Sequence) -> None:
        """Names the pages that the planned steps fill, as far as the host has seen their tokens.

        The same step's requests can share them, since `Runner.forward` has keys written before they are read. That
        holds because the scheduler preempts only before it gives a step's first token.
        """
        full_pages = min(sequence.computed, len(sequence.tokens) - self.lookahead) // PAGE_SIZE
        while self._prefix_cache and sequence.published < full_pages:
            for group in self._groups:
                group.publish(sequence, sequence.published)
            sequence.published += 1

    def shareable_pages(self, sequence: Sequence) -> list[int]:
        """Those before its newest token that others may hold too, of the layers that read them all."""
        first = self._groups[0]
        if self._prefix_cache and isinstance(first, FullGroup):
            return first.pages_before(sequence, sequence.computed - 1)
        return []

    def plan_copies(self, sequences: list[Sequence], step: Step) -> None:
        """Once the step's runs are planned, and before `advance` releases pages that the step has yet to fill."""
        if self._host:
            ahead_blocks = self._layout.blocks_for_tokens(len(step.tokens) + _BRIEF_TOKENS)  # more than it uses up
            self._host.plan_copies(step, sequences, ahead_blocks=ahead_blocks)

    def advance(self, sequences: list[Sequence]) -> None:
        """Once a step is planned. It still reads the pages that this releases, so only later steps may take them."""
        for group in self._sliding:
            for sequence in sequences:
                group.advance(sequence)
        if self._states:
            self._states.advance()

    def release(self, sequence: Sequence) -> None:
        for group in self._groups:
            group.release(sequence)
        if self._states:
            self._states.release(sequence)
        if self._host:
            self._host.forget(sequence)

    def _bring_back(self, sequence: Sequence, hit: int) -> list[int]:
        groups: list[PagedGroup | StateGroup] = [self._states, *self._groups] if self._states else [*self._groups]
        self.host_hit_tokens += (hit - _longest_hit(groups, sequence, hit, device_only=True)) * PAGE_SIZE
        return self._pool.bring_back([key for group in self._groups for key in group.hit_keys(sequence, hit)])

    def _reusable_pages(self, sequence: Sequence) -> int:
        """The last token must be computed for its logits, and so must each token that is still to be scored."""
        if not self._prefix_cache:
            return 0
        tokens = sequence.scored if sequence.scored < sequence.to_score else len(sequence.tokens) - 1
        return tokens // PAGE_SIZE

    def _is_still_refused(self, sequence: Sequence, room: int) -> bool:
        """Looks at one page, or a long prompt would be walked again in each step."""
        refusal = self._refusal
        if refusal is None or refusal.sequence is not sequence or refusal.needed <= room or not self.blocks_in_use:
            return False
        if refusal.first_missing >= self._reusable_pages(sequence):
            return True
        return not self._groups[0].has(sequence, refusal.first_missing)
