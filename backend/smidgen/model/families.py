"""Each family of models: its keys in config.json, their defaults, and how it differs from Llama."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from smidgen.model.family import FULL, SLIDING, ActivationName, Family, named, only
from smidgen.model.rope import Rope
from smidgen.model.spec import ExpertsSpec, Names

ATTENTION_BIASES, MLP_BIASES = ("qkv", "output"), ("mlp",)
QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


class Llama(Family):
    architecture = ("LlamaForCausalLM",)
    attention_bias: bool = False
    mlp_bias: bool = False

    def differences(self) -> Mapping[str, Any]:
        return {"biased": ATTENTION_BIASES * self.attention_bias + MLP_BIASES * self.mlp_bias}


class Mistral(Family):
    architecture = ("MistralForCausalLM", "MinistralForCausalLM")
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt | None = 4096

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.is_sliding(layer, otherwise=True) else None


class Mixtral(Family):
    architecture = ("MixtralForCausalLM",)
    intermediate_size: PositiveInt
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    norm_eps: PositiveFloat = named("rms_norm_eps", default=1e-5)
    rope_theta: PositiveFloat = 1e6
    sliding_window: PositiveInt | None = None
    experts: PositiveInt = named("num_local_experts", "num_experts", default=8)
    num_experts_per_tok: PositiveInt = 2

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    def mlp(self, layer: int) -> tuple[int, ExpertsSpec | None]:
        return self.intermediate_size, ExpertsSpec(self.experts, self.num_experts_per_tok, normalize=True)


class GptBigCode(Family):
    architecture = ("GPTBigCodeForCausalLM", "GPTBigCodeLMHeadModel")
    is_gated = False
    hidden_size: PositiveInt = named("n_embd", "hidden_size")
    intermediate_size: PositiveInt | None = named("n_inner", default=None)
    num_hidden_layers: PositiveInt = named("n_layer", "num_hidden_layers")
    num_attention_heads: PositiveInt = named("n_head", "num_attention_heads")
    hidden_act: ActivationName = named("activation_function", default="gelu_pytorch_tanh")
    max_position_embeddings: PositiveInt = named("n_positions", "max_position_embeddings", default=1024)
    norm_eps: PositiveFloat = named("layer_norm_epsilon", default=1e-5)
    tie_word_embeddings: bool = True
    multi_query: bool = True
    scale_attn_weights: bool = True
    add_cross_attention: Annotated[bool, only(False)] = False

    @property
    def kv_heads(self) -> int:
        return 1 if self.multi_query else self.num_attention_heads

    def ropes(self) -> tuple[Rope | None, Rope | None]:
        return None, None

    def differences(self) -> Mapping[str, Any]:
        names = Names(
            root="transformer",
            embedding="wte",
            position_embedding="wpe",
            layers="h",
            final_norm="ln_f",
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            output="attn.c_proj",
            mlp_norm="ln_2",
            up=("mlp.c_fc",),
            down="mlp.c_proj",
            unused=("transformer.bias",),
            masks=("attn.bias", "attn.masked_bias"),
        )
        scale = {} if self.scale_attn_weights else {"attention_scale": 1.0}
        biased = ATTENTION_BIASES + MLP_BIASES
        return {"names": (names,), "norm": "layer", "biased": biased, "qkv_by_kv_head": True, **scale}


class StarCoder2(Family):
    architecture = ("Starcoder2ForCausalLM",)
    is_gated = False
    num_key_value_heads: PositiveInt | None = 2
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    max_position_embeddings: PositiveInt = 4096
    norm_eps: PositiveFloat = named("norm_epsilon", default=1e-5)
    tie_word_embeddings: bool = True
    sliding_window: PositiveInt | None = None
    use_bias: bool = True

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    def differences(self) -> Mapping[str, Any]:
        names = Names(up=("mlp.c_fc",), down="mlp.c_proj")
        return {"names": (names,), "norm": "layer", "biased": (ATTENTION_BIASES + MLP_BIASES) * self.use_bias}


class Falcon(Family):
    """The second name of a key is that of the early uploads."""

    architecture = ("FalconForCausalLM", "RWForCausalLM")
    is_gated = False
    hidden_size: PositiveInt = named("hidden_size", "n_embed")
    intermediate_size: PositiveInt | None = named("ffn_hidden_size", default=None)
    num_hidden_layers: PositiveInt = named("num_hidden_layers", "n_layer")
    num_attention_heads: PositiveInt = named("num_attention_heads", "n_head")
    num_key_value_heads: PositiveInt | None = named("num_kv_heads", "n_head_kv", default=None)
    hidden_act: ActivationName = named("activation", default="gelu")
    norm_eps: PositiveFloat = named("layer_norm_epsilon", default=1e-5)
    tie_word_embeddings: bool = True
    new_decoder_architecture: bool = False
    multi_query: bool = True
    parallel_attn: bool = True
    num_ln_in_parallel_attn: Literal[1, 2] | None = None
    bias: bool = False
    alibi: Annotated[bool, only(False)] = False

    @property
    def kv_heads(self) -> int:
        if self.new_decoder_architecture:
            return super().kv_heads
        return 1 if self.multi_query else self.num_attention_heads

    def differences(self) -> Mapping[str, Any]:
        if self.new_decoder_architecture and not self.parallel_attn:
            raise ValueError("new_decoder_architecture needs parallel_attn")
        norms = ("input_layernorm", "input_layernorm" if self.parallel_attn else "post_attention_layernorm")
        if self.new_decoder_architecture and self.num_ln_in_parallel_attn != 1:
            norms = ("ln_attn", "ln_mlp")
        names = Names(
            root="transformer",
            embedding="word_embeddings",
            layers="h",
            final_norm="ln_f",
            attention_norm=norms[0],
            qkv=("self_attention.query_key_value",),
            output="self_attention.dense",
            mlp_norm=norms[1],
            up=("mlp.dense_h_to_4h",),
            down="mlp.dense_4h_to_h",
        )
        return {
            "names": (names,),
            "norm": "layer",
            "biased": (ATTENTION_BIASES + MLP_BIASES) * self.bias,
            "qkv_by_kv_head": True,
            "is_parallel": self.parallel_attn,
        }


class EarlyFalcon40b(Falcon):
    new_decoder_architecture: bool = True


class Qwen2(Family):
    architecture: ClassVar[tuple[str, ...]] = ("Qwen2ForCausalLM",)
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    max_window_layers: int = 28

    def window(self, layer: int) -> int | None:
        slides = self.use_sliding_window and self.is_sliding(layer, otherwise=layer >= self.max_window_layers)
        return self.sliding_window if slides else None

    def differences(self) -> Mapping[str, Any]:
        return {"biased": ("qkv",)}


class Qwen3(Qwen2):
    architecture = ("Qwen3ForCausalLM",)
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def differences(self) -> Mapping[str, Any]:
        return {"names": (Names(qk_norms=QK_NORMS),), "biased": ATTENTION_BIASES * self.attention_bias}


class Qwen3Moe(Qwen3):
    architecture = ("Qwen3MoeForCausalLM",)
    intermediate_size: PositiveInt = 6144
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    experts: NonNegativeInt = named("num_experts", "num_local_experts", default=128)
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def mlp(self, layer: int) -> tuple[int, ExpertsSpec | None]:
        if not self.experts or layer in self.mlp_only_layers or (layer + 1) % self.decoder_sparse_step:
            return self.intermediate_size, None
        return self.moe_intermediate_size, ExpertsSpec(self.experts, self.num_experts_per_tok, self.norm_topk_prob)


class Phi3(Family):
    architecture = ("Phi3ForCausalLM",)
    max_position_embeddings: PositiveInt = 4096
    original_max_position_embeddings: PositiveInt | None = 4096
    norm_eps: PositiveFloat = named("rms_norm_eps", default=1e-5)
    partial_rotary_factor: float = Field(1.0, gt=0, le=1)
    sliding_window: PositiveInt | None = None

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    def rope_type(self, stated: Any) -> Any:
        return "longrope" if stated in ("su", "yarn") else stated  # its earlier names

    def check_rope(self, rope: Rope) -> None:
        """Any part of a head may turn."""

    def differences(self) -> Mapping[str, Any]:
        return {"names": (Names(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",)),)}


GEMMA2_NAMES = Names(
    mlp_norm="pre_feedforward_layernorm", branch_norms=("post_attention_layernorm", "post_feedforward_layernorm")
)
GEMMA3_NAMES = replace(GEMMA2_NAMES, qk_norms=QK_NORMS)


class Gemma2(Family):
    """Even the sizes have defaults, because the text_config of Gemma 3 leaves them out."""

    architecture: ClassVar[tuple[str, ...]] = ("Gemma2ForCausalLM",)
    names: ClassVar[tuple[Names, ...]] = (GEMMA2_NAMES,)
    vocab_size: PositiveInt = 256000
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt | None = 9216
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    hidden_act: ActivationName = named("hidden_activation", default="gelu_pytorch_tanh")
    max_position_embeddings: PositiveInt = 8192
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: PositiveInt | None = 4096
    attn_logit_softcapping: PositiveFloat | None = 50.0
    final_logit_softcapping: PositiveFloat | None = 30.0
    use_bidirectional_attention: Annotated[bool, only(False)] = False

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.is_sliding(layer, otherwise=layer % 2 == 0) else None

    def differences(self) -> Mapping[str, Any]:
        return {
            "names": self.names,
            "norm": "rms_plus_one",
            "biased": ATTENTION_BIASES * self.attention_bias,
            "embedding_scale": self.hidden_size**0.5,
            "attention_scale": self.query_pre_attn_scalar**-0.5,
            "attention_cap": self.attn_logit_softcapping,
            "logit_cap": self.final_logit_softcapping,
            "overflows_float16": True,
        }


class Gemma3(Gemma2):
    architecture = ("Gemma3ForCausalLM",)
    names: ClassVar[tuple[Names, ...]] = (GEMMA3_NAMES,)
    vocab_size: PositiveInt = 262208
    max_position_embeddings: PositiveInt = 131072
    rope_theta: PositiveFloat = 1e6
    rope_local_base_freq: PositiveFloat = 10000.0
    sliding_window: PositiveInt = 4096
    sliding_window_pattern: PositiveInt = 6
    attn_logit_softcapping: Annotated[float | None, only(None)] = None
    final_logit_softcapping: PositiveFloat | None = None

    def window(self, layer: int) -> int | None:
        slides = self.is_sliding(layer, otherwise=(layer + 1) % self.sliding_window_pattern > 0)
        return self.sliding_window if slides else None

    def ropes(self) -> tuple[Rope | None, Rope | None]:
        sections = {kind: section for kind, section in self.rope_parameters.items() if section is not None}
        for kind, section in sections.items():
            if kind not in (FULL, SLIDING) or not isinstance(section, dict):
                raise ValueError(f"rope_parameters has {kind}; it takes a JSON object for {FULL} and for {SLIDING}")
        local = self.read_rope(self.rope_local_base_freq, sections.get(SLIDING, {}))
        if local.rope_type == "longrope":
            raise ValueError(f"rope_parameters: longrope is not implemented for {SLIDING}")
        return self.read_rope(self.rope_theta, sections.get(FULL, {}), self.rope_scaling), local


class Gemma3WithVision(Gemma3):
    architecture = ("Gemma3ForConditionalGeneration",)
    names = (
        replace(
            GEMMA3_NAMES,
            root="language_model.model",
            head="language_model.lm_head",
            unused=("vision_tower.", "multi_modal_projector."),
        ),
        replace(
            GEMMA3_NAMES, root="model.language_model", unused=("model.vision_tower.", "model.multi_modal_projector.")
        ),
    )
    final_logit_softcapping: Annotated[float | None, only(None)] = None


# By model_type.
FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "ministral": Mistral,
    "mixtral": Mixtral,
    "gpt_bigcode": GptBigCode,
    "starcoder2": StarCoder2,
    "falcon": Falcon,
    "RefinedWebModel": Falcon,
    "RefinedWeb": EarlyFalcon40b,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "phi3": Phi3,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma3": Gemma3WithVision,
}
