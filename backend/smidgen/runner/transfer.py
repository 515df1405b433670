"""Copies between host and device that never make the host wait for the device."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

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
    """Groups of tensors on their way to the host. None is a group with no tensor."""

    def __init__(self, *groups: Sequence[torch.Tensor] | None) -> None:
        self._groups = [[tensor.to("cpu", non_blocking=True) for tensor in group or ()] for group in groups]
        self._arrived = None
        if any(group[0].is_cuda for group in groups if group):
            self._arrived = torch.cuda.Event()
            self._arrived.record()

    def tensors(self) -> list[list[torch.Tensor]]:
        if self._arrived:
            self._arrived.synchronize()
        return self._groups

    def wait(self) -> list[list[list[Any]]]:
        return [[tensor.tolist() for tensor in group] for group in self.tensors()]
