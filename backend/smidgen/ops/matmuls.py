"""The operations that have weight matrices, each bound to a kernel."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from smidgen.ops.experts import (
    COMBINE,
    DISPATCH,
    EXPERT_MATMUL,
    ROUTE,
    ROUTE_AND_DISPATCH,
    ExpertLinear,
    ExpertStack,
    ExpertWeight,
    Mixture,
    PackedExpertStack,
)
from smidgen.ops.few_rows import by_rows
from smidgen.ops.few_tokens import FewTokenExperts, Stacks, few_token_experts
from smidgen.ops.float32_matmul import FLOAT32_MATMUL
from smidgen.ops.fp8 import FP8_MATMUL, fp8_matrix, rounds_inputs
from smidgen.ops.fp8_experts import FP8_EXPERT_MATMUL, FP8_EXPERT_MLP, Fp8ExpertStack, Fp8Mlp, multiplies_in_fp8
from smidgen.ops.fp8_over_4_bits import FP8_OVER_4_BITS, ExactOrFp8, NarrowLinear, has_4_bits
from smidgen.ops.linear import Linear, Matmul, operation_for
from smidgen.ops.lora import EXPERT_TILES, LORA, LoraShape
from smidgen.ops.selection import REFERENCE, Run
from smidgen.ops.selector import Selector
from smidgen.weights import DenseWeight, FloatWeight, Weight
from smidgen_kernels.activation.reference import Activation
from smidgen_kernels.experts.reference import Routing, Rule, each_expert, route_and_dispatch


class Matmuls:
    def __init__(self, selector: Selector, activation: Callable[[Activation, int], Run]) -> None:
        self._selector = selector
        self._activation = activation

    def linear(
        self,
        weight: Weight,
        activation: Activation | None = None,
        may_be_lossy: bool = False,
        bias: torch.Tensor | None = None,
    ) -> Matmul:
        """x times the weight, and then the activation or the bias. `fp8_activations` applies where `may_be_lossy`."""
        linear = self._linear(weight, activation)
        complete = partial(by_rows, self._selector, inputs=weight.shape[1], bias=bias)
        kind = _kind(weight, activation)
        if isinstance(weight, FloatWeight) and rounds_inputs(self._selector.target, weight):
            matrix = fp8_matrix(weight)
            problem = Linear(matrix, activation, linear.activate)
            fp8_kind = f"{kind}, in blocks" if matrix.blocked else kind
            if run := self._selector.fast(FP8_MATMUL, problem, fp8_kind):
                return complete(cast(Matmul, run), kind=fp8_kind)
        exact = cast(Matmul, self._selector.choose(operation_for(weight), linear, kind))
        if may_be_lossy and self._selector.target.fp8_activations and has_4_bits(weight):
            return self._in_fp8_too(NarrowLinear(linear, exact), kind, bias)
        clipping = _clipping(exact, weight)
        return complete(clipping, kind=kind if clipping is exact else None)

    def in_float32(self, weight: Weight) -> Matmul:
        """Like `linear`, of a dense weight, with a result that is not rounded to the target's dtype."""
        assert isinstance(weight, DenseWeight)
        if self._selector.target.dtype == torch.float32:
            return self.linear(weight)
        return cast(Matmul, self._selector.choose(FLOAT32_MATMUL, Linear(weight), f"{_kind(weight, None)}, to float32"))

    def _in_fp8_too(self, narrow: NarrowLinear, kind: str, bias: torch.Tensor | None) -> Matmul:
        """A GPU has no use for the reference, since the exact kernel is faster. A CPU runs it to show the cost."""
        in_fp8 = None
        if self._selector.target.device.type == "cpu":
            in_fp8 = self._selector.choose(FP8_OVER_4_BITS, narrow, kind)
        elif narrow.exact.is_chained:  # otherwise there are no packed weights to share
            in_fp8 = self._selector.fast(FP8_OVER_4_BITS, narrow, kind)
        complete = partial(by_rows, self._selector, inputs=narrow.linear.weight.shape[1], bias=bias)
        exact = complete(narrow.exact, kind=kind)
        return ExactOrFp8.of(exact, complete(cast(Matmul, in_fp8), kind=None)) if in_fp8 else exact

    def lora(self, shape: LoraShape) -> Run:
        operation = replace(LORA, precision=self._selector.target.dtype)  # even where its result is in float32
        return self._selector.choose(operation, shape, shape)

    def expert_tiles(self, mixture: Mixture) -> Run:
        return self._selector.choose(EXPERT_TILES, mixture, f"tiles of {mixture}")

    def routing(self, mixture: Mixture) -> tuple[Run, Run]:
        """The way to the experts, from x, the logits, the rule and the orders to the routed rows; and `combine`."""
        selector = self._selector
        route = selector.choose(ROUTE, mixture, mixture)
        dispatch = selector.choose(DISPATCH, mixture, mixture)
        combine = selector.choose(COMBINE, mixture, mixture)
        fused = None
        if REFERENCE not in selector.chosen[ROUTE.name] | selector.chosen[DISPATCH.name]:
            fused = selector.fast(ROUTE_AND_DISPATCH, mixture, f"{mixture} with dispatch")
        run = fused or partial(route_and_dispatch, route=route, dispatch=dispatch)

        def send(
            x: torch.Tensor, logits: torch.Tensor, rule: Rule, orders: torch.Tensor | None
        ) -> tuple[torch.Tensor, Routing]:
            rows, *routing = run(x, logits.float() if rule.scores.sigmoid else logits, rule, orders)
            return rows, Routing(*routing)

        return send, combine

    def route(self, mixture: Mixture) -> Run:
        """From the logits and the rule to the routing alone, for a kernel that gathers the rows itself."""
        route = self._selector.choose(ROUTE, mixture, mixture)
        return lambda logits, rule: route(logits.float() if rule.scores.sigmoid else logits, rule)

    @property
    def can_stack_experts(self) -> bool:
        return self._selector.has_kernel_for(EXPERT_MATMUL)

    def expert_stack(self, like: ExpertWeight, count: int, activation: Activation | None) -> ExpertStack:
        target = self._selector.target
        linear = self._linear(like.weight, activation)
        if multiplies_in_fp8(target, like) and self._selector.has_kernel_for(FP8_EXPERT_MATMUL):
            return Fp8ExpertStack(target, linear, count)
        return PackedExpertStack(target, linear, like.bias, count)

    def put_expert(self, stack: ExpertStack, index: int, expert: ExpertWeight) -> bool:
        """False if it is not like the others."""
        kind = _kind(expert.weight, stack.like.activation)
        stack_kind = _kind(stack.like.weight, stack.like.activation)
        if kind != stack_kind:
            self.cannot_stack_experts(f"they differ, as in {stack_kind} and {kind}")
            return False
        stack.put(index, expert)
        return True

    def expert_linear(
        self, stack: ExpertStack, read_again: Callable[[], Iterable[ExpertWeight]], mixture: Mixture
    ) -> Matmul | None:
        """One kernel for all the experts, if it passes its self-test. It takes x and each expert's first row."""
        kind = f"{mixture.experts} of {_kind(stack.like.weight, stack.like.activation)}"
        if mixture.own:
            kind += f", from expert {mixture.own.start} to {mixture.own.stop - 1}"
        is_fp8 = isinstance(stack, Fp8ExpertStack)
        if stack.matrix is None:
            return None
        if is_fp8 and stack.matrix.by_output:
            kind += ", scaled by output"
        if not is_fp8 and stack.matrix.bias is not None:
            kind += ", with biases"
        operation = FP8_EXPERT_MATMUL if is_fp8 else EXPERT_MATMUL
        run = self._selector.fast(operation, ExpertLinear(stack, read_again, mixture), kind)
        return _clipping(cast(Matmul, run), stack.like.weight) if run else None

    def expert_mlp(self, stacks: Sequence[ExpertStack], up: Matmul, down: Matmul, mixture: Mixture) -> Run | None:
        """Both matrices in one go, from x and the routing, where a kernel has that. See `FP8_EXPERT_MLP`."""
        if not (up.gate and all(isinstance(each, Fp8ExpertStack) and not _limit(each.like.weight) for each in stacks)):
            return None
        if not self._selector.chosen[FP8_EXPERT_MATMUL.name] <= {"gluon"}:
            return None
        kinds = [(_kind(each.like.weight, each.like.activation), each.matrix.by_output) for each in stacks]
        return self._selector.fast(FP8_EXPERT_MLP, Fp8Mlp(up, down, mixture), f"both of {kinds}, for {mixture}")

    def few_token_experts(self, stacks: Stacks, up: Linear[Weight], down: Weight) -> FewTokenExperts | None:
        """`up` and `down` are like each expert's."""
        if _limit(up.weight) or _limit(down):
            return None
        kind = f"{_kind(up.weight, up.activation)} and {_kind(down, None)}"
        return few_token_experts(self._selector, stacks, kind)

    def cannot_stack_experts(self, reason: str) -> None:
        self._selector.fell_back("No kernel takes all the experts of a layer", f"{EXPERT_MATMUL.name}: {reason}")

    def one_by_one(self, own: range | None) -> Run:
        """What runs where there is no `expert_linear`. It takes the same arguments, and then the experts."""
        self._selector.fits_cuda_graphs = False
        return partial(each_expert, own=own)

    def _linear(self, weight: Weight, activation: Activation | None) -> Linear[Any]:
        activate = activation and self._activation(activation, weight.shape[0] // (1 + activation.gated))
        return Linear(weight, activation, activate)


def _limit(weight: Weight) -> float | None:
    return weight.input_limit if isinstance(weight, FloatWeight) else None


def _clipping(matmul: Matmul, weight: Weight) -> Matmul:
    """Applies the weight's `input_limit` for a kernel that does not round its inputs, so that all devices agree."""
    limit = _limit(weight)
    if limit is None:
        return matmul
    return replace(matmul, kernel=lambda x, *others: matmul.kernel(x.clamp(-limit, limit), *others))


def _kind(weight: Weight, activation: Activation | None) -> str:
    """Weights of one kind launch the same variants."""
    kind = str(list(weight.shape))
    if activation:
        kind += f" with gated {activation.function}" if activation.gated else f" with {activation.function}"
    if isinstance(weight, DenseWeight):
        return f"{kind}, {weight.values.dtype}"
    table = f" ({weight.table[1]:g}, ...)" if isinstance(weight, FloatWeight) else ""
    return f"{kind}, {weight.bits} bits{table} in groups of {weight.group_size}"
