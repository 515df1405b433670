"""For a row or two, where torch's calls cost more than the arithmetic. Its vectorized exp wins beyond that."""

from typing import Any

import numpy as np
import torch

from smidgen_kernels.activation import reference
from smidgen_kernels.cpu import serial

FEW_VALUES = 8192


@serial
def _silu_gate(gate_up: Any) -> Any:
    width = gate_up.shape[1] // 2
    y = np.empty((len(gate_up), width), np.float32)
    for row in range(len(y)):
        for column in range(width):
            gate = gate_up[row, column]
            y[row, column] = gate / (np.float32(1) + np.exp(-gate)) * gate_up[row, width + column]
    return y


def activate(gate_up: torch.Tensor, activation: reference.Activation) -> torch.Tensor:
    if gate_up.numel() > FEW_VALUES or activation != ("silu", True):
        return reference.activate(gate_up, activation)
    return torch.from_numpy(_silu_gate(gate_up.numpy()))
