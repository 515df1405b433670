"""Linear layers that share an input, fused where their weights allow."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from smidgen.model.lora import LoraBatch, LoraLayer, LoraTarget
from smidgen.ops import Activation, Ops
from smidgen.weights import DenseWeight, Weight, concat


@dataclass(frozen=True)
class Module:
    weight: Weight
    bias: torch.Tensor | None = None
    input_scales: torch.Tensor | None = None  # only the last module of an `Mlp` may have these
    lora_target: LoraTarget | None = None  # unless no adapter can change it

    def take_out(self, outputs: torch.Tensor) -> "Module":
        return Module(
            self.weight.take_out(outputs),
            bias=None if self.bias is None else self.bias[outputs],
            lora_target=self.lora_target and self.lora_target.take_out(outputs),
        )


class Part(NamedTuple):
    """A weight that kernels take."""

    weight: Weight
    order: torch.Tensor | None  # the input that each of its columns takes; None: the same one


def _same_order(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)


def fuse(modules: Sequence[Module]) -> list[Part]:
    """One part if the modules allow it, or else one for each."""
    parts = [Part(*module.weight.sorted_by_group()) for module in modules]
    order = parts[0].order
    if not all(_same_order(part.order, order) for part in parts):
        return parts
    fused = concat([part.weight for part in parts])
    return [Part(fused, order)] if fused else parts


def norm_can_order(parts: Sequence[Part], inputs: int) -> bool:
    """Whether the norm before these parts can write their inputs as they want them, so that nothing is gathered."""
    return len(parts) == 1 and parts[0].weight.shape[1] == inputs


def fold_order(up: Sequence[Module], down: Module, activation: Activation) -> tuple[Sequence[Module], Module]:
    """If down wants its inputs in another order, the modules before it give them so, and nothing is gathered."""
    weight, order = down.weight.sorted_by_group()
    input_scales = down.input_scales
    lora_target = down.lora_target
    if order is not None:
        input_scales = None if input_scales is None else input_scales[order]
        lora_target = lora_target and lora_target.take_in(order)
        if activation.gated and len(up) == 1:  # gate and up are one module on disk
            order = torch.cat((order, order + down.weight.shape[1]))
        up = [module.take_out(order) for module in up]
    return up, Module(weight, down.bias, input_scales, lora_target)


def _joined_bias(modules: Sequence[Module], ops: Ops) -> torch.Tensor | None:
    if all(module.bias is None for module in modules):
        return None
    zeros = [torch.zeros(module.weight.shape[0], device=ops.target.device) for module in modules]
    biases = [zero if module.bias is None else module.bias for module, zero in zip(modules, zeros, strict=True)]
    return torch.cat(biases).to(ops.target.dtype)


class Projection:
    """Gives the modules' outputs side by side, through the activation. For a gated one they are gate then up.

    Kernels need consecutive groups, so an act-order weight takes its inputs in another order. The projection
    gathers them itself, unless `after_norm` and one order serves: then the norm must write them in `input_order`.
    `fp8_activations` applies to one that `may_be_lossy`, which the head, routers and experts may not.
    One `in_float32` has dense weights and no activation, and does not round its result.
    """

    def __init__(
        self,
        ops: Ops,
        modules: Sequence[Module],
        activation: Activation | None = None,
        *,
        after_norm: bool = False,
        may_be_lossy: bool = False,
        in_float32: bool = False,
    ) -> None:
        parts = fuse(modules)
        orders = [None if part.order is None else ops.target.ints(part.order) for part in parts]
        self.input_order = None
        if after_norm and norm_can_order(parts, modules[0].weight.shape[1]):
            self.input_order = orders[0]
            orders = [None]
        self._gather = ops.gather_columns if any(order is not None for order in orders) else None
        self._bias = _joined_bias(modules, ops)
        self._activate = None
        if activation and (len(parts) > 1 or self._bias is not None):  # then no matmul can apply it
            outputs = sum(module.weight.shape[0] for module in modules)
            self._activate = ops.activation(activation, outputs // (1 + activation.gated))
            activation = None
        linear = partial(ops.matmuls.linear, activation=activation, may_be_lossy=may_be_lossy)
        is_plain = (
            len(parts) == 1 and self._bias is None and not activation and isinstance(parts[0].weight, DenseWeight)
        )
        if len(parts) == 1 and not (in_float32 or ops.target.has_adapters):  # DoRA would scale the bias too
            linear = partial(linear, bias=self._bias)
            self._bias = None
        bind = ops.matmuls.in_float32 if in_float32 else linear
        self._parts = [(bind(part.weight), order) for part, order in zip(parts, orders, strict=True)]
        self.dense: torch.Tensor | None = self._parts[0][0].matrix if is_plain else None  # if that is all it applies
        self.lora_layer = self._lora_layer(ops, modules, in_float32) if ops.target.has_adapters else None

    def _lora_layer(self, ops: Ops, modules: Sequence[Module], in_float32: bool) -> LoraLayer | None:
        targets = [module.lora_target for module in modules if module.lora_target]
        if not targets:
            return None
        if self.input_order is not None:
            targets = [target.take_in(self.input_order) for target in targets]
        last = self._parts[-1][0]
        if last.gate and len(targets) == 1:  # gate and up are one module on disk
            targets = [targets[0].take_out(half) for half in torch.arange(modules[0].weight.shape[0]).chunk(2)]
        # Adapters come before the activation.
        self._bare_parts = [(matmul.before_lora(), order) for matmul, order in self._parts]
        return LoraLayer(ops, targets, gate=last.gate, may_read_early=last.is_chained, in_float32=in_float32)

    @property
    def nbytes(self) -> int:
        return sum(matmul.nbytes for matmul, _ in self._parts)

    def __call__(self, x: torch.Tensor, lora: LoraBatch | None = None) -> torch.Tensor:
        gather = self._gather
        parts = self._bare_parts if lora else self._parts
        outputs = [run(gather(x, order) if gather and order is not None else x) for run, order in parts]
        y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
        activate = self._activate
        if lora and self.lora_layer:
            y = self.lora_layer(x, y, lora)
            activate = activate or self._parts[0][0].activate
        if self._bias is not None:
            y += self._bias
        return activate(y) if activate else y


class Mlp:
    def __init__(
        self,
        ops: Ops,
        up: Sequence[Module],
        down: Module,
        activation: Activation,
        *,
        after_norm: bool = False,
        may_be_lossy: bool = False,
    ) -> None:
        up, down = fold_order(up, down, activation)
        self._up = Projection(ops, up, activation, after_norm=after_norm, may_be_lossy=may_be_lossy)
        self._down = Projection(ops, [down], may_be_lossy=may_be_lossy)
        self._scales = None if down.input_scales is None else down.input_scales.to(ops.target.dtype)
        self.input_order = self._up.input_order
        self.projections = (self._up, self._down)
        self.nbytes = self.step_bytes = self._up.nbytes + self._down.nbytes

    def __call__(self, x: torch.Tensor, lora: LoraBatch | None = None) -> torch.Tensor:
        x = self._up(x, lora)
        return self._down(x if self._scales is None else x.mul_(self._scales), lora)
