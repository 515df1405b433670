"""The decoder: token ids and a paged cache in, hidden states and logits out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from smidgen.group import Group
from smidgen.model.adapter_slots import AdapterSite, Adapting
from smidgen.model.experts import Experts
from smidgen.model.projection import Mlp, Projection
from smidgen.model.sharding import Shard, part_of
from smidgen.model.spec import ModelSpec
from smidgen.ops import Norm, Ops, PagedBatch, Scoring

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None, PagedBatch, Scoring], torch.Tensor]


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Projection
    qk_norm: Norm | None
    rotation: torch.Tensor  # shared by the layers that rotate alike
    scoring: Scoring
    output: Projection
    attention_branch_weight: torch.Tensor | None  # of an RMSNorm on the branch's result
    mlp_norm: Norm
    mlp: Mlp | Experts
    mlp_branch_weight: torch.Tensor | None
    cache_scales: torch.Tensor | None = None  # of an FP8 cache; see `smidgen_kernels.paging`

    @property
    def bytes_beside_mlp(self) -> int:
        norms = (self.attention_norm, self.qk_norm, self.attention_branch_weight, self.mlp_norm, self.mlp_branch_weight)
        return sum(part.nbytes for part in (*norms, self.qkv, self.output) if part is not None)


@dataclass(frozen=True)
class Decoder:
    """One rank's part. The hidden state is whole, and the same, on every rank."""

    spec: ModelSpec
    ops: Ops
    group: Group
    shard: Shard
    embedding: torch.Tensor
    position_embedding: torch.Tensor | None
    layers: list[Layer]
    final_norm: Norm
    head: Projection
    is_tied: bool
    table_names: tuple[str, str]  # of the embedding and the head, in the checkpoint
    embedding_site: AdapterSite | None

    @property
    def adapter_sites(self) -> list[AdapterSite]:
        """The head's is the last."""
        projections = [each for layer in self.layers for each in (layer.qkv, layer.output, *layer.mlp.projections)]
        return [site for site in (self.embedding_site, *(each.site for each in (*projections, self.head))) if site]

    @property
    def step_bytes(self) -> int:
        """The weights that a step of one token reads."""
        layers = sum(layer.bytes_beside_mlp + layer.mlp.step_bytes for layer in self.layers)
        return layers + self.final_norm.nbytes + self.head.nbytes

    @property
    def nbytes(self) -> int:
        idle_experts = sum(layer.mlp.nbytes - layer.mlp.step_bytes for layer in self.layers)
        tables = (None if self.is_tied else self.embedding, self.position_embedding)
        return self.step_bytes + idle_experts + sum(table.nbytes for table in tables if table is not None)

    def forward(
        self,
        tokens: torch.Tensor,
        batch: PagedBatch,
        rotation_rows: torch.Tensor,
        caches: Sequence[torch.Tensor],
        adapting: Adapting | None,
        attend: Attend | None = None,
    ) -> torch.Tensor:
        """The last hidden state of each token. Their keys and values are written to `caches`, one for each layer.

        `rotation_rows` are the positions, plus the spec's `short_context` in a sequence that is longer than that.
        `attend` takes the place of the operation `attention`, except where one kernel does that and rope.
        """
        ops, x, branch_weight = self.ops, self._embed(tokens, batch.positions, adapting), None
        residual = torch.zeros_like(x)
        for layer, cache in zip(self.layers, caches, strict=True):
            normed, total = ops.add_norm(x, residual, branch_weight, layer.attention_norm, layer.qkv.input_order)
            of_rope = (layer.qk_norm, cache, layer.cache_scales, batch, layer.rotation, rotation_rows)
            if ops.rope_and_attend and batch.distinct_rows:
                attended = ops.rope_and_attend(layer.qkv(normed, adapting), *of_rope, layer.scoring)
            else:
                queries = ops.rope_and_store(layer.qkv(normed, adapting), *of_rope)
                attended = (attend or ops.attention)(queries, cache, layer.cache_scales, batch, layer.scoring)
            attended = layer.output(attended.flatten(1), adapting)
            if not self.spec.is_parallel:
                x, residual, branch_weight = self.group.all_reduce(attended), total, layer.attention_branch_weight
            normed, residual = ops.add_norm(x, residual, branch_weight, layer.mlp_norm, layer.mlp.input_order)
            x, branch_weight = layer.mlp(normed, adapting), layer.mlp_branch_weight
            if self.spec.is_parallel:
                x += attended
            x = self.group.all_reduce(x)
        return ops.add_norm(x, residual, branch_weight, self.final_norm, self.head.input_order)[0]

    def logits(self, hidden: torch.Tensor, adapting: Adapting | None = None) -> torch.Tensor | None:
        """On rank 0. The others only send their parts."""
        logits, size = self.head(hidden, adapting), self.shard.size
        widths = [len(part_of(self.spec.vocab_size, size, rank)) for rank in range(size)]
        missing = max(widths) - logits.shape[1]
        if (parts := self.group.gather(F.pad(logits, (0, missing)) if missing else logits)) is None:
            return None
        parts = [part[:, :width] for part, width in zip(parts, widths, strict=True)]
        logits, cap = (parts[0] if size == 1 else torch.cat(parts, 1)).float(), self.spec.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _embed(self, tokens: torch.Tensor, positions: torch.Tensor, adapting: Adapting | None) -> torch.Tensor:
        if self.shard.size == 1:
            rows, x = tokens, F.embedding(tokens, self.embedding)
        else:
            rows = tokens - self.shard.vocabulary.start
            own = rows.clamp(0, len(self.embedding) - 1)
            x = F.embedding(own, self.embedding) * (own == rows)[:, None]
        x = x.to(self.ops.target.dtype)
        x = self.group.all_reduce(self.embedding_site(rows, x, adapting) if adapting and self.embedding_site else x)
        if self.spec.embedding_scale:
            x *= self.spec.embedding_scale
        if self.position_embedding is not None:
            x += F.embedding(positions, self.position_embedding)
        return x
