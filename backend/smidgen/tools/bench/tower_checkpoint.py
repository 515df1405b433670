"""Writes one of Qwen3.5's shapes as that family is uploaded: with its vision tower, whose weights are random too."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer

from smidgen.files.model_folder import PROCESSOR_FILES, read_json
from smidgen.tools.bench.compared_checkpoint import write_compared_checkpoint
from smidgen.tools.bench.compared_layers import Config
from smidgen.tools.bench.compared_models import ComparedModel
from smidgen.tools.bench.random_checkpoint import random_table, write_tokenizer
from smidgen.tools.bench.random_formats import Tensors

TOWER = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "deepstack_visual_indexes": [],
}
_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 2**16, "longest_edge": 2**24},
    "patch_size": 16,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_CHAT_TEMPLATE = """\
{%- for message in messages %}
    {{- message.role + ': ' }}
    {%- for part in ([{'text': message.content}] if message.content is string else message.content) %}
        {{- part.text if 'text' in part else '<|vision_start|><|image_pad|><|vision_end|>' }}
    {%- endfor %}
    {{- '</s>' }}
{%- endfor %}
{{- 'assistant: ' if add_generation_prompt }}"""


def write_with_tower(folder: Path, model: ComparedModel, tower: Config = TOWER) -> None:
    tower = tower | {"out_hidden_size": model.config["hidden_size"]}
    write_compared_checkpoint(folder, model, lambda: _tensors(tower))
    text = read_json(folder / "config.json")
    ids = _write_tokenizer(folder, text["vocab_size"])
    config = {
        "architectures": [text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": text["model_type"].removesuffix("_text"),
        "transformers_version": text.pop("transformers_version"),
        "quantization_config": text.pop("quantization_config"),
        "text_config": text | {"eos_token_id": min(ids.values()) - 1},
        "vision_config": tower,
    }
    (folder / "config.json").write_text(json.dumps(config | ids, indent=2))
    (folder / PROCESSOR_FILES[1]).write_text(json.dumps(_PROCESSOR, indent=2))
    (folder / "chat_template.jinja").write_text(_CHAT_TEMPLATE)


def _write_tokenizer(folder: Path, vocab_size: int) -> dict[str, int]:
    """Its last tokens are those for images, which follow EOS. Returns their ids, by their keys in config.json."""
    write_tokenizer(folder, vocab_size - len(_TOKENS))
    path = str(folder / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.add_special_tokens(list(_TOKENS.values()))
    tokenizer.save(path)
    ids = tokenizer.get_vocab()
    return {key: ids[token] for key, token in _TOKENS.items()}


def _tensors(tower: Config) -> Tensors:
    width = tower["hidden_size"]
    mlp = tower["intermediate_size"]
    merged = width * tower["spatial_merge_size"] ** 2
    kernel = (3, tower["temporal_patch_size"], tower["patch_size"], tower["patch_size"])
    linears = {"merger.linear_fc1": (merged, merged), "merger.linear_fc2": (tower["out_hidden_size"], merged)}
    norms = ["merger.norm"]
    for block in (f"blocks.{index}" for index in range(tower["depth"])):
        linears |= {f"{block}.attn.qkv": (3 * width, width), f"{block}.attn.proj": (width, width)}
        linears |= {f"{block}.mlp.linear_fc1": (mlp, width), f"{block}.mlp.linear_fc2": (width, mlp)}
        norms += [f"{block}.norm1", f"{block}.norm2"]
    linears["patch_embed.proj"] = (width, torch.Size(kernel).numel())

    weights = {name: torch.ones(width, dtype=torch.bfloat16) for name in norms}
    for seed, (name, (outputs, inputs)) in enumerate(linears.items()):
        weights[name] = random_table(outputs, inputs, spread=inputs**-0.5, seed=seed)
    weights["patch_embed.proj"] = weights["patch_embed.proj"].unflatten(1, kernel)
    tensors = {"pos_embed.weight": random_table(tower["num_position_embeddings"], width, spread=1, seed=0)}
    for name, weight in weights.items():
        tensors |= {f"{name}.weight": weight, f"{name}.bias": weight.new_zeros(len(weight))}
    return {f"model.visual.{name}": tensor for name, tensor in tensors.items()}
