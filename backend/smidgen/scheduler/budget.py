"""A step's budget: its tokens, and the delay that its prefills may add to running streams."""

from bisect import bisect_left, bisect_right

from smidgen.contracts.step import PrefillCosts

_USUAL_DELAY = 0.05  # seconds
# Each step reads the weights anew. Where that or the streams' own work takes long, short chunks waste the device.
_USUAL_SLOWDOWN = 6
_FEWEST_TO_READ_ALL_EXPERTS = 64
_SMALLEST_TILE = 16


def _whole_tiles(most: int) -> list[int]:
    """Step sizes that fill the matmuls' last tile and a piecewise graph: four for each doubling."""
    sizes = []
    size = _SMALLEST_TILE
    while size < most:
        sizes.append(size)
        size += max(_SMALLEST_TILE, 2 ** size.bit_length() // 8)
    return [*sizes, most]


class DelayLimit:
    def __init__(self, costs: PrefillCosts, milliseconds: float | None = None) -> None:
        """Without `milliseconds`, the limit suits the model and the batch."""
        self.costs = costs
        self.sizes = _whole_tiles(costs.most_tokens)
        self._milliseconds = milliseconds

    def seconds(self, streams: int) -> float:
        if self._milliseconds:
            return self._milliseconds / 1e3
        tokens = min(max(streams, _FEWEST_TO_READ_ALL_EXPERTS), self.costs.most_tokens)
        return max(_USUAL_DELAY, _USUAL_SLOWDOWN * self.costs.by_tokens[tokens])

    def describe(self) -> str:
        budget = Budget(self.costs.most_tokens, self, streams=1)
        tokens = budget.chunk(0, self.costs.most_tokens)
        return f"Prompts may delay a stream by {1e3 * self.seconds(1):.0f} ms a step, or {tokens} tokens of a new one"


class Budget:
    """Of the step that is being planned."""

    def __init__(self, most_tokens: int, limit: DelayLimit | None, *, streams: int, drafts: int = 0) -> None:
        """The streams are likely to get `drafts`, which are chosen last and should not begin another tile."""
        self._drafts = drafts
        self._most_tokens = most_tokens
        self._limit = limit
        self._streams = streams
        self._tokens = streams  # given so far
        self._pairs = 0.0  # of a prompt's token and a key that it attends to
        self._last_end = 0  # of the last chunk, in its prompt
        self.is_awaited = streams > 0  # otherwise there is nobody to delay

    @property
    def spare_tokens(self) -> int:
        return self._most_tokens - self._tokens

    @property
    def has_room(self) -> bool:
        """There is always some for a first chunk, so a prompt advances however slow it is."""
        if not self.spare_tokens:
            return False
        if not (self._limit and self.is_awaited) or self._tokens == self._streams:
            return True
        taken = min(self._tokens + self._drafts, self._most_tokens - 1)
        next_size = self._limit.sizes[bisect_right(self._limit.sizes, taken)]
        return self._excess(self._last_end, next_size) <= 0

    def chunk(self, start: int, wanted: int) -> int:
        """How many of a prompt's `wanted` tokens fit. They may always fill the step's last tile."""
        wanted = min(wanted, self.spare_tokens)
        if not (self._limit and self.is_awaited) or self._excess(start, self._tokens + wanted) <= 0:
            return wanted
        sizes = self._limit.sizes
        least = max(self._tokens + 1, self._streams + _SMALLEST_TILE)
        if least + self._drafts >= self._most_tokens:
            return wanted
        first = bisect_left(sizes, least + self._drafts)
        too_slow = bisect_right(sizes, 0, lo=first + 1, key=lambda size: self._excess(start, size))
        return min(wanted, sizes[too_slow - 1] - self._tokens - self._drafts)

    def spend(self, start: int, count: int) -> None:
        self._tokens += count
        self._pairs += _pairs(start, count)
        self._last_end = start + count

    def _excess(self, start: int, size: int) -> float:
        """The seconds by which the step would pass the limit, if a chunk from `start` brought it to that size."""
        assert self._limit
        costs = self._limit.costs
        delay = costs.seconds(size, self._pairs + _pairs(start, size - self._tokens)) - costs.by_tokens[self._streams]
        return delay - self._limit.seconds(self._streams)


def _pairs(start: int, count: int) -> float:
    return count * (start + count / 2)
