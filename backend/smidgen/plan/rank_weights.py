"""One rank's part of an outline, in the layouts of the kernels that would run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from smidgen.model.projection import Module, fuse
from smidgen.model.sharding import Shard, part_of
from smidgen.model.trades import round_to_int8
from smidgen.ops import Activation
from smidgen.ops.foresight import Foresight, Matrix
from smidgen.ops.lora import room
from smidgen.plan.outline import LayerOutline, MlpOutline, ModelOutline
from smidgen.weights import Outline, Weight


@dataclass(frozen=True)
class SizedProjection:
    matrices: list[Matrix]  # several, if its modules cannot be fused
    inputs: int
    gathers: bool = False

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)


@dataclass(frozen=True)
class SizedLayer:
    qkv: SizedProjection
    output: SizedProjection
    up: SizedProjection  # with experts, of one
    down: SizedProjection
    top_k: int  # 0 without experts


@lru_cache(maxsize=1024)
def _fused_rows(outlines: tuple[Outline, ...], inputs: range) -> list[tuple[Weight, bool]]:
    """A row of each module, as the loader would fuse them, and whether each part takes its inputs in another order."""
    return [(rows, order is not None) for rows, order in fuse([Module(each.row(inputs)) for each in outlines])]


class RankWeights:
    def __init__(self, model: ModelOutline, shard: Shard, kernels: Foresight, max_adapter_rank: int) -> None:
        spec, dtype = model.spec, kernels.target.dtype
        self.spec, self.shard, self._kernels, self._max_rank = spec, shard, kernels, max_adapter_rank
        self.target = kernels.target
        self._hidden, tokens = range(spec.hidden_size), len(shard.vocabulary)
        self.nbytes = 4 * model.norm_values + model.positions * spec.hidden_size * dtype.itemsize
        self.doubtful_bytes = 0  # of those: padding for an act-order that only the tensors' values would confirm
        self.slot_values = room(tokens, spec.hidden_size, max_adapter_rank)  # the embedding's
        self.layers = [self._layer(layer, count) for layer, count in model.layers.items()]
        embedding = model.embedding
        if embedding.dtype.itemsize >= dtype.itemsize:
            embedding = replace(embedding, dtype=dtype)
        head = model.head or embedding
        if kernels.target.int8_head and head.coding == "dense":
            head = replace(head, quantize=round_to_int8)
        self.head = self._projection((head,), [tokens], self._hidden, after_norm=True)
        self._count(self.head, [tokens], 1)
        if head is not embedding:
            self.nbytes += tokens * spec.hidden_size * embedding.dtype.itemsize

    @property
    def kv_bytes_per_token(self) -> int:
        spec = self.spec
        return 2 * len(spec.layers) * len(self.shard.kv_heads) * spec.head_size * self.target.cache_dtype.itemsize

    def _count(self, projection: SizedProjection, adapted_widths: Sequence[int], times: int) -> None:
        self.nbytes += times * projection.nbytes
        self.slot_values += times * sum(room(projection.inputs, width, self._max_rank) for width in adapted_widths)

    def _projection(
        self,
        outlines: tuple[Outline, ...],
        widths: list[int],
        inputs: range,
        activation: Activation | None = None,
        after_norm: bool = False,
        is_traded: bool = False,
    ) -> SizedProjection:
        parts = _fused_rows(outlines, inputs)
        if len(parts) == 1:
            widths, after_norm = [sum(widths)], after_norm and parts[0][0].shape[1] == len(inputs)
        else:
            activation, after_norm = None, False
        if gathers := any(is_reordered for _, is_reordered in parts) and not after_norm:
            self._kernels.gather()
        matrices = [
            self._kernels.linear(rows, n, activation, is_traded) for (rows, _), n in zip(parts, widths, strict=True)
        ]
        return SizedProjection(matrices, len(inputs), gathers)

    def _layer(self, layer: LayerOutline, times: int) -> SizedLayer:
        spec, shard, hidden = self.spec, self.shard, self.spec.hidden_size
        widths = [len(heads) * spec.head_size for heads in (shard.heads, shard.kv_heads, shard.kv_heads)]
        qkv = self._projection(layer.qkv, widths, self._hidden, after_norm=True, is_traded=True)
        self._count(qkv, widths if len(layer.qkv) > 1 else [sum(widths)], times)

        attended = range(shard.heads.start * spec.head_size, shard.heads.stop * spec.head_size)
        output = self._projection((layer.output,), [hidden], attended, is_traded=True)
        self._count(output, [hidden], times)
        in_order = self._projection((replace(layer.output, is_shuffled=False),), [hidden], attended, is_traded=True)
        self.doubtful_bytes += times * max(output.nbytes - in_order.nbytes, 0)

        can_stack = False
        if layer.experts and layer.router:
            self._count(self._projection((layer.router,), [layer.experts.count], self._hidden), [], times)
            can_stack = self._kernels.routing() and len(layer.mlps) == 1
        for mlp, count in layer.mlps:
            up, down = self._mlp(mlp, bool(layer.experts), can_stack)
            halves = [down.inputs] * (1 + spec.activation.gated)
            adapted = halves if len(mlp.up) > 1 or up.matrices[0].applies_gate else [sum(halves)]
            self._count(up, [] if layer.experts else adapted, times * count)
            self._count(down, [] if layer.experts else [hidden], times * count)
        return SizedLayer(qkv, output, up, down, layer.experts.top_k if layer.experts else 0)

    def _mlp(self, mlp: MlpOutline, is_expert: bool, can_stack: bool) -> tuple[SizedProjection, SizedProjection]:
        """A rank takes a run of down's groups, and the modules before down give it its inputs, padding included."""
        kernels, hidden, activation = self._kernels, self.spec.hidden_size, self.spec.activation
        columns = part_of(mlp.down.inputs, self.shard.size, self.shard.rank)
        [(down_rows, _)] = _fused_rows((replace(mlp.down, is_shuffled=False),), columns)
        width = down_rows.shape[1]
        widths = [width] * (1 + activation.gated)
        if can_stack and len(parts := _fused_rows(mlp.up, self._hidden)) == 1:
            up = SizedProjection([kernels.expert_linear(parts[0][0], sum(widths), activation)], hidden)
            return up, SizedProjection([kernels.expert_linear(down_rows, hidden, None)], width)
        if is_expert:
            kernels.fit_cuda_graphs = False
        up = self._projection(
            mlp.up, widths, self._hidden, activation, after_norm=not is_expert, is_traded=not is_expert
        )
        return up, SizedProjection([kernels.linear(down_rows, hidden, is_traded=not is_expert)], width)
