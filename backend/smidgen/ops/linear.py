"""Linear layers: a kernel for each weight type, bound to one weight."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch

from smidgen.ops.selection import Operation, Run, gluon_kernel, kernel_module, numba_kernel, triton_kernel
from smidgen.ops.target import Target
from smidgen.weights import DenseWeight, IntWeight
from smidgen_kernels.dense_matmul.reference import dense_matmul
from smidgen_kernels.int_matmul.reference import IntMatrix, int_matmul

WeightType = TypeVar("WeightType", DenseWeight, IntWeight)
CPU_TEST_ROWS = (1, 3, 33)  # one for each path of the CPU kernels


@dataclass(frozen=True)
class Linear(Generic[WeightType]):
    weight: WeightType
    silu_gate: Run | None = None  # when the outputs are gate then up: the activation, for kernels that do not fuse it


@dataclass(frozen=True)
class Matmul:
    kernel: Run
    matrix: Any  # in the kernel's own layout
    activation: Run | None

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        y = self.kernel(x, self.matrix)
        return self.activation(y) if self.activation else y


def _matrix(weight: IntWeight) -> IntMatrix:
    assert weight.group_size, "sorted_by_group() comes first"
    return IntMatrix(weight.codes, weight.scales, weight.zeros, weight.shape[1], weight.bits, weight.group_size)


def _int_reference(target: Target, linear: Linear[IntWeight]) -> Run:
    return Matmul(int_matmul, _matrix(linear.weight), linear.silu_gate)


def _int_gpu(module: str, target: Target, linear: Linear[IntWeight]) -> Run:
    packed = kernel_module("int_matmul.packing").pack(_matrix(linear.weight), target.dtype, bool(linear.silu_gate))
    return Matmul(partial(kernel_module(f"int_matmul.{module}").int_matmul, gpu=target.gpu), packed, None)


def _int_numba(target: Target, linear: Linear[IntWeight]) -> Run:
    kernel = kernel_module("int_matmul.cpu_kernel")
    return Matmul(kernel.int_matmul, kernel.pack(_matrix(linear.weight)), linear.silu_gate)


def _int_cases(target: Target, linear: Linear[IntWeight]) -> Iterator[tuple[torch.Tensor]]:
    (outputs, inputs), counts = linear.weight.shape, CPU_TEST_ROWS
    if target.device.type == "cuda":
        tiles = kernel_module("int_matmul.tiles")
        counts = tiles.rows_covering_choices(target.gpu, target.max_tokens, outputs, inputs)
    return ((target.random(rows, inputs),) for rows in counts)


def _dense_reference(target: Target, linear: Linear[DenseWeight]) -> Run:
    return Matmul(dense_matmul, linear.weight.values.to(target.dtype), linear.silu_gate)


def _dense_numba(target: Target, linear: Linear[DenseWeight]) -> Run:
    values = linear.weight.values
    matrix = values if values.dtype == torch.bfloat16 else values.float()
    return Matmul(kernel_module("dense_matmul.cpu_kernel").dense_matmul, matrix, linear.silu_gate)


def _dense_cases(target: Target, linear: Linear[DenseWeight]) -> Iterator[tuple[torch.Tensor]]:
    return ((target.random(rows, linear.weight.shape[1]),) for rows in CPU_TEST_ROWS)


INT_MATMUL = Operation(
    "int_matmul",
    _int_reference,
    (
        gluon_kernel(partial(_int_gpu, "gluon_kernel")),
        triton_kernel(partial(_int_gpu, "triton_kernel")),
        numba_kernel(_int_numba),
    ),
    _int_cases,
)
DENSE_MATMUL = Operation("dense_matmul", _dense_reference, (numba_kernel(_dense_numba),), _dense_cases)
