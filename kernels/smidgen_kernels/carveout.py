"""A processor divides its memory between shared memory and the L1 cache anew only while it is idle.

So a kernel with little shared memory would keep attention, which needs much, from starting beside it.
"""

import ctypes
import functools
from typing import Any

PERCENT = -1
_PREFERRED_SHARED_MEMORY_CARVEOUT = 9  # a CUfunction_attribute


@functools.cache
def _set_carveout(function: int) -> None:
    """It is only a hint, so the driver's answer is not checked."""
    ctypes.CDLL("libcuda.so.1").cuFuncSetAttribute(
        ctypes.c_void_p(function), _PREFERRED_SHARED_MEMORY_CARVEOUT, PERCENT
    )


def keep_shared_memory(kernel: Any) -> None:
    """For what a launch returned, which is None if nothing ran. It holds from the next launch on."""
    if kernel is not None:
        _set_carveout(kernel.function)
