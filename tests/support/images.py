"""A tiny model of each family that takes images, made by transformers, and what transformers answers."""

import io
import json
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image, ImageFilter

from support.families import COMMON, GEMMA4, GQA, HYBRID, SHARED_EXPERT, config_of
from support.models import write_byte_tokenizer

TOKENS = ["<image>", "<open>", "<close>", "[IMG_BREAK]", "[IMG_END]"]
IMAGE_ID, OPENING_ID, CLOSING_ID = 256, 257, 258
TEMPLATE = """{% for message in messages %}<s>{{ message.role }}:
{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}
{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}</s>
{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"""

_TOWER = {"hidden_size": 32, "intermediate_size": 40, "patch_size": 4, "initializer_range": 0.1}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 180, "num_position_embeddings": 16}
_LAYERS = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
_GEMMA4_TOWER = _LAYERS | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
_GEMMA3_IDS = {"image_token_index": IMAGE_ID, "boi_token_index": OPENING_ID, "eoi_token_index": CLOSING_ID}
_GEMMA4_IDS = {"image_token_id": IMAGE_ID, "boi_token_id": OPENING_ID, "eoi_token_id": CLOSING_ID}
_GEMMA4_TEXT = {key: value for key, value in GEMMA4.items() if key != "model_type"}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 75}


def _qwen(model_type, text, sections, **tower):
    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": sections, "mrope_interleaved": True}
    keys = {"model_type": model_type, "image_token_id": IMAGE_ID, "vision_config": _QWEN_TOWER | tower}
    return keys | {"text_config": text | {"rope_parameters": rope}}


CONFIGS = {
    "qwen3.5": _qwen("qwen3_5", HYBRID, [2, 2, 1]),
    "qwen3.5-moe": _qwen("qwen3_5_moe", HYBRID | SHARED_EXPERT, [2, 2, 1]),
    "qwen3-vl": _qwen("qwen3_vl", GQA | {"head_dim": 24}, [6, 3, 3], deepstack_visual_indexes=[0, 1]),
    "qwen3-vl-moe": _qwen("qwen3_vl_moe", GQA | _EXPERTS | {"head_dim": 24}, [6, 3, 3], deepstack_visual_indexes=[1]),
    "gemma3": _GEMMA3_IDS
    | {"model_type": "gemma3", "mm_tokens_per_image": 25}
    | {"vision_config": _LAYERS | {"image_size": 40, "vision_use_head": False}}
    | {"text_config": GQA | {"head_dim": 32, "sliding_window": 11, "sliding_window_pattern": 2}},
    "gemma4": _GEMMA4_IDS
    | {"model_type": "gemma4", "vision_config": _GEMMA4_TOWER | {"standardize": True}}
    | {"text_config": _GEMMA4_TEXT | {"use_bidirectional_attention": "vision"}},
    "gemma4-small": _GEMMA4_IDS
    | {"model_type": "gemma4", "vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True}}
    | {"text_config": _GEMMA4_TEXT | {"hidden_size_per_layer_input": 20, "vocab_size_per_layer_input": 301}},
    "gemma4-unified": _GEMMA4_IDS
    | {"model_type": "gemma4_unified", "text_config": _GEMMA4_TEXT | {"sliding_window": 75}}
    | {"vision_config": {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32}},
    "mistral3": {"model_type": "mistral3", "image_token_index": IMAGE_ID, "tie_word_embeddings": False}
    | {"vision_config": _LAYERS | {"model_type": "pixtral", "image_size": 64, "head_dim": 16}}
    | {"text_config": GQA | {"model_type": "mistral", "sliding_window": None}},
}


def photo(width, height, seed=0):
    noise = random.Random(seed).randbytes(3 * width * height)
    return Image.frombytes("RGB", (width, height), noise).filter(ImageFilter.SMOOTH)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@dataclass
class TinyModel:
    family: str
    folder: Path
    model: torch.nn.Module
    processor: object
    tokenizer: object

    @property
    def placeholder(self):
        """As the family's own chat template writes it."""
        return {"qwen": "<open><image><close>", "gemma3": "<open>"}.get(self._style, "<image>")

    @property
    def _style(self):
        return "qwen" if self.family.startswith("qwen") else self.family.partition("-")[0]

    def inputs(self, prompt, images):
        """As the family's whole processor gives them. Most of those need torchvision, for videos."""
        if not images:
            return self.tokenizer.encode(prompt, add_special_tokens=False), {}
        options = {"patch_size": 8} if self._style == "mistral3" else {}
        inputs = dict(self.processor(images, return_tensors="pt", **options))
        pieces = prompt.split("<open>" if self._style == "gemma3" else "<image>")
        text = pieces[0] + "".join(self._expansion(inputs, index) + piece for index, piece in enumerate(pieces[1:]))
        inputs.pop("num_crops", None)
        inputs.pop("num_soft_tokens_per_image", None)
        return self.tokenizer.encode(text, add_special_tokens=False), inputs

    def logprobs(self, prompt, images, answer, model=None):
        """The prompt's ids, and the whole distribution before each token of the answer."""
        ids, inputs = self.inputs(prompt, images)
        tokens = torch.tensor([ids + answer[:-1]])
        kinds = {"gemma3": "token_type_ids", "mistral3": None}.get(self._style, "mm_token_type_ids")
        if kinds and images:
            inputs[kinds] = (tokens == IMAGE_ID).long()
        with torch.no_grad():
            logits = (model or self.model)(input_ids=tokens, **inputs, use_cache=False).logits
        return ids, logits[0, len(ids) - 1 :].log_softmax(1)

    def _expansion(self, inputs, index):
        match self._style:
            case "qwen":
                return "<image>" * int(inputs["image_grid_thw"][index].prod() // 4)
            case "gemma3":
                return f"\n\n<open>{'<image>' * 25}<close>\n\n"
            case "gemma4":
                return f"<open>{'<image>' * int(inputs['num_soft_tokens_per_image'][index])}<close>"
        rows, columns = (int(side) // 8 for side in inputs["image_sizes"][index])
        return "[IMG_BREAK]".join(["<image>" * columns] * rows) + "[IMG_END]"


def _processor(family):
    from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
    from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
    from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    if family.startswith("qwen"):
        return Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 16**2, "longest_edge": 64**2})
    if family == "gemma3":
        return Gemma3ImageProcessorPil(size={"height": 40, "width": 40})
    if family == "gemma4-unified":  # its own needs torchvision, and merges patches into these
        return Gemma4ImageProcessorPil(patch_size=12, pooling_kernel_size=1, max_soft_tokens=70)
    if family.startswith("gemma4"):
        return Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    return PixtralImageProcessorPil(patch_size=4, size={"longest_edge": 64})


def write_tiny_model(folder, family):
    from transformers import AutoModelForImageTextToText, PreTrainedTokenizerFast

    keys = CONFIGS[family]
    config = config_of(keys | {"text_config": COMMON | keys["text_config"]})
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager", experts_implementation="eager")
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        if parameter.dim() == 1 or name.endswith(("projection_weight", "pos_embedding", "embedding_table")):
            parameter += 0.2 * torch.randn_like(parameter)  # these start out all alike
        if name.endswith("A_log"):
            parameter.copy_(torch.linspace(-5, 0, len(parameter)))
        elif name.endswith("q_norm.weight") and family.startswith("gemma4"):
            parameter *= 0.2
    for name, buffer in model.named_buffers():
        if name.endswith(("std_bias", "std_scale")):
            buffer.uniform_(0.5, 1.5)
        elif name.endswith("output_max"):
            buffer.fill_(1)
    model.save_pretrained(folder)
    processor = _processor(family)
    processor.save_pretrained(folder)
    write_byte_tokenizer(folder)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    tokenizer.add_tokens(["\n\n\n"])  # as Gemma has one
    tiny = TinyModel(family, folder, model, processor, tokenizer)
    tokenizer.chat_template = TEMPLATE.replace("PLACEHOLDER", tiny.placeholder)
    tokenizer.save_pretrained(folder)
    return tiny


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
