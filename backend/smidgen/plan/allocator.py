"""torch's caching allocator for GPUs, as far as it decides how much memory is reserved.

A step reserves more than its tensors ever need at once, because a free block serves only what fits into it.
"""

from dataclasses import dataclass

MIB = 2**20


@dataclass(eq=False)
class _Block:
    size: int
    is_free: bool = True


class Held:
    """Stands for a tensor: its memory is free again when the last reference to it goes."""

    def __init__(self, block: _Block) -> None:
        self._block = block

    def __del__(self) -> None:
        self._block.is_free = True


class Allocator:
    def __init__(self) -> None:
        self._segments: list[list[_Block]] = []

    @property
    def reserved(self) -> int:
        return sum(block.size for segment in self._segments for block in segment)

    def take(self, size: int) -> Held:
        """From the smallest free block that is large enough, or else from a new segment."""
        if size <= MIB:  # these have a pool of their own, which stays small
            return Held(_Block(size))
        self._join_free_neighbours()
        free = [(each, block) for each in self._segments for block in each if block.is_free and block.size >= size]
        if not free:
            self._segments.append([_Block(20 * MIB if size < 10 * MIB else size + -size % (2 * MIB))])
            free = [(self._segments[-1], self._segments[-1][0])]
        segment, block = min(free, key=lambda found: found[1].size)
        if block.size - size > MIB:
            segment.insert(segment.index(block) + 1, _Block(block.size - size))
            block.size = size
        block.is_free = False
        return Held(block)

    def _join_free_neighbours(self) -> None:
        for segment in self._segments:
            for index in reversed(range(1, len(segment))):
                if segment[index].is_free and segment[index - 1].is_free:
                    segment[index - 1].size += segment.pop(index).size
