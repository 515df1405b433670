"""A model's architecture, as the loader, the runner and the planner read it. The defaults are Llama's."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from smidgen.checkpoint import Checkpoint
from smidgen.contracts.config import check_degree
from smidgen.contracts.pooling.spec import Pooling
from smidgen.errors import CheckpointError
from smidgen.model.forward import CacheNeed, KVNeed, StateNeed
from smidgen.model.layer import LayerSpec
from smidgen.model.layers import MixerSpec
from smidgen.model.layers.layer_embedding import EmbedderTensors, embedder_tensors
from smidgen.model.layers.mlp_beside_moe import MlpBesideMoeSpec
from smidgen.model.layers.moe import MoeSpec
from smidgen.model.mtp import MtpSpec
from smidgen.model.rope import Rope
from smidgen.model.sharding import RankLimit, Shard, span
from smidgen.model.sites import NormSite, NormSpec, Placement, TableSite, TensorSite, VocabularySite
from smidgen.ops import NormShape


@dataclass(frozen=True, kw_only=True)
class Names:
    """What a checkpoint calls the modules outside its layers."""

    head: str = "lm_head"
    root: str = "model"
    unused: tuple[str, ...] = ()  # prefixes of tensors that play no part in generating text
    # Under the root:
    embedding: str = "embed_tokens"
    position_embedding: str | None = None  # learned positions
    layers: str = "layers"
    final_norm: str = "norm"

    def under_root(self, module: str) -> str:
        return f"{self.root}.{module}" if self.root else module

    def without_head(self) -> "Names":
        """As transformers saves the base model alone, with no prefix."""
        prefix, _, root = self.root.partition(".")
        return replace(self, root=root, unused=tuple(each.removeprefix(f"{prefix}.") for each in self.unused))


class OuterTensors(NamedTuple):
    position_embedding: TableSite | None
    layer_embedder: EmbedderTensors | None
    vocabulary: VocabularySite
    final_norm: NormSite

    @property
    def sites(self) -> list[TensorSite]:
        sites = (self.position_embedding, *(self.layer_embedder or ()), self.vocabulary, self.final_norm)
        return [site for site in sites if site]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    positions: int
    layers: tuple[LayerSpec, ...]
    norm: NormSpec
    is_tied: bool
    dtype: str | None
    names: tuple[Names, ...] = (Names(),)  # the namings that are in use; the checkpoint has one of them
    embedding_scale: float | None = None
    layer_embedding_width: int = 0  # of a token's vector for each layer, where it has those
    logit_cap: float | None = None
    overflows_float16: bool = False
    mtp: MtpSpec | None = None  # the head that its checkpoint may come with
    pooling: Pooling | None = None  # unless it generates

    @cached_property
    def mixers(self) -> list[MixerSpec]:
        return [layer.mixer for layer in self.layers if layer.mixer]

    @cached_property
    def cache_indexes(self) -> list[int | None]:
        """For each layer, which of the `caches` its mixer reads."""
        owners = [index for index, layer in enumerate(self.layers) if layer.has_own_cache]
        of_owner = {owner: cache for cache, owner in enumerate(owners)}
        return [
            of_owner.get(index) if layer.cache_of is None else of_owner[layer.cache_of]
            for index, layer in enumerate(self.layers)
        ]

    @cached_property
    def ropes(self) -> set[Rope]:
        return {mixer.rope for mixer in self.mixers if mixer.rope}

    @property
    def max_context(self) -> int:
        """With linear and yarn scaling, max_position_embeddings is often the length from before the scaling."""
        return max(self.positions, min((rope.stretched_context for rope in self.ropes), default=0))

    @cached_property
    def short_context(self) -> int | None:
        """With longrope: a longer sequence is rotated differently, from its first token on."""
        longropes = (rope for rope in self.ropes if rope.rope_type == "longrope")
        return next((rope.original_max_position_embeddings for rope in longropes), None)

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.feed_forward, MoeSpec | MlpBesideMoeSpec) for layer in self.layers)

    @cached_property
    def has_state(self) -> bool:
        """Whether any layer is recurrent."""
        return any(isinstance(need, StateNeed) for need in self.caches(Shard(), self.max_context))

    @property
    def idle_names(self) -> list[str]:
        """What is in the names of the layers' tensors that nothing reads, whatever their root."""
        return [f".{index}.{mask}" for index, layer in enumerate(self.layers) for mask in layer.masks]

    @property
    def norm_shape(self) -> NormShape:
        return NormShape(
            self.hidden_size,
            layer_norm=self.norm.kind == "layer",
            branch_norms=any(layer.after_mixer or layer.after_feed_forward for layer in self.layers),
            scaled=any(layer.scalar for layer in self.layers),
        )

    def check_ranks(self, ranks: int) -> None:
        limits = [layer.rank_limit for layer in self.layers]
        limits.append(RankLimit(self.vocab_size, "tokens"))
        check_degree(ranks, *min(limits, key=lambda limit: limit.available))

    def describe(self, shard: Shard) -> str:
        mixers = dict.fromkeys(mixer.describe(shard) for mixer in self.mixers)
        return f"{'; '.join(mixers)}, tokens {span(shard.part_of(self.vocab_size))}"

    def caches(self, shard: Shard, max_context: int) -> list[CacheNeed]:
        """One for each layer that keeps something of a request."""
        return [layer.mixer.cache(shard, max_context) for layer in self.layers if layer.mixer and layer.has_own_cache]

    def names_in(self, checkpoint: Checkpoint) -> Names:
        """If it has none of the namings, the first, which an error will then name."""
        namings = (*self.names, *(names.without_head() for names in self.names))
        held = [names for names in namings if checkpoint.holds(names.under_root(names.final_norm))]
        if held and held[0] not in self.names and not self.pooling:
            raise CheckpointError(
                f"{checkpoint.tensors.folder}: its tensors are those of a model without a head, as an embedding "
                "model's are. If it is one, set task: embed"
            )
        for names in held[1:]:  # they differ in what they call the layers
            if any(name.startswith(names.under_root(f"{names.layers}.")) for name in checkpoint.tensors.names):
                return names
        return held[0] if held else self.names[0]

    def placements(self, checkpoint: Checkpoint, shard: Shard) -> list[Placement]:
        """One for each layer."""
        names = self.names_in(checkpoint)
        root = self._root(checkpoint, shard)
        return [replace(root, prefix=root.name(f"{names.layers}.{index}")) for index in range(len(self.layers))]

    def _root(self, checkpoint: Checkpoint, shard: Shard) -> Placement:
        return Placement(
            prefix=self.names_in(checkpoint).root,
            hidden_size=self.hidden_size,
            norm=self.norm,
            shard=shard,
            holds=lambda name: name in checkpoint.tensors or checkpoint.holds(name),
        )

    def outer_tensors(self, checkpoint: Checkpoint, shard: Shard) -> OuterTensors:
        names = self.names_in(checkpoint)
        embedding = names.under_root(names.embedding)
        has_only_head = self.is_tied and checkpoint.holds(names.head) and not checkpoint.holds(embedding)
        positions = None
        if names.position_embedding:
            positions = TableSite(names.under_root(names.position_embedding), self.positions, self.hidden_size)
        embedder = None
        if width := self.layer_embedding_width:
            root = self._root(checkpoint, shard)
            embedder = embedder_tensors(root, vocab_size=self.vocab_size, layers=len(self.layers), width=width)
        vocabulary = VocabularySite(
            embedding=embedding,
            head=names.head,
            stored_embedding=names.head if has_only_head else embedding,
            has_stored_head=not self.pooling and (not self.is_tied or checkpoint.holds(names.head)),
            is_tied=self.is_tied or bool(self.pooling),
            is_head_used=not self.pooling,
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            tokens=shard.part_of(self.vocab_size),
        )
        final_norm = NormSite((names.under_root(names.final_norm),), self.hidden_size, self.norm)
        return OuterTensors(positions, embedder, vocabulary, final_norm)

    def kv_heads_by_prefix(self, checkpoint: Checkpoint) -> dict[str, int]:
        """The layers that an FP8 cache needs scales for."""
        places = zip(self.placements(checkpoint, Shard()), self.layers, strict=True)
        prefixes = [place.prefix for place, layer in places if layer.has_own_cache]
        caches = zip(prefixes, self.caches(Shard(), self.max_context), strict=True)
        return {prefix: cache.kv_heads for prefix, cache in caches if isinstance(cache, KVNeed)}
