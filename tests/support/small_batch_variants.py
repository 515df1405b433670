"""The variants of the kernels that only small batches launch."""

from dataclasses import dataclass, replace
from itertools import islice, product

import torch

from smidgen.ops import NormShape, SamplingTensors
from smidgen.ops.experts import Mixture
from smidgen.ops.few_tokens import NORM_AND_CHOOSE, RouterShape
from smidgen.ops.mla import ATTEND_ABSORBED
from smidgen.ops.selection import compare, kernel_module
from smidgen_kernels.activation.reference import Activation, activate
from smidgen_kernels.fp8_experts.packing import Packer
from smidgen_kernels.fp8_matmul import packing as fp8_packing
from smidgen_kernels.fp8_matmul.reference import Fp8Matrix, fp8_matmul
from smidgen_kernels.head import reference as head
from smidgen_kernels.packed_matmul.packing import pack, pack_expert
from smidgen_kernels.sampling.reference import sample
from support.expert_variants import LARGE_ROUTERS, ROUTERS
from support.layer_variants import OperationVariant
from support.matmul_variants import (
    CLAMPED,
    MXFP4,
    PACKINGS,
    RELU2,
    check_result,
    product_of,
    random_fp8_matrix,
    random_matrix,
    stack,
)
from support.mla_variants import DEEPSEEK_ON_8, GLM, LatentVariant
from support.models import EXHAUSTIVE

SILU = Activation("silu", gated=True)
EVERY_VARIANT = EXHAUSTIVE or torch.cuda.is_available()


@dataclass(frozen=True)
class FewRowsVariant:
    packing: str  # or "fp8-blocks", which rounds its inputs

    def __str__(self):
        return f"few-rows-{self.packing}"

    def launch(self, target, outputs=200, inputs=552, gate=None, input_scale=None, rows=3):
        x = target.random(rows, inputs)
        bias = None
        if self.packing == "fp8-blocks":
            matrix = random_fp8_matrix(target, outputs, inputs, True, input_scale)
            packed, expected = fp8_packing.pack(matrix, target.dtype, gate), fp8_matmul(x.float(), matrix)
        elif self.packing == "dense":
            packed, bias = random_matrix(target, outputs, inputs, "dense"), target.random(outputs)
            expected = product_of(x, packed) + bias
        else:
            matrix = random_matrix(target, outputs, inputs, self.packing)
            packed, expected = pack(matrix, target.dtype, gate), product_of(x, matrix)
        return kernel_module("few_rows.gluon_kernel").multiply(x, packed, bias), expected

    def check(self, target):
        gates = [] if self.packing == "dense" else [(180, "silu", None), (8192, "gelu_tanh", 0.005)]
        for (outputs, gate, input_scale), rows in product([(203, None, None), *gates], (1, 3)):
            check_result(*self.launch(target, outputs, gate=gate, input_scale=input_scale, rows=rows), gate)


@dataclass(frozen=True)
class FewTokenVariant:
    """Both ways, each on inputs of its own, since FP8 would round a small difference in the first to a large one."""

    packing: str  # or "fp8-rows" or "fp8-blocks"
    activation: Activation = SILU
    has_bias: bool = False
    experts, top_k, hidden, width = 7, 5, 328, 152

    def __str__(self):
        return f"few-tokens-{self.packing}"

    def _stack(self, target, outputs, inputs, activation):
        """With what each expert does to a row."""
        if self.packing in ("fp8-rows", "fp8-blocks"):
            matrices = [random_matrix(target, outputs, inputs, "fp8-g128", seed) for seed in range(self.experts)]
            packer = Packer(matrices[0], self.experts, activation and activation.function)
            for index, matrix in enumerate(matrices):
                if self.packing == "fp8-rows":
                    matrix.scales[:] = 1
                else:
                    matrix.scales[:] = matrix.scales[0].clone()
                    matrix.output_scales[:] = 2e-4
                packer.put(index, matrix)
            return packer.stack(), lambda x, expert: fp8_matmul(x.float(), Fp8Matrix(matrices[expert], None, True))
        matrices = [random_matrix(target, outputs, inputs, self.packing, seed) for seed in range(self.experts)]
        biases = target.random(self.experts, outputs) if self.has_bias else [None] * self.experts
        packed = [
            pack_expert(matrix, target.dtype, activation, bias) for matrix, bias in zip(matrices, biases, strict=True)
        ]
        return stack(packed), lambda x, e: product_of(x, matrices[e]) + (biases[e] if self.has_bias else 0)

    def launch(self, target, tokens=3):
        kernel = kernel_module("few_rows.gluon_kernel")
        up, up_of = self._stack(target, self.width * (1 + self.activation.gated), self.hidden, self.activation)
        down, down_of = self._stack(target, self.hidden, self.width, None)
        shares, experts = target.random(tokens, self.experts).float().softmax(1).topk(self.top_k)
        pairs = list(enumerate(experts.flatten().tolist()))
        x, rows = target.random(tokens, self.hidden), target.random(len(pairs), self.width)
        into = torch.cat([up_of(x[pair // self.top_k][None], expert) for pair, expert in pairs])
        out_of = torch.cat([down_of(rows[pair][None], expert) for pair, expert in pairs]).unflatten(0, shares.shape)
        return [
            (kernel.into_experts(x, experts.int(), up), activate(into, self.activation)),
            (kernel.out_of_experts(rows, experts.int(), shares, down), (out_of * shares[..., None]).sum(1)),
        ]

    def check(self, target):
        for result, expected in self.launch(target):
            compare(result, expected.to(result.dtype))


@dataclass(frozen=True)
class RouterVariant:
    label: str
    shape: RouterShape

    def __str__(self):
        return f"norm-and-choose-{self.label}"

    def _of(self, target):
        return OperationVariant(replace(NORM_AND_CHOOSE, precision=target.dtype), self.shape, "")

    def launch(self, target):
        self._of(target).launch(target)

    def check(self, target):
        self._of(target).check(target)


@dataclass(frozen=True)
class ScreenVariant:
    """Its numbers have so few bits that every sum is exact, so logits can be compared bit for bit."""

    rows: int
    cap: float | None
    # temperature, top-k, top-p
    settings = ((0, 0, 1), (0, 5, 0.5), (0.8, 0, 1), (3, 0, 1), (5, 4, 0.9), (0, 0, 1), (0, 0, 1), (0, 0, 1))

    def __str__(self):
        return f"head-screen-{self.rows}-{self.cap}"

    def launch(self, target, tokens=700, inputs=200):
        matrix = (target.random(tokens, inputs).float() * 48).round().clamp(-255, 255) / 256
        x = (target.random(self.rows, inputs).float() * 8).round() / 16
        # The first row's best token is one whose copy is all zeros, but for an input that the row lacks.
        x[0] = x[0].sign()
        x[:, 0] = 0
        matrix[77] = x[0] * 15 / 128
        matrix[77, 0] = 32
        matrix[[300, 333, 699]] = x[1] / 2  # the second row's best tokens tie
        x[5] = 0  # all tie
        x[6, 3] = torch.nan
        x[7, 3] = torch.inf
        settings = torch.tensor(self.settings, device=target.device)[torch.arange(self.rows) % len(self.settings)]
        temperature, top_k, top_p = (column.clone() for column in settings.T)
        keys = target.ints(list(range(self.rows))) * 12_345_678
        sampling = SamplingTensors(temperature, top_k.int(), top_p, 0 * top_p, keys, keys.flip(0))
        screen = head.screen_of(matrix.to(target.dtype), self.cap)
        kernel = kernel_module("head.triton_kernel").contending_logits
        logits = kernel(x.to(target.dtype), screen, sampling, target.gpu)
        return logits, (x.double() @ matrix.double().T).to(target.dtype).float(), sampling

    def check(self, target):
        logits, expected, sampling = self.launch(target)
        is_scored = logits != -torch.inf
        assert logits[is_scored].allclose(expected[is_scored], 0, 0, equal_nan=True)
        assert is_scored[:5].float().mean() < 0.1 and is_scored[5:7].all()
        if self.cap:
            logits, expected = (each.div(self.cap).tanh().mul(self.cap) for each in (logits, expected))
        drawn = sample(logits, sampling)
        assert drawn.equal(sample(expected, sampling))
        assert drawn[:2].tolist() == [77, 300]


def _router_variants():
    plain = NormShape(200)
    shapes = {
        "gated-shared": RouterShape(Mixture(33, 4, True, 200, shared=True), plain, 1),
        "gemma-4": RouterShape(ROUTERS["gemma-4"], replace(plain, branch_norms=True), 3),
        "odd-groups": RouterShape(ROUTERS["odd-groups"], plain, 1),
    }
    if EVERY_VARIANT:
        others = LARGE_ROUTERS | {"gpt-oss": ROUTERS["gpt-oss"]}
        shapes |= {label: RouterShape(mixture, NormShape(7168), 1) for label, mixture in others.items()}
    return [RouterVariant(*each) for each in shapes.items()]


def interpretable_small_batch_variants():
    return [*_router_variants()[:3], ScreenVariant(8, 30.0)]


def small_batch_variants(gpu):
    """The screen and the Gluon kernels run only on Hopper, and the router's kernel only with those."""
    if not gpu.is_hopper:
        return []
    variants = [
        *_router_variants()[: None if EVERY_VARIANT else 1],
        ScreenVariant(8, 30.0),
        FewRowsVariant("dense"),
        FewRowsVariant("int4-g32"),
        FewTokenVariant("fp8-blocks"),
    ]
    if EVERY_VARIANT:
        others = [packing for packing in (*PACKINGS, "fp8-blocks") if packing != "int4-g32"]
        variants += [
            *map(FewRowsVariant, others),
            *map(FewTokenVariant, ("fp8-rows", "int4-g128", "int4-g32", "int8-g64")),
            FewTokenVariant(MXFP4, CLAMPED, has_bias=True),
            FewTokenVariant("dense", RELU2),
            ScreenVariant(20, None),
            LatentVariant(ATTEND_ABSORBED, DEEPSEEK_ON_8, "gluon-deepseek-on-8", kind="gluon"),
        ]
    both_tiles = replace(ATTEND_ABSORBED, cases=lambda *arguments: islice(ATTEND_ABSORBED.cases(*arguments), 2))
    return [*variants, LatentVariant(ATTEND_ABSORBED if EVERY_VARIANT else both_tiles, GLM, "gluon-glm", kind="gluon")]
