"""Reads what tensor sites declare, and binds it to kernels. It knows no kind of layer."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import torch

from smidgen.checkpoint import Axis, Checkpoint
from smidgen.model.expert_banks import Expert, for_adapters
from smidgen.model.experts import Experts
from smidgen.model.folding import folded_expert
from smidgen.model.lora import LoraLayer, LoraTarget
from smidgen.model.lossy import round_rows, rounded_head
from smidgen.model.projection import Mlp, Module, Projection
from smidgen.model.sharding import Shard, indices
from smidgen.model.sites import (
    EmbeddingSite,
    ExpertsSite,
    MatrixSite,
    MlpSite,
    NormSite,
    ParameterSite,
    ProjectionSite,
    RopeSite,
    ScratchSite,
    TableSite,
    VocabularySite,
)
from smidgen.ops import Norm, Ops
from smidgen.ranks.group import Group
from smidgen.weights import DenseWeight, Weight, WeightMetadata


class Vocabulary(NamedTuple):
    embedding: torch.Tensor
    embedding_lora: LoraLayer | None
    head: Projection
    is_shared: bool  # the head's matrix is the embedding
    for_drafts: Projection | None = None  # a rounded copy of the head


class Matrix(NamedTuple):
    values: torch.Tensor
    lora_layer: LoraLayer | None  # only for its place in the adapters' slots

    @property
    def nbytes(self) -> int:
        return self.values.nbytes


class SiteLoader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        ops: Ops,
        *,
        group: Group,
        shard: Shard,
        max_context: int,
        short_context: int | None,
        cache_scales: Mapping[str, torch.Tensor],
    ) -> None:
        self.ops = ops
        self.group = group  # for a layer that sums over the ranks within itself
        self.max_context = max_context
        self.cache_scales = cache_scales  # of an FP8 cache, by the layer's prefix: [2, KV heads]
        self._checkpoint = checkpoint
        self._shard = shard
        self._short_context = short_context
        self._rope_tables: dict[RopeSite, torch.Tensor] = {}
        self._scratch: dict[ScratchSite, torch.Tensor] = {}
        self._last_columns = Axis(0)

    def over(self, checkpoint: Checkpoint, cache_scales: Mapping[str, torch.Tensor]) -> Self:
        """For a draft head, which shares the rope tables and the scratch memory."""
        other = copy.copy(self)
        other._checkpoint = checkpoint
        other.cache_scales = cache_scales
        if self._short_context:  # a head has one table for short and long sequences
            other._short_context = None
            other._rope_tables = {}
        return other

    def norm(self, site: NormSite) -> Norm:
        return site.load(self._checkpoint.tensors.read)

    def parameter(self, site: ParameterSite) -> torch.Tensor:
        return site.load(self._checkpoint.tensors.read)

    def rope(self, site: RopeSite) -> torch.Tensor:
        if site not in self._rope_tables:
            table = site.empty_table(self.max_context, self._short_context, self.ops.target.device)
            short_rows = len(table) - self.max_context
            if site.rope:
                table[:short_rows] = site.rope.rotation_table(site.head_size, short_rows)
                table[short_rows:] = site.rope.rotation_table(site.head_size, self.max_context, is_long=short_rows > 0)
            self._rope_tables[site] = table
        return self._rope_tables[site]

    def scratch(self, site: ScratchSite) -> torch.Tensor:
        if site not in self._scratch:
            self._scratch[site] = site.empty(self.ops.target, self.max_context, self.ops.target.device)
        return self._scratch[site]

    def matrix(self, site: MatrixSite) -> Matrix:
        linear = site.linear
        values = self._checkpoint.stored_weight(linear.name, linear.outputs, linear.input_axis).dequantize()
        target = LoraTarget(linear.name, linear.outputs, linear.input_axis, is_exact=True)
        lora_layer = LoraLayer(self.ops, [target]) if self.ops.target.has_adapters else None
        return Matrix(values.to(self.ops.target.dtype).contiguous(), lora_layer)

    def table(self, site: TableSite) -> torch.Tensor:
        return site.load(self._checkpoint.tensors.read, self.ops.target.dtype)

    def embedding(self, site: EmbeddingSite) -> torch.Tensor:
        own = [[slice(site.tokens.start, site.tokens.stop)]]
        stored = self._checkpoint.tensors.read(f"{site.name}.weight", (site.vocab_size, site.width), cut=own)
        return stored.to(VocabularySite.embedding_dtype(stored.dtype, self.ops.target.dtype))

    def projection(self, site: ProjectionSite) -> Projection:
        modules = []
        for linear in site.linears:
            target = LoraTarget(linear.name, linear.outputs, linear.input_axis, site.is_exact)
            module = self._module(target, linear.has_bias)
            modules.append(module if linear.own_inputs is None else self._as_share(module))
        if not site.takes_adapters:
            modules = [replace(module, lora_target=None) for module in modules]
        in_float32 = site.in_float32 and all(isinstance(module.weight, DenseWeight) for module in modules)
        return Projection(
            self.ops, modules, after_norm=site.after_norm, may_be_lossy=not site.is_exact, in_float32=in_float32
        )

    def mlp(self, site: MlpSite) -> Mlp:
        up, down = self._mlp_modules(site)
        return Mlp(self.ops, up, self._as_share(down), site.activation, after_norm=site.after_norm, may_be_lossy=True)

    def experts(self, site: ExpertsSite) -> Experts:
        if site.routed.own and not site.is_stacked:
            self._leave_to_other_ranks(site)
        folded = self.folded_expert(site)
        return Experts(
            self.ops,
            lambda: self._each_expert(site, folded),
            site.mixture(is_folded=folded is not None),
            site.mlps[0].activation,
            has_bias=site.mlps[0].has_bias,
            router_bias=self.parameter(site.router_bias) if site.router_bias else None,
            expert_scales=self.parameter(site.expert_scales) if site.expert_scales else None,
        )

    def folded_expert(self, site: ExpertsSite) -> MlpSite | None:
        """The shared expert, if `experts` takes it as its last."""
        return folded_expert(site, self.ops.target, partial(self._expert_metadata, site))

    def vocabulary(self, site: VocabularySite, draft_rounding: str | None = None) -> Vocabulary:
        target = self.ops.target
        tokens = Axis(site.vocab_size, indices(site.tokens))
        hidden = Axis(site.hidden_size)
        stored = self._checkpoint.tensors.read(
            f"{site.stored_embedding}.weight",
            (site.vocab_size, site.hidden_size),
            cut=[[slice(site.tokens.start, site.tokens.stop)]],
        )
        embedding = stored.to(site.embedding_dtype(stored.dtype, target.dtype))
        head: Weight = DenseWeight(stored)
        if site.has_stored_head:
            head = self._checkpoint.stored_weight(site.head, tokens, hidden)
        is_copy = site.is_tied and isinstance(head, DenseWeight) and torch.equal(head.values, stored)
        for_drafts = None
        if draft_rounding and isinstance(head, DenseWeight):
            for_drafts = Projection(self.ops, [Module(round_rows(head.values, draft_rounding))])
        if target.int8_head:
            head = rounded_head(head)
        elif is_copy:
            head = DenseWeight(embedding)
        lora = None
        if target.has_adapters:
            lora = LoraLayer(self.ops, [LoraTarget(site.embedding, hidden, tokens)], is_embedding=True)
        module = Module(head, lora_target=LoraTarget(site.head, tokens, hidden) if site.is_head_used else None)
        projection = Projection(self.ops, [module], after_norm=True)
        return Vocabulary(
            embedding, lora, projection, is_shared=is_copy and not target.int8_head, for_drafts=for_drafts
        )

    def _module(self, target: LoraTarget, has_bias: bool) -> Module:
        name, outputs, inputs = target.name, target.outputs, target.inputs
        read = self._checkpoint.stored_weight if target.is_exact else self._checkpoint.layer_weight
        weight = read(name, outputs, inputs)
        bias = self._bias(name, outputs) if has_bias else None
        if inputs.wanted is None:
            return Module(weight, bias, lora_target=target)
        scales = self._checkpoint.input_scales(name, inputs.length)
        return Module(weight, bias, None if scales is None else scales[inputs.wanted], target)

    def _as_share(self, module: Module) -> Module:
        """Of a module whose results the ranks add up, so that only one may add its bias."""
        return replace(module, bias=None) if self._shard.rank else module

    def _bias(self, name: str, outputs: Axis) -> torch.Tensor | None:
        bias = self._checkpoint.bias(name, outputs.length)
        return bias if bias is None or outputs.wanted is None else bias[outputs.wanted]

    def _columns(self, site: MlpSite) -> Axis:
        """Thousands of experts have the same, and share what their Axis has worked out."""
        wanted = self._checkpoint.inputs_by_group(site.down, site.width)[site.columns.start : site.columns.stop]
        last = self._last_columns
        if last.length != site.width or not torch.equal(last.indices, wanted):
            self._last_columns = Axis(site.width, wanted)
        return self._last_columns

    def _mlp_modules(self, site: MlpSite) -> Expert:
        columns = self._columns(site)
        hidden = Axis(site.hidden_size)
        outputs = columns if len(site.up) > 1 else Axis.join([columns] * site.halves)
        up = [self._module(LoraTarget(name, outputs, hidden), site.has_bias) for name in site.up]
        return up, self._module(LoraTarget(site.down, hidden, columns), site.has_bias)

    def _leave_to_other_ranks(self, site: ExpertsSite) -> None:
        """Each of them refuses what its own experts leave unread."""
        tensors = self._checkpoint.tensors
        holder = f"{site.name}."
        others = {str(index) for index in range(site.count) if index not in site.routed.held}
        names = [name for name in tensors.unread if name.startswith(holder)]
        tensors.skip(*(name for name in names if name.removeprefix(holder).partition(".")[0] in others))

    def _expert_metadata(self, site: ExpertsSite, module: str) -> WeightMetadata:
        """Of one of the modules that `folded_expert` compares."""
        assert site.shared
        shapes = {linear.name: (linear.outputs.length, linear.inputs) for linear in site.shared.router.linears}
        routed = site.mlps[0]
        shapes |= site.shared.mlp.shapes | routed.shapes
        if site.is_stacked and module in routed.shapes:
            return self._checkpoint.stacked_metadata(module, site.count, *shapes[module])
        return self._checkpoint.stored_metadata(module, *shapes[module])

    def _each_expert(self, site: ExpertsSite, folded: MlpSite | None) -> Iterator[Expert]:
        experts = self._unstacked(site) if site.is_stacked else self._separate(site.mlps)
        modules = site.modules if self.ops.target.adapts_experts else None
        for index, (up, down) in zip(site.routed.held, experts, strict=True):
            expert = (up, down if site.routed.own else self._as_share(down))
            yield for_adapters(expert, modules, index)
        if folded:
            up, down = self._mlp_modules(folded)
            yield up, self._as_share(down)

    def _separate(self, mlps: Sequence[MlpSite]) -> Iterator[Expert]:
        """Reading ahead saves waits for a GPU. It would bring the other ranks' parts of a divided expert too."""
        if self.ops.target.device.type != "cuda" or len(mlps[0].columns) < mlps[0].width:
            return map(self._mlp_modules, mlps)
        turns = self._checkpoint.tensors.reading_ahead((*mlp.up, mlp.down) for mlp in mlps)
        return (self._mlp_modules(mlp) for mlp, _ in zip(mlps, turns, strict=True))

    def _unstacked(self, site: ExpertsSite) -> Iterator[Expert]:
        mlp = site.mlps[0]
        columns = self._columns(mlp)
        hidden = Axis(mlp.hidden_size)
        ups = self._stack_modules(site, mlp.up[0], Axis.join([columns] * mlp.halves), hidden)
        downs = self._stack_modules(site, mlp.down, hidden, columns)
        return (([up], down) for up, down in zip(ups, downs, strict=True))

    def _stack_modules(self, site: ExpertsSite, name: str, outputs: Axis, inputs: Axis) -> Iterator[Module]:
        held = site.routed.held
        weights = self._checkpoint.stacked_layer_weights(name, site.count, outputs, inputs, held)
        module = partial(Module, lora_target=LoraTarget(name, outputs, inputs))
        if not site.mlps[0].has_bias:
            return map(module, weights)
        return map(module, weights, self._checkpoint.stacked_biases(name, site.count, outputs)[held.start : held.stop])
