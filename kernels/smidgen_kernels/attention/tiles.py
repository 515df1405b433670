"""Tiles of the attention kernels, and into how many parts a single token's context is split."""

from typing import NamedTuple

from smidgen_kernels.gpu import Gpu

MAX_SPLIT = 32
MIN_PART = 256  # tokens; joining parts costs about as much as reading this many


class Tile(NamedTuple):
    queries: int  # pairs of a token and a query head
    keys: int
    warps: int
    stages: int


def single_tile(gpu: Gpu, head_size: int) -> Tile:
    return Tile(16, 64 if head_size <= 128 else 32, 4, 3)


def chunk_tile(gpu: Gpu, head_size: int) -> Tile:
    if head_size > 128:
        return Tile(64, 32, 4, 2)
    return Tile(128, 64, 8, 3) if gpu.is_hopper else Tile(64, 64, 4, 2)


def split_for(gpu: Gpu, programs: int) -> int:
    """Enough parts to fill the card. Contexts are not known here, in a CUDA graph: parts with no work exit."""
    return max(1, min(MAX_SPLIT, 3 * gpu.processors // programs))
