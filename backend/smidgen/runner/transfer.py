"""Copies between host and device that never make the host wait for the device."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

Ints = Sequence[int] | np.ndarray


def staged(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """The array in memory that the device can copy from later. torch keeps that memory until it has."""
    return torch.from_numpy(array).pin_memory() if device.type == "cuda" else torch.from_numpy(array)


def upload(device: torch.device, *columns: Ints) -> list[torch.Tensor]:
    """An int32 tensor for each column, in one copy. Each starts on 16 bytes, or Triton would compile a variant."""
    starts = list(accumulate((-(-len(column) // 4) * 4 for column in columns), initial=0))
    flat = np.empty(starts[-1], np.int32)
    for start, column in zip(starts, columns, strict=False):
        flat[start : start + len(column)] = column
    uploaded = staged(flat, device).to(device, non_blocking=True)
    return [uploaded[start : start + len(column)] for start, column in zip(starts, columns, strict=False)]


def float_bits(values: Sequence[float] | np.ndarray) -> np.ndarray:
    """Floats for `upload`; view the tensor as float32 afterwards."""
    return np.ascontiguousarray(values, np.float32).view(np.int32)


class Download:
    """Tensors on their way to the host."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self._tensors = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
        self._arrived = torch.cuda.Event() if any(tensor.is_cuda for tensor in tensors.values()) else None
        if self._arrived:
            self._arrived.record()

    def wait(self) -> dict[str, list]:
        if self._arrived:
            self._arrived.synchronize()
        return {name: tensor.tolist() for name, tensor in self._tensors.items()}
