"""Qwen2, and Qwen3 with and without experts."""

from dataclasses import replace
from typing import ClassVar

from pydantic import NonNegativeInt, PositiveInt

from smidgen.model.families.family import QK_NORMS, Family, named
from smidgen.model.layers import AttentionSpec, FeedForwardSpec, MixerSpec, MlpSpec, MoeSpec


class Qwen2(Family):
    architecture: ClassVar[tuple[str, ...]] = ("Qwen2ForCausalLM",)
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    max_window_layers: int = 28

    def window(self, index: int) -> int | None:
        slides = self.use_sliding_window and self.is_sliding(index, otherwise=index >= self.max_window_layers)
        return self.sliding_window if slides else None

    def mixer(self, attention: AttentionSpec, index: int) -> MixerSpec:
        return replace(attention, qkv_bias=True)


class Qwen3(Qwen2):
    architecture: ClassVar[tuple[str, ...]] = ("Qwen3ForCausalLM",)
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def mixer(self, attention: AttentionSpec, index: int) -> MixerSpec:
        return replace(attention, qk_norms=QK_NORMS, qkv_bias=self.attention_bias, output_bias=self.attention_bias)


class Qwen3Moe(Qwen3):
    architecture: ClassVar[tuple[str, ...]] = ("Qwen3MoeForCausalLM",)
    intermediate_size: PositiveInt = 6144
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    experts: NonNegativeInt = named("num_experts", "num_local_experts", default=128)
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def feed_forward(self, mlp: MlpSpec, index: int) -> FeedForwardSpec:
        if not self.experts or index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return mlp
        return MoeSpec(
            expert=replace(mlp, width=self.moe_intermediate_size),
            count=self.experts,
            top_k=self.num_experts_per_tok,
            normalize=self.norm_topk_prob,
        )
