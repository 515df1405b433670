"""The variants of the GPU kernels that have a weight matrix, and of those that route tokens to experts."""

from dataclasses import dataclass
from functools import partial
from itertools import product

import torch

from smidgen.ops import experts
from smidgen.ops.activation import ACTIVATION
from smidgen.ops.lora import LORA, LoraShape
from smidgen.ops.selection import compare
from smidgen.weights import E2M1, E4M3, NF4
from smidgen_kernels.activation.reference import Activation, activate
from smidgen_kernels.dense_matmul import triton_kernel as dense_kernel
from smidgen_kernels.experts.reference import each_expert
from smidgen_kernels.fp8_matmul import packing as fp8_packing
from smidgen_kernels.fp8_matmul import tiles as fp8_tiles
from smidgen_kernels.fp8_matmul import triton_kernel as fp8_kernel
from smidgen_kernels.fp8_matmul.reference import Fp8Matrix, fp8_matmul
from smidgen_kernels.fp8_matmul.rounding import round_rows
from smidgen_kernels.packed_matmul.packing import empty_stack, pack, pack_expert, put
from smidgen_kernels.packed_matmul.reference import QuantizedMatrix
from smidgen_kernels.packed_matmul.tiles import expert_tiles_for, tiles_for
from smidgen_kernels.packed_matmul.triton_kernel import packed_matmul_with
from smidgen_kernels.spare_rows import new_rows, with_spare_rows
from support.layer_variants import OperationVariant
from support.models import EXHAUSTIVE

# bits, group size and table. Other tables change only constants in the code.
PACKINGS = {
    **{f"int4-g{size}": (4, size, None) for size in (128, 64, 32, 16)},
    **{f"int8-g{size}": (8, size, None) for size in (128, 64, 32)},
    "nf4-g64": (4, 64, NF4),
    "fp4-g16": (4, 16, E2M1),
    "fp8-g128": (8, 128, E4M3),
}
MXFP4 = "fp4-g32"  # it launches the variants of nf4-g64, with other constants
_ALL_PACKINGS = PACKINGS | {MXFP4: (4, 32, E2M1)}
CLAMPED = Activation("clamped_swiglu", gated=True, limit=0.75)  # so low that random products reach it
RELU2 = Activation("relu2", gated=False)
MIXTURES = [
    experts.Mixture(8, 2, True, 1040, 1056),
    experts.Mixture(130, 7, False, 100),
    experts.Mixture(65, 9, True, 2048, shared=True),
]


def random_matrix(target, outputs, inputs, packing, seed=0):
    torch.manual_seed(seed)
    if packing == "dense":
        return (0.03 * torch.randn(outputs, inputs, device=target.device)).to(target.dtype)
    bits, group_size, table = _ALL_PACKINGS[packing]
    groups = (outputs, -(-inputs // group_size))
    with target.device:
        codes = torch.randint(256, (outputs, -(-inputs * bits // 8)), dtype=torch.uint8)
        scales = 0.5 + torch.rand(groups)
        if table is None:
            zeros = torch.randint(2**bits, groups, dtype=torch.uint8)
            return QuantizedMatrix(codes, (scales * 0.1 / 2**bits).half(), inputs, bits, group_size, zeros)
        if bits == 8:
            codes[codes & 127 == 127] = 0  # NaN
            codes[::3] &= 0x8F  # rows of the smallest numbers, half of them subnormal
        output_scales = (0.5 + torch.rand(outputs)) * 0.1 / max(table)
        output_scales[::3] *= 4000 if bits == 8 else 1
    return QuantizedMatrix(codes, scales, inputs, bits, group_size, None, table, output_scales)


def random_inputs(target, rows, inputs):
    """With NaNs in their spare rows."""
    values = target.random(rows, inputs)
    x = new_rows(values, rows, inputs)
    with_spare_rows(x).fill_(torch.nan)
    return x.copy_(values)


def stack(matrices):
    stacked = empty_stack(matrices[0], len(matrices))
    for index, matrix in enumerate(matrices):
        put(stacked, index, matrix)
    return stacked


def product_of(x, matrix):
    return x.float() @ (matrix.float() if isinstance(matrix, torch.Tensor) else matrix.dequantize()).T


def check_result(result, expected, gate):
    compare(result, (activate(expected, Activation(gate, True)) if gate else expected).to(result.dtype))


def tile_cases(target, tile):
    """rows, outputs, inputs, split and gate"""
    full, split = tile.rows, tile.max_split
    cases = [(1, 200, 1003, 1, None), (full + 3, 180, 1152, split, "silu"), (full, 64, 420, min(3, split), "gelu_tanh")]
    if target.device.type == "cuda":  # enough programs to share processors, where races show
        cases += [(3 * full, 8192, 4096, 1, None), (full, 4096, 4096, split, "silu")]
    return cases


@dataclass(frozen=True)
class PackedVariant:
    tile: tuple
    packing: str

    def __str__(self):
        return f"packed-{self.tile.rows}x{self.tile.outputs}x{self.tile.resident}-{self.packing}"

    def launch(self, target, rows=1, outputs=64, inputs=128, split=1, gate=None):
        matrix, x = random_matrix(target, outputs, inputs, self.packing), random_inputs(target, rows, inputs)
        return packed_matmul_with(x, pack(matrix, target.dtype, gate), target.gpu, self.tile, split), x, matrix

    def check(self, target, cases=None):
        for case in cases or tile_cases(target, self.tile):
            result, x, matrix = self.launch(target, *case)
            check_result(result, product_of(x, matrix), gate=case[-1])


@dataclass(frozen=True)
class ExpertVariant:
    tile: tuple
    packing: str

    def __str__(self):
        return f"experts-{self.tile.rows}x{self.tile.outputs}-{self.packing}"

    def launch(self, target, rows=1, outputs=64, inputs=128, split=1, gate=None):
        starts = target.ints([0, 0, rows, rows + (rows > 1)])  # the first expert is idle
        matrices = [random_matrix(target, outputs, inputs, self.packing, seed) for seed in range(3)]
        x, stacked = target.random(int(starts[-1]), inputs), stack([pack(m, target.dtype, gate) for m in matrices])
        return packed_matmul_with(x, stacked, target.gpu, self.tile, split, starts), x, starts, matrices

    def check(self, target):
        for case in tile_cases(target, self.tile):
            result, x, starts, matrices = self.launch(target, *case)
            each = [lambda rows, matrix=matrix: product_of(rows, matrix) for matrix in matrices]
            check_result(result, each_expert(x, starts, each), gate=case[-1])


def random_experts(target, variant, count, outputs, inputs):
    """Each one's matrix and bias, and their stack, with the variant's packing, activation and bias."""
    matrices = [random_matrix(target, outputs, inputs, variant.packing, seed) for seed in range(count)]
    biases = target.random(count, outputs) if variant.has_bias else [None] * count
    experts = list(zip(matrices, biases, strict=True))
    return experts, stack([pack_expert(matrix, target.dtype, variant.activation, bias) for matrix, bias in experts])


def check_experts(result, x, starts, experts, activation):
    def expected_of(matrix, bias, x):
        y = product_of(x, matrix) + (0 if bias is None else bias)
        return activate(y, activation) if activation else y

    expected = each_expert(x, starts, [partial(expected_of, *expert) for expert in experts])
    compare(result, expected.to(result.dtype))


@dataclass(frozen=True)
class FusedExpertVariant:
    """With what only the experts' kernel compiles in."""

    tile: tuple
    packing: str
    activation: Activation | None
    has_bias: bool

    def __str__(self):
        fused = [self.activation.function] if self.activation else []
        return "-".join([str(ExpertVariant(self.tile, self.packing)), *fused, *["bias"] * self.has_bias])

    def launch(self, target, rows=1, outputs=64, inputs=128, split=1):
        starts = target.ints([0, 0, rows, rows + 1])  # the first expert is idle
        experts, stacked = random_experts(target, self, 3, outputs, inputs)
        x = target.random(rows + 1, inputs)
        return packed_matmul_with(x, stacked, target.gpu, self.tile, split, starts), x, starts, experts

    def check(self, target, cases=None):
        for case in cases or [case[:-1] for case in tile_cases(target, self.tile)]:
            check_experts(*self.launch(target, *case), self.activation)


def fused_expert_variants(gpu):
    """gpt-oss's two matrices, and Nemotron's first."""
    kinds = [(MXFP4, CLAMPED, True), (MXFP4, None, True), ("fp4-g16", RELU2, False)]
    return [FusedExpertVariant(tile, *kind) for tile, kind in product(expert_tiles_for(gpu), kinds)]


def activation_variants():
    return [OperationVariant(ACTIVATION, (each, 1001), each.function) for each in (CLAMPED, RELU2)]


@dataclass(frozen=True)
class ThinVariant:
    outputs: int
    inputs: int

    def __str__(self):
        return f"thin-{self.outputs}x{self.inputs}"

    def launch(self, target, rows=1):
        matrix = random_matrix(target, self.outputs, self.inputs, "dense")
        x = target.random(rows, self.inputs)
        return dense_kernel.dense_matmul(x, matrix, target.gpu), x, matrix

    def check(self, target):
        for rows in (1, 3, dense_kernel.MAX_ROWS + 1):
            result, x, matrix = self.launch(target, rows)
            check_result(result, product_of(x, matrix), gate=None)


@dataclass(frozen=True)
class GluonVariant:
    packing: str
    gate: str | None

    def __str__(self):
        return f"gluon-{self.packing}-{self.gate}"

    def launch(self, target, rows=1, outputs=64, inputs=128):
        from smidgen_kernels.packed_matmul.gluon_kernel import tall_packed_matmul

        matrix, x = random_matrix(target, outputs, inputs, self.packing), random_inputs(target, rows, inputs)
        return tall_packed_matmul(x, pack(matrix, target.dtype, self.gate), target.gpu), x, matrix

    def check(self, target):
        for case in [(1, 180, 1003), (259, 200, 64), (2500, 8192, 4096 + 128)]:
            result, x, matrix = self.launch(target, *case)
            check_result(result, product_of(x, matrix), self.gate)


def random_fp8_matrix(target, outputs, inputs, blocked, input_scale=None):
    weights = random_matrix(target, outputs, inputs, "fp8-g128")
    if not blocked:
        weights.scales[:, 1:] = weights.scales[:, :1]
    return Fp8Matrix(weights, input_scale, blocked)


@dataclass(frozen=True)
class Fp8Variant:
    tile: tuple
    blocked: bool

    def __str__(self):
        return f"fp8-{self.tile.rows}x{self.tile.outputs}{'-blocked' * self.blocked}"

    def launch(self, target, rows=1, outputs=64, inputs=256, split=1, gate=None):
        # The static scale is so small that some inputs saturate.
        matrix = random_fp8_matrix(target, outputs, inputs, self.blocked, 0.005 if gate == "gelu_tanh" else None)
        x, packed = target.random(rows, inputs), fp8_packing.pack(matrix, target.dtype, gate)
        return (
            fp8_kernel.multiply_with(round_rows(x, packed, target.gpu), packed, target.gpu, self.tile, split),
            x,
            matrix,
        )

    def check(self, target):
        # The longest sums have the largest error.
        for case in [*tile_cases(target, self.tile), (self.tile.rows, 1024, 28672, 1, "silu")]:
            result, x, matrix = self.launch(target, *case)
            check_result(result, fp8_matmul(x.float(), matrix), gate=case[-1])


@dataclass(frozen=True)
class Fp8GluonVariant:
    tile: tuple
    gate: str | None

    def __str__(self):
        return f"fp8-gluon-{self.tile.rows}-{self.gate}"

    def launch(self, target, rows=1, outputs=64, inputs=256):
        from smidgen_kernels.fp8_matmul.gluon_kernel import multiply_with

        matrix, x = random_fp8_matrix(target, outputs, inputs, False), target.random(rows, inputs)
        packed = fp8_packing.pack(matrix, target.dtype, self.gate)
        return multiply_with(round_rows(x, packed, target.gpu), packed, target.gpu, self.tile), x, matrix

    def check(self, target):
        for case in [(1, 180, 1003), (259, 200, 64), (2500, 8192, 4096 + 128)]:
            result, x, matrix = self.launch(target, *case)
            check_result(result, fp8_matmul(x.float(), matrix), self.gate)


def lora_variants():
    shapes = {
        "qkv": LoraShape((272, 64, 64), 1280),
        "odd": LoraShape((131, 45), 303),
        "gated": LoraShape((384, 384), 512, "silu"),
        "odd-gated": LoraShape((203, 203), 90, "gelu_tanh"),
        "embedding": LoraShape((256,), 1008, is_embedding=True),
    }
    return [OperationVariant(LORA, shape, label) for label, shape in shapes.items()]


def routing_variants():
    operations = (experts.ROUTE, experts.DISPATCH, experts.COMBINE)
    apart = [OperationVariant(each, mixture, str(mixture.experts)) for each, mixture in product(operations, MIXTURES)]
    fused = [OperationVariant(experts.ROUTE_AND_DISPATCH, each, f"and-dispatch-{each.experts}") for each in MIXTURES]
    return apart + fused


def matmul_variants(gpu, dtype):
    variants = [
        *(PackedVariant(*each) for each in product(tiles_for(gpu), PACKINGS)),
        *(ExpertVariant(*each) for each in product(expert_tiles_for(gpu), [*PACKINGS, "dense"])),
        *fused_expert_variants(gpu)[:: 1 if EXHAUSTIVE else 4],
        *activation_variants(),
        *(ThinVariant(*shape) for shape in [(257, 2048), (96, 5120), (21, 203)]),
        *routing_variants(),
        *lora_variants(),
    ]
    if gpu.capability >= 89:
        variants += [Fp8Variant(tile, False) for tile in fp8_tiles.tiles_for(gpu, by_block=dtype == "float16")]
        variants += [Fp8Variant(tile, True) for tile in fp8_tiles.tiles_for(gpu, by_block=True)]
    if gpu.is_hopper:
        variants += [GluonVariant(*each) for each in product(PACKINGS, (None, "gelu_tanh"))]
    if gpu.is_hopper and dtype == "bfloat16":
        tiles = [tile for tile in fp8_tiles.HOPPER_TILES if tile.outputs == 128]
        variants += [Fp8GluonVariant(*each) for each in product(tiles, (None, "silu"))]
    return variants
