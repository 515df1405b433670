"""The tiles of the FP8 experts' Triton kernel, tuned on an H100."""

import functools

from smidgen_kernels.gpu import Gpu, ceil_div
from smidgen_kernels.packed_matmul.tiles import Tile, choose_among

TILES = (
    Tile(rows=8, outputs=64, depth=128, stages=4, max_split=4, resident=3),
    Tile(rows=64, outputs=128, depth=128, stages=3, max_split=1, resident=2),  # only where Gluon is turned off
)


@functools.lru_cache(maxsize=1 << 16)
def choose(gpu: Gpu, rows: int, outputs: int, inputs: int, experts: int) -> tuple[Tile, int]:
    busy = min(experts, rows)
    return choose_among(tiles=TILES, gpu=gpu, rows=ceil_div(rows, busy), outputs=busy * outputs, inputs=inputs)
