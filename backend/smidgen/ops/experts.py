"""The operations of a mixture of experts, with the cases that test them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from smidgen.ops.linear import Linear, Matmul, expert_layout, operation_for
from smidgen.ops.selection import Cases, Operation, Run, gluon_kernel, kernel_module, triton_function, triton_kernel
from smidgen.ops.target import Target
from smidgen.weights import Weight
from smidgen_kernels.experts.reference import Routing as Routing
from smidgen_kernels.experts.reference import Rule, combine, dispatch, each_expert, route, route_and_dispatch
from smidgen_kernels.experts.reference import Scores as Scores
from smidgen_kernels.packed_matmul.packing import empty_stack, put


@dataclass(frozen=True)
class Mixture:
    experts: int
    top_k: int
    normalize: bool
    hidden: int
    ordered_inputs: int | None = None  # the length of each expert's order of inputs, if they have one
    shared: bool = False  # every token takes the last expert, which counts among `experts` and `top_k`
    ungated: bool = False  # and which has no logit
    scores: Scores = field(default_factory=Scores)
    has_bias: bool = False
    has_scales: bool = False
    own: range | None = None  # the rank's whole experts. Every rank routes every token, and computes only their rows

    @property
    def held(self) -> range:
        """The experts of which the rank has a part, or the whole."""
        return self.own or range(self.experts)

    @property
    def routed(self) -> int:
        return self.experts - self.shared

    def rule(self, bias: torch.Tensor | None, scales: torch.Tensor | None) -> Rule:
        assert (self.has_bias, self.has_scales) == (bias is not None, scales is not None)
        return Rule(self.top_k, self.normalize, self.shared, self.ungated, self.scores, bias, scales)


class ExpertWeight(NamedTuple):
    weight: Weight
    bias: torch.Tensor | None = None  # all the experts of a stack have one, or none has


class ExpertStack(Protocol):
    """One matrix of each expert. They are alike in shape and format, and each is packed into its place as it comes."""

    like: Linear[Weight]

    @property
    def matrix(self) -> Any:
        """In the kernels' layout."""

    def put(self, index: int, expert: ExpertWeight) -> None: ...


class PackedExpertStack:
    def __init__(self, target: Target, like: Linear[Weight], bias: torch.Tensor | None, count: int) -> None:
        self._target = target
        self.like = like
        self.matrix = empty_stack(expert_layout(target, like, bias), count)

    def put(self, index: int, expert: ExpertWeight) -> None:
        put(self.matrix, index, expert_layout(self._target, replace(self.like, weight=expert.weight), expert.bias))


@dataclass(frozen=True)
class ExpertLinear:
    stack: ExpertStack
    read_again: Callable[[], Iterable[ExpertWeight]]  # as they were before packing, which only the self-test needs
    mixture: Mixture


def random_routing(target: Target, mixture: Mixture, tokens: int) -> Routing:
    return route(_tying_logits(target, mixture, tokens), _rule(target, mixture))


def _tying_logits(target: Target, mixture: Mixture, tokens: int) -> torch.Tensor:
    """Many experts tie: the logits are quarters, or their sigmoids are multiples of 1/64."""
    logits = target.random(tokens, mixture.experts - mixture.ungated)
    if mixture.scores.sigmoid:
        return ((64 * logits.float().sigmoid()).round().clamp(1, 63) / 64).logit()
    return (4 * logits).round() / 4


def _rule(target: Target, mixture: Mixture) -> Rule:
    noise = target.random(2, mixture.routed).float()
    bias = (4 * noise[0]).round() / 4
    if mixture.scores.sigmoid:  # no two experts or groups may come so close that a sigmoid's rounding decides
        bias = bias / 16 + torch.arange(mixture.routed, device=target.device) / (128 * mixture.routed)
    return mixture.rule(bias if mixture.has_bias else None, 1 + noise[1] / 4 if mixture.has_scales else None)


def _orders(target: Target, mixture: Mixture) -> torch.Tensor | None:
    if not mixture.ordered_inputs:
        return None
    return target.random(mixture.experts, mixture.ordered_inputs).argsort().int() % mixture.hidden


def _route_cases(target: Target, mixture: Mixture) -> Cases:
    few = kernel_module("experts.sorting").FEW_PAIRS // mixture.top_k
    for tokens in (min(few, 37), few + 3):  # one for each way to sort
        yield _tying_logits(target, mixture, tokens), _rule(target, mixture)


def _dispatch_cases(target: Target, mixture: Mixture) -> Cases:
    yield target.random(5, mixture.hidden), random_routing(target, mixture, 5), _orders(target, mixture)


def _route_and_dispatch_cases(target: Target, mixture: Mixture) -> Cases:
    for tokens in (1, 3):  # with many, it launches the kernels of `route` and `dispatch`
        x = target.random(tokens, mixture.hidden)
        logits = _tying_logits(target, mixture, tokens)
        yield x, logits, _rule(target, mixture), _orders(target, mixture)


def _combine_cases(target: Target, mixture: Mixture) -> Cases:
    yield target.random(5 * mixture.top_k, mixture.hidden), random_routing(target, mixture, 5), mixture.own


def _matmul_reference(target: Target, linear: ExpertLinear) -> Run:
    like = linear.stack.like

    def reference(expert: ExpertWeight) -> Run:
        multiply = operation_for(like.weight).reference(target, Linear(expert.weight))
        bias = 0 if expert.bias is None else expert.bias.to(target.dtype)
        activate = like.activate or (lambda y: y)
        return lambda x: activate(multiply(x) + bias)

    return partial(each_expert, experts=[reference(expert) for expert in linear.read_again()], own=linear.mixture.own)


def stacked_layout(target: Target, linear: ExpertLinear) -> object:
    return linear.stack.matrix


def _matmul_on_gpu(module: str, target: Target, linear: ExpertLinear) -> Run:
    kernel = partial(kernel_module(f"packed_matmul.{module}").expert_matmul, gpu=target.gpu, own=linear.mixture.own)
    return Matmul(kernel, linear.stack.matrix, linear.stack.like.unfused_expert_activation)


def skewed_routing(target: Target, mixture: Mixture, tokens: int) -> Routing:
    """Some experts are far busier than others. The rank's take every row, as a kernel leaves others unwritten."""
    logits = target.random(tokens, mixture.experts) + target.random(mixture.experts)
    routing = route(logits, Rule(mixture.top_k, normalize=False))
    routing.starts[: mixture.held.start + 1] = 0
    routing.starts[mixture.held.stop :] = tokens * mixture.top_k
    return routing


def matmul_cases(target: Target, linear: ExpertLinear, choose: Callable[[int, int, int, int], object]) -> Cases:
    """One for each choice that a kernel makes from the rows, outputs, inputs and experts."""
    outputs, inputs = linear.stack.like.weight.shape
    mixture = linear.mixture

    def choice(tokens: int, padded_outputs: int) -> object:
        return choose(tokens * mixture.top_k, padded_outputs, inputs, mixture.experts)

    covering = kernel_module("packed_matmul.tiles").rows_covering_choices
    for tokens in covering(choice, target.max_tokens, outputs, mixture.top_k):
        yield target.random(tokens * mixture.top_k, inputs), skewed_routing(target, mixture, tokens).starts


def _matmul_cases(target: Target, linear: ExpertLinear) -> Cases:
    tiles = kernel_module("packed_matmul.tiles")

    def choose(rows: int, outputs: int, inputs: int, experts: int) -> object:
        return tiles.choose_for_experts(target.gpu, rows, outputs, inputs, experts), tiles.has_many_rows(rows, experts)

    return matmul_cases(target, linear, choose)


def _routing_step(reference: Run, cases: Callable[[Target, Mixture], Cases]) -> Operation[Mixture]:
    name = reference.__name__
    return Operation(f"expert_{name}", lambda *_: reference, (triton_function("experts", name),), cases)


ROUTE = _routing_step(route, _route_cases)
DISPATCH = _routing_step(dispatch, _dispatch_cases)
# One launch for few tokens. It goes by the name of `route`, and runs only where the kernels of both steps do.
ROUTE_AND_DISPATCH = replace(_routing_step(route_and_dispatch, _route_and_dispatch_cases), name=ROUTE.name)
COMBINE = _routing_step(combine, _combine_cases)
EXPERT_MATMUL = Operation(
    "expert_matmul",
    _matmul_reference,
    (
        replace(gluon_kernel(partial(_matmul_on_gpu, "gluon_experts")), lay_out=stacked_layout),
        replace(triton_kernel(partial(_matmul_on_gpu, "triton_kernel")), lay_out=stacked_layout),
    ),
    _matmul_cases,
)
