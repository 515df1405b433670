"""Linear layers that share an input, fused where their weights allow."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from smidgen.model.adapter_slots import AdapterSite, Adapting, Source
from smidgen.ops import Activation, Ops
from smidgen.weights import Weight, concat


@dataclass(frozen=True)
class Module:
    weight: Weight
    bias: torch.Tensor | None = None
    input_scales: torch.Tensor | None = None  # only the last module of an `Mlp` may have these
    source: Source | None = None  # unless no adapter can change it

    def take_out(self, outputs: torch.Tensor) -> "Module":
        bias, source = None if self.bias is None else self.bias[outputs], self.source and self.source.take_out(outputs)
        return Module(self.weight.take_out(outputs), bias, source=source)


def _same_order(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)


def fuse(modules: Sequence[Module]) -> list[tuple[Weight, torch.Tensor | None]]:
    """Weights that kernels take, each with the order of its inputs. There is one if the modules allow it."""
    parts: list[tuple[Weight, torch.Tensor | None]] = [module.weight.sorted_by_group() for module in modules]
    if all(_same_order(order, parts[0][1]) for _, order in parts) and (fused := concat([w for w, _ in parts])):
        return [(fused, parts[0][1])]
    return parts


def fold_order(up: Sequence[Module], down: Module, activation: Activation) -> tuple[Sequence[Module], Module]:
    """If down wants its inputs in another order, the modules before it give them so, and nothing is gathered."""
    weight, order = down.weight.sorted_by_group()
    input_scales, source = down.input_scales, down.source
    if order is not None:
        input_scales = None if input_scales is None else input_scales[order]
        source = source and source.take_in(order)
        if activation.gated and len(up) == 1:  # gate and up are one module on disk
            order = torch.cat((order, order + down.weight.shape[1]))
        up = [module.take_out(order) for module in up]
    return up, Module(weight, down.bias, input_scales, source)


class Projection:
    """Gives the modules' outputs side by side, through the activation. For a gated one they are gate then up.

    Kernels need consecutive groups, so an act-order weight takes its inputs in another order. The projection
    gathers them itself, unless `after_norm` and one order serves: then the norm must write them in `input_order`.
    `fp8_activations` applies to one that `is_traded`, which the head, routers and experts are not.
    """

    def __init__(
        self,
        ops: Ops,
        modules: Sequence[Module],
        activation: Activation | None = None,
        after_norm: bool = False,
        is_traded: bool = False,
    ) -> None:
        target, inputs, parts = ops.target, modules[0].weight.shape[1], fuse(modules)
        orders = [None if order is None else target.ints(order) for _, order in parts]

        self.input_order = None
        if after_norm and len(parts) == 1 and parts[0][0].shape[1] == inputs:
            self.input_order, orders = orders[0], [None]
        self._gather = ops.gather_columns if any(order is not None for order in orders) else None

        self._bias = None
        if any(module.bias is not None for module in modules):
            zeros = [torch.zeros(module.weight.shape[0], device=target.device) for module in modules]
            biases = [zero if module.bias is None else module.bias for module, zero in zip(modules, zeros, strict=True)]
            self._bias = torch.cat(biases).to(target.dtype)

        self._activate = None
        if activation and (len(parts) > 1 or self._bias is not None):
            outputs = sum(module.weight.shape[0] for module in modules)
            self._activate, activation = ops.activation(activation, outputs // (1 + activation.gated)), None
        self._parts = [
            (ops.matmuls.linear(weight, activation, is_traded), order)
            for (weight, _), order in zip(parts, orders, strict=True)
        ]
        self.site = self._adapter_site(ops, modules) if target.has_adapters else None

    def _adapter_site(self, ops: Ops, modules: Sequence[Module]) -> AdapterSite | None:
        sources, last = [module.source for module in modules if module.source], self._parts[-1][0]
        if not sources:
            return None
        if self.input_order is not None:
            sources = [source.take_in(self.input_order) for source in sources]
        if last.gate and len(sources) == 1:  # gate and up are one module on disk
            sources = [sources[0].take_out(half) for half in torch.arange(modules[0].weight.shape[0]).chunk(2)]
        # Adapters come before the activation.
        self._bare_parts = [(matmul.before_lora(), order) for matmul, order in self._parts]
        return AdapterSite(ops, sources, last.gate, may_read_early=last.is_chained)

    @property
    def nbytes(self) -> int:
        return sum(matmul.nbytes for matmul, _ in self._parts)

    def __call__(self, x: torch.Tensor, adapting: Adapting | None = None) -> torch.Tensor:
        gather, parts = self._gather, self._bare_parts if adapting else self._parts
        outputs = [run(gather(x, order) if gather and order is not None else x) for run, order in parts]
        y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
        activate = self._activate
        if adapting and self.site:
            y, activate = self.site(x, y, adapting), activate or self._parts[0][0].activate
        if self._bias is not None:
            y += self._bias
        return activate(y) if activate else y


class Mlp:
    def __init__(self, ops: Ops, up: Sequence[Module], down: Module, activation: Activation, is_expert: bool) -> None:
        up, down = fold_order(up, down, activation)
        self._up = Projection(ops, up, activation, after_norm=not is_expert, is_traded=not is_expert)
        self._down = Projection(ops, [down], is_traded=not is_expert)
        self._scales = None if down.input_scales is None else down.input_scales.to(ops.target.dtype)
        self.input_order, self.projections = self._up.input_order, (self._up, self._down)
        self.nbytes = self.step_bytes = self._up.nbytes + self._down.nbytes

    def __call__(self, x: torch.Tensor, adapting: Adapting | None = None) -> torch.Tensor:
        x = self._up(x, adapting)
        return self._down(x if self._scales is None else x.mul_(self._scales), adapting)
