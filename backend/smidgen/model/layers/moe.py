"""A mixture of experts: a router sends each token through a few of many MLPs."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from smidgen.checkpoint import Axis
from smidgen.model.experts import Experts, Routed
from smidgen.model.layers.mlp import MlpSpec
from smidgen.model.layers.router import RouterSpec, SigmoidRouter, SoftmaxRouter
from smidgen.model.lora import LoraBatch
from smidgen.model.projection import Mlp, Projection
from smidgen.model.residual import Residual
from smidgen.model.sharding import RankLimit, Shard
from smidgen.model.site_loader import SiteLoader
from smidgen.model.sites import (
    ExpertsSite,
    LinearSite,
    MlpSite,
    ParameterSite,
    Placement,
    ProjectionSite,
    SharedExpertSite,
    TensorSite,
)
from smidgen.ops import Norm
from smidgen.ops.experts import Mixture
from smidgen.ops.few_tokens import Choice, Router, RouterShape, norm_and_choice
from smidgen.ops.selection import Run

# An expert's modules, ending in down. Writers take transformers' names, or keep Mixtral's own.
_GATED_MODULES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_UNGATED_MODULES = (("up_proj", "down_proj"),)


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """Projections around the routed experts, which then work on fewer values. Every rank holds both whole."""

    size: int
    into: str
    out_of: str
    has_bias: bool = False

    def tensors(self, place: Placement) -> tuple[ProjectionSite, ProjectionSite]:
        into = LinearSite(
            name=place.name(self.into), outputs=Axis(self.size), inputs=place.hidden_size, has_bias=self.has_bias
        )
        # It is linear, so it may take the rank's share of the experts' sum.
        return ProjectionSite((into,)), place.writing(self.out_of, self.size, range(self.size), self.has_bias)


class _Sites(NamedTuple):
    router: ProjectionSite  # whole on every rank
    experts: ExpertsSite
    into_latent: ProjectionSite | None
    out_of_latent: ProjectionSite | None
    shared: MlpSite | None
    shared_gate: ProjectionSite | None  # whole on every rank


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    expert: MlpSpec  # its width, activation and bias. The modules' names follow from `experts`
    count: int
    top_k: int
    normalize: bool  # the chosen experts' shares add up to 1, before the router's scales
    router: RouterSpec = field(default_factory=SoftmaxRouter)
    # What holds the routed experts, in each spelling that writers have: a module for each, or stacks of them all.
    experts: tuple[str, ...] = ("mlp.experts", "block_sparse_moe.experts")
    latent: LatentSpec | None = None
    shared: MlpSpec | None = None  # an expert that every token takes
    shared_gate: str | None = "mlp.shared_expert_gate"  # the sigmoid of this scales it. None: it is added as it is

    def __post_init__(self) -> None:
        if self.top_k > self.count:
            raise ValueError(f"num_experts_per_tok ({self.top_k}) is more than the {self.count} experts")
        if isinstance(self.router, SigmoidRouter):
            self.router.check_fits(self.count, self.top_k)

    @property
    def rank_limit(self) -> RankLimit:
        return min(mlp.rank_limit for mlp in (self.expert, self.shared) if mlp)

    def tensors(self, place: Placement) -> tuple[TensorSite, ...]:
        sites = self._sites(place)
        ordered = (sites.router, sites.experts.router_bias, sites.experts.expert_scales, *sites[1:])
        return tuple(site for site in ordered if site)

    def build(self, place: Placement, loader: SiteLoader, norms: int = 1) -> "Moe":
        """`norms` is how many its `route` will be given."""
        sites = self._sites(place)
        folded = sites.experts.shared if loader.folded_expert(sites.experts) else None
        router = loader.projection(folded.router if folded else sites.router)
        experts = loader.experts(sites.experts)
        choose = None
        if experts.few_tokens and router.dense is not None:
            choose = norm_and_choice(loader.ops.selector, RouterShape(experts.mixture, loader.ops.norm_shape, norms))
        latent = None
        if sites.into_latent and sites.out_of_latent:
            latent = (loader.projection(sites.into_latent), loader.projection(sites.out_of_latent))
        shared = None
        if sites.shared and not folded:
            mlp = loader.mlp(sites.shared)
            shared = SharedExpert(mlp, loader.projection(sites.shared_gate) if sites.shared_gate else None)
        return Moe(router, experts, latent=latent, shared=shared, norm_and_choose=choose)

    def _sites(self, place: Placement) -> _Sites:
        logits = LinearSite(
            name=place.first_held(self.router.module), outputs=Axis(self.count), inputs=place.hidden_size
        )
        router = ProjectionSite((logits,), is_exact=True, in_float32=self.router.scores.sigmoid)
        experts = self._experts_site(place, logits.name)
        shared = None
        gate = None
        if self.shared:
            shared = replace(self.shared.tensors(place).mlp, after_norm=False)  # the router reads the same input
            joined = router
            if self.shared_gate:
                linear = LinearSite(name=place.name(self.shared_gate), outputs=Axis(1), inputs=place.hidden_size)
                gate = ProjectionSite((linear,), is_exact=True)
                joined = replace(router, linears=(*router.linears, linear))
            if self.latent is None and experts.routed.own is None:
                experts = replace(experts, shared=SharedExpertSite(shared, joined))
        into_latent, out_of_latent = self.latent.tensors(place) if self.latent else (None, None)
        return _Sites(router, experts, into_latent, out_of_latent, shared, gate)

    def _experts_site(self, place: Placement, router_module: str) -> ExpertsSite:
        if isinstance(self.router, SigmoidRouter):
            bias: str | None = place.first_held(self.router.correction_bias)
            scales = None
        else:
            bias = f"{router_module}.bias" if self.router.has_bias else None  # routing adds it, which saves a launch
            scales = self.router.expert_scales and place.name(self.router.expert_scales)
        if self.latent:
            place = replace(place, hidden_size=self.latent.size)
        own = place.shard.whole_experts(self.count, self.expert.width)
        if own:
            place = replace(place, shard=Shard())
        holder, modules = self._stored_as(place)
        if modules is None:
            mlps = [replace(self.expert, up=(f"{holder}.{self._stack}",), down=f"{holder}.down_proj")]
        else:
            names = ([f"{holder}.{index}.{module}" for module in modules] for index in own or range(self.count))
            mlps = [replace(self.expert, up=tuple(up), down=down) for *up, down in names]
        routed = Mixture(
            experts=self.count,
            top_k=self.top_k,
            normalize=self.normalize,
            hidden=place.hidden_size,
            scores=self.router.scores,
            has_bias=bias is not None,
            has_scales=scales is not None,
            own=own,
        )
        return ExpertsSite(
            name=place.name(holder),
            mlps=tuple(mlp.tensors(place).mlp for mlp in mlps),
            routed=routed,
            is_stacked=modules is None,
            router_bias=ParameterSite(bias, Axis(self.count)) if bias else None,
            expert_scales=ParameterSite(scales, Axis(self.count)) if scales else None,
        )

    @property
    def _stack(self) -> str:
        return "gate_up_proj" if self.expert.activation.gated else "up_proj"

    def _stored_as(self, place: Placement) -> tuple[str, tuple[str, ...] | None]:
        """What holds the experts, and each one's modules unless they are stacked. Failing all, what an error names."""
        spellings = _GATED_MODULES if self.expert.activation.gated else _UNGATED_MODULES
        for holder in self.experts:
            if place.holds(place.name(f"{holder}.{self._stack}")):
                return holder, None
            for modules in spellings:
                if any(place.holds(place.name(f"{holder}.0.{module}")) for module in modules):
                    return holder, modules
        return self.experts[0], spellings[0]


class SharedExpert:
    """One that is not folded into the routed experts' stack."""

    def __init__(self, mlp: Mlp, gate: Projection | None) -> None:
        self._mlp = mlp
        self._gate = gate
        self.projections = (*mlp.projections, *([gate] if gate else []))
        self.nbytes = mlp.nbytes + (gate.nbytes if gate else 0)

    def add_to(self, y: torch.Tensor, x: torch.Tensor, lora: LoraBatch | None) -> torch.Tensor:
        if self._gate is None:
            return y.add_(self._mlp(x, lora))
        return y.addcmul_(self._gate(x, lora).sigmoid(), self._mlp(x, lora))


class Moe:
    input_order = None  # each expert has its own

    def __init__(
        self,
        router: Projection,
        experts: Experts,
        *,
        latent: tuple[Projection, Projection] | None = None,
        shared: SharedExpert | None = None,
        norm_and_choose: Run | None = None,
    ) -> None:
        self._norm_and_choose = norm_and_choose
        self._router = router
        self._experts = experts
        self._latent = latent
        self.shared = shared
        self.projections = (router, *(latent or ()), *experts.projections, *(shared.projections if shared else ()))
        always_read = sum(part.nbytes for part in (router, *(latent or ()), shared) if part)
        self.nbytes = always_read + experts.nbytes
        self.step_bytes = always_read + experts.step_bytes

    def route(
        self, stream: Residual, norms: tuple[Norm, ...], lora: LoraBatch | None
    ) -> tuple[list[torch.Tensor], Routed]:
        """The stream through each norm, and what the router makes of the last."""
        few = self._experts.few_tokens
        if self._norm_and_choose and few and stream.tokens <= few.most_tokens and not (lora or stream.is_scaled):
            assert self._router.dense is not None
            router = Router(self._router.dense, self._experts.rule)
            experts, shares, *normed = stream.read_by(self._norm_and_choose, norms, router)
            return normed, Choice(experts, shares)
        normed = [stream.normed(norm, None) for norm in norms]
        return normed, self._router(normed[-1], lora)

    def from_stream(self, stream: Residual, norm: Norm, lora: LoraBatch | None) -> torch.Tensor:
        [x], routed = self.route(stream, (norm,), lora)
        return self(x, lora, routed)

    def __call__(self, x: torch.Tensor, lora: LoraBatch | None = None, routed: Routed | None = None) -> torch.Tensor:
        """Unless it is `routed` already, the router reads x."""
        routed = self._router(x, lora) if routed is None else routed
        y = self._through_experts(x, routed, lora)
        return self.shared.add_to(y, x, lora) if self.shared else y

    def _through_experts(self, x: torch.Tensor, routed: Routed, lora: LoraBatch | None) -> torch.Tensor:
        if self._latent is None:
            return self._experts(x, routed, lora)
        into, out_of = self._latent
        return out_of(self._experts(into(x, lora), routed, lora), lora)
