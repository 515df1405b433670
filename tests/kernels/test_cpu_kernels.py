from functools import partial

import numba
import numpy as np
import pytest
import torch

from smidgen.ops import Target
from smidgen_kernels.cpu import FEW_ROWS, stored, widen
from smidgen_kernels.dense_matmul.cpu_kernel import dense_matmul
from smidgen_kernels.packed_matmul.cpu_kernel import pack, packed_matmul
from support.matmul_variants import PACKINGS, product_of, random_matrix

CPU = Target(torch.device("cpu"), torch.float32, 256)


@numba.njit
def widen_all(values):
    result = np.empty(len(values), np.float32)
    for index in range(len(values)):
        result[index] = widen(values[index])
    return result


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_every_finite_number_widens_exactly(dtype):
    values = torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype)
    finite = values.float().isfinite()
    widened = torch.from_numpy(widen_all(stored(values if dtype.itemsize == 2 else values.view(torch.uint8))))
    assert torch.equal(widened[finite], values.float()[finite])


def check_every_tile(multiply, matrix):
    for rows in (*range(1, 13), FEW_ROWS, FEW_ROWS + 1):
        x = CPU.random(rows, matrix.shape[1] + 1)[:, 1:]
        torch.testing.assert_close(multiply(x), product_of(x, matrix), atol=2e-5, rtol=2e-5)


# Outputs that end within a task, and inputs that end within a vector or a group.
SIZES = [(1, 6), (24, 256), (41, 302)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_dense_matmul_at_every_number_of_rows(dtype):
    for size in SIZES:
        matrix = random_matrix(CPU, *size, "dense").to(dtype)
        check_every_tile(partial(dense_matmul, matrix=matrix), matrix)


@pytest.mark.parametrize("packing", PACKINGS)
def test_packed_matmul_at_every_number_of_rows(packing):
    for size in SIZES:
        matrix = random_matrix(CPU, *size, packing)
        check_every_tile(partial(packed_matmul, matrix=pack(matrix)), matrix)
