"""What a model's layers keep of a request, and how much of the KV cache that takes.

Layers that keep the same positions form a group, which has one page table. All groups draw on one pool of blocks, so
the memory goes to whichever group the traffic needs. A block holds one page for each layer of the largest group, or
several pages for each layer of a smaller one. Where all layers are alike, a block is a page.

A block's memory is made of slabs, which are as large as a page. Where the groups' pages differ in size, a slab is the
least that each group can fill with whole pages.

Layers with a recurrent state keep no positions. They form one more group, whose pool has a slot for each state.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

PAGE_SIZE = 16  # tokens
SCRATCH_PAGE = 0  # padding tokens write here; no request is given its block


@dataclass(frozen=True)
class FullKV:
    """The keys and values of every position."""


@dataclass(frozen=True)
class WindowKV:
    """The keys and values in a sliding window."""

    window: int  # counts the query's own token


CacheSpec = FullKV | WindowKV


class HostSize(NamedTuple):
    """Of the prefix cache's tier in host memory. Bytes are those of all ranks together."""

    blocks: int
    snapshots: int
    block_bytes: int
    snapshot_bytes: int


def most_running(state_slots: int) -> int:
    """Some slots are left to snapshots, or a full batch would evict the system prompt that its successors share."""
    return state_slots - state_slots // 8


@dataclass(frozen=True)
class CacheGroup:
    spec: CacheSpec
    pages_per_block: int = 1  # of each layer
    pages_per_slab: int = 1

    @classmethod
    def filling(cls, spec: CacheSpec, *, layers: int, slabs: int, pages_per_slab: int) -> Self:
        """The group with the most pages in a block of that many slabs."""
        groups = (cls(spec, pages, pages_per_slab) for pages in range(slabs * pages_per_slab // layers, 0, -1))
        return next(group for group in groups if group.slabs_for(layers) <= slabs)

    @property
    def neighbours(self) -> int:
        """How many of one layer's pages lie side by side in a slab."""
        return math.gcd(self.pages_per_block, self.pages_per_slab)

    @property
    def layers_per_slab(self) -> int:
        return self.pages_per_slab // self.neighbours

    def slabs_for(self, layers: int) -> int:
        return -(-layers // self.layers_per_slab) * (self.pages_per_block // self.neighbours)

    def page_in_layer(self, page: int, blocks: int) -> int:
        """From `BlockPool`'s number for a page to the one that a page table has. `blocks` counts the scratch block."""
        place, block = divmod(page, blocks)
        plane, neighbour = divmod(place, self.neighbours)
        return (plane * blocks + block) * self.pages_per_slab + neighbour

    @property
    def block_tokens(self) -> int:
        return self.pages_per_block * PAGE_SIZE

    def blocks_for_tokens(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def blocks_for_request(self, length: int, step_tokens: int) -> int:
        """The most that a request holds at once, if no step computes more than `step_tokens` of it."""
        if isinstance(self.spec, FullKV):
            return self.blocks_for_tokens(length)
        in_reach = self.spec.window - 1 + step_tokens
        misalignment = self.block_tokens - 1
        return self.blocks_for_tokens(min(length, in_reach + misalignment))


@dataclass(frozen=True)
class CacheLayout:
    groups: tuple[CacheGroup, ...] = (CacheGroup(FullKV()),)
    lookahead: int = 0  # the tokens after a page that its keys depend on, as those of a draft head do

    @classmethod
    def of(cls, layers: Mapping[CacheSpec, int], page_sizes: Mapping[CacheSpec, int] | None = None) -> Self:
        """From each spec's count of layers and, if they differ, sizes of page. The group that keeps all comes first."""
        sizes = page_sizes or dict.fromkeys(layers, 1)
        slab = math.lcm(*sizes.values())
        slabs = max(-(-count * sizes[spec] // slab) for spec, count in layers.items())
        groups = (
            CacheGroup.filling(spec, layers=layers[spec], slabs=slabs, pages_per_slab=slab // sizes[spec])
            for spec in sorted(layers, key=lambda spec: spec != FullKV())
        )
        return cls(tuple(groups))

    def blocks_for_tokens(self, tokens: int) -> int:
        """For that many tokens in every layer, which is what `kv_cache_tokens` counts."""
        return sum(group.blocks_for_tokens(tokens) for group in self.groups)

    def tokens_in(self, blocks: int) -> int:
        """The inverse of `blocks_for_tokens`."""
        most = blocks * self.groups[0].block_tokens
        return bisect_right(range(1, most + 1), blocks, key=self.blocks_for_tokens)

    def blocks_for_request(self, length: int, step_tokens: int) -> int:
        return sum(group.blocks_for_request(length, step_tokens) for group in self.groups)

    def longest_request(self, blocks: int, step_tokens: int, at_most: int) -> int:
        """The longest that fits on its own."""
        lengths = range(1, at_most + 1)
        return bisect_right(lengths, blocks, key=lambda length: self.blocks_for_request(length, step_tokens))

    def requests_at_once(self, blocks: int, length: int, step_tokens: int) -> int:
        """Requests are prefilled one after another, so all but one of them are decoding."""
        prefilling = self.blocks_for_request(length, step_tokens)
        decoding = self.blocks_for_request(length, 1)
        return 1 + (blocks - prefilling) // decoding if blocks >= prefilling else 0
