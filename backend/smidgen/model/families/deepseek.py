"""DeepSeek V3 and the families built on it: latent attention, and experts that a sigmoid routes."""

import math
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from smidgen.model.families.family import Family, named, only
from smidgen.model.layers import AttentionSpec, FeedForwardSpec, MlaSpec, MlpSpec, MoeSpec
from smidgen.model.layers.router import SigmoidRouter
from smidgen.model.mtp import MtpNames, MtpSpec
from smidgen.model.rope import Rope
from smidgen.model.spec import ModelSpec, Names
from smidgen.ops.mla import LatentShape

_OF_IMAGES = ("vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector.")  # one file may mix them
_WIDEST = 2**13  # tables are made by these sizes before any tensor can show them wrong


def mtp_names(layers: int) -> MtpNames:
    return MtpNames(
        root=f"model.layers.{layers}",
        layer=None,
        embedding_norm="enorm",
        hidden_norm="hnorm",
        join="eh_proj",
        final_norm="shared_head.norm",
        unused=("embed_tokens.", "shared_head.head."),
    )


class DeepseekExperts(Family):
    """The feed-forward of V3, and its layers that draft. GLM-4.5 has them too, beside plain attention."""

    first_k_dense_replace: NonNegativeInt = 3
    n_routed_experts: PositiveInt = named("n_routed_experts", "num_local_experts", default=256)
    n_shared_experts: NonNegativeInt = 1
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 2048
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 2.5
    num_nextn_predict_layers: NonNegativeInt = named("num_nextn_predict_layers", "num_mtp_layers", default=1)

    def feed_forward(self, mlp: MlpSpec, index: int) -> FeedForwardSpec:
        if self.is_dense(index):
            return mlp
        shared = replace(
            mlp,
            width=self.moe_intermediate_size * self.n_shared_experts,
            up=("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"),
            down="mlp.shared_experts.down_proj",
        )
        return MoeSpec(
            expert=replace(mlp, width=self.moe_intermediate_size),
            count=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            normalize=self.norm_topk_prob,
            router=SigmoidRouter(groups=self.n_group, top_groups=self.topk_group, scale=self.routed_scaling_factor),
            shared=shared if self.n_shared_experts else None,
            shared_gate=None,
        )

    def model(self, model: ModelSpec) -> ModelSpec:
        mtp = self._mtp(model) if self.num_nextn_predict_layers else None
        return replace(model, names=(Names(unused=self.drafting_layers("model")),), mtp=mtp)

    def _mtp(self, model: ModelSpec) -> MtpSpec:
        names = mtp_names(self.num_hidden_layers)
        is_declared = "num_nextn_predict_layers" in self.model_fields_set
        layer = model.layers[-1]
        return MtpSpec.of(names, layer, hidden_size=model.hidden_size, norm=model.norm, is_declared=is_declared)

    def is_dense(self, index: int) -> bool:
        return index < self.first_k_dense_replace

    def drafting_layers(self, root: str) -> tuple[str, ...]:
        """The prefixes of multi-token prediction's layers, which follow the model's own."""
        first = self.num_hidden_layers
        return tuple(f"{root}.layers.{index}." for index in range(first, first + self.num_nextn_predict_layers))


class DeepseekV3(DeepseekExperts):
    """Also R1, V3.1 and Kimi K2."""

    architecture: ClassVar[tuple[str, ...]] = ("DeepseekV3ForCausalLM",)
    overflows_float16 = True
    vocab_size: PositiveInt = 129280
    hidden_size: PositiveInt = 7168
    intermediate_size: PositiveInt | None = 18432
    num_hidden_layers: PositiveInt = 61
    num_attention_heads: PositiveInt = 128
    max_position_embeddings: PositiveInt = 4096

    q_lora_rank: int | None = Field(1536, gt=0, le=_WIDEST)
    kv_lora_rank: int = Field(512, gt=0, le=_WIDEST)
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: int = Field(64, gt=0, multiple_of=2)
    v_head_dim: PositiveInt = 128
    rope_interleave: bool = True
    attention_bias: bool = False

    # DeepSeek's own code obeys these, and transformers does not.
    scoring_func: Annotated[str, only("sigmoid")] = "sigmoid"
    topk_method: Annotated[str, only("noaux_tc")] = "noaux_tc"
    moe_layer_freq: Annotated[int, only(1)] = 1

    @property
    def kv_heads(self) -> int:
        return self.num_attention_heads

    @property
    def head_size(self) -> int:
        """What rope sees of a head."""
        return self.qk_rope_head_dim

    def mixer(self, attention: AttentionSpec, index: int) -> MlaSpec:
        assert attention.rope
        shape = LatentShape(
            heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            latent=self.kv_lora_rank,
            plain=self.qk_nope_head_dim,
            rope=self.qk_rope_head_dim,
            value_size=self.v_head_dim,
        )
        return MlaSpec(
            shape=shape,
            scale=shape.query_size**-0.5 * _mscale(attention.rope) ** 2,
            rope=attention.rope,
            is_interleaved=self.rope_interleave,
            has_bias=self.attention_bias,
        )

    def check_rope(self, rope: Rope) -> None:
        super().check_rope(rope)
        if rope.rope_type == "longrope":
            raise ValueError("rope_type longrope is not implemented for this family")


class KimiK25(DeepseekV3):
    architecture = ("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration")

    def model(self, model: ModelSpec) -> ModelSpec:
        as_uploaded = Names(
            root="language_model.model",
            head="language_model.lm_head",
            unused=(*_OF_IMAGES, *self.drafting_layers("language_model.model")),
        )
        as_in_transformers = Names(
            root="model.language_model",
            unused=(*_OF_IMAGES, *self.drafting_layers("model.language_model")),
        )
        as_saved_again = replace(as_uploaded, layers="blocks")  # transformers gives them the vision tower's name
        return replace(model, names=(as_uploaded, as_saved_again, as_in_transformers))


class Glm4MoeLite(DeepseekV3):
    """GLM-4.7-Flash."""

    architecture = ("Glm4MoeLiteForCausalLM",)
    vocab_size: PositiveInt = 154880
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt | None = 10240
    num_hidden_layers: PositiveInt = 47
    num_attention_heads: PositiveInt = 20
    max_position_embeddings: PositiveInt = 202752
    norm_eps: PositiveFloat = named("rms_norm_eps", default=1e-5)
    q_lora_rank: int | None = Field(768, gt=0, le=_WIDEST)
    qk_nope_head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 256
    first_k_dense_replace: NonNegativeInt = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    n_routed_experts: PositiveInt = named("n_routed_experts", "num_local_experts", default=64)
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1536
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1.8

    def is_dense(self, index: int) -> bool:
        if self.mlp_layer_types is None:
            return super().is_dense(index)
        if len(self.mlp_layer_types) != self.num_hidden_layers:
            count = len(self.mlp_layer_types)
            raise ValueError(f"mlp_layer_types has {count} entries for {self.num_hidden_layers} layers")
        return self.mlp_layer_types[index] == "dense"


def _mscale(rope: Rope) -> float:
    """YaRN's factor for all the values of a query or a key, not only those that turn."""
    return 1 + 0.1 * (rope.mscale_all_dim or 0) * math.log(max(rope.factor, 1))
