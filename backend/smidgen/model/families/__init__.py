"""The families of models, one to a file: their keys in config.json, their defaults, and how they differ from Llama."""

from smidgen.model.families.deepseek import DeepseekV3, Glm4MoeLite, KimiK25
from smidgen.model.families.falcon import EarlyFalcon40b, Falcon
from smidgen.model.families.family import Family
from smidgen.model.families.gemma import Gemma2, Gemma3, Gemma3WithVision
from smidgen.model.families.gemma4 import Gemma4, Gemma4Unified
from smidgen.model.families.glm import Glm4Moe
from smidgen.model.families.gpt_oss import GptOss
from smidgen.model.families.llama import Llama
from smidgen.model.families.minimax import MiniMaxM2
from smidgen.model.families.mistral import Ministral3, Ministral3WithVision, Mistral, MistralWithVision, Mixtral
from smidgen.model.families.nemotron import NemotronH
from smidgen.model.families.phi import Phi3
from smidgen.model.families.qwen import Qwen2, Qwen3, Qwen3Moe
from smidgen.model.families.qwen3_5 import Qwen3Next, Qwen35, Qwen35Moe
from smidgen.model.families.qwen3_vl import Qwen3Vl, Qwen3VlMoe
from smidgen.model.families.starcoder import GptBigCode, StarCoder2

# By model_type.
FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "ministral": Mistral,
    "ministral3": Ministral3,
    "mistral3": MistralWithVision,
    "mixtral": Mixtral,
    "gpt_oss": GptOss,
    "gpt_bigcode": GptBigCode,
    "starcoder2": StarCoder2,
    "falcon": Falcon,
    "RefinedWebModel": Falcon,
    "RefinedWeb": EarlyFalcon40b,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3VlMoe,
    "qwen3_next": Qwen3Next,
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35Moe,
    "nemotron_h": NemotronH,
    "deepseek_v3": DeepseekV3,
    "kimi_k2": DeepseekV3,
    "kimi_k25": KimiK25,
    "glm4_moe_lite": Glm4MoeLite,
    "glm4_moe": Glm4Moe,
    "minimax_m2": MiniMaxM2,
    "phi3": Phi3,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma3": Gemma3WithVision,
    "gemma4": Gemma4,
    "gemma4_text": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "gemma4_unified_text": Gemma4Unified,
}
# Those whose language model has its keys in text_config.
MULTIMODAL = (
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "kimi_k25",
    "mistral3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
)
# Of those, the ones that may hold several kinds of language model: the family for each model_type of text_config.
TEXT_FAMILIES: dict[str, dict[str, type[Family]]] = {
    "mistral3": {"mistral": MistralWithVision, "ministral": MistralWithVision, "ministral3": Ministral3WithVision},
}
