"""What the CPU kernels share. They compute in float32, and numba compiles them for the processor at hand."""

from collections.abc import Callable
from typing import Any

import numba
import torch


def _compiler(**options: Any) -> Callable[[Any], Any]:
    # Reordered sums are what lets loops vectorize. NaN and infinity keep their meaning.
    options |= {"fastmath": {"reassoc", "contract", "nsz"}, "nogil": True, "error_model": "numpy"}

    def decorate(function: Any) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # no folder is writable, as in many containers: compile at every start
            return numba.njit(**options)(function)

    return decorate


serial, inlined, parallel = _compiler(), _compiler(inline="always"), _compiler(parallel=True)

# Up to this many rows of x, a weight row is expanded and used at once. Beyond, BLAS on expanded blocks is faster.
FEW_ROWS = 24
_BLOCK_WEIGHTS = 1 << 20


def parallel_for(*constants: int) -> Callable[[Any], Any]:
    """`parallel`, for a closure over these constants. Each gets its own cache files, so processes cannot mix them."""

    def compile_named(function: Any) -> Any:
        function.__qualname__ += "".join(f"_{constant}" for constant in constants)
        return parallel(function)

    return compile_named


def share_threads_with_torch() -> None:
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)  # starting numba's OpenMP pool can reset the count


@inlined
def dot(a: Any, a_row: int, b: Any, b_row: int) -> Any:
    total = numba.float32(0)
    for index in range(a.shape[1]):
        total += a[a_row, index] * b[b_row, index]
    return total


def matmul_by_blocks(x: torch.Tensor, outputs: int, expanded: Callable[[slice], torch.Tensor]) -> torch.Tensor:
    """x times a matrix that is never whole in float32: `expanded` gives a block of its rows."""
    y, step = x.new_empty(len(x), outputs), max(64, _BLOCK_WEIGHTS // x.shape[1])
    for start in range(0, outputs, step):
        block = slice(start, start + step)
        torch.mm(x, expanded(block).T, out=y[:, block])
    return y
