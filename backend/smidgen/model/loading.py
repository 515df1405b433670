"""Builds one rank's part of the decoder from a checkpoint, one layer at a time."""

import logging
from collections.abc import Callable

import torch

from smidgen.checkpoint import Axis, Checkpoint
from smidgen.group import Group
from smidgen.model.adapter_slots import AdapterSite, Source
from smidgen.model.decoder import Decoder, Layer
from smidgen.model.experts import Expert, Experts
from smidgen.model.naming import (
    embedding_source,
    expert_block,
    expert_modules,
    layer_prefixes,
    names_in,
    stacked_experts,
)
from smidgen.model.projection import Mlp, Module, Projection
from smidgen.model.rope import Rope
from smidgen.model.sharding import Shard, indices, part_of
from smidgen.model.spec import ExpertsSpec, LayerSpec, ModelSpec
from smidgen.model.trades import cache_scales_of, log_cache_scales, log_fp8_activations, rounded_head
from smidgen.ops import LayerShape, Norm, Ops, Scoring
from smidgen.weights import DenseWeight, Weight

log = logging.getLogger(__name__)


def _window(layer: LayerSpec, max_context: int) -> int | None:
    """A window that no sequence can fill hides nothing."""
    return layer.window if layer.window and layer.window < max_context else None


def layer_shape(spec: ModelSpec, shard: Shard, max_context: int, page_size: int) -> LayerShape:
    """What the self-tests must cover, so that nothing compiles later."""
    return LayerShape(
        spec.hidden_size,
        len(shard.heads),
        len(shard.kv_heads),
        spec.head_size,
        page_size,
        unrotated=spec.head_size - max((rope.rotated(spec.head_size) for rope in spec.ropes), default=0),
        layer_norm=spec.norm == "layer",
        branch_norms=bool(spec.names[0].branch_norms),
        qk_norm=bool(spec.names[0].qk_norms),
        windowed=tuple(sorted({bool(_window(layer, max_context)) for layer in spec.layers})),
        capped=bool(spec.attention_cap),
    )


def load_decoder(
    spec: ModelSpec,
    checkpoint: Checkpoint,
    ops: Ops,
    group: Group,
    max_context: int,
    layers_loaded: Callable[[int], None],
) -> Decoder:
    return _Loader(spec, checkpoint, ops, group, max_context).decoder(layers_loaded)


class _Loader:
    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint, ops: Ops, group: Group, max_context: int) -> None:
        self.group, self.shard = group, Shard.plan(spec, group.size, group.rank)
        self.hidden = Axis(spec.hidden_size)
        self.spec, self.checkpoint, self.ops, self.max_context = spec, checkpoint, ops, max_context
        self.names = names_in(checkpoint, spec)
        self.rotations = {rope: self._rotation(rope) for rope in {layer.rope for layer in spec.layers}}

    def decoder(self, layers_loaded: Callable[[int], None]) -> Decoder:
        spec, names, checkpoint = self.spec, self.names, self.checkpoint
        layers, prefixes = [], layer_prefixes(spec, names)
        cache_scales = cache_scales_of(checkpoint, prefixes, spec.kv_heads, self.shard, self.ops.target)
        for index, layer in enumerate(spec.layers):
            layers_loaded(index)
            layers.append(self._layer(layer, prefixes[index], cache_scales[index]))
        layers_loaded(len(layers))
        positions = None
        if names.position_embedding:
            name = f"{names.root}.{names.position_embedding}.weight"
            positions = checkpoint.tensors.read(name, (spec.positions, spec.hidden_size)).to(self.ops.target.dtype)
        embedding, head = self._embedding_and_head()
        tokens, own = Axis(spec.vocab_size, indices(self.shard.vocabulary)), f"{names.root}.{names.embedding}"
        adapted = self.ops.target.has_adapters
        decoder = Decoder(
            spec,
            self.ops,
            self.group,
            self.shard,
            embedding,
            positions,
            layers,
            self._norm(f"{names.root}.{names.final_norm}"),
            Projection(self.ops, [Module(head, source=Source(names.head, tokens, self.hidden))], after_norm=True),
            is_tied=isinstance(head, DenseWeight) and head.values is embedding,
            table_names=(own, names.head),
            embedding_site=AdapterSite(self.ops, [Source(own, self.hidden, tokens)], is_embedding=True)
            if adapted
            else None,
        )
        for prefix in names.unused:
            if count := sum(name.startswith(prefix) for name in checkpoint.tensors.unread):
                log.info("Left out %d tensors named %s*, which play no part in generating text.", count, prefix)
                checkpoint.ignore(prefix)
        checkpoint.require_all_read()
        log_cache_scales(checkpoint, prefixes, self.ops.target)
        if self.ops.target.fp8_activations:
            log_fp8_activations(self.ops, any(layer.experts for layer in spec.layers))
        return decoder

    def _rotation(self, rope: Rope | None) -> torch.Tensor:
        """A row for each position. With longrope, the rows of short sequences come before those of long ones."""
        head_size, short = self.spec.head_size, self.spec.short_context
        if rope is None:
            table = torch.empty(self.max_context, 2, 0)
        elif short and short < self.max_context:
            long = rope.rotation_table(head_size, self.max_context, is_long=True)
            table = torch.cat((rope.rotation_table(head_size, short), long))
        else:
            table = rope.rotation_table(head_size, self.max_context)
        return table.to(self.ops.target.device)

    def _norm_weight(self, module: str, width: int) -> torch.Tensor:
        weight = self.checkpoint.tensors.read(f"{module}.weight", (width,)).float()
        return weight + 1 if self.spec.norm == "rms_plus_one" else weight

    def _norm(self, module: str) -> Norm:
        weight, bias = self._norm_weight(module, self.spec.hidden_size), None
        if self.spec.norm == "layer":
            bias = self.checkpoint.tensors.read(f"{module}.bias", (self.spec.hidden_size,)).float()
        return Norm(weight, self.spec.norm_eps, bias)

    def _embedding_and_head(self) -> tuple[torch.Tensor, Weight]:
        checkpoint, dtype, tied = self.checkpoint, self.ops.target.dtype, self.spec.is_tied
        source, head_name = embedding_source(checkpoint, self.names, tied), self.names.head
        shape, tokens = (self.spec.vocab_size, self.spec.hidden_size), self.shard.vocabulary
        stored = checkpoint.tensors.read(f"{source}.weight", shape, cut=[[slice(tokens.start, tokens.stop)]])
        embedding = stored.to(dtype) if stored.element_size() >= dtype.itemsize else stored
        head: Weight = DenseWeight(stored)
        if not tied or checkpoint.holds(head_name):
            head = checkpoint.stored_weight(head_name, Axis(shape[0], indices(tokens)), self.hidden)
        if self.ops.target.int8_head:
            return embedding, rounded_head(head)
        is_copy = tied and isinstance(head, DenseWeight) and torch.equal(head.values, stored)
        return embedding, DenseWeight(embedding) if is_copy else head

    def _bias(self, name: str, outputs: Axis, has_bias: bool) -> torch.Tensor | None:
        bias = self.checkpoint.bias(name, outputs.length) if has_bias else None
        return bias if bias is None or outputs.wanted is None else bias[outputs.wanted]

    def _modules(self, prefix: str, names: tuple[str, ...], parts: list[Axis], has_bias: bool) -> list[Module]:
        """Modules that read the hidden state: one for each part, or one that has them end to end."""
        return [
            Module(
                self.checkpoint.layer_weight(name, outputs, self.hidden),
                self._bias(name, outputs, has_bias),
                source=Source(name, outputs, self.hidden),
            )
            for name, outputs in zip(
                (f"{prefix}.{name}" for name in names), parts if len(names) > 1 else [Axis.join(parts)], strict=True
            )
        ]

    def _summed_module(self, name: str, inputs: Axis, has_bias: bool) -> Module:
        """One that writes the hidden state. The ranks' results are added up, so only the first has the bias."""
        weight, bias = self.checkpoint.layer_weight(name, self.hidden, inputs), self._bias(name, self.hidden, has_bias)
        scales = self.checkpoint.input_scales(name, inputs.length)
        if scales is not None and inputs.wanted is not None:
            scales = scales[inputs.wanted]
        return Module(weight, None if self.shard.rank else bias, scales, Source(name, self.hidden, inputs))

    def _layer(self, layer: LayerSpec, prefix: str, cache_scales: torch.Tensor | None) -> Layer:
        spec, names, hidden = self.spec, self.names, self.spec.hidden_size
        for mask in names.masks:
            self.checkpoint.ignore(f"{prefix}.{mask}")
        qk_weights = [self._norm_weight(f"{prefix}.{name}", spec.head_size) for name in names.qk_norms or ()]
        branch_weights = [self._norm_weight(f"{prefix}.{name}", hidden) for name in names.branch_norms or ()]
        qkv = Projection(self.ops, self._qkv(prefix), after_norm=True, is_traded=True)
        attended = Axis(spec.heads * spec.head_size, indices(self.shard.heads, spec.head_size))
        output = self._summed_module(f"{prefix}.{names.output}", attended, "output" in spec.biased)
        width = layer.mlp_width
        return Layer(
            attention_norm=self._norm(f"{prefix}.{names.attention_norm}"),
            qkv=qkv,
            qk_norm=Norm(torch.stack(qk_weights), spec.norm_eps) if qk_weights else None,
            rotation=self.rotations[layer.rope],
            scoring=Scoring(spec.attention_scale, _window(layer, self.max_context), spec.attention_cap),
            output=Projection(self.ops, [output], is_traded=True),
            attention_branch_weight=branch_weights[0] if branch_weights else None,
            mlp_norm=self._norm(f"{prefix}.{names.mlp_norm}"),
            mlp=self._experts(prefix, width, layer.experts) if layer.experts else self._mlp(prefix, width),
            mlp_branch_weight=branch_weights[1] if branch_weights else None,
            cache_scales=cache_scales,
        )

    def _qkv(self, prefix: str) -> list[Module]:
        """Their outputs are the rank's queries, then its keys, then its values."""
        spec, shard = self.spec, self.shard
        queries = Axis(spec.heads * spec.head_size, indices(shard.heads, spec.head_size))
        keys = Axis(spec.kv_heads * spec.head_size, indices(shard.kv_heads, spec.head_size))
        parts = [queries, keys, keys]
        if spec.qkv_by_kv_head:
            joined = Axis.join(parts)
            stored = torch.arange(joined.length).view(spec.kv_heads, -1)
            places = torch.cat([each.flatten() for each in stored.split([p.length // spec.kv_heads for p in parts], 1)])
            parts = [Axis(joined.length, places[joined.wanted])]
        return self._modules(prefix, self.names.qkv, parts, "qkv" in spec.biased)

    def _columns(self, down: str, width: int) -> Axis:
        """The rank's columns of an MLP: a run of the groups of `down`, wherever act-order has put their inputs."""
        part = indices(part_of(width, self.shard.size, self.shard.rank))
        return Axis(width, self.checkpoint.inputs_by_group(down, width)[part])

    def _mlp_modules(self, prefix: str, up: tuple[str, ...], down: str, width: int, has_bias: bool) -> Expert:
        columns = self._columns(f"{prefix}.{down}", width)
        return (
            self._modules(prefix, up, [columns] * (1 + self.spec.activation.gated), has_bias),
            self._summed_module(f"{prefix}.{down}", columns, has_bias),
        )

    def _mlp(self, prefix: str, width: int) -> Mlp:
        up, down = self._mlp_modules(prefix, self.names.up, self.names.down, width, "mlp" in self.spec.biased)
        return Mlp(self.ops, up, down, self.spec.activation, is_expert=False)

    def _experts(self, prefix: str, width: int, spec: ExpertsSpec) -> Experts:
        """Every rank has the router, and a part of each expert."""
        checkpoint, hidden = self.checkpoint, self.hidden
        block = expert_block(checkpoint, prefix)
        router = Module(checkpoint.stored_weight(f"{block}.gate", Axis(spec.count), hidden))
        experts: list[Expert]
        if stacked := stacked_experts(checkpoint, block):
            columns = self._columns(stacked[1], width)
            ups = checkpoint.stacked_layer_weights(stacked[0], spec.count, Axis.join([columns, columns]), hidden)
            downs = checkpoint.stacked_layer_weights(stacked[1], spec.count, hidden, columns)
            experts = [([Module(up)], Module(down)) for up, down in zip(ups, downs, strict=True)]
        else:
            gate, up, down = expert_modules(checkpoint, block)
            experts = [
                self._mlp_modules(f"{block}.experts.{index}", (gate, up), down, width, has_bias=False)
                for index in range(spec.count)
            ]
        return Experts(self.ops, router, experts, spec.top_k, spec.normalize, self.spec.activation)
