"""The CPU kernel. Each weight row is expanded into the processor's cache and never reaches memory."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numba
import numpy as np
import torch

from smidgen_kernels.cpu import FEW_ROWS, dot, matmul_by_blocks, parallel, parallel_for, serial, stored, widen
from smidgen_kernels.packed_matmul.reference import QuantizedMatrix

OUTPUTS_PER_TASK = 16  # they share one buffer


class Arrays(NamedTuple):
    """Of the last three, an integer matrix has `zeros` and a float one the others. The rest are empty."""

    codes: np.ndarray  # uint8 [outputs, groups, bytes]; at 4 bits, a byte holds inputs half a group apart
    scales: np.ndarray  # [outputs, groups], for `widen`
    zeros: np.ndarray  # uint8 [outputs, groups]
    table: np.ndarray  # float32 [16 or 256]
    output_scales: np.ndarray  # float32 [outputs]


@dataclass(frozen=True)
class PackedMatrix:
    arrays: Arrays
    group_size: int

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)


def pack(matrix: QuantizedMatrix) -> PackedMatrix:
    codes = matrix.grouped_codes()
    if matrix.bits == 4:
        low, high = codes.chunk(2, -1)
        codes = low | high << 4
    zeros = codes.new_empty(0, 0) if matrix.zeros is None else matrix.zeros
    output_scales = torch.empty(0) if matrix.output_scales is None else matrix.output_scales
    tensors = (codes, matrix.scales, zeros, torch.tensor(matrix.table or ()), output_scales)
    return PackedMatrix(Arrays(*map(stored, tensors)), matrix.group_size)


@serial
def _expand_row(
    codes: Any, scales: Any, zeros: Any, table: Any, output_scales: Any, output: int, rows: Any, row: int
) -> None:
    """Whole arrays and indices are passed, because slicing costs more than a group's arithmetic."""
    width = np.uint64(codes.shape[2])
    for group in range(codes.shape[1]):
        scale = widen(scales[output, group])
        if len(table) == 256:
            scale *= output_scales[output]
            for index in range(width):
                rows[row, group, index] = widen(codes[output, group, index]) * scale
        elif len(table):
            scale *= output_scales[output]
            for index in range(width):
                code = codes[output, group, index]
                rows[row, group, index] = table[code & 15] * scale
                rows[row, group, index + width] = table[code >> 4] * scale
        elif width == rows.shape[2]:
            zero = np.float32(zeros[output, group])
            for index in range(width):
                rows[row, group, index] = (np.float32(codes[output, group, index]) - zero) * scale
        else:
            zero = np.float32(zeros[output, group])
            for index in range(width):
                code = codes[output, group, index]
                rows[row, group, index] = (np.float32(np.uint8(code & 15)) - zero) * scale
                rows[row, group, index + width] = (np.float32(np.uint8(code >> 4)) - zero) * scale


@parallel
def _expand(codes: Any, scales: Any, zeros: Any, table: Any, output_scales: Any, first: int, rows: Any) -> None:
    for row in numba.prange(len(rows)):
        _expand_row(codes, scales, zeros, table, output_scales, first + np.int64(row), rows, np.int64(row))


@parallel
def _multiply(x: Any, codes: Any, scales: Any, zeros: Any, table: Any, output_scales: Any, size: int, y: Any) -> None:
    for task in numba.prange(-(-len(codes) // OUTPUTS_PER_TASK)):
        rows = np.empty((1, codes.shape[1], size), np.float32)
        flat = rows.reshape(1, -1)
        for output in range(task * OUTPUTS_PER_TASK, min((task + 1) * OUTPUTS_PER_TASK, len(codes))):
            _expand_row(codes, scales, zeros, table, output_scales, output, rows, np.int64(0))
            for token in range(len(x)):
                y[token, output] = dot(x, token, flat, 0)


@functools.cache
def _multiply_one(group_size: int, width: int) -> Callable[..., np.ndarray]:
    """For integers and one row of x: no weight is stored at all, and zero points leave the inner loop.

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
                total += (product - np.float32(zeros[output, group]) * sums[group]) * widen(scales[output, group])
            y[0, output] = total
        return y

    return multiply


def packed_matmul(x: torch.Tensor, matrix: PackedMatrix) -> torch.Tensor:
    arrays, (outputs, groups, width) = matrix.arrays, matrix.arrays.codes.shape
    if len(x) == 1 and len(arrays.zeros):
        return torch.from_numpy(_multiply_one(matrix.group_size, width)(x.numpy(), *arrays[:3]))
    if len(x) <= FEW_ROWS:
        y = np.empty((len(x), outputs), np.float32)
        _multiply(x.contiguous().numpy(), *arrays, matrix.group_size, y)
        return torch.from_numpy(y)

    def expanded(block: slice) -> torch.Tensor:
        rows = np.empty((len(arrays.codes[block]), groups, matrix.group_size), np.float32)
        _expand(*arrays, block.start, rows)
        return torch.from_numpy(rows).flatten(1)[:, : x.shape[1]]

    return matmul_by_blocks(x, outputs, expanded)
