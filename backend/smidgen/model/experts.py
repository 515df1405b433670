"""A mixture of experts in place of the MLP."""

from collections.abc import Sequence

import torch

from smidgen.model.projection import Mlp, Module, Projection
from smidgen.ops import Activation, Ops
from smidgen.ops.experts import combine, dispatch, each_expert, route


class Experts:
    input_order = None

    def __init__(
        self,
        ops: Ops,
        router: Module,
        experts: Sequence[tuple[Sequence[Module], Module]],
        top_k: int,
        normalize: bool,
        activation: Activation,
    ) -> None:
        self._router, self._top_k, self._normalize = Projection(ops, [router]), top_k, normalize
        self._mlps = [Mlp(ops, up, down, activation, after_norm=False) for up, down in experts]
        self.nbytes = self._router.nbytes + sum(mlp.nbytes for mlp in self._mlps)
        self.step_bytes = self.nbytes * top_k // len(experts)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        routing = route(self._router(x), self._top_k, self._normalize)
        return combine(each_expert(dispatch(x, routing, None), routing.starts, self._mlps), routing)
