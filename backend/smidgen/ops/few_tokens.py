"""A mixture of experts in three kernels, for very few tokens: the choice, the way into the experts and the way out."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from smidgen.ops.experts import ROUTE, Mixture
from smidgen.ops.few_rows import FEW_ROWS_MATMUL
from smidgen.ops.linear import Matmul
from smidgen.ops.norm import NORM, NormShape
from smidgen.ops.selection import REFERENCE, Cases, Operation, Run, gluon_kernel, kernel_module, triton_kernel
from smidgen.ops.selector import Selector
from smidgen.ops.target import Target
from smidgen_kernels.experts.limits import MOST_LOGITS, WIDEST_ROUTER
from smidgen_kernels.experts.reference import Router as Router
from smidgen_kernels.experts.reference import norm_and_choose
from smidgen_kernels.few_rows.layouts import layout_of, most_tokens
from smidgen_kernels.norm.reference import Norm, add_norm


class Choice(NamedTuple):
    experts: torch.Tensor  # int32 [tokens, top_k]
    shares: torch.Tensor  # float32 [tokens, top_k]


class Stacks(NamedTuple):
    """With their kernels for many rows, which have passed their tests and are the reference."""

    up: Matmul
    down: Matmul
    mixture: Mixture
    width: int  # down's inputs


@dataclass(frozen=True)
class FewTokenExperts:
    stacks: Stacks
    into: Run
    out_of: Run
    most_tokens: int

    def __call__(self, x: torch.Tensor, choice: Choice) -> torch.Tensor:
        up, down, *_ = self.stacks
        rows = self.into(x, choice.experts, up.matrix)
        return self.out_of(up.activate(rows) if up.activate else rows, *choice, down.matrix)


class RouterShape(NamedTuple):
    mixture: Mixture
    stream: NormShape
    norms: int


def _by_pair(matmul: Matmul, rows: torch.Tensor, experts: torch.Tensor, count: int) -> torch.Tensor:
    by_expert, pairs = experts.flatten().sort(stable=True)
    starts = torch.searchsorted(by_expert, torch.arange(count + 1, device=rows.device), out_int32=True)
    y: torch.Tensor = matmul.kernel(rows[pairs], matmul.matrix, starts)
    return y[pairs.argsort()]


def _into_reference(target: Target, stacks: Stacks) -> Run:
    count, top_k = stacks.mixture.experts, stacks.mixture.top_k
    return lambda x, experts, *_: _by_pair(stacks.up, x.repeat_interleave(top_k, 0), experts, count)


def _out_of_reference(target: Target, stacks: Stacks) -> Run:
    def out_of(rows: torch.Tensor, experts: torch.Tensor, shares: torch.Tensor, _: object) -> torch.Tensor:
        y = _by_pair(stacks.down, rows, experts, stacks.mixture.experts)
        return (y.unflatten(0, shares.shape) * shares[..., None]).sum(1).to(y.dtype)

    return out_of


def _random_choice(target: Target, mixture: Mixture) -> Choice:
    shares, experts = target.random(2, mixture.experts).float().softmax(1).topk(mixture.top_k)
    return Choice(experts.int(), shares)


def _into_cases(target: Target, stacks: Stacks) -> Cases:
    experts = _random_choice(target, stacks.mixture).experts
    yield target.random(2, stacks.mixture.hidden), experts, stacks.up.matrix


def _out_of_cases(target: Target, stacks: Stacks) -> Cases:
    rows = target.random(2 * stacks.mixture.top_k, stacks.width)
    yield rows, *_random_choice(target, stacks.mixture), stacks.down.matrix


def _gluon(function: str, target: Target, stacks: Stacks) -> Run:
    kernel: Run = getattr(kernel_module("few_rows.gluon_kernel"), function)
    return kernel


def _clear_logits(target: Target, mixture: Mixture, tokens: int) -> torch.Tensor:
    """So far apart that no rounding changes a choice, of experts or of groups."""
    falling = 1 - torch.arange(mixture.routed, device=target.device) / 8
    turn = mixture.routed // mixture.scores.groups if mixture.scores.groups > 1 else 3
    logits = torch.stack([falling.roll(turn * (token + 1)) for token in range(tokens)])
    return torch.cat((logits, logits.new_full((tokens, int(mixture.shared and not mixture.ungated)), 0.5)), 1)


def _choose_cases(target: Target, shape: RouterShape) -> Cases:
    mixture = shape.mixture
    hidden = shape.stream.hidden
    x, residual = (half.clone() for half in target.random(4, hidden).chunk(2))
    branch_weight, *weights = (1 + row.float() / 4 for row in target.random(1 + shape.norms, hidden))
    norms = tuple(Norm(weight, 1e-5) for weight in weights)
    noise = target.random(2, mixture.routed).float().clamp(-2, 2)
    bias = noise[0] * (0 if mixture.scores.sigmoid else 1 / 64)
    rule = mixture.rule(bias if mixture.has_bias else None, 1 + noise[1] / 4 if mixture.has_scales else None)
    logits = _clear_logits(target, mixture, len(x))
    for branch in (None, branch_weight)[: 1 + shape.stream.branch_norms]:
        first, second = add_norm(x, residual, branch, norms[-1], None)[0].float()
        # Each is at right angles to the other token, so the matrix gives each token its own logits.
        apart = (
            first - second * (first @ second) / (second @ second),
            second - first * (first @ second) / (first @ first),
        )
        duals = torch.stack((apart[0] / (apart[0] @ first), apart[1] / (apart[1] @ second)))
        yield x, residual, branch, norms, Router((logits.T @ duals).to(target.dtype), rule)


def _choose_triton(target: Target, shape: RouterShape) -> Run:
    return partial(kernel_module("experts.router").norm_and_choose, gpu=target.gpu)


INTO_EXPERTS = Operation(
    FEW_ROWS_MATMUL.name, _into_reference, (gluon_kernel(partial(_gluon, "into_experts")),), _into_cases
)
OUT_OF_EXPERTS = Operation(
    FEW_ROWS_MATMUL.name, _out_of_reference, (gluon_kernel(partial(_gluon, "out_of_experts")),), _out_of_cases
)
NORM_AND_CHOOSE = Operation(ROUTE.name, lambda *_: norm_and_choose, (triton_kernel(_choose_triton),), _choose_cases)


def few_token_experts(selector: Selector, stacks: Stacks, kind: str) -> FewTokenExperts | None:
    """None unless the rank has a part of every expert, and the kernel's registers hold a tile."""
    mixture = stacks.mixture
    if mixture.own or not selector.has_kernel_for(INTO_EXPERTS):
        return None
    most = most_tokens(stacks.up.matrix, stacks.down.matrix, mixture.hidden, stacks.width, mixture.top_k)
    layouts = f"{layout_of(stacks.up.matrix)} and {layout_of(stacks.down.matrix)}"
    kind = f"{mixture.top_k} of {mixture.experts} of {kind}, as {layouts}"
    into = selector.fast(INTO_EXPERTS, stacks, f"into {kind}") if most else None
    out_of = selector.fast(OUT_OF_EXPERTS, stacks, f"out of {kind}") if into else None
    return FewTokenExperts(stacks, into, out_of, most) if into and out_of else None


def norm_and_choice(selector: Selector, shape: RouterShape) -> Run | None:
    """It runs only where the kernels do whose work it takes over."""
    is_thin = shape.mixture.experts <= MOST_LOGITS and shape.stream.hidden <= WIDEST_ROUTER
    if shape.stream.layer_norm or not is_thin or REFERENCE in selector.chosen[ROUTE.name] | selector.chosen[NORM.name]:
        return None
    return selector.fast(replace(NORM_AND_CHOOSE, precision=selector.target.dtype), shape, shape)
