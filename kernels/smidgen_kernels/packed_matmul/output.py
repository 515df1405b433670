"""What the GPU kernels share on the way out: the order of tiles, the activation, and the widths of x and y."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from smidgen_kernels.gpu import ceil_div
from smidgen_kernels.packed_matmul.packing import PackedMatrix


@triton.jit
def place_tile(
    tile: tl.tensor, row_tiles: tl.tensor, output_tiles: tl.tensor, BAND: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Its row tile and output tile. A band of row tiles meets all outputs before the next, so its x stays in L2."""
    first, within = tile // (BAND * output_tiles) * BAND, tile % (BAND * output_tiles)
    band = tl.minimum(row_tiles - first, BAND)
    return first + within % band, within // band


@triton.jit
def silu_gate(product: tl.tensor) -> tl.tensor:
    """For [outputs, rows] of a matrix that was packed as gated."""
    gate, up = tl.split(tl.permute(tl.reshape(product, (product.shape[0] // 16, 2, 8, product.shape[1])), (0, 2, 3, 1)))
    return tl.reshape(gate * (1 / (1 + tl.exp(-gate))) * up, (product.shape[0] // 2, product.shape[1]))


def with_aligned_rows(
    x: torch.Tensor, matrix: PackedMatrix, launch: Callable[[torch.Tensor, torch.Tensor], None]
) -> torch.Tensor:
    """Calls launch(x, y) with widths that are multiples of 16: accesses are wide, and odd shapes need no variant."""
    y = x.new_empty(len(x), ceil_div(matrix.outputs, 16) * 16)
    launch(F.pad(x, (0, -x.shape[1] % 16)) if x.shape[1] % 16 else x, y)
    return y if y.shape[1] == matrix.outputs else y[:, : matrix.outputs].contiguous()
