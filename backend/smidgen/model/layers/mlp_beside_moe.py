"""Gemma 4's feed-forward with experts: a dense MLP and a mixture side by side, each between norms of its own."""

from dataclasses import dataclass

import torch

from smidgen.checkpoint import Axis
from smidgen.model.layers.mlp import MlpSpec
from smidgen.model.layers.moe import MoeSpec
from smidgen.model.lora import LoraBatch
from smidgen.model.residual import Residual
from smidgen.model.sharding import RankLimit
from smidgen.model.site_loader import SiteLoader
from smidgen.model.sites import ParameterSite, Placement, TensorSite
from smidgen.ops import Norm

_NORMS = (
    "pre_feedforward_layernorm",
    "pre_feedforward_layernorm_2",
    "post_feedforward_layernorm_1",
    "post_feedforward_layernorm_2",
    "post_feedforward_layernorm",
)


def _router_scale(place: Placement) -> ParameterSite:
    return ParameterSite(place.name("router.scale"), Axis(place.hidden_size))


@dataclass(frozen=True, kw_only=True)
class MlpBesideMoeSpec:
    mlp: MlpSpec
    moe: MoeSpec

    @property
    def rank_limit(self) -> RankLimit:
        return min(self.mlp.rank_limit, self.moe.rank_limit)

    def tensors(self, place: Placement) -> tuple[TensorSite, ...]:
        return (*self.mlp.tensors(place), *self.moe.tensors(place), _router_scale(place), *map(place.norm_site, _NORMS))

    def build(self, place: Placement, loader: SiteLoader) -> "MlpBesideMoe":
        return MlpBesideMoe(self, place, loader)


class MlpBesideMoe:
    def __init__(self, spec: MlpBesideMoeSpec, place: Placement, loader: SiteLoader) -> None:
        self._add_norm = loader.ops.add_norm
        self._group = loader.group
        self._mlp = spec.mlp.build(place, loader)
        self._moe = spec.moe.build(place, loader, norms=3 if self._mlp.input_order is None else 2)
        self._before_router = Norm(loader.parameter(_router_scale(place)) * place.hidden_size**-0.5, place.norm.eps)
        norms = [loader.norm(place.norm_site(name)) for name in _NORMS]
        self._before_mlp, self._before_moe, self._after_mlp, self._after_moe, self._after_both = norms

        self.projections = (*self._mlp.projections, *self._moe.projections)
        always_read = self._mlp.nbytes + sum(norm.nbytes for norm in (self._before_router, *norms))
        self.nbytes = always_read + self._moe.nbytes
        self.step_bytes = always_read + self._moe.step_bytes

    def __call__(self, stream: Residual, lora: LoraBatch | None, layer_embedding: torch.Tensor | None) -> None:
        norms = (self._before_moe, self._before_router)
        if self._mlp.input_order is None:
            (for_mlp, for_moe, _), chosen = self._moe.route(stream, (self._before_mlp, *norms), lora)
        else:
            for_mlp = stream.normed(self._before_mlp, self._mlp.input_order)
            (for_moe, _), chosen = self._moe.route(stream, norms, lora)
        dense = self._normed(self._group.all_reduce(self._mlp(for_mlp, lora)), self._after_mlp)
        routed = self._moe(for_moe, lora, chosen)
        _, both = self._add_norm(self._group.all_reduce(routed), dense, self._after_moe.weight, self._after_moe, None)
        stream.add_whole(both, self._after_both)

    def _normed(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        """The kernel norms a sum. That of x and x, with four times the eps, is the same, and takes no zeros."""
        normed: torch.Tensor = self._add_norm(x, x, None, Norm(norm.weight, 4 * norm.eps), None)[0]
        return normed
