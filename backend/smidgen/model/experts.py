"""A mixture of experts in place of the MLP."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from smidgen.model.adapter_slots import Adapting
from smidgen.model.projection import Mlp, Module, Projection, fold_order, fuse
from smidgen.ops import Activation, Ops
from smidgen.ops.experts import Mixture
from smidgen.weights import FloatWeight

Expert = tuple[Sequence[Module], Module]  # the modules before the activation, and the one after; none has a bias


class _Bank(NamedTuple):
    run: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # rows sorted by expert, and each expert's first row
    nbytes: int
    orders: torch.Tensor | None = None  # [experts, inputs]: the columns as each expert wants them


def _weight_only(module: Module) -> Module:
    """The experts' kernel never rounds its inputs to FP8, so their scales must not keep gate and up apart."""
    weight = module.weight
    return replace(module, weight=replace(weight, input_scale=None)) if isinstance(weight, FloatWeight) else module


def _stacked(ops: Ops, experts: Sequence[Expert], top_k: int, activation: Activation) -> _Bank | None:
    """Two kernels for all the experts."""
    folded = [fold_order([_weight_only(module) for module in up], down, activation) for up, down in experts]
    ups = [fuse(up) for up, _ in folded]
    if any(len(parts) > 1 for parts in ups):
        ops.matmuls.cannot_stack_experts("an expert's gate and up differ in their format or in their act-order")
    elif (up := ops.matmuls.expert_linear([parts[0][0] for parts in ups], top_k, activation)) and (
        down := ops.matmuls.expert_linear([down.weight for _, down in folded], top_k, None)
    ):
        orders, unchanged = [parts[0][1] for parts in ups], torch.arange(ups[0][0][0].shape[1])
        bank = _Bank(lambda x, starts: down(up(x, starts), starts), up.nbytes + down.nbytes)
        if all(order is None for order in orders):
            return bank
        return bank._replace(orders=ops.target.ints(torch.stack([unchanged if o is None else o for o in orders])))
    return None


def _one_by_one(ops: Ops, experts: Sequence[Expert], activation: Activation) -> _Bank:
    mlps = [Mlp(ops, up, down, activation, is_expert=True) for up, down in experts]
    return _Bank(ops.matmuls.one_by_one(mlps), sum(mlp.nbytes for mlp in mlps))


class Experts:
    input_order = None  # each expert has its own
    projections = ()  # that adapters can change

    def __init__(
        self, ops: Ops, router: Module, experts: Sequence[Expert], top_k: int, normalize: bool, activation: Activation
    ) -> None:
        self._router, self._top_k, self._normalize = Projection(ops, [router]), top_k, normalize
        stacked = _stacked(ops, experts, top_k, activation) if ops.target.device.type == "cuda" else None
        self._bank = bank = stacked or _one_by_one(ops, experts, activation)
        ordered_inputs = None if bank.orders is None else bank.orders.shape[1]
        mixture = Mixture(len(experts), top_k, normalize, router.weight.shape[1], ordered_inputs)
        self._route, self._dispatch, self._combine = ops.matmuls.routing(mixture)
        self.nbytes = self._router.nbytes + bank.nbytes
        self.step_bytes = self._router.nbytes + bank.nbytes * top_k // len(experts)  # for one token

    def __call__(self, x: torch.Tensor, adapting: Adapting | None = None) -> torch.Tensor:
        routing = self._route(self._router(x), self._top_k, self._normalize)
        return self._combine(self._bank.run(self._dispatch(x, routing, self._bank.orders), routing.starts), routing)
