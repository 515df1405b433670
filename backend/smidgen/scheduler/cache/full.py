"""The cache group of layers that attend to every earlier position."""

from smidgen.contracts.cache import PAGE_SIZE
from smidgen.contracts.step import Step
from smidgen.scheduler.cache.group import PagedGroup
from smidgen.scheduler.sequence import Sequence


class FullGroup(PagedGroup):
    """A draft model's layers use its page table too, but compute a page only once its request drafts."""

    def longest_hit(self, sequence: Sequence, at_most: int, device_only: bool = False) -> int:
        return next((index for index in range(at_most) if not self.has(sequence, index, device_only)), at_most)

    def allocate(self, sequence: Sequence, end: int, step: Step) -> int:
        table = self._tables[sequence.row]
        held = len(table)
        capacity = super().allocate(sequence, end, step)
        self._pool.in_draft_cache.difference_update(table[held:])
        return capacity

    def pages_before(self, sequence: Sequence, position: int) -> list[int]:
        return self._tables[sequence.row][: position // PAGE_SIZE]

    def is_in_draft_cache(self, sequence: Sequence, index: int) -> bool:
        return self._tables[sequence.row][index] in self._pool.in_draft_cache

    def note_in_draft_cache(self, sequence: Sequence, indexes: slice) -> None:
        self._pool.in_draft_cache.update(self._tables[sequence.row][indexes])

    def _first_read(self, position: int) -> int:
        return 0

    def _wanted_end(self, sequence: Sequence, end: int) -> int:
        """A prompt gets all its pages at once, so that a long prefill is not preempted halfway."""
        return max(end, len(sequence.tokens))
