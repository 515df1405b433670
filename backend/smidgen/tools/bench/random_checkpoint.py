"""Writes a Llama or a Mixtral of random weights, in the files that a quantizer would write."""

import itertools
import json
import shutil
import string
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from smidgen.tools.bench.random_formats import FORMATS, Tensors, settings_of
from smidgen.tools.bench.shapes import Scheme, Shape

LOGIT_SPREAD = 2.0

_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# Qwen3.5's format: the prompt opens the thinking, and a call's arguments are raw text between tags.
_CHAT_TEMPLATE = r"""
{{- tools | tojson if tools }}
{%- for message in messages %}
    {{- message.role + ': ' + message.content }}
    {%- for call in message.tool_calls %}
        {{- '<tool_call>\n<function=' + call.function.name + '>\n' }}
        {%- for key, value in call.function.arguments.items() %}
            {{- '<parameter=' + key + '>\n' ~ value ~ '\n</parameter>\n' }}
        {%- endfor %}
        {{- '</function>\n</tool_call>' }}
    {%- endfor %}
    {{- '</s>' }}
{%- endfor %}
{{- 'assistant: <think>\n' if add_generation_prompt }}"""


def _layer(index: int, shape: Shape, scheme: Scheme) -> dict[str, torch.Tensor]:
    rng = np.random.default_rng(index)
    prefix = f"model.layers.{index}"
    norms = ("input_layernorm", "post_attention_layernorm")
    tensors = {f"{prefix}.{norm}.weight": torch.ones(shape.hidden, dtype=torch.bfloat16) for norm in norms}
    if shape.experts:
        router = rng.normal(0, shape.hidden**-0.5, (shape.experts, shape.hidden))
        tensors[f"{prefix}.block_sparse_moe.gate.weight"] = torch.from_numpy(router).bfloat16()
    for name, (outputs, inputs) in shape.modules.items():
        if not name.endswith(("k_proj", "v_proj", "up_proj", "w3")):  # modules that share an input share its order
            order = rng.permutation(inputs) if scheme.act_order else np.arange(inputs)
        for part, tensor in FORMATS[scheme.format](rng, outputs, order, scheme).items():
            tensors[f"{prefix}.{name}.{part}"] = tensor
    return tensors


def random_table(rows: int, columns: int, spread: float, seed: int) -> torch.Tensor:
    table = torch.empty(rows, columns, dtype=torch.bfloat16)
    for index, block in enumerate(table.split(4096)):
        uniform = np.random.default_rng([seed, index]).random(block.shape, np.float32)
        block.copy_(torch.from_numpy((uniform - 0.5) * (12**0.5 * spread)))
    return table


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Every byte and then made-up words, so that each token has text to decode."""
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    tokens = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    ids = range(vocab_size - len(_TAGS) - 1)
    tokenizer = Tokenizer(models.BPE(dict(zip(tokens, ids, strict=False)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(_TAGS)
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(_CHAT_TEMPLATE)


def write_shards(folder: Path, shards: list[Callable[[], Tensors]]) -> list[str]:
    """Each function makes the tensors of one file. Returns every tensor's name."""

    def write(index: int) -> dict[str, str]:
        tensors = shards[index]()
        name = f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        save_file(tensors, folder / name, metadata={"format": "pt"})
        return dict.fromkeys(tensors, name)

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        weight_map = {key: name for shard in pool.map(write, range(len(shards))) for key, name in shard.items()}
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    for name in set(weight_map.values()):  # safetensors makes them private, and servers run as others
        shutil.copymode(index, folder / name)
    return list(weight_map)


def write_random_checkpoint(folder: Path, shape: Shape, scheme: Scheme) -> None:
    table = partial(random_table, shape.vocab_size, shape.hidden)

    def embedding() -> Tensors:
        return {"model.embed_tokens.weight": table(spread=1, seed=0)}

    def head() -> Tensors:
        return {
            "lm_head.weight": table(spread=LOGIT_SPREAD / shape.hidden**0.5, seed=1),
            "model.norm.weight": torch.ones(shape.hidden, dtype=torch.bfloat16),
        }

    write_shards(folder, [embedding, head, *(partial(_layer, index, shape, scheme) for index in range(shape.layers))])
    write_tokenizer(folder, shape.vocab_size)
    config = {
        "architectures": ["MixtralForCausalLM" if shape.experts else "LlamaForCausalLM"],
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
        "quantization_config": settings_of(scheme),
    }
    if shape.experts:
        config |= {"model_type": "mixtral", "num_local_experts": shape.experts, "num_experts_per_tok": 2}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
