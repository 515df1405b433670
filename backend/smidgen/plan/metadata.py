"""What a checkpoint's headers say of the tensors that its model declares. It is the same for every rank."""

import copy
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple, Self

from smidgen.checkpoint import Axis, Checkpoint
from smidgen.checkpoint.cache_scales import cache_scale_names, locate_cache_scales
from smidgen.checkpoint.reader import LOAD_TIME_SCHEMES
from smidgen.model.draft_head import StoredHead
from smidgen.model.heads.choice import rounding_for
from smidgen.model.layer import LayerSpec
from smidgen.model.sharding import Shard, indices
from smidgen.model.sites import (
    EmbeddingSite,
    ExpertsSite,
    LinearSite,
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
from smidgen.model.spec import ModelSpec
from smidgen.weights import WeightMetadata


class LayerWeight(NamedTuple):
    metadata: WeightMetadata
    is_expert: bool


class ModelMetadata:
    """Reading it checks each tensor's presence, shape and type, in the loader's order."""

    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint) -> None:
        self.spec = spec
        self.quantization = checkpoint.quantization
        self.checkpoint = checkpoint
        self._stored: dict[str, WeightMetadata] = {}  # by module
        self._kinds = Counter[int]()  # how many layers are like the one at each index; they are sized once
        first_of_kind: dict[Hashable, int] = {}
        for index, (layer, place) in enumerate(zip(spec.layers, spec.placements(checkpoint, Shard()), strict=True)):
            kind = (layer, *(self._read(site) for site in layer.tensors(place)))
            self._kinds[first_of_kind.setdefault(kind, index)] += 1
        self._outer = spec.outer_tensors(checkpoint, Shard())
        for site in self._outer.sites:
            self._read(site)

    @property
    def can_be_quantized(self) -> bool:
        return not self.checkpoint.is_stored_quantized

    def quantized(self, scheme: str) -> Self:
        """As if it were quantized so while it loads."""
        other = copy.copy(self)
        other.quantization = scheme
        return other

    def sites(self, shard: Shard) -> Iterator[tuple[TensorSite, int]]:
        """A rank's, each with how many are like it."""
        places = self.spec.placements(self.checkpoint, shard)
        for index, count in self._kinds.items():
            yield from ((site, count) for site in self.spec.layers[index].tensors(places[index]))
        yield from ((site, 1) for site in self.spec.outer_tensors(self.checkpoint, shard).sites)

    def stored(self, module: str) -> WeightMetadata:
        return self._stored[module]

    def loaded(self, module: str) -> WeightMetadata:
        """Like `stored`, but quantized if that was asked for."""
        quantize = LOAD_TIME_SCHEMES.get(self.quantization) if self.can_be_quantized else None
        return replace(self._stored[module], quantize=quantize) if quantize else self._stored[module]

    @property
    def head(self) -> WeightMetadata:
        site = self._outer.vocabulary
        return self.stored(site.head if site.has_stored_head else site.stored_embedding)

    def layer_weights(self) -> Counter[LayerWeight]:
        weights = Counter[LayerWeight]()
        for site, count in self.sites(Shard()):
            for module in _quantizable(site):
                weights[LayerWeight(self.loaded(module), isinstance(site, ExpertsSite))] += count
        return weights

    def check_cache_scales(self) -> None:
        locate_cache_scales(self.checkpoint.tensors, self.spec.kv_heads_by_prefix(self.checkpoint))

    @property
    def has_cache_scales(self) -> bool:
        return bool(cache_scale_names(self.checkpoint.tensors, list(self.spec.kv_heads_by_prefix(self.checkpoint))))

    def _read(self, site: TensorSite) -> tuple[WeightMetadata, ...]:
        dense = self.checkpoint.dense_metadata
        match site:
            case RopeSite() | ScratchSite():
                return ()
            case MatrixSite(linear=linear):
                return (self._module(linear.name, linear.outputs.length, linear.inputs),)
            case NormSite():
                return tuple(dense(f"{module}.{part}", site.width) for part in site.parts for module in site.modules)
            case ParameterSite():
                return (dense(site.name, site.rows.length, *site.row_shape),)
            case TableSite():
                return (dense(f"{site.name}.weight", site.rows, site.width),)
            case EmbeddingSite():
                self._stored[site.name] = dense(f"{site.name}.weight", site.vocab_size, site.width)
                return (self._stored[site.name],)
            case ProjectionSite():
                return tuple(self._module(each.name, each.outputs.length, each.inputs) for each in site.linears)
            case MlpSite():
                outputs = site.width * site.halves // len(site.up)
                ups = [self._module(module, outputs, site.hidden_size) for module in site.up]
                return (*ups, self._module(site.down, site.hidden_size, site.width))
            case ExpertsSite(is_stacked=True, mlps=(mlp, *_)):
                stacked = self.checkpoint.stacked_metadata
                self._stored[mlp.up[0]] = stacked(mlp.up[0], site.count, mlp.width * mlp.halves, mlp.hidden_size)
                self._stored[mlp.down] = stacked(mlp.down, site.count, mlp.hidden_size, mlp.width)
                return self._stored[mlp.up[0]], self._stored[mlp.down]
            case ExpertsSite():
                return tuple(weight for mlp in site.mlps for weight in self._read(mlp))
            case VocabularySite():
                shape = (site.vocab_size, site.hidden_size)
                self._stored[site.stored_embedding] = dense(f"{site.stored_embedding}.weight", *shape)
                return (self._module(site.head, *shape),) if site.has_stored_head else ()

    def _module(self, module: str, outputs: int, inputs: int) -> WeightMetadata:
        self._stored[module] = self.checkpoint.stored_metadata(module, outputs, inputs)
        return self._stored[module]


class HeadMetadata(ModelMetadata):
    """Of a draft head, as if it were a model of its mixers. Its sites include its copy of the output matrix."""

    _OUTPUT = "the served model's output"

    def __init__(self, head: StoredHead, served: ModelMetadata) -> None:
        layers = tuple(LayerSpec(mixer=mixer, feed_forward=None) for mixer in head.spec.mixers.values())
        self.spec = replace(served.spec, layers=layers)
        self.head_spec = head.spec
        self.checkpoint = head.checkpoint
        self._stored = {self._OUTPUT: served.head}
        stored_rounding = None if served.can_be_quantized else rounding_for(served.spec, served.checkpoint)
        self.quantization = stored_rounding or served.quantization
        self._quantize = LOAD_TIME_SCHEMES.get(self.quantization)
        for site in head.spec.tensors(head.spec.placement(head.checkpoint, Shard())):
            self._read(site)

    def sites(self, shard: Shard) -> Iterator[tuple[TensorSite, int]]:
        head = self.head_spec
        yield from ((site, 1) for site in head.tensors(head.placement(self.checkpoint, shard)))
        if self.loaded(self._OUTPUT).quantize and not head.has_own_output:
            tokens = Axis(self.spec.vocab_size, indices(shard.part_of(self.spec.vocab_size)))
            output = LinearSite(name=self._OUTPUT, outputs=tokens, inputs=self.spec.hidden_size)
            yield ProjectionSite((output,), gives_logits=True), 1

    def loaded(self, module: str) -> WeightMetadata:
        stored = self._stored[module]
        return replace(stored, quantize=self._quantize) if stored.coding == "dense" else stored


def _quantizable(site: TensorSite) -> list[str]:
    match site:
        case ProjectionSite(is_exact=False):
            return [linear.name for linear in site.linears]
        case MlpSite():
            return [*site.up, site.down]
        case ExpertsSite():
            return [module for mlp in site.mlps for module in _quantizable(mlp)]
        case _:
            return []
