"""The KV cache's memory, and where each layer's pages lie in it.

The memory is a stack of planes, each of which has one slab for every block. Groups lie over the same planes, since a
block belongs to one group at a time. Where a slab is a page, a layer takes a plane of keys and one of values for each
page that its group has in a block.

Kernels take a layer's pages as one contiguous tensor. So where a slab has pages of several layers, their tensors
overlap, each beginning a little further on, and the page table names only the pages that are the layer's own.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from smidgen.contracts.cache import PAGE_SIZE, SCRATCH_PAGE, CacheGroup, CacheLayout, CacheSpec, FullKV, WindowKV
from smidgen.model.forward import CacheNeed, KVNeed
from smidgen.model.sharding import Shard
from smidgen.model.spec import ModelSpec


def cache_layout(
    spec: ModelSpec, max_context: int, *, ranks: int, has_draft_model: bool, has_head: bool = False
) -> CacheLayout:
    """The same on every rank, and made to suit the first, which has the most heads."""
    sizes = defaultdict[CacheSpec, list[int]](list)
    for need in spec.caches(Shard(0, ranks), max_context):
        if isinstance(need, KVNeed):
            sizes[need.spec].append(need.values_per_token)
    if (has_draft_model or has_head) and FullKV() not in sizes:  # it needs every page of a request
        return CacheLayout(lookahead=int(has_head))
    layers = {group: sum(each) // min(each) for group, each in sizes.items()}
    layout = CacheLayout.of(layers, {group: min(each) for group, each in sizes.items()})
    return replace(layout, lookahead=int(has_head))


def draft_layout(served: CacheLayout) -> CacheLayout:
    """All of a drafter's layers use the page table that keeps everything."""
    return CacheLayout(served.groups[:1])


@dataclass(frozen=True, kw_only=True)
class _Place:
    """Of a layer's pages."""

    need: KVNeed
    slab: int  # its values
    planes: range
    offset: int  # values, from the start of a slab

    @classmethod
    def of(cls, need: KVNeed, group: CacheGroup, index: int) -> "_Place":
        """For the layer that has `index` others like it before it in its group."""
        page = PAGE_SIZE * need.kv_heads * need.head_size
        planes = need.sides * group.slabs_for(1)
        turn, lane = divmod(index, group.layers_per_slab)
        return cls(
            need=need,
            slab=page * group.pages_per_slab,
            planes=range(turn * planes, (turn + 1) * planes),
            offset=lane * group.neighbours * page,
        )


class CachePlan:
    """For one model on one rank."""

    def __init__(self, needs: Sequence[CacheNeed], layout: CacheLayout, dtype: torch.dtype) -> None:
        self._dtype = dtype
        specs = [group.spec for group in layout.groups]
        self.group_of_layer = [0] * len(needs)
        self.bytes_per_token = 0
        self.bytes_by_window = Counter[int]()  # of those, in the layers that have one
        self._places: dict[int, _Place] = {}
        self._planes = Counter[tuple[int, int]]()  # by stack: slabs of different sizes cannot lie over each other
        self.stacks: list[torch.Tensor] = []  # by plane and block
        placed = Counter[tuple[int, int, int]]()
        for layer, need in enumerate(needs):
            if not isinstance(need, KVNeed):
                continue
            group = self.group_of_layer[layer] = specs.index(need.spec if need.spec in specs else FullKV())
            self.bytes_per_token += need.values_per_token * dtype.itemsize
            if isinstance(need.spec, WindowKV):
                self.bytes_by_window[need.spec.window] += need.values_per_token * dtype.itemsize
            kind = (group, need.sides, need.values_per_token)
            place = self._places[layer] = _Place.of(need, layout.groups[group], placed[kind])
            placed[kind] += 1
            self._planes[_stack_of(place)] = max(self._planes[_stack_of(place)], place.planes.stop)

    @property
    def block_bytes(self) -> int:
        return sum(slab * planes for (_, slab), planes in self._planes.items()) * self._dtype.itemsize

    def allocate(self, blocks: int, device: torch.device) -> dict[int, torch.Tensor]:
        """By layer, its pages, numbered by `CacheGroup.page_in_layer`."""
        stacks = {}
        self.stacks = []
        for (sides, slab), planes in self._planes.items():
            shape = (planes, blocks + 1, slab)
            overhang = max(place.offset for place in self._places.values())
            stack = stacks[sides, slab] = torch.empty(math.prod(shape) + overhang, dtype=self._dtype, device=device)
            self.stacks.append(stack[: math.prod(shape)].view(shape))
            self.stacks[-1][:, SCRATCH_PAGE].zero_()  # steps that are only timed read all of it
        return {layer: _pages(stacks[_stack_of(place)], place, blocks + 1) for layer, place in self._places.items()}


def _stack_of(place: _Place) -> tuple[int, int]:
    return place.need.sides, place.slab


def _pages(stack: torch.Tensor, place: _Place, blocks: int) -> torch.Tensor:
    plane = blocks * place.slab
    own = stack[place.offset :][place.planes.start * plane : place.planes.stop * plane]
    return own.view(place.need.sides, -1, PAGE_SIZE, place.need.kv_heads, place.need.head_size)
