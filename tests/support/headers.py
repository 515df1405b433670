"""Checkpoints of any size that take no room: true headers, in sparse files."""

import json
from unittest import mock

import torch

from smidgen.bench import random_checkpoint
from smidgen.bench.shapes import Scheme

BYTES = {"I32": 4, "F16": 2, "BF16": 2}


def write_hollow_checkpoint(folder, shape, dense=False):
    """As smidgen.bench writes it, in GPTQ at 4 bits unless it is `dense`. Every value is 0."""
    with mock.patch.object(random_checkpoint, "_layer", lambda *_: {"x": torch.ones(1)}):
        random_checkpoint.write_random_checkpoint(folder, shape._replace(layers=0, vocab_size=300), Scheme())
    for path in folder.glob("model*"):
        path.unlink()
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": shape.layers, "vocab_size": shape.vocab_size}
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": None} if dense else {})))
    tables = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), ("BF16", shape.vocab_size, shape.hidden))
    shards = [tables | {"model.norm.weight": ("BF16", shape.hidden)}]
    shards += [_layer(f"model.layers.{index}", shape, dense) for index in range(shape.layers)]
    for number, tensors in enumerate(shards, 1):
        _write(folder / f"model-{number:05}-of-{len(shards):05}.safetensors", tensors)
    return folder


def _layer(prefix, shape, dense):
    tensors = {f"{norm}_layernorm.weight": ("BF16", shape.hidden) for norm in ("input", "post_attention")}
    if shape.experts:
        tensors["block_sparse_moe.gate.weight"] = ("BF16", shape.experts, shape.hidden)
    for name, (outputs, inputs) in shape.modules.items():
        if dense:
            tensors[f"{name}.weight"] = ("BF16", outputs, inputs)
        else:
            tensors[f"{name}.qweight"] = ("I32", inputs // 8, outputs)
            tensors[f"{name}.qzeros"] = ("I32", inputs // 128, outputs // 8)
            tensors[f"{name}.scales"] = ("F16", inputs // 128, outputs)
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _write(path, tensors):
    header, end = {}, 0
    for name, (dtype, *shape) in tensors.items():
        start, end = end, end + BYTES[dtype] * torch.Size(shape).numel()
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
