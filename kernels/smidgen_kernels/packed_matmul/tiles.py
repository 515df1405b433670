"""Which tile the GPU kernel uses, and into how many parts it splits the inputs. Hopper's were tuned on an H100."""

import functools
from collections.abc import Callable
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
    warps: int = 4


# By rows. Of two with the same rows, the second is for matrices with so many outputs that it fills the card unsplit.
HOPPER_TILES = (
    Tile(rows=8, outputs=64, depth=128, stages=4, max_split=6, resident=3, registers=136),
    Tile(rows=8, outputs=128, depth=128, stages=5, max_split=1, resident=2, registers=176),
    Tile(rows=16, outputs=64, depth=128, stages=6, max_split=4, resident=2, registers=176),
    Tile(rows=16, outputs=128, depth=128, stages=5, max_split=1, resident=2, registers=176),
    Tile(rows=32, outputs=64, depth=128, stages=4, max_split=6, resident=3, registers=136),
    Tile(rows=32, outputs=128, depth=128, stages=5, max_split=1, resident=2, registers=176),
    Tile(rows=64, outputs=64, depth=128, stages=4, max_split=4, resident=2),
    Tile(rows=64, outputs=128, depth=128, stages=4, max_split=1, resident=2),
    Tile(rows=128, outputs=64, depth=128, stages=3, max_split=4, resident=2),
    Tile(rows=TALL_ROWS, outputs=64, depth=64, stages=3, max_split=1, resident=2),
)
# In their place, where there are at most two programs for each processor. With room for three, some processors
# would get three and others none, which made such a matmul a third longer.
_TWO_TO_A_PROCESSOR = {
    tile: tile._replace(stages=6, resident=2, registers=176) for tile in HOPPER_TILES if tile.resident == 3
}
# In its place, where a few programs would be left for a second wave. That made a matmul of 272 a quarter longer.
_THREE_TO_A_PROCESSOR = {HOPPER_TILES[1]: HOPPER_TILES[1]._replace(stages=4, resident=3, registers=136)}
# These fit the 99 KB of shared memory that an A10G or an L4 gives to a block.
PORTABLE_TILES = (
    Tile(rows=16, outputs=64, depth=128, stages=4, max_split=6, resident=3),
    Tile(rows=32, outputs=64, depth=128, stages=3, max_split=8, resident=3),
    Tile(rows=64, outputs=128, depth=64, stages=4, max_split=4, resident=2),
    Tile(rows=128, outputs=128, depth=64, stages=3, max_split=1, resident=2),
)
# Fewer for experts, whose rows are only guessed.
HOPPER_EXPERT_TILES = tuple(HOPPER_TILES[index] for index in (0, 1, 3, 5, 7, 8))
PORTABLE_EXPERT_TILES = tuple(PORTABLE_TILES[index] for index in (0, 2, 3))
_FEW_ROWS_EACH = 32  # of an expert, on average
_TALL_TILE_GAIN = 1.15  # its speed over that of the tile before it, when both fill the card


def tiles_for(gpu: Gpu) -> tuple[Tile, ...]:
    """All that `choose` can give."""
    if not gpu.is_hopper:
        return PORTABLE_TILES
    return (*HOPPER_TILES, *_TWO_TO_A_PROCESSOR.values(), *_THREE_TO_A_PROCESSOR.values())


def expert_tiles_for(gpu: Gpu) -> tuple[Tile, ...]:
    return HOPPER_EXPERT_TILES if gpu.is_hopper else PORTABLE_EXPERT_TILES


def choose_among(tiles: tuple[Tile, ...], gpu: Gpu, rows: int, outputs: int, inputs: int) -> tuple[Tile, int]:
    def programs(tile: Tile) -> int:
        return ceil_div(rows, tile.rows) * ceil_div(outputs, tile.outputs)

    def waves(tile: Tile) -> int:
        return ceil_div(programs(tile), gpu.processors * tile.resident)

    height = next((tile.rows for tile in tiles if rows <= tile.rows), tiles[-1].rows)
    tile, *wide = (tile for tile in tiles if tile.rows == height)
    if wide and programs(wide[0]) >= 1.25 * gpu.processors:
        tile = wide[0]
    elif tile.rows == TALL_ROWS and waves(tiles[-2]) * _TALL_TILE_GAIN < 2 * waves(tile):
        tile = tiles[-2]
    # Joining parts costs more the more rows they have, so tall tiles need longer parts.
    worthwhile = inputs // max(MIN_PART_INPUTS, 16 * tile.rows)
    return tile, max(1, min(tile.max_split, gpu.processors * tile.resident // programs(tile), worthwhile))


@functools.lru_cache(maxsize=1 << 16)
def choose(gpu: Gpu, rows: int, outputs: int, inputs: int) -> tuple[Tile, int]:
    if not gpu.is_hopper:
        return choose_among(tiles=PORTABLE_TILES, gpu=gpu, rows=rows, outputs=outputs, inputs=inputs)
    tile, split = choose_among(tiles=HOPPER_TILES, gpu=gpu, rows=rows, outputs=outputs, inputs=inputs)
    programs = ceil_div(rows, tile.rows) * ceil_div(outputs, tile.outputs) * split
    if programs <= 2 * gpu.processors:
        tile = _TWO_TO_A_PROCESSOR.get(tile, tile)
    elif programs <= 3 * gpu.processors:
        tile = _THREE_TO_A_PROCESSOR.get(tile, tile)
    return tile, split


@functools.lru_cache(maxsize=1 << 16)
def choose_for_experts(gpu: Gpu, rows: int, outputs: int, inputs: int, experts: int) -> tuple[Tile, int]:
    """As for one matrix with the outputs of all busy experts, and half as many rows again as one has on average."""
    busy = min(experts, rows)
    return choose_among(
        tiles=expert_tiles_for(gpu), gpu=gpu, rows=ceil_div(3 * rows, 2 * busy), outputs=busy * outputs, inputs=inputs
    )


def has_many_rows(rows: int, experts: int) -> bool:
    """Whether the Gluon kernel is the faster for stacked experts."""
    return rows > _FEW_ROWS_EACH * experts


def rows_covering_choices(
    choice: Callable[[int, int], object], max_rows: int, outputs: int, copies: int = 1
) -> list[int]:
    """A row count for each `choice(rows, padded outputs)` that a matrix can meet. Experts get `copies` of each row."""
    padded_outputs = ceil_div(outputs, OUTPUT_PADDING) * OUTPUT_PADDING
    counts = dict[object, int]()
    # Past the first few, a choice lasts at least 8 rows.
    for rows in (*range(1, min(max_rows, 15)), *range(7, max_rows + 8, 8)):
        chosen = choice(rows, padded_outputs)
        if (
            chosen not in counts or rows * copies * outputs <= _LARGEST_TEST
        ):  # races show under load, so take the most rows
            counts[chosen] = rows
    return sorted({1, *counts.values()})
