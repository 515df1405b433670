"""float32 activations times float32 or bfloat16 weights. bfloat16 widens exactly, so it is read at half the cost."""

from typing import Any

import numba
import numpy as np
import torch

from smidgen_kernels.cpu import FEW_ROWS, dot, matmul_by_blocks, parallel


@parallel
def _multiply_float32(x: Any, matrix: Any, y: Any) -> None:
    for output in numba.prange(len(matrix)):
        for token in range(len(x)):
            y[token, output] = dot(x, token, matrix, output)


@parallel
def _multiply_bfloat16(x: Any, matrix: Any, y: Any) -> None:
    for output in numba.prange(len(matrix)):
        for token in range(len(x)):
            total = np.float32(0)
            for index in range(x.shape[1]):
                total += np.int32(matrix[output, index] << 16).view(np.float32) * x[token, index]
            y[token, output] = total


def dense_matmul(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    if len(x) > FEW_ROWS:
        return matmul_by_blocks(x, len(matrix), lambda block: matrix[block].float())
    y = np.empty((len(x), len(matrix)), np.float32)
    if matrix.dtype == torch.bfloat16:
        _multiply_bfloat16(x.contiguous().numpy(), matrix.view(torch.int16).numpy(), y)
    else:
        _multiply_float32(x.contiguous().numpy(), matrix.numpy(), y)
    return torch.from_numpy(y)
