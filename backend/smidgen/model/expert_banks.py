"""The two ways to hold a rank's experts: stacked, for one kernel, or as an MLP each.

A bank takes the rows that routing has sorted by expert, and gives a row for each.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple

import torch

from smidgen.checkpoint import Axis
from smidgen.checkpoint.adapters.experts import ExpertModules
from smidgen.model.lora import LoraBatch, LoraLayer, LoraTarget
from smidgen.model.projection import Mlp, Module, fold_order, fuse
from smidgen.ops import Activation, Ops
from smidgen.ops.experts import ExpertStack, ExpertWeight, Mixture, PackedExpertStack, Routing
from smidgen.ops.few_tokens import FewTokenExperts, Stacks
from smidgen.ops.fp8_experts import Fp8ExpertStack
from smidgen.ops.linear import Matmul
from smidgen.ops.lora import slots_of_rows, tiles_of
from smidgen.ops.selection import Run
from smidgen.weights import FloatWeight

Expert = tuple[Sequence[Module], Module]  # the modules before the activation, and the one after
ReadExperts = Callable[[], Iterable[Expert]]  # from the checkpoint, each when its turn comes


def for_adapters(expert: Expert, modules: ExpertModules | None, index: int) -> Expert:
    """With a target for each of its parts, however the checkpoint holds them. Without `modules`, with none."""
    up, down = expert
    if modules is None:
        return [replace(module, lora_target=None) for module in up], replace(down, lora_target=None)
    assert down.lora_target
    columns = down.lora_target.inputs
    hidden = Axis(modules.hidden_size)
    if modules.is_gated and len(up) == 1:
        up = [up[0].take_out(half) for half in torch.arange(up[0].weight.shape[0]).chunk(2)]
    axes = [(columns, hidden)] * len(up) + [(hidden, columns)]
    *up, down = (
        replace(module, lora_target=LoraTarget(modules.module(index, part), outputs, inputs, experts=modules))
        for module, part, (outputs, inputs) in zip((*up, down), modules.shapes, axes, strict=True)
    )
    return up, down


class OneByOne:
    orders = None  # each MLP gathers its own inputs
    from_tokens = None
    few_tokens = None

    def __init__(self, ops: Ops, read: ReadExperts, mixture: Mixture, activation: Activation) -> None:
        self._target = ops.target
        self._held = mixture.held
        self._mlps = [Mlp(ops, up, down, activation) for up, down in read()]
        self._each_expert = ops.matmuls.one_by_one(mixture.own)
        self.projections = [projection for mlp in self._mlps for projection in mlp.projections]
        self.nbytes = sum(mlp.nbytes for mlp in self._mlps)

    def __call__(self, x: torch.Tensor, routing: Routing, lora: LoraBatch | None) -> torch.Tensor:
        if lora is None:
            return self._each_expert(x, routing.starts, self._mlps)
        slots = slots_of_rows(lora.tiles, routing)

        def adapted(mlp: Mlp, start: int, end: int, rows: torch.Tensor) -> torch.Tensor:
            return mlp(rows, lora._replace(tiles=self._target.ints(tiles_of(slots[start:end]))))

        spans = pairwise(routing.starts[self._held.start : self._held.stop + 1].tolist())
        experts = [partial(adapted, mlp, *span) for mlp, span in zip(self._mlps, spans, strict=True)]
        return self._each_expert(x, routing.starts, experts)


class _StackedProjection:
    """One matrix of each expert, and the activation after it."""

    def __init__(
        self, ops: Ops, stack: ExpertStack, matmul: Matmul, bare: Matmul, targets: list[list[LoraTarget]]
    ) -> None:
        self.matmul = matmul
        self.nbytes = matmul.nbytes
        self.lora_layer = None
        if ops.target.adapts_experts:
            # Adapters come before the activation. Their kernel applies a gate that the packed matmul would have.
            is_packed = isinstance(stack, PackedExpertStack)
            gate = matmul.gate if is_packed else None
            limit = stack.matrix.limit if is_packed else None
            self._bare = bare
            self._activate = None if gate else stack.like.activate
            self.lora_layer = LoraLayer(ops, targets[0], gate=gate, limit=limit, may_read_early=True, stack=targets)

    def __call__(self, x: torch.Tensor, starts: torch.Tensor, lora: LoraBatch | None) -> torch.Tensor:
        if not (lora and self.lora_layer):
            return self.matmul(x, starts)
        y = self.lora_layer(x, self._bare(x, starts), lora)
        return self._activate(y) if self._activate else y


class Stacked:
    def __init__(
        self,
        ops: Ops,
        mixture: Mixture,
        up: _StackedProjection,
        down: _StackedProjection,
        orders: torch.Tensor | None,
        from_tokens: Run | None,
        few_tokens: FewTokenExperts | None,
    ) -> None:
        self.few_tokens = few_tokens
        self.from_tokens = from_tokens  # a faster way for many rows without adapters, which needs no sorted copy of x
        self._held = mixture.held
        self._tiles = ops.matmuls.expert_tiles(mixture) if ops.target.adapts_experts else None
        self.projections = (up, down)
        self.orders = orders  # [experts, inputs]: the columns as each expert wants them
        self.nbytes = up.nbytes + down.nbytes

    def __call__(self, x: torch.Tensor, routing: Routing, lora: LoraBatch | None) -> torch.Tensor:
        if lora and self._tiles:
            lora = lora._replace(tiles=self._tiles(lora.tiles, routing, self._held, lora.slots.count))
        up, down = self.projections
        return down(up(x, routing.starts, lora), routing.starts, lora)


class _Fused(NamedTuple):
    up: ExpertWeight
    down: ExpertWeight
    order: torch.Tensor | None  # of up's inputs
    up_targets: list[LoraTarget]
    down_targets: list[LoraTarget]


def stacked(
    ops: Ops, read: ReadExperts, mixture: Mixture, activation: Activation, has_bias: bool, weight_only: bool = False
) -> Stacked | None:
    """None if they cannot be. No expert is kept once it is in the stacks, so a self-test reads them again."""
    matmuls = ops.matmuls
    fused = partial(_fused, ops=ops, activation=activation, has_bias=has_bias, weight_only=weight_only)
    orders = []
    up_targets = []
    down_targets = []
    for index, expert in enumerate(map(fused, read())):
        if expert is None:
            matmuls.cannot_stack_experts("an expert's gate and up differ in their format or in their act-order")
            return None
        if index == 0:
            ups = matmuls.expert_stack(expert.up, len(mixture.held), activation)
            downs = matmuls.expert_stack(expert.down, len(mixture.held), None)
        if not (matmuls.put_expert(ups, index, expert.up) and matmuls.put_expert(downs, index, expert.down)):
            return None
        orders.append(expert.order)
        up_targets.append(expert.up_targets)
        down_targets.append(expert.down_targets)
    up = _projection(ops, ups, lambda: (each.up for each in map(fused, read()) if each), mixture, up_targets)
    down = up and _projection(
        ops, downs, lambda: (each.down for each in map(fused, read()) if each), mixture, down_targets
    )
    if up and down:
        table = _order_table(ops, orders, mixture, inputs=ups.like.weight.shape[1])
        from_tokens = matmuls.expert_mlp((ups, downs), up.matmul, down.matmul, mixture) if table is None else None
        stacks = Stacks(up.matmul, down.matmul, mixture, width=downs.like.weight.shape[1])
        few_tokens = matmuls.few_token_experts(stacks, ups.like, downs.like.weight) if table is None else None
        return Stacked(ops, mixture, up, down, table, from_tokens, few_tokens)
    if not isinstance(downs if up else ups, Fp8ExpertStack):
        return None
    del up, ups, downs  # there may be no room for both layouts
    return stacked(ops, read, mixture, activation, has_bias, weight_only=True)


def _projection(
    ops: Ops,
    stack: ExpertStack,
    read_again: Callable[[], Iterable[ExpertWeight]],
    mixture: Mixture,
    targets: list[list[LoraTarget]],
) -> _StackedProjection | None:
    matmul = ops.matmuls.expert_linear(stack, read_again, mixture)
    bare = matmul
    if matmul and ops.target.adapts_experts:
        if isinstance(stack, Fp8ExpertStack):
            bare = ops.matmuls.expert_linear(stack.before_lora(), read_again, mixture)
        else:
            bare = matmul.before_lora()
    return _StackedProjection(ops, stack, matmul, bare, targets) if matmul and bare else None


def _fused(expert: Expert, ops: Ops, activation: Activation, has_bias: bool, weight_only: bool) -> _Fused | None:
    """None unless the weights before the activation can be one."""
    up, down = expert
    rounds = not weight_only and all(_rounds_inputs(module) for module in up)
    up = [_with_input_scale(module, "dynamic" if rounds else None) for module in up]
    up, down = fold_order(up, _with_input_scale(down, None) if weight_only else down, activation)
    (weight, order), *others = fuse(up)
    if others:
        return None
    up_targets = [module.lora_target for module in up if module.lora_target]
    return _Fused(
        up=ExpertWeight(weight, _bias(up, ops) if has_bias else None),
        down=ExpertWeight(down.weight, _bias([down], ops) if has_bias else None),
        order=order,
        up_targets=up_targets if order is None else [target.take_in(order) for target in up_targets],
        down_targets=[down.lora_target] if down.lora_target else [],
    )


def _rounds_inputs(module: Module) -> bool:
    return isinstance(module.weight, FloatWeight) and module.weight.input_scale is not None


def _with_input_scale(module: Module, scale: Literal["dynamic"] | None) -> Module:
    """The experts' kernels use no static scale, so two of those must not keep gate and up apart."""
    weight = module.weight
    if isinstance(weight, FloatWeight) and weight.input_scale != scale:
        return replace(module, weight=replace(weight, input_scale=scale))
    return module


def _bias(modules: Sequence[Module], ops: Ops) -> torch.Tensor:
    """A module has none where it would be all zeros, or where another rank adds it."""
    zeros = partial(torch.zeros, dtype=ops.target.dtype, device=ops.target.device)
    return torch.cat([zeros(each.weight.shape[0]) if each.bias is None else each.bias for each in modules])


def _order_table(ops: Ops, orders: list[torch.Tensor | None], mixture: Mixture, inputs: int) -> torch.Tensor | None:
    if all(order is None for order in orders):
        return None
    table = torch.arange(inputs).repeat(mixture.experts, 1)
    for index, order in zip(mixture.held, orders, strict=True):
        if order is not None:
            table[index] = order
    return ops.target.ints(table)
