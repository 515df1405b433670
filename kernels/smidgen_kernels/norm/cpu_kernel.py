from typing import Any

import numpy as np
import torch

from smidgen_kernels.cpu import dot, serial


@serial
def _add_rms_norm(x: Any, residual: Any, weight: Any, eps: float) -> tuple[Any, Any]:
    total, normed = x + residual, np.empty_like(x)
    for row in range(len(x)):
        scale = np.float32(1 / np.sqrt(dot(total, row, total, row) / len(weight) + eps))
        for column in range(len(weight)):
            normed[row, column] = total[row, column] * scale * weight[column]
    return normed, total


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float, order: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    normed, total = _add_rms_norm(x.numpy(), residual.numpy(), weight.numpy(), eps)
    return torch.from_numpy(normed if order is None else normed.take(order.numpy(), 1)), torch.from_numpy(total)
