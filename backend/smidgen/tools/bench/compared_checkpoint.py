"""Writes one of the compared models.

Its layers change the embedding only a little. Otherwise all tokens would grow alike and choose the same few experts,
which are faster to read than a trained model's many.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from smidgen.model.families import deepseek, qwen3_5
from smidgen.model.mtp import MtpNames
from smidgen.tools.bench.compared_layers import Config, expert_count, layer_tensors, neutral_norm
from smidgen.tools.bench.compared_models import ComparedModel
from smidgen.tools.bench.random_checkpoint import random_table, write_shards, write_tokenizer
from smidgen.tools.bench.random_formats import Tensors, settings_of

ROUTER_SPREAD = 0.02
LOGIT_SPREAD = 5.0
_ROUTERS = {"gpt_oss": "mlp.router", "gemma4_text": "router.proj"}  # the others' is mlp.gate
_UNQUANTIZED = ("lm_head", "mlp.gate", "router.proj", "shared_expert_gate", "in_proj_a", "in_proj_b", "fc", "eh_proj")
_UNQUANTIZED_IN_GPT_OSS = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def write_compared_checkpoint(folder: Path, model: ComparedModel, tower: Callable[[], Tensors] | None = None) -> None:
    config = model.config
    vocab_size = config["vocab_size"]
    experts = expert_count(config)
    mixers = config.get("layer_types", ["full_attention"] * config["num_hidden_layers"])
    first_with_experts = config.get("first_k_dense_replace", 0) if experts else len(mixers)
    kinds = [(mixer, index >= first_with_experts) for index, mixer in enumerate(mixers)]
    layers = {kind: layer_tensors(model, *kind) for kind in set(kinds)}  # those of a kind differ only in their routers
    router = _ROUTERS.get(config["model_type"], "mlp.gate")

    def layer(index: int, prefix: str | None = None) -> Tensors:
        tensors = dict(layers[kinds[index]])
        if index >= first_with_experts:
            tensors[f"{router}.weight"] = random_table(experts, config["hidden_size"], ROUTER_SPREAD, seed=2 + index)
        return {f"{prefix or f'model.layers.{index}'}.{name}": tensor for name, tensor in tensors.items()}

    shards: list[Callable[[], Tensors]] = [
        partial(_ends, config),
        *(partial(layer, index) for index in range(len(kinds))),
    ]
    if mtp := _mtp_names(config):
        shards += [partial(_mtp_ends, config, mtp), partial(layer, len(kinds) - 1, mtp.layer_prefix)]
    if tower:
        shards = [*(partial(_beside_a_tower, shard) for shard in shards), tower]
    names = write_shards(folder, shards)
    write_tokenizer(folder, vocab_size)
    added = {"eos_token_id": vocab_size - 1, "quantization_config": _quantization(model, names)}
    (folder / "config.json").write_text(json.dumps(config | added, indent=2))


def _beside_a_tower(shard: Callable[[], Tensors]) -> Tensors:
    return {re.sub(r"^model\.", "model.language_model.", name): tensor for name, tensor in shard().items()}


def _ends(config: Config) -> Tensors:
    hidden = config["hidden_size"]
    table = partial(random_table, config["vocab_size"], hidden)
    head = table(spread=LOGIT_SPREAD / hidden**0.5, seed=1)
    norm = neutral_norm(config, hidden)
    if config["tie_word_embeddings"]:
        norm[::2] *= -1  # or every token would predict itself
        return {"model.embed_tokens.weight": head, "model.norm.weight": norm}
    return {"model.embed_tokens.weight": table(spread=1, seed=0), "model.norm.weight": norm, "lm_head.weight": head}


def _mtp_names(config: Config) -> MtpNames | None:
    if config.get("mtp_num_hidden_layers"):
        return qwen3_5.MTP_NAMES
    return deepseek.mtp_names(config["num_hidden_layers"]) if config.get("num_nextn_predict_layers") else None


def _mtp_ends(config: Config, names: MtpNames) -> Tensors:
    """Hardly a draft of this head is right."""
    hidden = config["hidden_size"]
    norms = (names.embedding_norm, names.hidden_norm, names.final_norm)
    tensors = {norm: neutral_norm(config, hidden) for norm in norms}
    tensors[names.join] = random_table(hidden, 2 * hidden, spread=(2 * hidden) ** -0.5, seed=1000)
    return {f"{names.root}.{module}.weight": tensor for module, tensor in tensors.items()}


def _quantization(model: ComparedModel, tensor_names: list[str]) -> dict[str, Any]:
    if model.config["model_type"] == "gpt_oss":
        return {"quant_method": "mxfp4", "modules_to_not_convert": _UNQUANTIZED_IN_GPT_OSS}
    settings = settings_of(model.scheme)
    modules = (name.removesuffix(".weight") for name in tensor_names if not name.endswith(".bias"))
    unquantized = [module for module in modules if module.endswith(_UNQUANTIZED) or ".visual." in module]
    if model.scheme.format == "fp8-block":
        settings["modules_to_not_convert"] = unquantized
    elif model.scheme.format == "w4a16":
        settings["ignore"] = sorted({"lm_head", *unquantized})
    return settings
