"""The experts' kernels against each expert's dense matrices, with the same routing, so that no near tie can tip."""

from dataclasses import replace

import pytest
import torch

from smidgen.model.experts import Experts
from smidgen.model.layers.moe import Moe
from smidgen.model.projection import Module, Projection
from smidgen.ops import Activation, NormShape, Ops, Selector, Target
from smidgen.ops.experts import Mixture
from smidgen.weights import DenseWeight, FloatWeight, IntWeight
from smidgen_kernels.activation.reference import activate
from smidgen_kernels.experts.reference import Rule, route
from support.models import LIMITS, relative_error

pytestmark = pytest.mark.gpu

HIDDEN, WIDTH = 384, 192
SILU = Activation("silu", gated=True)


def in_act_order(values, seed):
    order = torch.randperm(values.shape[1], generator=torch.Generator().manual_seed(seed))
    return IntWeight.quantize(values, 4, 64).take_in(order)


# From the values, the expert's index and the module's.
ALIKE = {
    "dense": lambda values, *_: DenseWeight(values),
    "int8": lambda values, *_: IntWeight.quantize(values, 8),
    "nf4": lambda values, *_: FloatWeight.to_nf4(values),
    "static fp8": lambda values, expert, part: replace(FloatWeight.to_fp8(values), input_scale=1.0 + expert + part),
    "act-order": lambda values, expert, part: in_act_order(values, expert),
}
UNLIKE = {
    "one is dense": lambda values, expert, part: IntWeight.quantize(values, 4) if expert else DenseWeight(values),
    "gate and up differ": lambda values, expert, part: in_act_order(values, part),
}


def build(scheme, count, top_k, shared=False):
    torch.manual_seed(0)
    target = Target(torch.device("cuda", 0), torch.float16, 256, fp8_arithmetic=False)
    ops, shapes = Ops(Selector(target), NormShape(HIDDEN), 256), [(WIDTH, HIDDEN)] * 2 + [(HIDDEN, WIDTH)]
    router = (torch.randn(count, HIDDEN, device="cuda") / 10).half()
    weights = [
        [scheme(torch.randn(shape, device="cuda").half() / 20, expert, part) for part, shape in enumerate(shapes)]
        for expert in range(count)
    ]
    modules = [([Module(gate), Module(up)], Module(down)) for gate, up, down in weights]

    def expected(x):
        routing, results = route(torch.nn.functional.linear(x, router), Rule(top_k, True, shared)), []
        for gate, up, down in ([weight.dequantize().T for weight in each] for each in weights):
            results.append(activate(x.float() @ torch.cat((gate, up), 1), SILU) @ down)
        chosen = torch.stack(results, 1)[torch.arange(len(x))[:, None], routing.experts]
        return (chosen * routing.shares[..., None]).sum(1).cpu()

    experts = Experts(ops, lambda: modules, Mixture(count, top_k, True, HIDDEN, shared=shared), SILU)
    return ops, Moe(Projection(ops, [Module(DenseWeight(router))]), experts), expected


@pytest.mark.parametrize(
    ("scheme", "count", "top_k", "shared"),
    [
        *((name, 8, 2, False) for name in ALIKE),
        ("act-order", 128, 8, False),
        ("act-order", 9, 3, True),
        ("static fp8", 257, 9, True),
    ],
)
def test_one_graph_serves_any_routing(scheme, count, top_k, shared):
    ops, experts, expected = build(ALIKE[scheme], count, top_k, shared)
    kernel = "gluon" if ops.target.gpu.is_hopper else "triton"
    assert (ops.kernels["expert_matmul"], ops.fallbacks, ops.fit_cuda_graphs) == (kernel, [], True)
    for tokens in (1, 5, 8, 9, 250):
        x, graph = ops.target.random(tokens, HIDDEN), torch.cuda.CUDAGraph()
        experts(x)
        with torch.cuda.graph(graph):
            y = experts(x)
        for values in (torch.randn_like(x), torch.randn_like(x[0])):  # with the second, all choose the same experts
            x.copy_(values)
            graph.replay()
            assert relative_error(y, expected(x)) < LIMITS["float16"]


def test_a_token_that_is_not_a_number_spoils_no_other():
    ops, experts, expected = build(ALIKE["int8"], 8, 2)
    x = ops.target.random(9, HIDDEN)
    x[0] = torch.nan
    y = experts(x)
    assert y[0].isnan().all()
    assert relative_error(y[1:], expected(x[1:].clone())) < LIMITS["float16"]


@pytest.mark.parametrize("scheme", UNLIKE)
def test_unlike_experts_run_one_by_one_and_say_so(scheme, caplog):
    ops, experts, expected = build(UNLIKE[scheme], 4, 2)
    assert not ops.fit_cuda_graphs
    assert "differ" in ops.fallbacks[0]
    assert ops.fallbacks[0] in caplog.text
    x = ops.target.random(7, HIDDEN)
    assert relative_error(experts(x), expected(x)) < LIMITS["float16"]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("tokens", [128, 129, 8192, 20000])
def test_routing_a_long_prompt(tokens, shared):
    """The last has more chunks than are scanned at a time."""
    from smidgen_kernels.experts import triton_kernel

    target = Target(torch.device("cuda", 0), torch.bfloat16, tokens)
    logits = target.random(tokens, 256 + shared) + target.random(256 + shared)
    arguments = (logits, Rule(8 + shared, True, shared))
    for result, expected in zip(triton_kernel.route(*arguments, target.gpu), route(*arguments), strict=True):
        torch.testing.assert_close(result, expected)
