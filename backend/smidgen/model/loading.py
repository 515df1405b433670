"""Builds the decoder from a checkpoint, one layer at a time."""

from collections.abc import Callable

import torch

from smidgen.checkpoint import Checkpoint
from smidgen.model.decoder import Decoder, Layer
from smidgen.model.projection import Module, Projection
from smidgen.model.spec import ModelSpec
from smidgen.ops import Activation, Ops
from smidgen.weights import DenseWeight, Weight

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


def load_decoder(
    spec: ModelSpec, checkpoint: Checkpoint, ops: Ops, max_context: int, layers_loaded: Callable[[int], None]
) -> Decoder:
    layers = []
    for index in range(spec.num_hidden_layers):
        layers_loaded(index)
        layers.append(_load_layer(spec, checkpoint, ops, f"model.layers.{index}"))
    layers_loaded(len(layers))
    embedding, head = _load_embedding_and_head(spec, checkpoint, ops)
    decoder = Decoder(
        spec,
        ops,
        embedding,
        spec.rope.rotation_table(spec.head_size, max_context).to(ops.target.device),
        layers,
        _load_norm(spec, checkpoint, ops, "model.norm"),
        Projection(ops, [Module(head, checkpoint.bias(HEAD, spec.vocab_size, required=False))], after_norm=True),
        is_tied=isinstance(head, DenseWeight) and head.values is embedding,
    )
    checkpoint.require_all_read()
    return decoder


def _load_norm(spec: ModelSpec, checkpoint: Checkpoint, ops: Ops, module: str) -> torch.Tensor:
    return checkpoint.tensors.read(f"{module}.weight", (spec.hidden_size,)).to(ops.target.dtype)


def _load_embedding_and_head(spec: ModelSpec, checkpoint: Checkpoint, ops: Ops) -> tuple[torch.Tensor, Weight]:
    shape, tied = (spec.vocab_size, spec.hidden_size), spec.tie_word_embeddings
    # Of two tied tensors, a writer may have kept either, or both.
    source = HEAD if tied and not checkpoint.holds(EMBEDDING) and checkpoint.holds(HEAD) else EMBEDDING
    stored = checkpoint.tensors.read(f"{source}.weight", shape)
    embedding = stored.to(ops.target.dtype) if stored.element_size() >= ops.target.dtype.itemsize else stored
    if tied and not checkpoint.holds(HEAD):
        return embedding, DenseWeight(embedding)
    head = checkpoint.stored_weight(HEAD, *shape)
    is_copy = tied and isinstance(head, DenseWeight) and torch.equal(head.values, stored)
    return embedding, DenseWeight(embedding) if is_copy else head


def _load_layer(spec: ModelSpec, checkpoint: Checkpoint, ops: Ops, prefix: str) -> Layer:
    def module(name: str, outputs: int, inputs: int) -> Module:
        has_bias = spec.mlp_bias if name.startswith("mlp") else spec.attention_bias
        name = f"{prefix}.{name}_proj"
        return Module(checkpoint.layer_weight(name, outputs, inputs), checkpoint.bias(name, outputs, has_bias))

    hidden, mlp = spec.hidden_size, spec.intermediate_size
    queries, keys = spec.num_attention_heads * spec.head_size, spec.kv_heads * spec.head_size
    qkv = [
        module("self_attn.q", queries, hidden),
        module("self_attn.k", keys, hidden),
        module("self_attn.v", keys, hidden),
    ]
    gate_up, down = [module("mlp.gate", mlp, hidden), module("mlp.up", mlp, hidden)], module("mlp.down", hidden, mlp)
    # If down wants its inputs in another order, gate and up give them in that order, and nothing is gathered.
    down_weight, order = down.weight.sorted_by_group()
    if order is not None:
        gate_up = [part.take_out(order) for part in gate_up]
    return Layer(
        _load_norm(spec, checkpoint, ops, f"{prefix}.input_layernorm"),
        Projection(ops, qkv, after_norm=True),
        Projection(ops, [module("self_attn.o", hidden, queries)]),
        _load_norm(spec, checkpoint, ops, f"{prefix}.post_attention_layernorm"),
        Projection(ops, gate_up, activation=Activation("silu", gated=True), after_norm=True),
        Projection(ops, [Module(down_weight, down.bias)]),
    )
