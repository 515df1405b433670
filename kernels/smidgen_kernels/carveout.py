"""How a kernel asks a processor to divide its memory between shared memory and the L1 cache.

Left to the driver, each kernel gets a division of its own. Chained kernels overlap better if they ask for the same.
"""

import ctypes
import functools
from typing import Any

_PERCENT = 43  # 100 KB on Hopper. With much more, too little of the L1 cache is left for loads that are under way
_PREFERRED_CARVEOUT = 9  # a CUfunction_attribute


@functools.cache
def _set_carveout(function: int) -> None:
    """It is only a hint, so the driver's answer is not checked."""
    ctypes.CDLL("libcuda.so.1").cuFuncSetAttribute(ctypes.c_void_p(function), _PREFERRED_CARVEOUT, _PERCENT)


def use_common_carveout(kernel: Any) -> None:
    """For what a launch returned, which has no function if nothing ran. It holds from the next launch on."""
    if kernel is not None and kernel.function:
        _set_carveout(kernel.function)
