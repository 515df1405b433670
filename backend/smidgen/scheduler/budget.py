"""A step's budget: its tokens, the delay that its prefills may add to running streams, and the size that suits it.

A step's time rises in stairs, with each tile of its matmuls and each wave of tiles, and where graphs end. So a step
with streams in it ends at the top of a low stair, and leaves the rest of a prompt to the next, which runs anyway.
"""

from bisect import bisect_left, bisect_right

from smidgen.contracts.step import PrefillCosts

_USUAL_DELAY = 0.05  # seconds
# Each step reads the weights anew. Where that or the streams' own work takes long, short chunks waste the device.
_USUAL_SLOWDOWN = 6
_FEWEST_TO_READ_ALL_EXPERTS = 64
_LEAST_CHUNK = 16
_LEAST_GAIN = 0.03  # of a step's time; less may be an error in the costs
_MIXING_COST = 0.3  # of a decode step, which with any chunk in it is no longer one graph
_REMEMBERED_STEPS = 50


class DelayLimit:
    def __init__(self, costs: PrefillCosts, milliseconds: float | None = None) -> None:
        """Without `milliseconds`, the limit suits the model and the batch."""
        self.costs = costs
        self._milliseconds = milliseconds
        self.best_rate = min(seconds / size for size, seconds in zip(costs.sizes, costs.by_size, strict=True))
        self.arrival_chance = 0.0  # that a step begins a new prompt

    def seconds(self, streams: int) -> float:
        if self._milliseconds:
            return self._milliseconds / 1e3
        return max(_USUAL_DELAY, _USUAL_SLOWDOWN * self.costs.seconds(max(streams, _FEWEST_TO_READ_ALL_EXPERTS)))

    def note_step(self, has_arrival: bool) -> None:
        self.arrival_chance += (has_arrival - self.arrival_chance) / _REMEMBERED_STEPS

    def describe(self) -> str:
        most = self.costs.sizes[-1]
        tokens = Budget(most, self, streams=1).chunk(0, most, is_last=False)
        return f"Prompts may delay a stream by {1e3 * self.seconds(1):.0f} ms a step, or {tokens} tokens of a new one"


class Budget:
    """Of the step that is being planned."""

    def __init__(self, most_tokens: int, limit: DelayLimit | None, *, streams: int, drafts: int = 0) -> None:
        """The streams are likely to get `drafts`, which are chosen last and should not begin another tile."""
        self.spare_tokens = most_tokens - streams
        self.is_awaited = streams > 0  # otherwise there is nobody to delay
        self._limit = limit
        self._streams = streams
        self._decoded = streams + drafts
        self._size = self._decoded  # with the chunks so far
        self._pairs = 0.0  # of a prompt's token and a key that it attends to
        self._is_cut = False  # the last chunk that was offered
        self._is_spent = False

    @property
    def has_room(self) -> bool:
        """There is always some for a first chunk, so a prompt advances however slow it is."""
        return self.spare_tokens > 0 and not self._is_spent

    def chunk(self, start: int, wanted: int, *, is_last: bool) -> int:
        """How many of a prompt's `wanted` tokens it gets. `is_last` says that no other prompt could follow it."""
        count = wanted = min(wanted, self.spare_tokens)
        if (limit := self._limit) and self.is_awaited:
            whole = self._size + wanted
            sizes = limit.costs.sizes
            least = max(self._size + 1, self._decoded + _LEAST_CHUNK)
            cuts = sizes[bisect_left(sizes, least) : bisect_left(sizes, whole)]
            if cuts and self._excess(limit, start, whole) > 0:
                count = self._best_within(limit, start, cuts) - self._size
            elif cuts and is_last and self._streams:
                count = self._least_wasteful(limit, cuts, whole) - self._size
        self._is_cut = count < wanted
        return count

    def spend(self, start: int, count: int) -> None:
        self.spare_tokens -= count
        self._size += count
        self._pairs += _pairs(start, count)
        if (limit := self._limit) and self.is_awaited:
            self._is_spent = self._is_cut or self._excess(limit, start + count, self._size + 1) > 0

    def _excess(self, limit: DelayLimit, start: int, size: int) -> float:
        """The seconds by which the step would pass the limit, if a chunk from `start` brought it to that size."""
        attention = limit.costs.per_pair * (self._pairs + _pairs(start, size - self._size))
        return self._added(limit, size) + attention - limit.seconds(self._streams)

    def _added(self, limit: DelayLimit, size: int) -> float:
        return limit.costs.seconds(size) - limit.costs.seconds(self._decoded)

    def _best_within(self, limit: DelayLimit, start: int, cuts: list[int]) -> int:
        """The largest size that keeps to the limit, unless one that is not much smaller takes less for each token."""
        fitting = cuts[: bisect_right(cuts, 0.0, lo=1, key=lambda size: self._excess(limit, start, size))]
        rates = {size: self._added(limit, size) / (size - self._decoded) for size in fitting if 2 * size > fitting[-1]}
        enough = (1 + _LEAST_GAIN) * min(rates.values())
        return max(size for size, rate in rates.items() if rate <= enough)

    def _least_wasteful(self, limit: DelayLimit, cuts: list[int], whole: int) -> int:
        """The whole, unless the streams together gain more from a cut than the prompt loses by another step."""
        decoding = limit.costs.seconds(self._decoded)

        def waste(size: int) -> float:
            return self._added(limit, size) - limit.best_rate * (size - self._decoded)

        def with_rest(size: int) -> float:
            """The rest wastes nothing of its own if a new prompt joins it."""
            alone = max(waste(self._decoded + whole - size), 0) + _MIXING_COST * decoding
            return waste(size) + (1 - limit.arrival_chance) * alone

        best = min(reversed(cuts), key=with_rest)
        least_gain = max(decoding / self._streams, _LEAST_GAIN * limit.costs.seconds(whole))
        return best if waste(whole) - with_rest(best) > least_gain else whole


def _pairs(start: int, count: int) -> float:
    return count * (start + count / 2)
