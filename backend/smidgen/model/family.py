"""The keys of config.json that the families share, and how they become a spec."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt

from smidgen.checkpoint.json_fields import parse_json
from smidgen.model.rope import Rope
from smidgen.model.spec import ExpertsSpec, LayerSpec, ModelSpec
from smidgen.ops import Activation

log = logging.getLogger(__name__)

SLIDING, FULL = "sliding_attention", "full_attention"
ActivationName = Literal["silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"]
_FUNCTIONS: dict[str, Any] = {"silu": "silu", "swish": "silu", "gelu": "gelu"}  # the others are one tanh form


def only(allowed: Any) -> AfterValidator:
    """For a key whose other values would change the maths."""

    def check(value: Any) -> Any:
        if value != allowed:
            raise ValueError(f"this would change the model's output, and only {allowed!r} is implemented")
        return value

    return AfterValidator(check)


def named(*keys: str, default: Any = ...) -> Any:
    """A field that config.json has under the first of these keys that it uses."""
    return Field(default, validation_alias=AliasChoices(*keys))


class Family(BaseModel, allow_inf_nan=False):
    """A subclass gives its own keys and defaults, which are those of transformers, and overrides what differs."""

    architecture: ClassVar[tuple[str, ...]]  # its causal language models, as `architectures` names them
    is_gated: ClassVar[bool] = True

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt | None
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: ActivationName = "silu"
    max_position_embeddings: PositiveInt = 2048
    norm_eps: PositiveFloat = named("rms_norm_eps", default=1e-6)
    tie_word_embeddings: bool = False
    dtype: str | None = named("dtype", "torch_dtype", default=None)
    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = None
    rope_theta: PositiveFloat = 10000.0
    rope_parameters: dict[str, Any] = Field(default_factory=dict)
    rope_scaling: dict[str, Any] = Field(default_factory=dict)
    original_max_position_embeddings: PositiveInt | None = None
    partial_rotary_factor: Annotated[float, only(1)] = 1.0
    is_causal: Annotated[bool, only(True)] = True
    per_layer_config: Annotated[Any, only({})] = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    def differences(self) -> Mapping[str, Any]:
        """The fields of ModelSpec in which the family is not Llama."""
        return {}

    def window(self, layer: int) -> int | None:
        return None

    def mlp(self, layer: int) -> tuple[int, ExpertsSpec | None]:
        """Its width, which is each expert's if it has experts."""
        return self.intermediate_size or 4 * self.hidden_size, None

    def ropes(self) -> tuple[Rope | None, Rope | None]:
        """For the layers without a window, and for those with one."""
        rope = self.read_rope(self.rope_theta, self.rope_parameters, self.rope_scaling)
        return rope, rope

    def read_rope(self, theta: float, *sections: dict[str, Any]) -> Rope:
        """Later sections win: rope_parameters is from transformers 5, and users add rope_scaling by hand."""
        fields: dict[str, Any] = {
            "rope_theta": theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        for section in sections:
            stated = {key: value for key, value in section.items() if value is not None}
            fields |= ({"rope_type": stated.pop("type")} if "type" in stated else {}) | stated
        where = "rope_scaling" if self.rope_scaling else "rope_parameters"
        fields["rope_type"] = self.rope_type(fields.get("rope_type", "default"))
        if self.original_max_position_embeddings and fields["rope_type"] != "linear":
            fields["original_max_position_embeddings"] = self.original_max_position_embeddings
        rope = parse_json(Rope, fields, where)
        for key in sorted(fields.keys() - Rope.model_fields.keys()):
            if key in ("short_mscale", "long_mscale") or isinstance(fields[key], dict):
                raise ValueError(f"{where}: {key} would change the model's output, and is not implemented")
            log.warning("%s has the unknown key %s, which is ignored, as it is by transformers.", where, key)
        self.check_rope(rope)
        if rope.rope_type == "longrope" and "factor" not in fields:
            factor = self.max_position_embeddings / rope.original_max_position_embeddings
            return rope.model_copy(update={"factor": factor})
        return rope

    def rope_type(self, stated: Any) -> Any:
        return stated

    def check_rope(self, rope: Rope) -> None:
        if rope.partial_rotary_factor != 1:
            raise ValueError(
                f"partial_rotary_factor is {rope.partial_rotary_factor}, but this family rotates whole heads"
            )

    def spec(self) -> ModelSpec:
        """Raises ValueError if the keys do not fit together."""
        for key, size in self:  # work is done by these sizes before any tensor can show them wrong
            is_count = key.endswith(("layers", "heads", "head_dim", "experts"))
            most = 2**13 if is_count else 2**24 if key.endswith("size") else 2**31 - 1
            if isinstance(size, int) and abs(size) > most:
                raise ValueError(f"{key} is {size}, which is beyond any model: at most {most} is allowed")
        heads, head_size = self.num_attention_heads, self.head_dim or self.hidden_size // self.num_attention_heads
        if heads % self.kv_heads:
            raise ValueError(f"num_key_value_heads ({self.kv_heads}) must divide num_attention_heads")
        if head_size % 2 or not head_size:
            raise ValueError(f"head_dim ({head_size}) must be even and positive")
        fields: dict[str, Any] = {
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "heads": heads,
            "kv_heads": self.kv_heads,
            "head_size": head_size,
            "positions": self.max_position_embeddings,
            "layers": self._layers(head_size),
            "activation": Activation(_FUNCTIONS.get(self.hidden_act, "gelu_tanh"), self.is_gated),
            "attention_scale": head_size**-0.5,
            "norm_eps": self.norm_eps,
            "is_tied": self.tie_word_embeddings,
            "dtype": self.dtype,
        }
        return ModelSpec(**{**fields, **self.differences()})

    def _layers(self, head_size: int) -> tuple[LayerSpec, ...]:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types has {len(self.layer_types)} entries for {self.num_hidden_layers} layers")
        ropes, layers = self.ropes(), []
        for rope in filter(None, ropes):
            rope.check_fits(head_size)
        for index in range(self.num_hidden_layers):
            window, (width, experts) = self.window(index), self.mlp(index)
            if self.layer_types and (self.layer_types[index] == SLIDING) != bool(window):
                raise ValueError(
                    f"layer_types makes layer {index} {self.layer_types[index]}, but in this family, and with this "
                    f"sliding_window, that layer has {'a' if window else 'no'} window"
                )
            if experts and experts.top_k > experts.count:
                raise ValueError(f"num_experts_per_tok ({experts.top_k}) is more than the {experts.count} experts")
            layers.append(LayerSpec(ropes[bool(window)], window, width, experts))
        return tuple(layers)

    def is_sliding(self, layer: int, otherwise: bool) -> bool:
        """For the families that obey layer_types. `otherwise` is what their older keys say."""
        return self.layer_types[layer] == SLIDING if self.layer_types else otherwise
