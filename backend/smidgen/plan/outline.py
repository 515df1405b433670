"""A whole model as its headers describe it. It follows `model.loading`, and is the same for every rank."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from smidgen.checkpoint import Checkpoint
from smidgen.checkpoint.cache_scales import cache_scale_names, locate_cache_scales
from smidgen.checkpoint.reader import LOAD_TIME_SCHEMES
from smidgen.model.naming import (
    embedding_source,
    expert_block,
    expert_modules,
    layer_prefixes,
    names_in,
    stacked_experts,
)
from smidgen.model.spec import ExpertsSpec, LayerSpec, ModelSpec
from smidgen.weights import Outline


@dataclass(frozen=True)
class MlpOutline:
    up: tuple[Outline, ...]
    down: Outline


@dataclass(frozen=True)
class LayerOutline:
    qkv: tuple[Outline, ...]
    output: Outline
    mlps: tuple[tuple[MlpOutline, int], ...]  # with how many experts are so
    experts: ExpertsSpec | None
    router: Outline | None


class ModelOutline:
    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint, scheme: str | None = None) -> None:
        """`scheme` takes the place of the one with which a dense checkpoint is quantized while it loads."""
        self.spec, self.quantization = spec, scheme or checkpoint.quantization
        self._quantize = None if checkpoint.is_stored_quantized else LOAD_TIME_SCHEMES.get(self.quantization)
        self._checkpoint, self._names = checkpoint, (names := names_in(checkpoint, spec))
        self.norm_values = 0
        # Layers that are alike are sized once.
        self.layers = Counter(map(self._layer, spec.layers, layer_prefixes(spec, names)))
        table, self.positions = (spec.vocab_size, spec.hidden_size), 0
        if names.position_embedding:
            checkpoint.dense_outline(f"{names.root}.{names.position_embedding}.weight", spec.positions, table[1])
            self.positions = spec.positions
        self.embedding = checkpoint.dense_outline(f"{embedding_source(checkpoint, names, spec.is_tied)}.weight", *table)
        self.head: Outline | None = None  # unless it is the embedding
        if not spec.is_tied or checkpoint.holds(names.head):
            head = checkpoint.stored_outline(names.head, *table)
            self.head = None if spec.is_tied and head.coding == "dense" else head  # a dense one is taken for a copy
        self._norm(f"{names.root}.{names.final_norm}")

    def quantized(self, scheme: str) -> "ModelOutline":
        return ModelOutline(self.spec, self._checkpoint, scheme)

    @property
    def can_be_quantized(self) -> bool:
        return not self._checkpoint.is_stored_quantized

    def layer_weights(self) -> Iterator[Outline]:
        for layer in self.layers.elements():
            yield from (*layer.qkv, layer.output)
            for mlp, _ in layer.mlps:
                yield from (*mlp.up, mlp.down)

    def traded_weights(self) -> Iterator[Outline]:
        """Those to which `fp8_activations` applies, if they have 4 bits."""
        for layer in self.layers:
            yield from (*layer.qkv, layer.output)
            for mlp, _ in () if layer.experts else layer.mlps:
                yield from (*mlp.up, mlp.down)

    def check_cache_scales(self) -> None:
        locate_cache_scales(self._checkpoint.tensors, layer_prefixes(self.spec, self._names), self.spec.kv_heads)

    @property
    def has_cache_scales(self) -> bool:
        return bool(cache_scale_names(self._checkpoint.tensors, layer_prefixes(self.spec, self._names)))

    def _vector(self, name: str, width: int) -> None:
        self._checkpoint.dense_outline(name, width)
        self.norm_values += width

    def _norm(self, module: str) -> None:
        for part in ("weight", "bias") if self.spec.norm == "layer" else ("weight",):
            self._vector(f"{module}.{part}", self.spec.hidden_size)

    def _as_layer(self, stored: Outline) -> Outline:
        return replace(stored, quantize=self._quantize) if self._quantize else stored

    def _weight(self, module: str, outputs: int, inputs: int) -> Outline:
        return self._as_layer(self._checkpoint.stored_outline(module, outputs, inputs))

    def _weights(self, prefix: str, names: tuple[str, ...], widths: list[int]) -> tuple[Outline, ...]:
        """One for each width, or one that has them end to end."""
        stored = zip(names, widths if len(names) > 1 else [sum(widths)], strict=True)
        return tuple(self._weight(f"{prefix}.{name}", width, self.spec.hidden_size) for name, width in stored)

    def _mlp(self, prefix: str, up: tuple[str, ...], down: str, width: int) -> MlpOutline:
        ups = self._weights(prefix, up, [width] * (1 + self.spec.activation.gated))
        return MlpOutline(ups, self._weight(f"{prefix}.{down}", self.spec.hidden_size, width))

    def _layer(self, layer: LayerSpec, prefix: str) -> LayerOutline:
        spec, names = self.spec, self._names
        for norms, width in ((names.qk_norms, spec.head_size), (names.branch_norms, spec.hidden_size)):
            for name in norms or ():
                self._vector(f"{prefix}.{name}.weight", width)
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        qkv = self._weights(prefix, names.qkv, [queries, keys, keys])
        output = self._weight(f"{prefix}.{names.output}", spec.hidden_size, queries)
        self._norm(f"{prefix}.{names.attention_norm}")
        self._norm(f"{prefix}.{names.mlp_norm}")
        if not layer.experts:
            mlp = self._mlp(prefix, names.up, names.down, layer.mlp_width)
            return LayerOutline(qkv, output, ((mlp, 1),), None, None)
        block = expert_block(self._checkpoint, prefix)
        router = self._checkpoint.stored_outline(f"{block}.gate", layer.experts.count, spec.hidden_size)
        experts = Counter(self._experts(block, layer.experts.count, layer.mlp_width))
        return LayerOutline(qkv, output, tuple(experts.items()), layer.experts, router)

    def _experts(self, block: str, count: int, width: int) -> list[MlpOutline]:
        checkpoint, hidden = self._checkpoint, self.spec.hidden_size
        if stacked := stacked_experts(checkpoint, block):
            ups = self._as_layer(checkpoint.dense_outline(stacked[0], count, 2 * width, hidden))
            downs = self._as_layer(checkpoint.dense_outline(stacked[1], count, hidden, width))
            return [MlpOutline((ups,), downs)] * count
        gate, up, down = expert_modules(checkpoint, block)
        return [self._mlp(f"{block}.experts.{index}", (gate, up), down, width) for index in range(count)]
