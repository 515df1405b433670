"""Which tile the GPU kernel uses, and into how many parts it splits the inputs. Hopper's were tuned on an H100."""

import functools
from typing import NamedTuple

from smidgen_kernels.gpu import Gpu, ceil_div
from smidgen_kernels.packed_matmul.packing import OUTPUT_PADDING

_LARGEST_TEST = 1 << 26  # values in a result
MIN_PART_INPUTS = 512
TALL_ROWS = 256


class Tile(NamedTuple):
    rows: int
    outputs: int
    depth: int  # inputs in one step: 64 or 128
    stages: int
    max_split: int
    resident: int  # programs that share a processor to advantage
    # Registers that each thread claims, needed or not. A chained kernel's programs start wherever there is room,
    # and lean ones pile up on the processors that came free first; this leaves room for `resident` only.
    registers: int | None = None


# By rows. Of two with the same rows, the second is for matrices with so many outputs that it fills the card unsplit.
HOPPER_TILES = (
    Tile(8, 64, 128, 4, 6, 3, registers=136),
    Tile(8, 128, 128, 5, 1, 2, registers=176),
    Tile(16, 64, 128, 6, 4, 2, registers=176),
    Tile(16, 128, 128, 5, 1, 2, registers=176),
    Tile(32, 64, 128, 4, 6, 3, registers=136),
    Tile(32, 128, 128, 5, 1, 2, registers=176),
    Tile(64, 64, 128, 4, 4, 2),
    Tile(64, 128, 128, 4, 1, 2),
    Tile(128, 64, 128, 3, 4, 2),
    Tile(TALL_ROWS, 64, 64, 3, 1, 2),
)
# These fit the 99 KB of shared memory that an A10G or an L4 gives to a block.
PORTABLE_TILES = (
    Tile(16, 64, 128, 4, 6, 3),
    Tile(32, 64, 128, 3, 8, 3),
    Tile(64, 128, 64, 4, 4, 2),
    Tile(128, 128, 64, 3, 1, 2),
)
_TALL_TILE_GAIN = 1.15  # its speed over that of the tile before it, when both fill the card


def tiles_for(gpu: Gpu) -> tuple[Tile, ...]:
    return HOPPER_TILES if gpu.is_hopper else PORTABLE_TILES


@functools.lru_cache(maxsize=1 << 16)
def choose(gpu: Gpu, rows: int, outputs: int, inputs: int) -> tuple[Tile, int]:
    def programs(tile: Tile) -> int:
        return ceil_div(rows, tile.rows) * ceil_div(outputs, tile.outputs)

    def waves(tile: Tile) -> int:
        return ceil_div(programs(tile), gpu.processors * tile.resident)

    tiles = tiles_for(gpu)
    height = next((tile.rows for tile in tiles if rows <= tile.rows), tiles[-1].rows)
    tile, *wide = (tile for tile in tiles if tile.rows == height)
    if wide and programs(wide[0]) >= 1.25 * gpu.processors:
        tile = wide[0]
    elif tile.rows == TALL_ROWS and waves(tiles[-2]) * _TALL_TILE_GAIN < 2 * waves(tile):
        tile = tiles[-2]
    # Joining parts costs more the more rows they have, so tall tiles need longer parts.
    worthwhile = inputs // max(MIN_PART_INPUTS, 16 * tile.rows)
    return tile, max(1, min(tile.max_split, gpu.processors * tile.resident // programs(tile), worthwhile))


def rows_covering_choices(gpu: Gpu, max_rows: int, outputs: int, inputs: int) -> list[int]:
    """A row count for each choice that a matrix can meet. A choice changes only after a multiple of 8 rows."""
    padded_outputs, counts = ceil_div(outputs, OUTPUT_PADDING) * OUTPUT_PADDING, dict[tuple[Tile, int], int]()
    for rows in range(7, max_rows + 8, 8):
        choice = choose(gpu, rows, padded_outputs, inputs)
        if choice not in counts or rows * outputs <= _LARGEST_TEST:  # races show under load, so take the most rows
            counts[choice] = rows
    return [1, *counts.values()]
