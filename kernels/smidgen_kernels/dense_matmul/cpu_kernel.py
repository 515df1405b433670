"""float32 activations times weights in their stored type, which are widened as they are read."""

from typing import Any

import numba
import numpy as np
import torch

from smidgen_kernels.cpu import FEW_ROWS, dot, matmul_by_blocks, parallel, stored


@parallel
def _multiply(x: Any, matrix: Any, y: Any) -> None:
    for output in numba.prange(len(matrix)):
        for token in range(len(x)):
            y[token, output] = dot(x, token, matrix, output)


def dense_matmul(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    if len(x) > FEW_ROWS:
        return matmul_by_blocks(x, len(matrix), lambda block: matrix[block].float())
    y = np.empty((len(x), len(matrix)), np.float32)
    _multiply(x.contiguous().numpy(), stored(matrix), y)
    return torch.from_numpy(y)
