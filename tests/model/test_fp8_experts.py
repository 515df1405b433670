"""Experts that multiply in FP8: which take that way, and a whole layer against the references."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from smidgen.model.experts import Experts
from smidgen.model.projection import Module
from smidgen.ops import Activation, NormShape, Ops, Selector, Target, selector
from smidgen.ops.experts import Mixture
from smidgen.ops.linear import matrix_of
from smidgen.ops.selector import Rules
from smidgen.weights import E4M3, FloatWeight
from smidgen_kernels.activation.reference import activate
from smidgen_kernels.experts.reference import Rule, combine, dispatch, each_expert, route
from smidgen_kernels.fp8_experts.packing import Packer
from smidgen_kernels.fp8_matmul.reference import Fp8Matrix, fp8_matmul
from support.posing import PosingAsGpu
from support.variants import CARDS

HIDDEN, WIDTH = 384, 192
SILU = Activation("silu", gated=True)


def fp8_weight(outputs, inputs, block, device="cpu", input_scale="dynamic"):
    """With one scale for each block of outputs by inputs."""
    height, depth = block
    codes = torch.randn(outputs, inputs, device=device).to(torch.float8_e4m3fn).view(torch.uint8)
    scales = (0.5 + torch.rand(outputs, -(-inputs // depth), device=device)) / 20
    scales = scales[torch.arange(outputs) // height]
    groups = torch.arange(inputs) // depth
    return FloatWeight(codes, scales, groups, E4M3, scales.new_ones(outputs), input_scale).sorted_by_group()[0]


def modules_of(count, weight):
    shapes = [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
    experts = [[Module(weight(index, *shape)) for shape in shapes] for index in range(count)]
    return [(up, down) for *up, down in experts]


@pytest.mark.parametrize("block", [(128, 128), (1, 1024), (1024, 1024)])
@pytest.mark.parametrize(("outputs", "gate"), [(512, "silu"), (300, None), (100, None)])
def test_the_stack_holds_the_same_weights(outputs, gate, block):
    weights = [fp8_weight(outputs, 200, block) for _ in range(2)]
    packer = Packer(matrix_of(weights[0]), 2, gate)
    for index, weight in enumerate(weights):
        packer.put(index, matrix_of(weight))
    stack = packer.stack()
    values = stack.codes.float() * stack.scales[..., None, None] * stack.output_scales[:, :, None, :, :, None]
    halves = values.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)[..., :200]
    held = torch.cat((halves[:, 0, : stack.half], halves[:, 1, : outputs - stack.half]), 1)
    assert torch.equal(held, torch.stack([weight.dequantize() for weight in weights]))
    assert stack.by_output == (block[0] == 1)


def squares(index, *shape, **keys):
    return fp8_weight(*shape, (128, 128), **keys)


@pytest.mark.parametrize(
    ("weight", "settings", "operation"),
    [
        (squares, {}, "fp8_expert_matmul"),
        (lambda index, *shape: fp8_weight(*shape, (1, 1024), input_scale=1.0 + index), {}, "fp8_expert_matmul"),
        (partial(squares, input_scale=None), {}, "expert_matmul"),
        (lambda index, *shape: squares(index, *shape, input_scale=None if index else "dynamic"), {}, "expert_matmul"),
        (lambda index, *shape: fp8_weight(*shape, (1 if index else 128, 128)), {}, "expert_matmul"),
        (squares, {"fp8_arithmetic": False}, "expert_matmul"),
        (squares, {"posing_as": CARDS["l4"]}, "expert_matmul"),
    ],
    ids=["squares", "static", "weight-only", "one is weight-only", "one has no squares", "turned off", "not hopper"],
)
def test_the_others_run_weight_only_and_that_is_no_fallback(weight, settings, operation):
    target = replace(Target(PosingAsGpu("cpu"), torch.bfloat16, 16, posing_as=CARDS["h100"]), **settings)
    modules = modules_of(2, weight)
    with mock.patch.multiple(selector, self_test=mock.Mock(), finish_work=mock.Mock(), is_poisoned=lambda _: False):
        ops = Ops(Selector(target), NormShape(HIDDEN), 256)
        Experts(ops, lambda: modules, Mixture(2, 1, True, HIDDEN), SILU)
    assert [name for name in ops.kernels if name.endswith("expert_matmul")] == [operation]
    assert (ops.fallbacks, ops.fit_cuda_graphs) == ([], True)


def test_after_a_failed_self_test_they_run_weight_only():
    def self_test(operation, *arguments):
        assert operation.name != "fp8_expert_matmul"

    modules = modules_of(2, squares)
    with mock.patch.multiple(selector, self_test=self_test, finish_work=mock.Mock(), is_poisoned=lambda _: False):
        target = Target(PosingAsGpu("cpu"), torch.bfloat16, 16, posing_as=CARDS["h100"])
        ops = Ops(Selector(target), NormShape(HIDDEN), 256)
        Experts(ops, lambda: modules, Mixture(2, 1, True, HIDDEN), SILU)
    assert "fp8_expert_matmul" not in ops.kernels
    assert "expert_matmul" in ops.kernels and ops.fit_cuda_graphs
    assert "fp8_expert_matmul" in ops.fallbacks[0]


def expected_of(x, logits, modules, mixture):
    def multiply(module, rows):
        return fp8_matmul(rows.float(), Fp8Matrix(matrix_of(module.weight), None, blocked=True))

    def mlp(up, down, rows):
        return multiply(down, activate(torch.cat([multiply(each, rows) for each in up], 1), SILU).to(x.dtype))

    routing = route(logits, Rule(mixture.top_k, True, mixture.shared))
    each = [partial(mlp, *expert) for expert in modules]
    return combine(each_expert(dispatch(x, routing, None), routing.starts, each, mixture.own), routing, mixture.own)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("block", "mixture", "disabled"),
    [
        ((128, 128), Mixture(257, 9, True, HIDDEN, shared=True), ()),
        ((1, 1024), Mixture(12, 3, True, HIDDEN, own=range(3, 7)), ()),
        ((128, 128), Mixture(8, 2, True, HIDDEN), ["gluon"]),
    ],
)
def test_one_graph_serves_any_routing(block, mixture, disabled):
    target = Target(torch.device("cuda", 0), torch.float16, 256)
    if not target.gpu.is_hopper:
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)
    modules = modules_of(len(mixture.held), lambda index, *shape: fp8_weight(*shape, block, "cuda"))
    ops = Ops(Selector(target, Rules(disabled=disabled)), NormShape(HIDDEN), 256)
    experts = Experts(ops, lambda: modules, mixture, SILU)
    assert (ops.kernels["fp8_expert_matmul"], ops.fallbacks) == ("triton" if disabled else "gluon", [])
    for tokens in (1, 5, 33, 250):
        x, logits = target.random(tokens, HIDDEN), target.random(tokens, mixture.experts)
        graph = torch.cuda.CUDAGraph()
        experts(x, logits)
        with torch.cuda.graph(graph):
            y = experts(x, logits)
        for values in (torch.randn_like(logits), torch.randn_like(logits[0])):  # then all choose the same experts
            logits.copy_(values)
            graph.replay()
            expected = expected_of(x, logits, modules, mixture)
            # A few values between the matrices round the other way. Without FP8 inputs the difference is 0.05.
            assert (y - expected).norm() <= 0.015 * expected.norm()
