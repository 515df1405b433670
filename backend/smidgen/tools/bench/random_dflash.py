"""Writes a DFlash head of random weights, in its authors' layout and of the shape that theirs have."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch

from smidgen.tools.bench.random_checkpoint import random_table, write_shards
from smidgen.tools.bench.random_formats import Tensors

LAYERS = 5  # and as many of the model's are tapped
_HEAD_SIZE = 128


def write_random_dflash(folder: Path, model_config: dict[str, Any], block: int) -> None:
    """For the model whose config.json that is."""
    model = model_config.get("text_config", model_config)
    hidden = model["hidden_size"]
    served_layers = model["num_hidden_layers"]
    kv_heads = max(hidden // _HEAD_SIZE // 4, 1)
    queries = 4 * kv_heads * _HEAD_SIZE
    keys = kv_heads * _HEAD_SIZE
    matrices = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (3 * hidden, hidden),
        "mlp.up_proj": (3 * hidden, hidden),
        "mlp.down_proj": (hidden, 3 * hidden),
    }
    norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), hidden)
    norms |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), _HEAD_SIZE)
    shards = [partial(_tensors, f"layers.{index}.", matrices, norms) for index in range(LAYERS)]
    shards.append(partial(_tensors, "", {"fc": (hidden, LAYERS * hidden)}, {"hidden_norm": hidden, "norm": hidden}))
    write_shards(folder, list(shards))
    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "vocab_size": model["vocab_size"],
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4 * kv_heads,
        "num_key_value_heads": kv_heads,
        "head_dim": _HEAD_SIZE,
        "block_size": block,
        "num_target_layers": served_layers,
        "dflash_config": {
            "mask_token_id": 0,
            "target_layer_ids": [index * served_layers // LAYERS for index in range(LAYERS)],
        },
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _tensors(prefix: str, matrices: dict[str, tuple[int, int]], norms: dict[str, int]) -> Tensors:
    tensors = {name: torch.ones(width, dtype=torch.bfloat16) for name, width in norms.items()}
    for seed, (name, (outputs, inputs)) in enumerate(matrices.items()):
        tensors[name] = random_table(outputs, inputs, spread=inputs**-0.5, seed=seed)
    return {f"{prefix}{name}.weight": tensor for name, tensor in tensors.items()}
