"""The language models of Qwen3-VL, which for text are Qwen3's."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from smidgen.model.families.family import named, only
from smidgen.model.families.qwen import Qwen3, Qwen3Moe
from smidgen.model.rope import Rope
from smidgen.model.spec import ModelSpec, Names

_OF_IMAGES = ("mrope_section", "mrope_interleaved")


def for_text(sections: tuple[dict[str, Any], ...]) -> list[dict[str, Any]]:
    """Rope's settings without those of M-RoPE, which for text is the plain rope."""
    return [{key: value for key, value in section.items() if key not in _OF_IMAGES} for section in sections]


class Qwen3Vl(Qwen3):
    architecture: ClassVar[tuple[str, ...]] = ("Qwen3VLForConditionalGeneration", "Qwen3VLModel")
    max_position_embeddings: PositiveInt = 128000
    rope_theta: PositiveFloat = 500000.0
    use_sliding_window: Annotated[bool, only(False)] = False

    def model(self, model: ModelSpec) -> ModelSpec:
        return replace(model, names=(Names(root="model.language_model", unused=("model.visual.",)),))

    def read_rope(self, theta: float, *sections: dict[str, Any]) -> Rope:
        return super().read_rope(theta, *for_text(sections))

    def check_rope(self, rope: Rope) -> None:
        if rope.rope_type == "longrope":
            raise ValueError("rope_type longrope is not implemented for this family")
        super().check_rope(rope)


class Qwen3VlMoe(Qwen3Vl, Qwen3Moe):
    architecture = ("Qwen3VLMoeForConditionalGeneration", "Qwen3VLMoeModel")
    num_key_value_heads: PositiveInt | None = 16
    head_dim: PositiveInt | None = None
    experts: NonNegativeInt = named("num_experts", "num_local_experts", default=60)
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1408
    norm_topk_prob: Annotated[bool, only(True)] = True
