"""What config.json says about the architecture, in either of transformers' styles."""

import logging
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from smidgen.checkpoint.json_fields import parse_json
from smidgen.errors import CheckpointError
from smidgen.model.rope import Rope
from smidgen.model_files import read_json

log = logging.getLogger(__name__)

DEFAULT_POSITIONS = 2048


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _read_rope(config: dict[str, Any], source: Path) -> Rope:
    """From the top level, then rope_parameters (transformers 5), then rope_scaling, which users add by hand."""
    fields: dict[str, Any] = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    fields["original_max_position_embeddings"] = config.get("max_position_embeddings", DEFAULT_POSITIONS)
    sections = [key for key in ("rope_parameters", "rope_scaling") if key in config]
    for key in sections:
        if not isinstance(config[key], dict):
            raise CheckpointError(f"{source}: {key} must be a JSON object")
        section = _without_nulls(config[key])
        fields |= ({"rope_type": section["type"]} if "type" in section else {}) | section
    return parse_json(Rope, fields, ", ".join([str(source), *sections[-1:]]))


class ModelSpec(BaseModel):
    model_type: Literal["llama"]
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    max_position_embeddings: PositiveInt = DEFAULT_POSITIONS
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    dtype: str | None = Field(None, validation_alias=AliasChoices("dtype", "torch_dtype"))
    rope: Rope

    @classmethod
    def read(cls, folder: Path) -> "ModelSpec":
        source = folder / "config.json"
        config = _without_nulls(read_json(source))
        spec = parse_json(cls, config | {"rope": _read_rope(config, source)}, source)
        if "AutoModelForCausalLM" in str(config.get("auto_map")):
            log.warning(
                "%s names code of its own in auto_map, which is never run. The model is served as a plain %s, and "
                "will answer wrongly if that code changes it.",
                source,
                spec.model_type,
            )
        return spec

    @model_validator(mode="after")
    def _heads_fit(self) -> "ModelSpec":
        if self.num_attention_heads % self.kv_heads:
            raise ValueError(f"num_key_value_heads ({self.kv_heads}) must divide num_attention_heads")
        if self.head_size % 2 or not self.head_size:
            raise ValueError(f"head_dim ({self.head_size}) must be even and positive")
        return self

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def max_context(self) -> int:
        """With linear and yarn scaling, max_position_embeddings is often the length from before the scaling."""
        scaled = self.rope.original_max_position_embeddings * self.rope.factor
        return max(self.max_position_embeddings, int(scaled) if self.rope.rope_type in ("linear", "yarn") else 0)
