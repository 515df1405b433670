"""The FP8 kernels' tiles. Hopper's were tuned on an H100."""

import functools

from smidgen_kernels.gpu import Gpu, ceil_div
from smidgen_kernels.packed_matmul.tiles import Tile, choose_among

# With each one's time for a wave of programs, relative to the others'.
HOPPER_TILES = {
    Tile(rows=16, outputs=64, depth=256, stages=5, max_split=4, resident=2): 22,
    Tile(rows=32, outputs=64, depth=256, stages=5, max_split=4, resident=2): 23,
    Tile(rows=64, outputs=64, depth=256, stages=5, max_split=4, resident=1): 25,
    Tile(rows=128, outputs=64, depth=256, stages=4, max_split=1, resident=1): 29,
    Tile(rows=128, outputs=128, depth=128, stages=6, max_split=1, resident=1, warps=8): 43,
    Tile(rows=256, outputs=128, depth=128, stages=4, max_split=1, resident=1, warps=8): 80,
}
# These fit the 99 KB of shared memory that an L4 gives to a block.
PORTABLE_TILES = (
    Tile(rows=16, outputs=64, depth=128, stages=4, max_split=6, resident=3),
    Tile(rows=64, outputs=64, depth=128, stages=3, max_split=4, resident=2),
    Tile(rows=128, outputs=128, depth=128, stages=3, max_split=1, resident=1, warps=8),
)
FEW_ROWS = 64  # up to here, a matmul only waits for its weights


def tiles_for(gpu: Gpu, by_block: bool) -> tuple[Tile, ...]:
    """Summing by block takes a second accumulator, for which the tallest tile has no registers."""
    if not gpu.is_hopper:
        return PORTABLE_TILES
    if not by_block:
        return tuple(HOPPER_TILES)
    *tiles, _tallest = HOPPER_TILES
    tiles = [tile._replace(depth=128, stages=min(8, tile.stages * tile.depth // 128)) for tile in tiles]
    # A program waits for each block's sum, so it takes more of them to keep a processor busy.
    return tuple(tile._replace(stages=4, resident=4) if tile.rows in (32, 64) else tile for tile in tiles)


def _in_short_tiles(tiles: tuple[Tile, ...], gpu: Gpu, rows: int, outputs: int, inputs: int) -> tuple[Tile, int] | None:
    """For sums by block, whose steps take a third of a microsecond each, however little they read."""
    tile = tiles[0] if rows <= tiles[0].rows else tiles[1]
    programs = ceil_div(rows, tile.rows) * ceil_div(outputs, tile.outputs)
    room = gpu.processors * tile.resident
    is_narrow = 2 * outputs <= gpu.processors * tile.outputs
    is_deep = inputs > 2048
    split = max(1, min(tile.max_split, room // programs, inputs // 1024))
    if rows <= FEW_ROWS:
        return (tile, split if is_narrow and is_deep else 1) if programs <= room else None
    return (tile, split) if is_narrow and programs <= gpu.processors * (1 + is_deep) else None


@functools.lru_cache(maxsize=1 << 16)
def choose(gpu: Gpu, rows: int, outputs: int, inputs: int, by_block: bool) -> tuple[Tile, int]:
    def programs(tile: Tile) -> int:
        return ceil_div(rows, tile.rows) * ceil_div(outputs, tile.outputs)

    tiles = tiles_for(gpu, by_block)
    if not gpu.is_hopper:
        return choose_among(tiles, gpu, rows=rows, outputs=outputs, inputs=inputs)
    if by_block and (choice := _in_short_tiles(tiles, gpu, rows, outputs, inputs)):
        return choice
    if rows <= FEW_ROWS:
        tile = next(tile for tile in tiles if rows <= tile.rows)
        worthwhile = inputs // max(4096, 128 * tile.rows)
        return tile, max(1, min(tile.max_split, gpu.processors // programs(tile), worthwhile))
    shortest = 128 if by_block else FEW_ROWS
    times = {tile: time for tile, time in zip(tiles, HOPPER_TILES.values(), strict=False) if tile.rows >= shortest}
    return min(times, key=lambda tile: ceil_div(programs(tile), gpu.processors) * times[tile]), 1


@functools.lru_cache(maxsize=1 << 16)
def halves_for(gpu: Gpu, rows: int, outputs: int, is_gated: bool) -> int | None:
    """The blocks of outputs in a tile of the Gluon kernel for block scales. None: the Triton kernel is the faster."""
    blocks = ceil_div(rows, 128) * (outputs // 128)
    if rows <= FEW_ROWS or blocks <= gpu.processors // 2:
        return None
    if is_gated or outputs % 256:
        return 2 if is_gated else 1
    return 1 if ceil_div(blocks, gpu.processors) < 1.7 * ceil_div(blocks, 2 * gpu.processors) else 2
