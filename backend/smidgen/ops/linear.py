"""Linear layers: a kernel for each weight type, bound to one weight."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import torch

from smidgen.ops.selection import Operation, Run, kernel_module, numba_kernel, triton_kernel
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

    def then_activation(self, matmul: Run) -> Run:
        silu_gate = self.silu_gate  # the result must not keep the unpacked weight alive through self
        return matmul if silu_gate is None else lambda x: silu_gate(matmul(x))


def _matrix(weight: IntWeight) -> IntMatrix:
    assert weight.group_size, "sorted_by_group() comes first"
    return IntMatrix(weight.codes, weight.scales, weight.zeros, weight.shape[1], weight.bits, weight.group_size)


def _int_reference(target: Target, linear: Linear[IntWeight]) -> Run:
    return linear.then_activation(partial(int_matmul, matrix=_matrix(linear.weight)))


def _int_triton(target: Target, linear: Linear[IntWeight]) -> Run:
    packed = kernel_module("int_matmul.packing").pack(_matrix(linear.weight), target.dtype, bool(linear.silu_gate))
    return partial(kernel_module("int_matmul.triton_kernel").int_matmul, matrix=packed, gpu=target.gpu)


def _int_numba(target: Target, linear: Linear[IntWeight]) -> Run:
    kernel = kernel_module("int_matmul.cpu_kernel")
    return linear.then_activation(partial(kernel.int_matmul, matrix=kernel.pack(_matrix(linear.weight))))


def _int_cases(target: Target, linear: Linear[IntWeight]) -> Iterator[tuple[torch.Tensor]]:
    (outputs, inputs), counts = linear.weight.shape, CPU_TEST_ROWS
    if target.device.type == "cuda":
        tiles = kernel_module("int_matmul.tiles")
        counts = tiles.rows_covering_choices(target.gpu, target.max_tokens, outputs, inputs, linear.weight.bits)
    return ((target.random(rows, inputs),) for rows in counts)


def _dense_reference(target: Target, linear: Linear[DenseWeight]) -> Run:
    return linear.then_activation(partial(dense_matmul, matrix=linear.weight.values.to(target.dtype)))


def _dense_numba(target: Target, linear: Linear[DenseWeight]) -> Run:
    values = linear.weight.values
    matrix = values if values.dtype == torch.bfloat16 else values.float()
    return linear.then_activation(partial(kernel_module("dense_matmul.cpu_kernel").dense_matmul, matrix=matrix))


def _dense_cases(target: Target, linear: Linear[DenseWeight]) -> Iterator[tuple[torch.Tensor]]:
    return ((target.random(rows, linear.weight.shape[1]),) for rows in CPU_TEST_ROWS)


INT_MATMUL = Operation("int_matmul", _int_reference, (triton_kernel(_int_triton), numba_kernel(_int_numba)), _int_cases)
DENSE_MATMUL = Operation("dense_matmul", _dense_reference, (numba_kernel(_dense_numba),), _dense_cases)
