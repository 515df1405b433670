"""A kernel with a real illegal access."""

import torch
import triton
import triton.language as tl


@triton.jit
def _store(pointer, offset):
    tl.store(pointer + offset, 1.0)


def write_far_away():
    _store[(1,)](torch.zeros(1, device="cuda"), 2**42)
