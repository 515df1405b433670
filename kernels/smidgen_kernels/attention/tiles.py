"""Tiles of the attention kernels, and into how many parts a single token's context is split."""

import functools
from typing import NamedTuple

from smidgen_kernels.attention_plan import PlanShape
from smidgen_kernels.gpu import Gpu, power_of_two

MAX_SPLIT = 32
GLUON_HEAD_SIZES = (64, 128, 256)
WIDE_HEAD = 256  # wider ones, up to Gemma 4's 512, have tiles of their own
DECODE_QUERIES = 16
GLUON_PAIRS = 128
DECODE_COST = 0.8  # see `PlanShape`
PIECES_PER_PROCESSOR = 4  # of a plan; as many programs of the Gluon decode kernel fit on one
MIN_PART = 128  # tokens; joining parts costs about as much as reading this many


class Tile(NamedTuple):
    queries: int  # pairs of a token and a query head
    keys: int
    warps: int
    stages: int
    value_parts: int = 1  # programs that compute the same scores, each for its own part of the values' columns


def padded_head(head_size: int) -> int:
    return max(64, power_of_two(head_size))


def decode_tile(gpu: Gpu, head_size: int, split: int) -> Tile:
    """Few programs (so a split) wait on latency, and gain from longer blocks. Many gain from sharing a processor."""
    if head_size > WIDE_HEAD:  # every two stages hold one block of 64 KiB
        return Tile(DECODE_QUERIES, 32, 8, 5 if gpu.is_hopper else 3)
    keys = 128 if gpu.is_hopper and split > 1 else 64
    return Tile(DECODE_QUERIES, keys if head_size <= 128 else keys // 2, 4, 3)


def prefill_tile(gpu: Gpu, head_size: int, fp8_cache: bool) -> Tile:
    if head_size > WIDE_HEAD:
        # A warpgroup's registers hold only half of each of its 64 heads, and not even that beside widened FP8.
        return Tile(128, 32, 8, 2, value_parts=2) if gpu.is_hopper and not fp8_cache else Tile(32, 32, 8, 2)
    if head_size > 128:
        return Tile(64, 32, 4, 2)
    return Tile(128, 64, 4, 3) if gpu.is_hopper else Tile(64, 64, 4, 2)


def split_for(gpu: Gpu, programs: int) -> int:
    """Enough parts to fill the card. Contexts are not known here, in a CUDA graph: parts with no work exit."""
    return max(1, min(MAX_SPLIT, 3 * gpu.processors // programs))


class PageTile(NamedTuple):
    """How the Gluon kernel takes single tokens."""

    warps: int
    stages: int  # pages that each warp holds
    split: int


def page_tile(gpu: Gpu, programs: int, fp8_cache: bool) -> PageTile:
    """Few programs wait on latency, so they have more warps. Many gain from sharing a processor."""
    split = max(1, min(MAX_SPLIT, gpu.processors // programs))
    return PageTile(4 if programs <= 2 * gpu.processors else 2, 3 if fp8_cache else 2, split)


def suits_page_kernel(group: int, head_size: int, page_size: int, capped: bool) -> bool:
    return group <= 8 and head_size in GLUON_HEAD_SIZES and page_size == 16 and not capped


def suits_gluon_prefill(head_size: int, fp8_cache: bool, capped: bool) -> bool:
    return head_size in GLUON_HEAD_SIZES and not (fp8_cache or capped)


@functools.cache
def plan_shape(
    gpu: Gpu, heads: int, kv_heads: int, head_size: int, *, fp8_cache: bool, capped: bool
) -> PlanShape | None:
    """Of a layer without a window. None unless both Gluon kernels take it, since only they follow a plan."""
    group = heads // kv_heads
    if not (suits_gluon_prefill(head_size, fp8_cache, capped) and suits_page_kernel(group, head_size, 16, capped)):
        return None
    lanes = max(1, gpu.processors // kv_heads)
    pieces = max(1, PIECES_PER_PROCESSOR * gpu.processors // kv_heads)
    return PlanShape(kv_heads, head_size, GLUON_PAIRS // group, lanes, pieces, DECODE_COST)


def programs_reaching_every_tile(gpu: Gpu) -> int:
    """So many that no context is split, and that they share processors."""
    return 2 * gpu.processors + 1
