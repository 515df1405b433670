"""Builds one rank's part of the decoder from a checkpoint, one layer at a time."""

import logging
from collections.abc import Callable

import torch

from smidgen.checkpoint import Checkpoint
from smidgen.model.decoder import Decoder
from smidgen.model.draft_head import StoredHead
from smidgen.model.heads.choice import rounding_for
from smidgen.model.heads.loading import with_head
from smidgen.model.layer import Layer
from smidgen.model.layers.layer_embedding import LayerEmbedder
from smidgen.model.lossy import cache_scales_of, log_cache_scales, log_fp8_activations
from smidgen.model.pooling_head import PoolingHead
from smidgen.model.sharding import Shard
from smidgen.model.site_loader import SiteLoader
from smidgen.model.spec import ModelSpec
from smidgen.ops import Ops, Target
from smidgen.ops.head import Head, ScreenedHead, screened_head
from smidgen.ranks.group import Group

log = logging.getLogger(__name__)


class DecoderLoader:
    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint, ops: Ops, group: Group, max_context: int) -> None:
        self._spec = spec
        self._checkpoint = checkpoint
        self._group = group
        self._shard = Shard(group.rank, group.size)
        self._placements = spec.placements(checkpoint, self._shard)
        self._sites = SiteLoader(
            checkpoint,
            ops,
            group=group,
            shard=self._shard,
            max_context=max_context,
            short_context=spec.short_context,
            cache_scales=self._cache_scales(ops.target),
        )

    def layer(self, index: int) -> Layer:
        layer = self._spec.layers[index]
        place = self._placements[index]
        for mask in layer.masks:
            self._checkpoint.ignore(place.name(mask))
        return layer.build(place, self._sites)

    def one_part_of_each_kind(self) -> None:
        """They launch nearly all the variants of the kernels that the model does."""
        for kind in dict.fromkeys(self._spec.layers):
            self.layer(self._spec.layers.index(kind))
        site = self._spec.outer_tensors(self._checkpoint, self._shard).vocabulary
        if site.is_head_used:
            self._screen(self._sites.vocabulary(site).head.dense, layers=[])

    def decoder(self, layers_loaded: Callable[[int], None], head: StoredHead | None = None) -> Decoder:
        outer = self._spec.outer_tensors(self._checkpoint, self._shard)
        rounding = rounding_for(self._spec, self._checkpoint) if head else None
        output_rounding = None if head and head.spec.has_own_output else rounding
        vocabulary = None
        if output_rounding:  # packing so large a matrix takes gigabytes, which the layers may not leave
            vocabulary = self._sites.vocabulary(outer.vocabulary, output_rounding)
            torch.cuda.empty_cache()
        layers = []
        for index in range(len(self._spec.layers)):
            layers_loaded(index)
            layers.append(self.layer(index))
        layers_loaded(len(layers))
        vocabulary = vocabulary or self._sites.vocabulary(outer.vocabulary)
        decoder = Decoder(
            spec=self._spec,
            ops=self._sites.ops,
            group=self._group,
            shard=self._shard,
            max_context=self._sites.max_context,
            layers=layers,
            position_embedding=self._sites.table(outer.position_embedding) if outer.position_embedding else None,
            layer_embedder=LayerEmbedder(outer.layer_embedder, self._sites) if outer.layer_embedder else None,
            vocabulary=vocabulary,
            screen=self._screen(vocabulary.head.dense, layers) if outer.vocabulary.is_head_used else None,
            vocabulary_site=outer.vocabulary,
            final_norm=self._sites.norm(outer.final_norm),
            pooling_head=PoolingHead(self._spec, self._checkpoint) if self._spec.pooling else None,
        )
        if head:
            decoder = with_head(decoder, head, self._sites, rounding)
        self._leave_out_unused()
        self._checkpoint.require_all_read()
        log_cache_scales(self._checkpoint, [place.prefix for place in self._placements], decoder.ops.target)
        if decoder.ops.target.fp8_activations:
            log_fp8_activations(decoder.ops)
        return decoder

    def _screen(self, matrix: torch.Tensor | None, layers: list[Layer]) -> ScreenedHead | None:
        if matrix is None:
            return None
        head = Head(matrix, self._spec.logit_cap)
        layer_bytes = sum(layer.nbytes for layer in layers)
        return screened_head(self._sites.ops.selector, head, ranks=self._group.size, layer_bytes=layer_bytes)

    def _cache_scales(self, target: Target) -> dict[str, torch.Tensor]:
        """A layer that reads another's cache has that one's scales."""
        scales = cache_scales_of(self._checkpoint, self._spec.kv_heads_by_prefix(self._checkpoint), target)
        for layer, place in zip(self._spec.layers, self._placements, strict=True):
            if scales and layer.cache_of is not None:
                scales[place.prefix] = scales[self._placements[layer.cache_of].prefix]
        return scales

    def _leave_out_unused(self) -> None:
        for prefix in self._spec.names_in(self._checkpoint).unused:
            if count := sum(name.startswith(prefix) for name in self._checkpoint.tensors.unread):
                log.info("Left out %d tensors named %s*, which play no part in generating text.", count, prefix)
                self._checkpoint.ignore(prefix)
