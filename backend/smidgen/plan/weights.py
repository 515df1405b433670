"""What one rank's tensor sites would take, in the layouts of the kernels that would run."""

from collections import Counter
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import torch

from smidgen.model.folding import folded_expert
from smidgen.model.lossy import round_to_int8
from smidgen.model.projection import Module, Part, fuse, norm_can_order
from smidgen.model.sharding import Shard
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
    TensorSite,
    VocabularySite,
)
from smidgen.ops import Activation, Ops
from smidgen.ops.estimate import MatrixEstimate, estimate_matrix
from smidgen.ops.experts import COMBINE, DISPATCH, ROUTE, ExpertWeight
from smidgen.ops.head import Head, screened_head
from smidgen.ops.linear import Matmul
from smidgen.ops.lora import LORA, LoraShape
from smidgen.plan.metadata import ModelMetadata
from smidgen.weights import Weight, WeightMetadata

NO_MEMORY = torch.device("meta")  # its tensors have only a size


class _Sized(NamedTuple):
    nbytes: int
    lora: LoraShape


class _MlpMetadata(NamedTuple):
    up: tuple[WeightMetadata, ...]
    down: WeightMetadata


def _blank(_name: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape)


@lru_cache(maxsize=1024)
def _fused_rows(modules: tuple[WeightMetadata, ...], inputs: range) -> list[Part]:
    """A row of each module, as the loader would fuse them."""
    return fuse([Module(each.row(inputs)) for each in modules])


@lru_cache(maxsize=64)
def _estimate_linear(
    ops: Ops, rows: Weight, outputs: int, activation: Activation | None, may_be_lossy: bool
) -> MatrixEstimate:
    """Packing is most of a plan's work, and the ranks' matrices are mostly alike."""
    bind = partial(ops.matmuls.linear, activation=activation, may_be_lossy=may_be_lossy)
    return estimate_matrix(bind, rows, outputs)


class RankWeights:
    def __init__(self, model: ModelMetadata, shard: Shard, ops: Ops, max_context: int) -> None:
        self.spec = model.spec
        self.shard = shard
        self.target = ops.target
        self.max_context = max_context
        self._model = model
        self._ops = ops
        self.nbytes = 0
        self.doubtful_bytes = 0  # of those: padding for an act-order that only the tensors' values would confirm
        self.lora_shapes = Counter[LoraShape]()
        self.widest = 0  # the most values that a site reads and writes for one token
        self.largest_expanded = 0  # the values of the largest matrix that a step would dequantize whole
        self._ropes: set[RopeSite] = set()
        self._scratch: set[ScratchSite] = set()
        self._folded: set[MlpSite] = set()  # shared experts that were sized with the routed ones before them
        for operation in {operation for mixer in self.spec.mixers for operation in mixer.operations}:
            ops.selector.choose(operation, None)
        if self.target.has_adapters:
            ops.selector.choose(LORA, LoraShape((), 0))
        sizes = [(site, count * self._site_bytes(site, count)) for site, count in model.sites(shard)]
        self.nbytes += sum(nbytes for _, nbytes in sizes)
        for site, nbytes in sizes:
            if isinstance(site, VocabularySite):
                self.nbytes += self._screen_bytes(site, layer_bytes=self.nbytes - nbytes)
        if pooling := self.spec.pooling:
            self.nbytes += pooling.weight_count(self.spec.hidden_size) * torch.float32.itemsize

    def share_tables(self, served: "RankWeights") -> None:
        """A draft head takes the served model's rope tables and scratch memory, where they are alike."""
        self._ropes -= served._ropes
        self._scratch -= served._scratch

    @property
    def rope_bytes(self) -> int:
        return sum(
            site.empty_table(self.max_context, self.spec.short_context, NO_MEMORY).nbytes for site in self._ropes
        )

    @property
    def scratch_bytes(self) -> int:
        return sum(site.empty(self.target, self.max_context, NO_MEMORY).nbytes for site in self._scratch)

    def _site_bytes(self, site: TensorSite, count: int) -> int:
        match site:
            case ScratchSite():
                self._scratch.add(site)
                return 0
            case MatrixSite(linear=linear):
                outputs = len(linear.outputs.indices)
                self.lora_shapes[LoraShape((outputs,), linear.inputs)] += count
                self.widest = max(self.widest, 3 * outputs)  # its kernels have padded copies of queries and results
                return outputs * linear.inputs * self.target.dtype.itemsize
            case RopeSite():
                self._ropes.add(site)
                return 0
            case NormSite() | ParameterSite():
                return site.load(_blank).nbytes
            case TableSite():
                return site.load(_blank, self.target.dtype).nbytes
            case EmbeddingSite():
                self.widest = max(self.widest, 4 * site.width)  # its rows, a projection, their sum and its norm
                dtype = VocabularySite.embedding_dtype(self._model.stored(site.name).dtype, self.target.dtype)
                return len(site.tokens) * site.width * dtype.itemsize
            case ProjectionSite():
                return self._projection_bytes(site, count)
            case MlpSite() if site in self._folded:
                return 0
            case MlpSite():
                up, down = self._mlp(site, self._mlp_metadata(site), is_expert=False)
                self.lora_shapes.update([up.lora, down.lora] * count)
                self.widest = max(self.widest, _values_of(site))
                return up.nbytes + down.nbytes
            case ExpertsSite():
                return self._experts_bytes(site, count)
            case VocabularySite():
                return self._vocabulary_bytes(site)

    def _projection_bytes(self, site: ProjectionSite, count: int) -> int:
        metadata_of = self._model.stored if site.is_exact else self._model.loaded
        modules = tuple(metadata_of(linear.name) for linear in site.linears)
        widths = [len(linear.outputs.indices) for linear in site.linears]
        inputs = site.linears[0].own_inputs or range(site.linears[0].inputs)
        size = partial(
            self._size, widths=widths, inputs=inputs, after_norm=site.after_norm, may_be_lossy=not site.is_exact
        )
        sized = size(modules)
        if not site.gives_logits:
            self.widest = max(self.widest, len(inputs) + sum(widths) + site.core_values)
        if site.takes_adapters:
            self.lora_shapes[sized.lora] += count
        if any(module.is_shuffled for module in modules):
            in_order = size(tuple(replace(module, is_shuffled=False) for module in modules))
            self.doubtful_bytes += count * max(sized.nbytes - in_order.nbytes, 0)
        return sized.nbytes

    def _vocabulary_bytes(self, site: VocabularySite) -> int:
        stored = self._model.stored(site.stored_embedding)
        embedding = replace(stored, dtype=site.embedding_dtype(stored.dtype, self.target.dtype))
        is_dense = self._model.head.coding == "dense"
        head = embedding if site.is_tied and is_dense else self._model.head  # a dense one is taken for a copy
        if self.target.int8_head and is_dense:
            head = replace(head, quantize=round_to_int8)
        sized = self._size((head,), widths=[len(site.tokens)], inputs=range(site.hidden_size), after_norm=True)
        self.lora_shapes[sized.lora] += site.is_head_used
        self.lora_shapes[LoraShape((site.hidden_size,), len(site.tokens), is_embedding=True)] += 1
        if head is embedding:
            return sized.nbytes
        return sized.nbytes + torch.empty(site.own_shape, dtype=embedding.dtype, device=NO_MEMORY).nbytes

    def _screen_bytes(self, site: VocabularySite, layer_bytes: int) -> int:
        if not site.is_head_used or self._model.head.coding != "dense" or self.target.int8_head:
            return 0
        head = Head(torch.empty(site.own_shape, device=NO_MEMORY), self.spec.logit_cap)
        screen = screened_head(self._ops.selector, head, ranks=self.shard.size, layer_bytes=layer_bytes)
        return screen.nbytes if screen else 0

    def _experts_bytes(self, site: ExpertsSite, layers: int) -> int:
        selector = self._ops.selector
        mlp = site.mlps[0]
        folded = folded_expert(site, self.target, self._model.stored)
        mixture = site.mixture(is_folded=folded is not None)
        self.widest = max(self.widest, mixture.top_k * _values_of(mlp))
        for operation in (ROUTE, DISPATCH, COMBINE):
            selector.choose(operation, mixture)
        kinds = Counter(map(self._mlp_metadata, site.mlps))
        if folded:
            self._folded.add(folded)
        metadata = next(iter(kinds))
        up = _fused_rows(metadata.up, range(mlp.hidden_size))
        if len(kinds) == len(up) == 1 and self._ops.matmuls.can_stack_experts:
            down = self._down_row(mlp, metadata)
            self._count_expert_loras(site, up[0].weight.shape[1], down.shape[1], layers * len(mixture.held))
            sizes = [(up[0].weight, mlp.halves * down.shape[1], mlp.activation), (down, mlp.hidden_size, None)]
            return len(mixture.held) * sum(self._expert_matrix(*each, site).nbytes for each in sizes)
        selector.fits_cuda_graphs = False
        each_stands_for = len(site.routed.held) // len(site.mlps)
        experts = [(mlp, kind, count * each_stands_for) for kind, count in kinds.items()]
        for _, kind, count in experts:
            self._count_expert_loras(site, mlp.hidden_size, self._down_row(mlp, kind).shape[1], layers * count)
        if folded:
            experts.append((folded, self._mlp_metadata(folded), 1))
        return sum(
            count * half.nbytes for each, kind, count in experts for half in self._mlp(each, kind, is_expert=True)
        )

    def _count_expert_loras(self, site: ExpertsSite, inputs: int, width: int, count: int) -> None:
        if self.target.adapts_experts:
            mlp = site.mlps[0]
            rank = self.target.max_expert_adapter_rank
            self.lora_shapes[LoraShape((width,) * mlp.halves, inputs, max_rank=rank)] += count
            self.lora_shapes[LoraShape((mlp.hidden_size,), width, max_rank=rank)] += count

    def _mlp_metadata(self, site: MlpSite) -> _MlpMetadata:
        return _MlpMetadata(tuple(map(self._model.loaded, site.up)), self._model.loaded(site.down))

    def _down_row(self, site: MlpSite, metadata: _MlpMetadata) -> Weight:
        """The modules before down give it its inputs in the order of its groups, padding included."""
        [part] = _fused_rows((replace(metadata.down, is_shuffled=False),), site.columns)
        return part.weight

    def _mlp(self, site: MlpSite, metadata: _MlpMetadata, *, is_expert: bool) -> tuple[_Sized, _Sized]:
        row = self._down_row(site, metadata)
        width = row.shape[1]
        up = self._size(
            metadata.up,
            widths=[width * site.halves // len(site.up)] * len(site.up),
            inputs=range(site.hidden_size),
            activation=site.activation,
            after_norm=site.after_norm and not is_expert,
            may_be_lossy=not is_expert,
        )
        down = self._matrix(row, site.hidden_size, None, may_be_lossy=not is_expert)
        return up, _Sized(down.nbytes, LoraShape((site.hidden_size,), width))

    def _size(
        self,
        modules: tuple[WeightMetadata, ...],
        *,
        widths: list[int],
        inputs: range,
        activation: Activation | None = None,
        after_norm: bool = False,
        may_be_lossy: bool = False,
    ) -> _Sized:
        """Of a `Projection` of these modules."""
        parts = _fused_rows(modules, inputs)
        is_ordered_by_norm = after_norm and norm_can_order(parts, len(inputs))
        if any(part.order is not None for part in parts) and not is_ordered_by_norm:
            _ = self._ops.gather_columns
        if len(parts) == 1:
            matrices = [self._matrix(parts[0].weight, sum(widths), activation, may_be_lossy)]
        else:
            unfused = zip(parts, widths, strict=True)
            matrices = [self._matrix(part.weight, width, None, may_be_lossy) for part, width in unfused]
        if activation:
            self._ops.activation(activation, 0)
        if matrices[-1].gate and len(widths) == 1:
            widths = [widths[0] // 2] * 2
        return _Sized(sum(matrix.nbytes for matrix in matrices), LoraShape(tuple(widths), len(inputs)))

    def _matrix(self, rows: Weight, outputs: int, activation: Activation | None, may_be_lossy: bool) -> MatrixEstimate:
        matrix = _estimate_linear(self._ops, rows, outputs, activation, may_be_lossy)
        if matrix.is_expanded:
            self.largest_expanded = max(self.largest_expanded, outputs * rows.shape[1])
        return matrix

    def _expert_matrix(
        self, rows: Weight, outputs: int, activation: Activation | None, site: ExpertsSite
    ) -> MatrixEstimate:
        def bind(weight: Weight) -> Matmul:
            expert = ExpertWeight(weight, torch.zeros(weight.shape[0]) if site.mlps[0].has_bias else None)
            stack = self._ops.matmuls.expert_stack(expert, 1, activation)
            matmul = self._ops.matmuls.expert_linear(stack, lambda: [expert], site.routed)
            assert matmul
            return matmul

        return estimate_matrix(bind, rows, outputs)


def _values_of(site: MlpSite) -> int:
    return 2 * site.hidden_size + len(site.columns)
