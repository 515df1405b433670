"""Which kernels would run on a card that need not be here, and the room that their layouts take.

Nothing here imports a GPU kernel, because a machine that plans for a GPU may have no Triton. The tests hold the
sizes to those of the real packers.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from smidgen.kernel_names import names_for
from smidgen.ops import experts, layer
from smidgen.ops.fp8 import FP8_MATMUL, fp8_matrix, rounds_inputs
from smidgen.ops.fp8_over_4_bits import FP8_OVER_4_BITS, has_4_bits
from smidgen.ops.linear import Linear, matrix_of, operation_for
from smidgen.ops.lora import LORA
from smidgen.ops.sampling import SAMPLE
from smidgen.ops.selection import REFERENCE, Operation
from smidgen.ops.target import Target
from smidgen.weights import DenseWeight, FloatWeight, Weight
from smidgen_kernels.activation.reference import Activation

_PADDING = 128  # of a GPU matrix's outputs and inputs


class AbsentTarget(Target):
    """`posing_as` needs only what the choice of kernels asks of a Gpu: `capability` and `is_hopper`."""

    @property
    def gpu(self) -> Any:
        return self.posing_as


class Matrix(NamedTuple):
    nbytes: int
    outputs: int  # that the kernel writes, so half the rows if it applies a gate
    applies_gate: bool = False
    rounds_inputs: bool = False
    is_expanded: bool = False  # whole, to float32, in every step


def _padded(length: int, unit: int = _PADDING) -> int:
    return -(-length // unit) * unit


def _padded_rows(outputs: int, is_gated: bool) -> int:
    return _padded(2 * _padded(outputs // 2, 8) if is_gated else outputs)


class Foresight:
    """What Ops would choose if every self-test passed. A weight is given by a few of its `rows`."""

    def __init__(self, target: AbsentTarget, disabled: Collection[str]) -> None:
        self.target, self._disabled = target, disabled
        self.chosen: dict[str, set[str]] = {}
        for operation in (layer.NORM, layer.ROPE, layer.ATTENTION, layer.ACTIVATION, SAMPLE):
            self._choose(operation)
        self.fit_cuda_graphs = target.device.type == "cuda" and bool(self._fast(layer.ATTENTION))
        if target.has_adapters and self._choose(LORA) == REFERENCE:
            self.fit_cuda_graphs = False

    def gather(self) -> None:
        self._choose(layer.GATHER)

    def routing(self) -> bool:
        """Whether there is a kernel for stacked experts too."""
        for operation in (experts.ROUTE, experts.DISPATCH, experts.COMBINE):
            self._choose(operation)
        return bool(self._fast(experts.EXPERT_MATMUL))

    def expert_linear(self, rows: Weight, outputs: int, activation: Activation | None) -> Matrix:
        """For one expert of the stack."""
        self._choose(experts.EXPERT_MATMUL)
        return self._on_gpu(rows, outputs, activation, as_fp8=False)

    def linear(
        self, rows: Weight, outputs: int, activation: Activation | None = None, is_traded: bool = False
    ) -> Matrix:
        exact = self._as_stored(rows, outputs, activation)
        if not (is_traded and self.target.fp8_activations and has_4_bits(rows)):
            return exact
        inputs = rows.shape[1]
        if self.target.device.type == "cpu":  # the reference keeps the widened matrix
            row_bytes = inputs + 4 * _padded(inputs) // _PADDING + 4
            self._choose(FP8_OVER_4_BITS)
            return exact._replace(nbytes=exact.nbytes + outputs * row_bytes)
        if exact.is_expanded or not self._fast(FP8_OVER_4_BITS):
            return exact
        self._choose(FP8_OVER_4_BITS)
        return exact._replace(nbytes=exact.nbytes + 4 * _padded_rows(outputs, exact.applies_gate), rounds_inputs=True)

    def _as_stored(self, rows: Weight, outputs: int, activation: Activation | None) -> Matrix:
        if isinstance(rows, FloatWeight) and rounds_inputs(self.target, rows) and self._fast(FP8_MATMUL):
            self._choose(FP8_MATMUL)
            return self._on_gpu(rows, outputs, activation, as_fp8=True)
        kernel, (count, inputs) = self._choose(operation_for(rows)), rows.shape
        if isinstance(rows, DenseWeight):
            dtype = self.target.dtype if kernel == REFERENCE else rows.values.dtype
            return Matrix(outputs * inputs * dtype.itemsize, outputs)
        matrix = matrix_of(rows)
        if kernel == REFERENCE:
            return Matrix(matrix.nbytes // count * outputs, outputs, is_expanded=True)
        if self.target.device.type == "cuda":
            return self._on_gpu(rows, outputs, activation, as_fp8=False)
        codes = _padded(inputs, matrix.group_size) * matrix.bits // 8
        beside_codes = (matrix.nbytes - matrix.codes.nbytes) // count
        return Matrix(outputs * (codes + beside_codes) + 4 * len(matrix.table or ()), outputs)

    def _on_gpu(self, rows: Weight, outputs: int, activation: Activation | None, as_fp8: bool) -> Matrix:
        gate, inputs = Linear(rows, activation).fused[0], _padded(rows.shape[1])
        if isinstance(rows, DenseWeight):
            row_bytes = 2 * inputs
        elif as_fp8 and isinstance(rows, FloatWeight):
            row_bytes = inputs + 4 * (rows.scales.shape[1] if fp8_matrix(rows).blocked else 1)
        else:
            size = matrix_of(rows).group_size
            span = min(64, 2 * size) if isinstance(rows, FloatWeight) and size < 128 else size
            row_bytes = inputs * rows.bits // 8 + 4 * inputs // span
        nbytes = row_bytes * _padded_rows(outputs, bool(gate))
        return Matrix(nbytes, outputs // 2 if gate else outputs, bool(gate), as_fp8)

    def _fast(self, operation: Operation[Any]) -> str | None:
        target = self.target
        for kernel in operation.kernels:
            is_allowed = names_for(kernel.name, operation.name).isdisjoint(self._disabled)
            if is_allowed and kernel.is_for(target) and not (kernel.unfit_device(target) or kernel.why_not(target)):
                return kernel.name
        return None

    def _choose(self, operation: Operation[Any]) -> str:
        kernel = self._fast(operation) or REFERENCE
        self.chosen.setdefault(operation.name, set()).add(kernel)
        return kernel
