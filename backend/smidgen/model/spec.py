"""What config.json says about the architecture, in either of transformers' styles."""

from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from smidgen.checkpoint.settings import parse_settings
from smidgen.model.rope import Rope
from smidgen.model_files import read_json

DEFAULT_POSITIONS = 2048


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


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
        config = _without_nulls(read_json(folder / "config.json"))
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if isinstance(rope, dict):
            outer = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
            outer["original_max_position_embeddings"] = config.get("max_position_embeddings", DEFAULT_POSITIONS)
            rope = _without_nulls(outer) | _without_nulls(rope)
        return parse_settings(cls, config | {"rope": rope}, folder / "config.json")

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
