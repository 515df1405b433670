"""Linear layers that share an input, fused where their weights allow."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from smidgen.ops import Ops
from smidgen.weights import Weight, concat


@dataclass(frozen=True)
class Module:
    weight: Weight
    bias: torch.Tensor | None = None

    def take_out(self, outputs: torch.Tensor) -> "Module":
        return Module(self.weight.take_out(outputs), None if self.bias is None else self.bias[outputs])


def _same_order(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)


class Projection:
    """Gives the modules' outputs side by side, or silu(gate) * up if `gated`.

    Kernels need consecutive groups, so an act-order weight takes its inputs in another order. The projection
    gathers them itself, unless `after_norm` and one order serves: then the norm must write them in `input_order`.
    """

    def __init__(self, ops: Ops, modules: Sequence[Module], gated: bool = False, after_norm: bool = False) -> None:
        target, inputs = ops.target, modules[0].weight.shape[1]
        parts: list[tuple[Weight, torch.Tensor | None]] = [module.weight.sorted_by_group() for module in modules]
        if all(_same_order(order, parts[0][1]) for _, order in parts) and (fused := concat([w for w, _ in parts])):
            parts = [(fused, parts[0][1])]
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

        gate_in_kernel = gated and len(parts) == 1 and self._bias is None
        self._silu_gate = ops.silu_gate(modules[0].weight.shape[0]) if gated and not gate_in_kernel else None
        self._parts = [
            (ops.linear(weight, gate_in_kernel), order) for (weight, _), order in zip(parts, orders, strict=True)
        ]

    @property
    def nbytes(self) -> int:
        return sum(matmul.nbytes for matmul, _ in self._parts)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        gather = self._gather
        outputs = [run(gather(x, order) if gather and order is not None else x) for run, order in self._parts]
        y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
        if self._bias is not None:
            y += self._bias
        return self._silu_gate(y) if self._silu_gate else y
