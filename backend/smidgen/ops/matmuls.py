"""The operations that have a weight matrix, each bound to a kernel."""

from collections.abc import Callable
from typing import Any, cast

from smidgen.ops.linear import DENSE_MATMUL, FLOAT_MATMUL, INT_MATMUL, Linear, Matmul
from smidgen.ops.selection import Operation, Run, Selector
from smidgen.weights import DenseWeight, IntWeight, Weight
from smidgen_kernels.activation.reference import Activation


class Matmuls:
    def __init__(self, selector: Selector, activation: Callable[[Activation, int], Run]) -> None:
        self._selector, self._activation = selector, activation
        self.fit_cuda_graphs = True

    def linear(self, weight: Weight, activation: Activation | None = None) -> Matmul:
        """x times the weight, and then the activation."""
        outputs = weight.shape[0]
        activate = activation and self._activation(activation, outputs // (1 + activation.gated))
        operation: Operation[Any] = (
            DENSE_MATMUL
            if isinstance(weight, DenseWeight)
            else INT_MATMUL
            if isinstance(weight, IntWeight)
            else FLOAT_MATMUL
        )
        return cast(
            Matmul, self._selector.choose(operation, Linear(weight, activation, activate), _kind(weight, activation))
        )


def _kind(weight: Weight, activation: Activation | None) -> str:
    kind = f"{list(weight.shape)}{f' with {activation.function}' if activation else ''}"
    if isinstance(weight, DenseWeight):
        return f"{kind}, {weight.values.dtype}"
    return f"{kind}, {weight.bits} bits in groups of {weight.group_size}"
