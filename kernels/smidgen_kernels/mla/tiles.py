"""Tiles of the latent attention kernels, and how a context is split among programs."""

from typing import NamedTuple

from smidgen_kernels.attention.tiles import Tile
from smidgen_kernels.gpu import Gpu, power_of_two

FEW_TOKENS = 32  # up to here, a head's matrix takes them in its smallest tiles
_LONG_TURN = 512  # keys
_FEW_PARTS = 8
_MOST_PARTS = 128


def dot_size(size: int) -> int:
    return max(16, power_of_two(size))


def attention_tile(gpu: Gpu, heads: int, has_prefills: bool) -> Tile:
    """The queries and two blocks of keys fill a processor's shared memory. The sums of 64 queries would spill."""
    if not gpu.is_hopper:
        return Tile(16, 32, 4, 3)
    return Tile(32 if has_prefills or heads > 16 else 16, 64, 4, 3)


def decode_tile(gpu: Gpu, tokens: int, heads: int) -> Tile:
    """One token's time is all latency, so two small tiles beat a large one, though both read the cache."""
    tile = attention_tile(gpu, heads, has_prefills=False)
    return tile._replace(queries=16) if tokens == 1 and heads <= 32 else tile


class Split(NamedTuple):
    """The parts take turns through a context, so how many have work follows from a token's position alone."""

    parts: int
    turn: int  # keys


def split_for(gpu: Gpu, tiles: int, tile: Tile) -> Split:
    """Few tiles are split to fill the card. More are split so that one long context does not keep the rest waiting."""
    filling = gpu.processors // tiles
    if filling >= _FEW_PARTS:
        return Split(min(filling, _MOST_PARTS), tile.keys)
    return Split(max(1, min(_FEW_PARTS, 4 * gpu.processors // tiles)), _LONG_TURN)


def join_tile(parts: int) -> tuple[int, int, int]:
    """The parts and the columns that a program joins, and its warps. One alone needs no shared memory."""
    return (_FEW_PARTS, 512, 4) if parts <= _FEW_PARTS else (_MOST_PARTS, 16, 1)
