"""Stacked experts that round their inputs to FP8 too, on Hopper.

Each 128 inputs get a scale of their own, even if the checkpoint asks for one per token, or has a static one.
"""

import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

from smidgen.ops.experts import ExpertLinear, ExpertWeight, Mixture, matmul_cases, skewed_routing, stacked_layout
from smidgen.ops.fp8 import rounds_inputs
from smidgen.ops.linear import Linear, Matmul, matrix_of
from smidgen.ops.selection import Cases, Operation, Run, gluon_kernel, kernel_module, triton_kernel
from smidgen.ops.target import Target
from smidgen.weights import FloatWeight, Weight
from smidgen_kernels.experts.reference import dispatch, each_expert
from smidgen_kernels.fp8_experts.limits import most_few_rows as most_few_rows
from smidgen_kernels.fp8_experts.packing import Fp8Stack, Packer
from smidgen_kernels.fp8_matmul.reference import Fp8Matrix, fp8_matmul
from smidgen_kernels.packed_matmul.reference import QuantizedMatrix


def multiplies_in_fp8(target: Target, expert: ExpertWeight) -> bool:
    weight = expert.weight
    return (
        isinstance(weight, FloatWeight)
        and rounds_inputs(target, weight)
        and target.gpu.is_hopper
        and expert.bias is None
    )


def _matrix_of(weight: Weight) -> QuantizedMatrix:
    assert isinstance(weight, FloatWeight)
    return matrix_of(weight)


class Fp8ExpertStack:
    """An `ExpertStack`."""

    def __init__(self, target: Target, like: Linear[Weight], count: int) -> None:
        self._target = target
        self.like = like
        self._packer: Packer | None = Packer(_matrix_of(like.weight), count, like.fused_gate)

    def put(self, index: int, expert: ExpertWeight) -> None:
        if not multiplies_in_fp8(self._target, expert):
            self._packer = None
        elif self._packer:
            self._packer.put(index, _matrix_of(expert.weight))

    @cached_property
    def matrix(self) -> Fp8Stack | None:
        """Once all are put. None if the kernels cannot take them."""
        packer, self._packer = self._packer, None
        return packer.stack() if packer else None

    def before_lora(self) -> Self:
        """The same weights with no activation, which is another variant. The outputs come in their own order."""
        bare = copy.copy(self)
        bare.like = Linear(self.like.weight)
        bare.matrix = self.matrix and replace(self.matrix, gate=None)
        return bare


@dataclass(frozen=True)
class Fp8Mlp:
    """Both matrices of the experts, with kernels that have passed their own self-tests."""

    up: Matmul
    down: Matmul
    mixture: Mixture


def _reference(target: Target, linear: ExpertLinear) -> Run:
    def reference(expert: ExpertWeight) -> Run:
        matrix = Fp8Matrix(_matrix_of(expert.weight), input_scale=None, blocked=True)
        return Matmul(fp8_matmul, matrix, linear.stack.like.activate)

    return partial(each_expert, experts=[reference(expert) for expert in linear.read_again()], own=linear.mixture.own)


def _on_gpu(module: str, target: Target, linear: ExpertLinear) -> Run:
    kernel = partial(kernel_module(f"fp8_experts.{module}").expert_matmul, gpu=target.gpu, own=linear.mixture.own)
    return Matmul(kernel, linear.stack.matrix, linear.stack.like.unfused_activation)


def _cases(target: Target, linear: ExpertLinear) -> Cases:
    choose = kernel_module("fp8_experts.tiles").choose
    few = most_few_rows(linear.mixture.experts)
    return matmul_cases(target, linear, lambda rows, *shape: (choose(target.gpu, rows, *shape), rows > few))


def _mlp_reference(target: Target, mlp: Fp8Mlp) -> Run:
    """Torch's sums would differ a little, and that tips the rounding between the matrices."""
    return lambda x, routing: mlp.down(mlp.up(dispatch(x, routing, None), routing.starts), routing.starts)


def _mlp_gluon(target: Target, mlp: Fp8Mlp) -> Run:
    kernel = kernel_module("fp8_experts.gluon_kernel").expert_mlp
    return partial(kernel, up=mlp.up.matrix, down=mlp.down.matrix, gpu=target.gpu, own=mlp.mixture.own)


def _mlp_cases(target: Target, mlp: Fp8Mlp) -> Cases:
    fewest = most_few_rows(mlp.mixture.experts) // mlp.mixture.top_k + 1
    for tokens in (fewest, max(fewest, min(target.max_tokens, 2048))):
        yield target.random(tokens, mlp.mixture.hidden), skewed_routing(target, mlp.mixture, tokens)


FP8_EXPERT_MATMUL = Operation(
    "fp8_expert_matmul",
    _reference,
    (
        replace(gluon_kernel(partial(_on_gpu, "gluon_kernel")), lay_out=stacked_layout),
        replace(triton_kernel(partial(_on_gpu, "triton_kernel")), lay_out=stacked_layout),
    ),
    _cases,
)
# For more than `most_few_rows` pairs, without adapters. It takes the tokens' own rows and the routing.
FP8_EXPERT_MLP = Operation(FP8_EXPERT_MATMUL.name, _mlp_reference, (gluon_kernel(_mlp_gluon),), _mlp_cases)
