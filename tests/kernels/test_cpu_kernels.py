import numba
import numpy as np
import pytest
import torch

from smidgen_kernels.cpu import stored, widen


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
