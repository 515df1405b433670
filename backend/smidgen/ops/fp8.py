"""Linear layers that round their inputs to FP8 too, on a GPU that has that arithmetic."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from smidgen.ops.linear import Linear, Matmul, matrix_of
from smidgen.ops.selection import Operation, Run, gluon_kernel, kernel_module, triton_kernel
from smidgen.ops.target import Target
from smidgen.weights import FloatWeight
from smidgen_kernels.fp8_matmul import packing
from smidgen_kernels.fp8_matmul.reference import BLOCK, Fp8Matrix, fp8_matmul

FP8_CAPABILITY = 89  # the oldest GPU with FP8 arithmetic


@dataclass(frozen=True)
class Fp8Kernels:
    round_rows: Run
    multiply: Run

    def __call__(self, x: torch.Tensor, matrix: Any) -> torch.Tensor:
        return self.multiply(self.round_rows(x, matrix), matrix)


def rounds_inputs(target: Target, weight: FloatWeight) -> bool:
    """Otherwise the weights are expanded, and the inputs stay as they are."""
    has_arithmetic = target.device.type == "cuda" and target.gpu.capability >= FP8_CAPABILITY
    return has_arithmetic and target.fp8_arithmetic and weight.input_scale is not None and weight.group_size == BLOCK


def fp8_matrix(weight: FloatWeight) -> Fp8Matrix:
    """Its inputs are rounded by blocks if it was stored so, or was fused with a weight that was."""
    has_blocks = weight.scales.shape[1] > 1
    blocked = has_blocks and (weight.is_stored_in_blocks or not torch.equal(*weight.scales.aminmax(dim=1)))
    static_scale = None if weight.input_scale == "dynamic" else weight.input_scale
    return Fp8Matrix(matrix_of(weight), static_scale, blocked, weight.input_limit or math.inf)


def _reference(target: Target, linear: Linear[Fp8Matrix]) -> Run:
    return Matmul(fp8_matmul, linear.weight, linear.activate)


def _layout(target: Target, linear: Linear[Fp8Matrix]) -> packing.PackedMatrix:
    matrix = packing.pack(linear.weight, target.dtype, linear.fused_gate)
    # Before an adapter it loses the gate, without which the kernel for squares cannot tell how its rows are arranged.
    return replace(matrix, in_squares=False) if matrix.gate and target.has_adapters else matrix


def _on_gpu(module: str, target: Target, linear: Linear[Fp8Matrix]) -> Run:
    steps = (kernel_module("fp8_matmul.rounding").round_rows, kernel_module(f"fp8_matmul.{module}").multiply)
    kernels = Fp8Kernels(*(partial(step, gpu=target.gpu) for step in steps))
    return Matmul(kernels, _layout(target, linear), linear.unfused_activation)


def _cases(target: Target, linear: Linear[Fp8Matrix]) -> Iterator[tuple[torch.Tensor]]:
    outputs, inputs = linear.weight.weights.shape
    by_block = packing.sums_by_block(linear.weight, target.dtype)
    tiles = kernel_module("fp8_matmul.tiles")

    def choice(rows: int, padded_outputs: int) -> object:
        shape = (target.gpu, rows, padded_outputs)
        halves = tiles.halves_for(*shape, linear.fused_gate is not None) if linear.weight.blocked else None
        return tiles.choose(*shape, inputs, by_block), halves

    counts = kernel_module("packed_matmul.tiles").rows_covering_choices(choice, target.max_tokens, outputs)
    return ((target.random(rows, inputs),) for rows in counts)


FP8_MATMUL = Operation(
    "fp8_matmul",
    _reference,
    (
        replace(gluon_kernel(partial(_on_gpu, "gluon_kernel")), lay_out=_layout),
        replace(triton_kernel(partial(_on_gpu, "triton_kernel")), lay_out=_layout),
    ),
    _cases,
)
