"""Tiles of the attention kernels, and into how many parts a single token's context is split."""

from typing import NamedTuple

from smidgen_kernels.gpu import Gpu, power_of_two

MAX_SPLIT = 32
SINGLE_QUERIES = 16
MIN_PART = 128  # tokens; joining parts costs about as much as reading this many


class Tile(NamedTuple):
    queries: int  # pairs of a token and a query head
    keys: int
    warps: int
    stages: int


def padded_head(head_size: int) -> int:
    return max(64, power_of_two(head_size))


def single_tile(gpu: Gpu, head_size: int, split: int) -> Tile:
    """Few programs (so a split) wait on latency, and gain from longer blocks. Many gain from sharing a processor."""
    keys = 128 if gpu.is_hopper and split > 1 else 64
    return Tile(SINGLE_QUERIES, keys if head_size <= 128 else keys // 2, 4, 3)


def chunk_tile(gpu: Gpu, head_size: int, fp8_cache: bool) -> Tile:
    if head_size > 128:
        return Tile(64, 32, 4, 2)
    return Tile(128, 64, 4, 3) if gpu.is_hopper else Tile(64, 64, 4, 2)


def unsplit_programs(gpu: Gpu) -> int:
    """With more programs than this, no context is split."""
    return 3 * gpu.processors // 2


def split_for(gpu: Gpu, programs: int) -> int:
    """Enough parts to fill the card. Contexts are not known here, in a CUDA graph: parts with no work exit."""
    return max(1, min(MAX_SPLIT, 2 * unsplit_programs(gpu) // programs))


class PagePlan(NamedTuple):
    """How the Gluon kernel takes single tokens."""

    warps: int
    stages: int  # pages that each warp holds
    split: int
    min_part: int
    prefetched: int  # keys of each part


def plan_by_pages(gpu: Gpu, programs: int, head_bytes: int) -> PagePlan:
    split = max(1, min(MAX_SPLIT, gpu.processors // programs))
    return PagePlan(4 if programs <= gpu.processors else 2, 3, split, 384, 512)
