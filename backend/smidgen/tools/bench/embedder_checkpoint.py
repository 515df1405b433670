"""Writes an embedding model of random weights, in the files that Qwen3-Embedding has."""

import itertools
import json
import string
from functools import partial
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from smidgen.tools.bench.random_checkpoint import random_table, write_shards
from smidgen.tools.bench.random_formats import Tensors
from smidgen.tools.bench.shapes import EmbedderShape

_END = "<|endoftext|>"
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QUERY_GAIN = 1.5  # sharpens attention, or all texts would have nearly one vector


def write_embedder(folder: Path, shape: EmbedderShape) -> None:
    def outer() -> Tensors:
        table = random_table(shape.vocab_size, shape.hidden, spread=1, seed=0)
        return {"embed_tokens.weight": table, "norm.weight": torch.ones(shape.hidden, dtype=torch.bfloat16)}

    write_shards(folder, [outer, *(partial(_layer, index, shape) for index in range(shape.layers))])
    _write_tokenizer(folder, shape.vocab_size)
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "transformers_version": "5.0.0",
        "dtype": "bfloat16",
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.mlp,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "max_position_embeddings": 32768,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(paths.items())
    ]
    pooling = {
        "word_embedding_dimension": shape.hidden,
        "pooling_mode_lasttoken": True,
        "pooling_mode_mean_tokens": False,
    }
    (folder / paths["Pooling"]).mkdir()
    for name, content in {"config.json": config, "modules.json": modules, "1_Pooling/config.json": pooling}.items():
        (folder / name).write_text(json.dumps(content, indent=2))


def _layer(index: int, shape: EmbedderShape) -> Tensors:
    queries = shape.heads * shape.head_size
    keys = shape.kv_heads * shape.head_size
    matrices = {
        "self_attn.q_proj": (queries, shape.hidden),
        "self_attn.k_proj": (keys, shape.hidden),
        "self_attn.v_proj": (keys, shape.hidden),
        "self_attn.o_proj": (shape.hidden, queries),
        "mlp.gate_proj": (shape.mlp, shape.hidden),
        "mlp.up_proj": (shape.mlp, shape.hidden),
        "mlp.down_proj": (shape.hidden, shape.mlp),
    }
    ones = partial(torch.ones, dtype=torch.bfloat16)
    tensors = {
        "input_layernorm": ones(shape.hidden),
        "post_attention_layernorm": ones(shape.hidden),
        "self_attn.q_norm": ones(shape.head_size) * _QUERY_GAIN,
        "self_attn.k_norm": ones(shape.head_size),
    }
    for seed, (name, (outputs, inputs)) in enumerate(matrices.items(), 1 + index * len(matrices)):
        tensors[name] = random_table(outputs, inputs, spread=inputs**-0.5, seed=seed)
    return {f"layers.{index}.{name}.weight": tensor for name, tensor in tensors.items()}


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Made-up words, but Qwen's rules and a merge for each letter, so that tokenizing costs what it really does."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1))
    every_word = ("Ġ" + "".join(each) for each in itertools.chain.from_iterable(spellings))
    words = list(itertools.islice(every_word, vocab_size - len(letters) - 1))
    vocabulary = {token: index for index, token in enumerate(letters + words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    tokenizer.normalizer = normalizers.NFC()
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_SPLIT), "isolated"), in_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {_END}", special_tokens=[(_END, vocab_size - 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END, "pad_token": _END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
