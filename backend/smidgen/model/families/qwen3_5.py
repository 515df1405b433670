"""Qwen3-Next, and Qwen3.5, 3.6 and 3.8: three layers of Gated DeltaNet to one of gated attention."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from smidgen.model.families.family import FULL, QK_NORMS, Family, only
from smidgen.model.families.qwen3_vl import for_text
from smidgen.model.layers import AttentionSpec, FeedForwardSpec, GatedDeltaSpec, MixerSpec, MlpSpec, MoeSpec
from smidgen.model.mtp import MtpNames, MtpSpec
from smidgen.model.rope import Rope
from smidgen.model.spec import ModelSpec, Names
from smidgen.ops.gated_delta import DeltaShape

_UNUSED = ("model.visual.", "mtp.")  # the vision tower, and the head that drafts
MTP_NAMES = MtpNames(
    root="mtp",
    layer="layers.0",
    embedding_norm="pre_fc_norm_embedding",
    hidden_norm="pre_fc_norm_hidden",
    join="fc",
    final_norm="norm",
    unused=tuple(f"layers.{index}" for index in range(1, 10)),
)


class Qwen35(Family):
    architecture: ClassVar[tuple[str, ...]] = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
    norm_kind = "rms_plus_one"
    by_key_head: ClassVar[bool] = False
    vocab_size: PositiveInt = 248320
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt | None = 12288
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    hidden_act: Literal["silu", "swish"] = "silu"  # the convolution's too
    max_position_embeddings: PositiveInt = 32768
    partial_rotary_factor: float = Field(0.25, gt=0, le=1)
    attention_bias: bool = False
    attn_output_gate: Annotated[bool, only(True)] = True
    output_gate_type: Literal["silu", "swish"] = "silu"
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None  # type: ignore[assignment]
    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: int = Field(4, ge=2, le=8)
    linear_key_head_dim: int = Field(128, gt=0, le=256)
    linear_value_head_dim: int = Field(128, gt=0, le=256)
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    mtp_num_hidden_layers: NonNegativeInt = 0

    def mixer(self, attention: AttentionSpec, index: int) -> MixerSpec:
        if self._is_attention(index):
            bias = self.attention_bias
            return replace(attention, qk_norms=QK_NORMS, has_output_gate=True, qkv_bias=bias, output_bias=bias)
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError(f"linear_num_key_heads ({self.linear_num_key_heads}) must divide linear_num_value_heads")
        shape = DeltaShape(
            key_heads=self.linear_num_key_heads,
            heads=self.linear_num_value_heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
        )
        return GatedDeltaSpec(shape=shape, by_key_head=self.by_key_head)

    def model(self, model: ModelSpec) -> ModelSpec:
        if not any(map(self._is_attention, range(self.num_hidden_layers))):
            raise ValueError(f"layer_types has no {FULL} layer, and a model without one is not supported")
        layer = next(layer for layer in reversed(model.layers) if isinstance(layer.mixer, AttentionSpec))
        is_declared = self.mtp_num_hidden_layers > 0
        mtp = MtpSpec.of(MTP_NAMES, layer, hidden_size=model.hidden_size, norm=model.norm, is_declared=is_declared)
        model = replace(model, mtp=mtp)
        return replace(model, names=(Names(root="model.language_model", unused=_UNUSED), Names(unused=_UNUSED)))

    def read_rope(self, theta: float, *sections: dict[str, Any]) -> Rope:
        return super().read_rope(theta, *for_text(sections))

    def check_rope(self, rope: Rope) -> None:
        if rope.rope_type == "longrope":
            raise ValueError("rope_type longrope is not implemented for this family")

    def _is_attention(self, index: int) -> bool:
        return self.layer_types[index] == FULL if self.layer_types else (index + 1) % self.full_attention_interval == 0


class Qwen35Moe(Qwen35):
    architecture: ClassVar[tuple[str, ...]] = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
    hidden_size: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 40
    num_key_value_heads: PositiveInt | None = 2
    num_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512

    def feed_forward(self, mlp: MlpSpec, index: int) -> FeedForwardSpec:
        return self._experts(mlp, normalize=True)

    def _experts(self, mlp: MlpSpec, *, normalize: bool) -> MoeSpec:
        shared = replace(
            mlp,
            width=self.shared_expert_intermediate_size,
            up=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
            down="mlp.shared_expert.down_proj",
        )
        return MoeSpec(
            expert=replace(mlp, width=self.moe_intermediate_size),
            count=self.num_experts,
            top_k=self.num_experts_per_tok,
            normalize=normalize,
            shared=shared,
        )


class Qwen3Next(Qwen35Moe):
    architecture = ("Qwen3NextForCausalLM",)
    by_key_head = True
    vocab_size: PositiveInt = 151936
    intermediate_size: PositiveInt | None = 5632
    num_hidden_layers: PositiveInt = 48
    num_experts: NonNegativeInt = 512
    num_experts_per_tok: PositiveInt = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    def feed_forward(self, mlp: MlpSpec, index: int) -> FeedForwardSpec:
        if not self.num_experts or index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return mlp
        return self._experts(mlp, normalize=self.norm_topk_prob)
