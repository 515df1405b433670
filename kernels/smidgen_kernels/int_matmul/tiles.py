"""Which tile the GPU kernel uses, and into how many parts it splits the inputs."""

import functools
from typing import NamedTuple

from smidgen_kernels.gpu import Gpu, ceil_div


class Tile(NamedTuple):
    rows: int
    outputs: int
    depth: int  # inputs in one step
    warps: int
    stages: int
    max_split: int
    resident: int  # programs that share a processor to advantage
    mode: int = 2  # scale each group's product in place of its weights
    tma: bool = False
    prefetch: int = 0


HOPPER_TILES = (
    Tile(8, 64, 128, 4, 5, 8, 4, mode=0),
    Tile(16, 64, 128, 4, 5, 8, 4, mode=0),
    Tile(32, 64, 128, 4, 4, 8, 4, mode=0),
    Tile(64, 64, 128, 4, 3, 4, 3, mode=0),
    Tile(128, 128, 128, 8, 3, 4, 1, tma=True),
    Tile(256, 128, 128, 8, 3, 1, 1, tma=True),
)
# These fit the 99 KB of shared memory that an A10G or an L4 gives to a block.
PORTABLE_TILES = (
    Tile(16, 64, 128, 4, 4, 8, 2, mode=0),
    Tile(32, 64, 128, 4, 3, 8, 2, mode=0),
    Tile(64, 128, 64, 4, 4, 4, 2),
    Tile(128, 128, 64, 4, 3, 1, 2),
)


def tiles_for(gpu: Gpu) -> tuple[Tile, ...]:
    return HOPPER_TILES if gpu.is_hopper else PORTABLE_TILES


@functools.lru_cache(maxsize=1 << 16)
def choose(gpu: Gpu, rows: int, outputs: int, inputs: int, bits: int) -> tuple[Tile, int]:
    tiles = tiles_for(gpu)
    tile = next((tile for tile in tiles if rows <= tile.rows), tiles[-1])
    programs = ceil_div(rows, tile.rows) * ceil_div(outputs, tile.outputs)
    return tile, max(1, min(tile.max_split, gpu.processors * tile.resident // programs, inputs // 512))


def rows_covering_choices(gpu: Gpu, max_rows: int, outputs: int, inputs: int, bits: int) -> list[int]:
    """A row count for each choice that a matrix can meet. A choice changes only after a multiple of 8 rows."""
    return [1, *{choose(gpu, rows, outputs, inputs, bits): rows for rows in range(7, max_rows + 8, 8)}.values()]
