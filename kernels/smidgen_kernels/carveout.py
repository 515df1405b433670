"""How a kernel asks a processor to divide its memory between shared memory and the L1 cache.

Left to the driver, each kernel gets a division of its own. Chained kernels overlap better if they ask for the same.
"""

import ctypes
from typing import Any

_USUAL_PERCENT = 43  # with much more, too little of the L1 cache is left for loads that are under way
_USUAL_BYTES = 100 << 10  # what that gives on Hopper
_PREFERRED_CARVEOUT = 9  # a CUfunction_attribute

_shared_bytes: dict[int, int] = {}  # of each function that has asked, for this worker's model or its draft model


def use_common_carveout(kernel: Any) -> None:
    """For what a launch returned, which has no function if nothing ran. It holds from the next launch on.

    Once a kernel needs more than is usual, all that ask get the most. Or it could start only on an idle processor.
    """
    if kernel is None or not kernel.function or kernel.function in _shared_bytes:
        return
    _shared_bytes[kernel.function] = kernel.metadata.shared
    percent = _USUAL_PERCENT if max(_shared_bytes.values()) <= _USUAL_BYTES else 100
    driver = ctypes.CDLL("libcuda.so.1")
    for function in list(_shared_bytes):
        driver.cuFuncSetAttribute(ctypes.c_void_p(function), _PREFERRED_CARVEOUT, percent)  # a hint, so it may fail
