"""The CPU kernel. Each weight row is expanded into the processor's cache and never reaches memory."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import torch

from smidgen_kernels.cpu import FEW_ROWS, dot, inlined, matmul_by_blocks, parallel, parallel_for
from smidgen_kernels.packed_matmul.reference import QuantizedMatrix

OUTPUTS_PER_TASK = 16  # they share one buffer


@dataclass(frozen=True)
class PackedMatrix:
    codes: np.ndarray  # uint8 [outputs, groups, bytes]; at 4 bits, a byte holds inputs half a group apart
    scales: np.ndarray  # float32 [outputs, groups]
    zeros: np.ndarray  # uint8 [outputs, groups]
    group_size: int

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes + self.zeros.nbytes


def pack(matrix: QuantizedMatrix) -> PackedMatrix:
    codes = matrix.grouped_codes()
    if matrix.bits == 4:
        low, high = codes.chunk(2, -1)
        codes = low | high << 4
    codes, scales, zeros = codes.contiguous(), matrix.scales.float().contiguous(), matrix.zeros.contiguous()
    return PackedMatrix(codes.numpy(), scales.numpy(), zeros.numpy(), matrix.group_size)


@inlined
def _expand_row(codes: Any, scales: Any, zeros: Any, output: int, rows: Any, row: int) -> None:
    """Whole arrays and indices are passed, because slicing costs more than a group's arithmetic."""
    width = np.uint64(codes.shape[2])
    for group in range(codes.shape[1]):
        scale, zero = scales[output, group], np.float32(zeros[output, group])
        if width == rows.shape[2]:
            for index in range(width):
                rows[row, group, index] = (np.float32(codes[output, group, index]) - zero) * scale
        else:
            for index in range(width):
                code = codes[output, group, index]
                rows[row, group, index] = (np.float32(np.uint8(code & 15)) - zero) * scale
                rows[row, group, index + width] = (np.float32(np.uint8(code >> 4)) - zero) * scale


@parallel
def _expand(codes: Any, scales: Any, zeros: Any, rows: Any) -> None:
    for output in numba.prange(len(codes)):
        _expand_row(codes, scales, zeros, output, rows, output)


@parallel
def _multiply(x: Any, codes: Any, scales: Any, zeros: Any, group_size: int, y: Any) -> None:
    for task in numba.prange(-(-len(codes) // OUTPUTS_PER_TASK)):
        rows = np.empty((1, codes.shape[1], group_size), np.float32)
        flat = rows.reshape(1, -1)
        for output in range(task * OUTPUTS_PER_TASK, min((task + 1) * OUTPUTS_PER_TASK, len(codes))):
            _expand_row(codes, scales, zeros, output, rows, 0)
            for token in range(len(x)):
                y[token, output] = dot(x, token, flat, 0)


@functools.cache
def _multiply_one(group_size: int, width: int) -> Callable[..., np.ndarray]:
    """For one row of x: no weight is stored at all, and zero points leave the inner loop.

    It is compiled for a group's size and its width in bytes, because loops of a known length are a quarter faster.
    """

    @parallel_for(group_size, width)
    def multiply(x: Any, codes: Any, scales: Any, zeros: Any) -> Any:
        outputs, groups, _ = codes.shape
        grouped, sums = np.empty((groups, group_size), np.float32), np.empty(groups, np.float32)
        for group in range(groups):
            sums[group] = 0
            for index in range(group_size):
                column = group * group_size + index
                grouped[group, index] = x[0, column] if column < x.shape[1] else 0
                sums[group] += grouped[group, index]
        y = np.empty((1, outputs), np.float32)
        for output in numba.prange(outputs):
            total = np.float32(0)
            for group in range(groups):
                product = np.float32(0)
                if width == group_size:
                    for index in range(width):
                        product += np.float32(codes[output, group, index]) * grouped[group, index]
                else:
                    for index in range(width):
                        code = codes[output, group, index]
                        product += np.float32(np.uint8(code & 15)) * grouped[group, index]
                        product += np.float32(np.uint8(code >> 4)) * grouped[group, index + width]
                total += (product - np.float32(zeros[output, group]) * sums[group]) * scales[output, group]
            y[0, output] = total
        return y

    return multiply


def packed_matmul(x: torch.Tensor, matrix: PackedMatrix) -> torch.Tensor:
    if len(x) == 1:
        multiply = _multiply_one(matrix.group_size, matrix.codes.shape[2])
        return torch.from_numpy(multiply(x.numpy(), matrix.codes, matrix.scales, matrix.zeros))
    if len(x) <= FEW_ROWS:
        y = np.empty((len(x), len(matrix.codes)), np.float32)
        _multiply(x.contiguous().numpy(), matrix.codes, matrix.scales, matrix.zeros, matrix.group_size, y)
        return torch.from_numpy(y)

    def expanded(block: slice) -> torch.Tensor:
        rows = np.empty((*matrix.scales[block].shape, matrix.group_size), np.float32)
        _expand(matrix.codes[block], matrix.scales[block], matrix.zeros[block], rows)
        return torch.from_numpy(rows).flatten(1)[:, : x.shape[1]]

    return matmul_by_blocks(x, len(matrix.codes), expanded)
