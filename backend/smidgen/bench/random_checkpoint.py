"""Writes a GPTQ Llama of random weights, in the files that a quantizer would write."""

import itertools
import json
import string
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from smidgen.bench.shapes import Shape

LOGIT_SPREAD = 2.0


@dataclass(frozen=True)
class Scheme:
    bits: int = 4
    group_size: int = 128
    act_order: bool = False
    zero_points: bool = False


def _module(rng: np.random.Generator, outputs: int, groups: np.ndarray, scheme: Scheme) -> dict[str, np.ndarray]:
    """Weights with a mean of 0 that keep their input's size, so activations stay like a real model's."""
    bits, inputs, count = scheme.bits, len(groups), groups.max() + 1
    words = rng.integers(2**32, size=(inputs * bits // 32, outputs), dtype=np.uint32)
    if bits == 4:  # code 0 has no counterpart above the midpoint, so it becomes the midpoint
        words |= (~(words | words >> 1 | words >> 2 | words >> 3) & 0x11111111) << 3
    zeros = 2 ** (bits - 1) + rng.integers(-1, 2, (count, outputs * bits // 32, 32 // bits)) * scheme.zero_points
    scales = rng.uniform(0.5, 1.5, (count, outputs)) / (0.28 * 2**bits * inputs**0.5)
    return {
        "qweight": words.view(np.int32),
        "qzeros": ((zeros - 1) << np.arange(0, 32, bits)).sum(-1).astype(np.int32),
        "scales": scales.astype(np.float16),
        "g_idx": groups.astype(np.int32),
    }


def _layer(index: int, shape: Shape, scheme: Scheme) -> dict[str, torch.Tensor]:
    rng, prefix = np.random.default_rng(index), f"model.layers.{index}"
    norms = ("input_layernorm", "post_attention_layernorm")
    tensors = {f"{prefix}.{norm}.weight": torch.ones(shape.hidden, dtype=torch.bfloat16) for norm in norms}
    for name, (outputs, inputs) in shape.modules.items():
        if not name.endswith(("k_proj", "v_proj", "up_proj")):  # modules that share an input share its order
            order = rng.permutation(inputs) if scheme.act_order else np.arange(inputs)
        groups = order // (inputs if scheme.group_size == -1 else scheme.group_size)
        for part, array in _module(rng, outputs, groups, scheme).items():
            tensors[f"{prefix}.{name}.{part}"] = torch.from_numpy(array)
    return tensors


def _table(shape: Shape, spread: float, seed: int) -> torch.Tensor:
    table = torch.empty(shape.vocab_size, shape.hidden, dtype=torch.bfloat16)
    for index, block in enumerate(table.split(4096)):
        uniform = np.random.default_rng([seed, index]).random(block.shape, np.float32)
        block.copy_(torch.from_numpy((uniform - 0.5) * (12**0.5 * spread)))
    return table


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Every byte and then made-up words, so that each token has text to decode."""
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    tokens = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    tokenizer = Tokenizer(models.BPE(dict(zip(tokens, range(vocab_size - 1), strict=False)), []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_random_checkpoint(folder: Path, shape: Shape, scheme: Scheme) -> None:
    def write_shard(index: int) -> dict[str, str]:
        if index == 0:
            tensors = {"model.embed_tokens.weight": _table(shape, 1, index)}
        elif index == 1:
            tensors = {"lm_head.weight": _table(shape, LOGIT_SPREAD / shape.hidden**0.5, index)}
            tensors["model.norm.weight"] = torch.ones(shape.hidden, dtype=torch.bfloat16)
        else:
            tensors = _layer(index - 2, shape, scheme)
        name = f"model-{index + 1:05}-of-{shape.layers + 2:05}.safetensors"
        save_file(tensors, folder / name)
        return dict.fromkeys(tensors, name)

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        weight_map = {
            key: name for shard in pool.map(write_shard, range(shape.layers + 2)) for key, name in shard.items()
        }
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    _write_tokenizer(folder, shape.vocab_size)
    config = {
        "model_type": "llama",
        "transformers_version": "5.0.0",  # without one, transformers warns about the tokenizer
        "dtype": "bfloat16",
        "vocab_size": shape.vocab_size,
        "eos_token_id": shape.vocab_size - 1,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.mlp,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "max_position_embeddings": 131072,
        "rope_theta": 500000.0,
        "quantization_config": {
            "quant_method": "gptq",
            "bits": scheme.bits,
            "group_size": scheme.group_size,
            "desc_act": scheme.act_order,
            "sym": not scheme.zero_points,
        },
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
