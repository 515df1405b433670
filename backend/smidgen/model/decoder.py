"""The decoder: token ids and a paged cache in, hidden states and logits out."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from smidgen.model.projection import Projection
from smidgen.model.spec import ModelSpec
from smidgen.ops import Ops, PagedBatch


@dataclass(frozen=True)
class Layer:
    attention_norm: torch.Tensor
    qkv: Projection
    output: Projection
    mlp_norm: torch.Tensor
    gate_up: Projection
    down: Projection


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    ops: Ops
    embedding: torch.Tensor
    rotation: torch.Tensor
    layers: list[Layer]
    final_norm: torch.Tensor
    head: Projection
    is_tied: bool

    @property
    def step_bytes(self) -> int:
        """The weights that every step reads."""
        layers = (part for layer in self.layers for part in vars(layer).values())
        return sum(part.nbytes for part in (*layers, self.final_norm, self.head))

    @property
    def nbytes(self) -> int:
        return self.step_bytes + (0 if self.is_tied else self.embedding.nbytes)

    def forward(self, tokens: torch.Tensor, batch: PagedBatch, caches: Sequence[torch.Tensor]) -> torch.Tensor:
        """The last hidden state of each token. Their keys and values are written to `caches`, one for each layer."""
        ops, eps = self.ops, self.spec.rms_norm_eps
        x = F.embedding(tokens, self.embedding).to(ops.target.dtype)
        residual = torch.zeros_like(x)
        for layer, cache in zip(self.layers, caches, strict=True):
            x, residual = ops.add_rms_norm(x, residual, layer.attention_norm, eps, layer.qkv.input_order)
            queries = ops.rope_and_store(layer.qkv(x), self.rotation, cache, batch)
            x = layer.output(ops.attention(queries, cache, batch).flatten(1))
            x, residual = ops.add_rms_norm(x, residual, layer.mlp_norm, eps, layer.gate_up.input_order)
            x = layer.down(layer.gate_up(x))
        return ops.add_rms_norm(x, residual, self.final_norm, eps, self.head.input_order)[0]

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.head(hidden).float()
