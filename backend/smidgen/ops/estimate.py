"""Which kernels would run on a card that need not be here, and the room that their layouts take.

The real selector chooses and the real packers lay out a few rows, so no size is written down twice. No GPU kernel is
imported, because a machine that plans for a GPU may have no Triton.
"""

from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple, NoReturn

import torch

from smidgen.ops.linear import Matmul
from smidgen.ops.selection import Operation, Problem, Run
from smidgen.ops.selector import Rules, Selector
from smidgen.ops.target import Target
from smidgen.weights import Weight
from smidgen_kernels.packed_matmul.packing import OUTPUT_PADDING
from smidgen_kernels.packed_matmul.reference import QuantizedMatrix

_TILE = 2 * OUTPUT_PADDING  # FP8 experts pad each half of their outputs


def _absent(*arguments: Any) -> NoReturn:
    raise NotImplementedError("an estimate runs no kernel")


class AssumingSelector(Selector):
    """Chooses as if every self-test passed."""

    def __init__(self, target: Target, disabled: Collection[str]) -> None:
        super().__init__(target, Rules(disabled=disabled, is_rehearsal=True))

    def fast(self, operation: Operation[Problem], problem: Problem, kind: Hashable = None) -> Run | None:
        kernel = next((kernel for kernel in operation.kernels if self._applies(kernel, operation)), None)
        if kernel is None:
            return None
        self.chosen.setdefault(operation.name, set()).add(kernel.name)
        return Matmul(_absent, kernel.lay_out(self.target, problem), None) if kernel.lay_out else _absent


class MatrixEstimate(NamedTuple):
    nbytes: int
    gate: str | None  # that the kernel applies itself
    is_expanded: bool  # whole, in every step, as the reference does


def estimate_matrix(bind: Callable[[Weight], Matmul], row: Weight, outputs: int) -> MatrixEstimate:
    """Of a weight with that many rows like `row`. Each further tile of rows takes as much room as the one before."""
    few = (outputs - 1) % _TILE + 1
    matmul = bind(row.take_out(torch.zeros(few, dtype=torch.int64)))
    nbytes = matmul.nbytes
    if outputs > few:
        taller = bind(row.take_out(torch.zeros(few + _TILE, dtype=torch.int64)))
        nbytes += (outputs - few) // _TILE * (taller.nbytes - matmul.nbytes)
    return MatrixEstimate(nbytes, matmul.gate, is_expanded=isinstance(matmul.matrix, QuantizedMatrix))
