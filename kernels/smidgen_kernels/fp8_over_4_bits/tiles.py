"""How many rows the Gluon kernel takes in a tile of 128 outputs. It was tuned on an H100."""

import functools

from smidgen_kernels.gpu import Gpu, ceil_div

TILE_TIMES = {128: 55, 256: 85}  # by a tile's rows: the time of a wave of them, relative to the other's


@functools.lru_cache(maxsize=1 << 16)
def tile_rows(gpu: Gpu, rows: int, padded_outputs: int) -> int:
    def time(height: int) -> int:
        return ceil_div(ceil_div(rows, height) * (padded_outputs // 128), gpu.processors) * TILE_TIMES[height]

    return min(TILE_TIMES, key=time)
