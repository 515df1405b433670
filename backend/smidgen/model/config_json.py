"""From a model's config.json, in either of transformers' styles, to its spec."""

import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from smidgen.checkpoint.json_fields import parse_json
from smidgen.contracts.config import ModelConfig
from smidgen.contracts.pooling.reader import CLASSIFIER_SUFFIX, read_pooling
from smidgen.errors import CheckpointError
from smidgen.files.draft_head import head_kind
from smidgen.files.encoders import refuse_encoder
from smidgen.files.model_folder import read_json
from smidgen.model.families import FAMILIES, MULTIMODAL, TEXT_FAMILIES
from smidgen.model.families.family import Family
from smidgen.model.families.unsupported import what_is_missing
from smidgen.model.spec import ModelSpec

log = logging.getLogger(__name__)

_HEADS = "ForCausalLM|ForConditionalGeneration"

# For these, null says "none", which need not be the family's default. Any other null is as good as no key.
MEANINGFUL_NULLS = (
    "q_lora_rank",
    "sliding_window",
    "num_key_value_heads",
    "attn_logit_softcapping",
    "final_logit_softcapping",
)


def read_spec(folder: Path, served_with: ModelConfig | None = None) -> ModelSpec:
    """Without the settings that it is served with, the model is taken to generate."""
    source = folder / "config.json"
    config = read_json(source)
    refuse_encoder(config, source)
    pooling = read_pooling(folder, served_with) if served_with else None
    model_type = config.get("model_type")
    if "medusa_num_heads" in config or model_type == "mlp_speculator":
        kind = "Medusa heads" if "medusa_num_heads" in config else "an MLP speculator"
        raise CheckpointError(
            f"{source}: it describes {kind}, not a model. Serve its base model, with the key speculate"
        )
    if head := head_kind(config):
        raise CheckpointError(
            f"{source}: it describes a draft head ({head:.50}), not a model. Serve the model that it was made for, "
            "and give the head as draft_model"
        )
    _refuse_unsupported(config, source)
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        found = "missing" if model_type is None else repr(model_type)
        named = f" ({config['architectures']})" if config.get("architectures") else ""
        raise CheckpointError(f"{source}: model_type is {found}{named}; supported: {', '.join(FAMILIES)}")
    stated = config.get("architectures") or []
    for name in stated if isinstance(stated, list) else [stated]:
        base = str(name).replace(CLASSIFIER_SUFFIX, "Model") if pooling else str(name)
        families = [family for family in FAMILIES.values() if _is_among(base, family.architecture)]
        if not families:
            raise CheckpointError(
                f"{source}: architectures has {name}, which is not supported. Of model_type {model_type}, only "
                f"the causal language model is served: {FAMILIES[model_type].architecture[0]}"
            )
        if FAMILIES[model_type] not in families:
            log.warning("%s says %s and %s. It is served as a %s, as in transformers.", source, name, *[model_type] * 2)
    keys = _text_keys(config, source) if model_type in MULTIMODAL else config
    keys = {key: value for key, value in keys.items() if value is not None or key in MEANINGFUL_NULLS}
    family = parse_json(_family(model_type, keys, source), keys, source)
    try:
        spec = family.spec()
    except (ValueError, CheckpointError) as error:
        raise CheckpointError(f"{source}: {error}") from None
    if "AutoModelForCausalLM" in str(config.get("auto_map")):
        log.warning(
            "%s names code of its own in auto_map, which is never run. The model is served as a plain %s, and "
            "will answer wrongly if that code changes it.",
            source,
            model_type,
        )
    return replace(spec, pooling=pooling, mtp=None) if pooling else spec


def _refuse_unsupported(config: dict[str, Any], source: Path) -> None:
    """A multimodal model that we serve may hold a language model that we do not."""
    for key, keys in (("model_type", config), ("text_config.model_type", config.get("text_config"))):
        model_type = keys.get("model_type") if isinstance(keys, dict) else None
        if missing := what_is_missing(model_type):
            raise CheckpointError(f"{source}: {key} is {model_type!r}, which is not supported: it needs {missing}")


def _family(model_type: str, keys: dict[str, Any], source: Path) -> type[Family]:
    """`keys` are those of the language model."""
    choices = TEXT_FAMILIES.get(model_type)
    text_type = keys.get("model_type")
    if choices is None or text_type is None:
        return FAMILIES[model_type]
    if not isinstance(text_type, str) or text_type not in choices:
        supported = ", ".join(choices)
        raise CheckpointError(
            f"{source}: text_config.model_type is {text_type!r}; supported in {model_type}: {supported}"
        )
    return choices[text_type]


def _is_among(name: str, architectures: Iterable[str]) -> bool:
    """Some writers name the model without its head. Its tensors then show whether it has one."""
    return any(name.lower() in (each.lower(), re.sub(_HEADS, "Model", each).lower()) for each in architectures)


def _text_keys(config: dict[str, Any], source: Path) -> dict[str, Any]:
    """The keys of a multimodal model's language half."""
    if not isinstance(config.get("text_config"), dict):
        raise CheckpointError(f"{source}: text_config must be a JSON object")
    outer = ("dtype", "torch_dtype", "tie_word_embeddings")
    return config["text_config"] | {key: config[key] for key in outer if config.get(key) is not None}
