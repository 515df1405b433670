"""The variants of the kernels for FP8 experts, for FP8 matrices in squares, and for many rows of 4-bit experts."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from smidgen_kernels.activation.reference import Activation
from smidgen_kernels.experts.reference import Rule, dispatch, each_expert, route
from smidgen_kernels.fp8_experts import triton_kernel
from smidgen_kernels.fp8_experts.packing import Packer
from smidgen_kernels.fp8_experts.tiles import TILES
from smidgen_kernels.fp8_matmul.packing import pack
from smidgen_kernels.fp8_matmul.reference import Fp8Matrix, fp8_matmul
from smidgen_kernels.fp8_matmul.rounding import round_rows
from support.matmul_variants import (
    CLAMPED,
    MXFP4,
    RELU2,
    check_experts,
    check_result,
    random_experts,
    random_matrix,
)
from support.models import EXHAUSTIVE

ROWS = (0, 1, 64, 65, 0, 128, 129, 300)  # of each expert: on both sides of each tile's edge
SILU = Activation("silu", gated=True)


def fp8_weights(target, outputs, inputs, by_output=False, seed=0):
    """With a scale for each square, or for each output."""
    matrix = random_matrix(target, outputs, inputs, "fp8-g128", seed)
    if by_output:
        return replace(matrix, scales=matrix.scales[:, :1].expand_as(matrix.scales))
    scales = matrix.scales[::128].repeat_interleave(128, 0)[:outputs] / 4000
    return replace(matrix, scales=scales, output_scales=torch.ones_like(matrix.output_scales))


def fp8_stack(target, count, outputs, inputs, gate=None, by_output=False):
    matrices = [fp8_weights(target, outputs, inputs, by_output, seed) for seed in range(count)]
    packer = Packer(matrices[0], count, gate)
    for index, matrix in enumerate(matrices):
        packer.put(index, matrix)
    return packer.stack(), matrices


def uneven_inputs(target, rows, inputs):
    """Each row and each block needs a scale of its own."""
    sizes = target.random(rows, inputs // 128 + 1).float().exp().repeat_interleave(128, 1)[:, :inputs]
    return (target.random(rows, inputs) * sizes / 4).to(target.dtype)


def starts_of(target, rows):
    return target.ints([0, *rows]).cumsum(0).int()


@dataclass(frozen=True)
class Fp8ExpertVariant:
    tile: tuple | None  # None: the Gluon kernel

    def __str__(self):
        return f"fp8-experts-{self.tile.rows if self.tile else 'gluon'}"

    def launch(self, target, outputs=256, inputs=256, gate=None, by_output=True, rows=ROWS, split=1):
        stacked, matrices = fp8_stack(target, len(rows), outputs, inputs, gate, by_output)
        x, starts = uneven_inputs(target, sum(rows), inputs), starts_of(target, rows)
        if self.tile:
            return triton_kernel.multiply_with(x, stacked, starts, target.gpu, self.tile, split), x, starts, matrices
        from smidgen_kernels.fp8_experts.gluon_kernel import tall_expert_matmul

        return tall_expert_matmul(x, stacked, starts, target.gpu), x, starts, matrices

    def check(self, target, cases=None):
        split = self.tile.max_split if self.tile else 1
        for case in cases or [(360, 1003, "gelu_tanh", True, ROWS, split), (2880, 768, None, False, 4 * ROWS, 1)]:
            result, x, starts, matrices = self.launch(target, *case)
            each = [partial(fp8_matmul, matrix=Fp8Matrix(matrix, None, blocked=True)) for matrix in matrices]
            check_result(result, each_expert(x.float(), starts, each), gate=case[2])


@dataclass(frozen=True)
class Fp8MlpVariant:
    def __str__(self):
        return "fp8-experts-both"

    def launch(self, target, tokens=40, count=3):
        from smidgen_kernels.fp8_experts.gluon_kernel import expert_mlp

        up, _ = fp8_stack(target, count, 1536, 2048, "silu")
        down, _ = fp8_stack(target, count, 2048, 768)
        x = uneven_inputs(target, tokens, 2048)
        routing = route(target.random(tokens, count) + target.random(count), Rule(3, normalize=True))
        return expert_mlp(x, routing, up, down, target.gpu), x, routing, (up, down)

    def check(self, target):
        from smidgen_kernels.fp8_experts.gluon_kernel import tall_expert_matmul

        for tokens in (5, 3000):
            result, x, routing, stacks = self.launch(target, tokens, count=24)
            expected = dispatch(x, routing, None)
            for stacked in stacks:
                expected = tall_expert_matmul(expected, stacked, routing.starts, target.gpu)
            assert torch.equal(result, expected)


@dataclass(frozen=True)
class SquaresVariant:
    def __str__(self):
        return "fp8-gluon-squares"

    def launch(self, target, rows=1, outputs=128, inputs=256, gate=None, halves=1):
        from smidgen_kernels.fp8_matmul.gluon_kernel import multiply_squares

        matrix = Fp8Matrix(fp8_weights(target, outputs, inputs), None, blocked=True)
        packed, x = pack(matrix, target.dtype, gate), uneven_inputs(target, rows, inputs)
        assert packed.in_squares
        return multiply_squares(round_rows(x, packed, target.gpu), packed, target.gpu, halves), x, matrix

    def check(self, target):
        for case in [(2250, 2112, 1003, None, 1), (2500, 5120, 2048, None, 2), (259, 1536, 2048, "silu", 2)]:
            result, x, matrix = self.launch(target, *case)
            check_result(result, fp8_matmul(x.float(), matrix), gate=case[3])


@dataclass(frozen=True)
class TallExpertVariant:
    packing: str
    activation: Activation | None
    has_bias: bool

    def __str__(self):
        return f"experts-gluon-{self.packing}-{self.activation and self.activation.function}"

    def launch(self, target, outputs=64, inputs=128, rows=ROWS):
        from smidgen_kernels.packed_matmul.gluon_experts import tall_expert_matmul

        experts, stacked = random_experts(target, self, len(rows), outputs, inputs)
        x, starts = target.random(sum(rows), inputs), starts_of(target, rows)
        return tall_expert_matmul(x, stacked, starts, target.gpu), x, starts, experts

    def check(self, target):
        for case in [(180, 1003, ROWS), (2880, 704, 4 * ROWS)]:
            check_experts(*self.launch(target, *case), self.activation)


def grouped_variants(gpu):
    """CI compiles a few. The others differ from them in their constants."""
    if not gpu.is_hopper:
        return []
    variants = [Fp8ExpertVariant(TILES[0]), Fp8MlpVariant(), SquaresVariant(), TallExpertVariant(MXFP4, CLAMPED, True)]
    if EXHAUSTIVE or torch.cuda.is_available():
        variants += [Fp8ExpertVariant(tile) for tile in (*TILES[1:], None)]
        kinds = [(MXFP4, None, True), ("fp4-g16", RELU2, False), ("int4-g128", SILU, False), ("int4-g32", None, False)]
        variants += [TallExpertVariant(*kind) for kind in (*kinds, ("nf4-g64", SILU, False))]
    return variants
