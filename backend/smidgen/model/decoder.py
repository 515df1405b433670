"""The decoder: token ids and a paged cache in, hidden states and logits out."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F

from smidgen.model.draft_head import LoadedHead
from smidgen.model.embedding import own_rows
from smidgen.model.forward import ForwardBatch, Hidden, Mixer
from smidgen.model.layer import Layer
from smidgen.model.layers.layer_embedding import LayerEmbedder
from smidgen.model.lora import LoraBatch, LoraLayer
from smidgen.model.pooling_head import PoolingHead
from smidgen.model.residual import Residual
from smidgen.model.sharding import Shard
from smidgen.model.site_loader import Vocabulary
from smidgen.model.sites import VocabularySite
from smidgen.model.spec import ModelSpec
from smidgen.ops import Norm, Ops, SamplingTensors
from smidgen.ops.head import ScreenedHead
from smidgen.ranks.group import Group


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """One rank's part. The hidden state is whole, and the same, on every rank."""

    spec: ModelSpec
    ops: Ops
    group: Group
    shard: Shard
    max_context: int  # that its tables and windows were made for
    vocabulary: Vocabulary
    vocabulary_site: VocabularySite
    position_embedding: torch.Tensor | None
    layer_embedder: LayerEmbedder | None
    layers: list[Layer]
    final_norm: Norm
    screen: ScreenedHead | None = None
    draft_head: LoadedHead | None = None
    pooling_head: PoolingHead | None = None

    @property
    def mixers(self) -> list[tuple[Mixer, int]]:
        """In order, each with the index of its cache."""
        layers = zip(self.layers, self.spec.cache_indexes, strict=True)
        return [(layer.mixer, cache) for layer, cache in layers if layer.mixer and cache is not None]

    @property
    def lora_layers(self) -> list[LoraLayer]:
        """The head's is the last."""
        projections = [projection for layer in self.layers for projection in layer.projections]
        if self.layer_embedder:
            projections.append(self.layer_embedder.projection)
        projections.append(self.vocabulary.head)
        layers = [self.vocabulary.embedding_lora, *(projection.lora_layer for projection in projections)]
        return [layer for layer in layers if layer]

    @property
    def step_bytes(self) -> int:
        """The weights that a step of one token reads."""
        layers = sum(part.step_bytes for part in (self.layer_embedder, *self.layers) if part)
        return layers + self.final_norm.nbytes + self.vocabulary.head.nbytes

    @property
    def nbytes(self) -> int:
        idle = sum(part.nbytes - part.step_bytes for part in (self.layer_embedder, *self.layers) if part)
        tables = (None if self.vocabulary.is_shared else self.vocabulary.embedding, self.position_embedding)
        for_drafts = (self.vocabulary.for_drafts, self.draft_head.head if self.draft_head else None)
        others = (*tables, *for_drafts, self.pooling_head, self.screen)
        return self.step_bytes + idle + sum(part.nbytes for part in others if part is not None)

    def forward(self, batch: ForwardBatch) -> Hidden:
        x = self._inputs(batch)
        images = batch.images
        tokens = images.padded(batch.tokens) if images else batch.tokens
        by_layer = self.layer_embedder(tokens, x, batch.lora) if self.layer_embedder else None
        stream = Residual(x, self.ops, self.group)
        del x  # or it would be held to the last layer
        taps = {}
        for index, (layer, cache) in enumerate(zip(self.layers, self.spec.cache_indexes, strict=True)):
            if index in batch.taps:
                taps[index] = stream.value(self.final_norm)
            layer(
                stream,
                batch,
                cache=None if cache is None else batch.caches[cache],
                layer_embedding=None if by_layer is None else by_layer[:, index],
            )
            if images and index < images.deepstack:
                stream.value(self.final_norm)  # which adds the layer's last branch
                stream.add_whole(images.after_layer(index, len(tokens)), None)
        last = stream.normed(self.final_norm, self.vocabulary.head.input_order)
        if len(self.layers) in batch.taps:
            taps[len(self.layers)] = stream.value(self.final_norm)
        return Hidden(last, tuple(taps[index] for index in batch.taps))

    def embed(self, tokens: torch.Tensor, lora: LoraBatch | None = None) -> torch.Tensor:
        rows, x = own_rows(self.vocabulary.embedding, tokens, self.vocabulary_site.tokens.start, self.group)
        x = x.to(self.ops.target.dtype)
        if lora and self.vocabulary.embedding_lora:
            x = self.vocabulary.embedding_lora(rows, x, lora)
        x = self.group.all_reduce(x)
        return x.mul_(self.spec.embedding_scale) if self.spec.embedding_scale else x

    def logits(self, hidden: torch.Tensor, lora: LoraBatch | None = None) -> torch.Tensor | None:
        """On rank 0. The others only send their parts."""
        return self._joined(self.vocabulary.head(hidden, lora))

    def contending_logits(self, hidden: torch.Tensor, sampling: SamplingTensors) -> torch.Tensor:
        """Like `logits`, but only right for the tokens that can change these draws. The others are too low."""
        assert self.screen
        return self._capped(self.screen.logits(hidden, sampling))

    def draft_logits(self, normed: torch.Tensor) -> torch.Tensor | None:
        """Like `logits`, for a draft head's states."""
        head = self.vocabulary.for_drafts or self.vocabulary.head
        return self._joined(head(normed if head.input_order is None else normed.index_select(1, head.input_order)))

    def _joined(self, logits: torch.Tensor) -> torch.Tensor | None:
        missing = max(self._logit_widths) - logits.shape[1]
        parts = self.group.gather(F.pad(logits, (0, missing)) if missing else logits)
        if parts is None:
            return None
        parts = [part[:, :width] for part, width in zip(parts, self._logit_widths, strict=True)]
        return self._capped((parts[0] if len(parts) == 1 else torch.cat(parts, 1)).float())

    def _capped(self, logits: torch.Tensor) -> torch.Tensor:
        cap = self.spec.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    @cached_property
    def _logit_widths(self) -> list[int]:
        """Each rank's."""
        ranks = self.shard.size
        return [len(Shard(rank, ranks).part_of(self.spec.vocab_size)) for rank in range(ranks)]

    def _inputs(self, batch: ForwardBatch) -> torch.Tensor:
        x = self.embed(batch.tokens, batch.lora) if batch.embeddings is None else batch.embeddings
        if batch.images:
            x = batch.images.in_place_of(x)
        if self.position_embedding is None:
            return x
        return x + F.embedding(batch.positions, self.position_embedding)
