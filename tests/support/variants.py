"""Every variant of every Triton kernel, each with the inputs that launch it and a check of what it gives."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch

from smidgen.ops import LayerShape, Target, layer
from smidgen.ops.sampling import SAMPLE
from smidgen.ops.selection import compare, self_test
from smidgen_kernels.activation.reference import silu_gate
from smidgen_kernels.gpu import Gpu
from smidgen_kernels.int_matmul.packing import pack
from smidgen_kernels.int_matmul.reference import IntMatrix, int_matmul
from smidgen_kernels.int_matmul.tiles import tiles_for
from smidgen_kernels.int_matmul.triton_kernel import int_matmul_with

CARDS = {
    "a100": Gpu(80, 108, 163 * 1024),
    "a10g": Gpu(86, 80, 99 * 1024),
    "l4": Gpu(89, 58, 99 * 1024),
    "h100": Gpu(90, 132, 227 * 1024),
}
DTYPES = ("float16", "bfloat16")
SHAPE = LayerShape(hidden=576, heads=6, kv_heads=2, head_size=64, page_size=16)
# Each power of two, and sizes between them; groups of 1, 3, 4 and 20 query heads.
HEADS = [(4, 4, 64), (6, 2, 80), (20, 1, 96), (2, 2, 100), (8, 2, 128), (2, 1, 256)]
WIDTHS = (100, 576, 2048, 4096, 5120, 16384)


def random_matrix(target, outputs, inputs, bits, group_size):
    torch.manual_seed(0)
    groups = (outputs, -(-inputs // group_size))
    with target.device:
        codes = torch.randint(256, (outputs, -(-inputs * bits // 8)), dtype=torch.uint8)
        scales = ((0.5 + torch.rand(groups)) * 0.1 / 2**bits).half()
        zeros = torch.randint(2**bits, groups, dtype=torch.uint8)
    return IntMatrix(codes, scales, zeros, inputs, bits, group_size)


def check_matmul(x, matrix, result, gated):
    expected = int_matmul(x.float(), matrix)
    compare(result, (silu_gate(expected) if gated else expected).to(x.dtype))


@dataclass(frozen=True)
class MatmulVariant:
    tile: tuple
    bits: int
    group_size: int

    def __str__(self):
        return f"matmul-{self.tile.rows}x{self.tile.outputs}-{self.bits}b-g{self.group_size}"

    def launch(self, target, rows=1, outputs=64, inputs=128, split=1, gated=False):
        matrix, x = random_matrix(target, outputs, inputs, self.bits, self.group_size), target.random(rows, inputs)
        return x, matrix, int_matmul_with(x, pack(matrix, target.dtype, gated), target.gpu, self.tile, split)

    def check(self, target):
        full, split = self.tile.rows, self.tile.max_split
        cases = [(1, 200, 1003, 1, False), (full + 3, 180, 1152, split, True), (full, 64, 420, min(3, split), False)]
        if target.device.type == "cuda":  # enough programs to share processors, where races show
            cases += [(3 * full, 8192, 4096, 1, False), (full, 4096, 4096, split, True)]
        for case in cases:
            check_matmul(*self.launch(target, *case), gated=case[-1])


@dataclass(frozen=True)
class GluonVariant:
    bits: int
    group_size: int
    gated: bool

    def __str__(self):
        return f"gluon-{self.bits}b-g{self.group_size}{'-gated' * self.gated}"

    def launch(self, target, rows=1, outputs=64, inputs=128):
        from smidgen_kernels.int_matmul.gluon_kernel import tall_int_matmul

        matrix, x = random_matrix(target, outputs, inputs, self.bits, self.group_size), target.random(rows, inputs)
        return x, matrix, tall_int_matmul(x, pack(matrix, target.dtype, self.gated), target.gpu)

    def check(self, target):
        for case in [(1, 180, 1003), (259, 200, 64), (2500, 8192, 4096 + 128)]:
            check_matmul(*self.launch(target, *case), self.gated)


@dataclass(frozen=True)
class OperationVariant:
    operation: object
    problem: object
    label: str

    def __str__(self):
        return f"{self.operation.name}-{self.label}"

    def _run(self, target):
        return self.operation.kernels[0].prepare(target, self.problem)

    def launch(self, target):
        for case in self.operation.cases(target, self.problem):
            self._run(target)(*case)

    def check(self, target):
        self_test(self.operation, self._run(target), target, self.problem)


def variants(card):
    shape = partial(replace, SHAPE)
    return [
        *(GluonVariant(*each) for each in product((4, 8), (32, 64, 128), (False, True)) if CARDS[card].is_hopper),
        *(
            MatmulVariant(tile, bits, size)
            for tile in tiles_for(CARDS[card])
            for bits in (4, 8)
            for size in (32, 64, 128)
        ),
        *(
            OperationVariant(operation, shape(heads=heads, kv_heads=kv_heads, head_size=size), f"d{size}")
            for operation in (layer.ATTENTION, layer.ROPE)
            for heads, kv_heads, size in HEADS
        ),
        *(OperationVariant(layer.NORM, shape(hidden=width), str(width)) for width in WIDTHS),
        *(OperationVariant(layer.ACTIVATION, width, str(width)) for width in (1001, 1536)),
        OperationVariant(layer.GATHER, SHAPE, "any"),
        *(OperationVariant(SAMPLE, size, str(size)) for size in (5003, 8192)),
    ]


def target_for(card, dtype, device):
    return Target(torch.device(device), getattr(torch, dtype), max_tokens=256, posing_as=CARDS[card])
