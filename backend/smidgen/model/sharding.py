"""Which heads, MLP columns and tokens a rank holds. The plan depends on the architecture alone, never on a format."""

from dataclasses import dataclass

import torch

from smidgen.config import check_degree
from smidgen.model.spec import ModelSpec

# Widths are dealt out in the largest of these that leaves every rank one, so that groups and blocks stay whole.
UNITS = (128, 64, 32, 16, 1)


def _deal(count: int, takers: int, taker: int) -> range:
    """The first takers get one more, where the count does not divide."""
    each, left = divmod(count, takers)
    return range(taker * each + min(taker, left), (taker + 1) * each + min(taker + 1, left))


def part_of(width: int, size: int, rank: int) -> range:
    unit = next(unit for unit in UNITS if -(-width // unit) >= size)
    units = _deal(-(-width // unit), size, rank)
    return range(units.start * unit, min(units.stop * unit, width))


def indices(part: range, each: int = 1) -> torch.Tensor:
    """Of a part's values, when each of its members has that many."""
    return torch.arange(part.start * each, part.stop * each)


def _span(part: range) -> str:
    return str(part.start) if len(part) == 1 else f"{part.start}-{part.stop - 1}"


@dataclass(frozen=True)
class Shard:
    rank: int
    size: int
    heads: range
    kv_heads: range
    vocabulary: range

    @classmethod
    def plan(cls, spec: ModelSpec, size: int, rank: int) -> "Shard":
        """Query heads stay with their KV head. Ranks that outnumber the KV heads share one, and divide its queries."""
        limits = {"query heads": spec.heads, "tokens": spec.vocab_size}
        limits["columns in an MLP"] = min(layer.mlp_width for layer in spec.layers)
        scarcest = min(limits, key=limits.__getitem__)
        check_degree(size, limits[scarcest], scarcest)
        queries = spec.heads // spec.kv_heads
        if size <= spec.kv_heads:
            kv_heads = _deal(spec.kv_heads, size, rank)
            heads = range(kv_heads.start * queries, kv_heads.stop * queries)
        else:
            kv_head = next(head for head in range(spec.kv_heads) if rank in _deal(size, spec.kv_heads, head))
            kv_heads, sharers = range(kv_head, kv_head + 1), _deal(size, spec.kv_heads, kv_head)
            own = _deal(queries, len(sharers), sharers.index(rank))
            heads = range(kv_head * queries + own.start, kv_head * queries + own.stop)
        return cls(rank, size, heads, kv_heads, part_of(spec.vocab_size, size, rank))

    def __str__(self) -> str:
        return f"heads {_span(self.heads)}, KV heads {_span(self.kv_heads)}, tokens {_span(self.vocabulary)}"
