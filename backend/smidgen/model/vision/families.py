"""From config.json and the image processor's settings to a VisionSpec. The defaults are those of transformers."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from smidgen.checkpoint.json_fields import parse_json
from smidgen.checkpoint.tensors import Tensors
from smidgen.contracts.config import ModelConfig
from smidgen.contracts.images import TAKES_ONLY_TEXT, ImageSpec
from smidgen.errors import CheckpointError
from smidgen.files.model_folder import PROCESSOR_FILES, read_json
from smidgen.model.families.family import named, only
from smidgen.model.spec import ModelSpec
from smidgen.model.vision.spec import VisionSpec, tower_tensors

_Colours = tuple[float, float, float]
_Spreads = tuple[PositiveFloat, PositiveFloat, PositiveFloat]
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
_BILINEAR = 2
_GEMMA4_TOKENS = 1120  # the most that its processor allows; the tower's positions would not reach much further


class _Processor(BaseModel, allow_inf_nan=False, defer_build=True):
    size: dict[str, PositiveInt | None] = Field(default_factory=dict)
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    max_soft_tokens: PositiveInt = 280
    resample: Literal[0, 1, 2, 3, 4, 5] = 3
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: _Colours = _CLIP_MEAN
    image_std: _Spreads = _CLIP_STD
    do_resize: Annotated[bool, only(True)] = True
    do_center_crop: Annotated[bool, only(False)] = False
    do_pan_and_scan: Annotated[bool, only(False)] = False


class _Tower(BaseModel, defer_build=True):
    hidden_size: PositiveInt = named("hidden_size", "mm_embed_dim", default=1152)
    intermediate_size: PositiveInt = 4304
    patch_size: PositiveInt = 16
    image_size: PositiveInt = 224
    merge_size: PositiveInt | None = named("spatial_merge_size", "pooling_kernel_size", default=None)
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


class _Rope(BaseModel, defer_build=True):
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = None


class _Text(BaseModel, defer_build=True):
    rope_parameters: _Rope | None = None
    rope_scaling: _Rope | None = None
    use_bidirectional_attention: str | bool | None = None
    sliding_window: NonNegativeInt | None = 1024
    pad_token_id: NonNegativeInt | None = 0


class _Config(BaseModel, defer_build=True):
    model_type: str
    vision_config: _Tower
    text_config: _Text
    image_id: NonNegativeInt | None = named("image_token_id", "image_token_index", default=None)
    opening_id: NonNegativeInt | None = named("boi_token_id", "boi_token_index", default=None)
    closing_id: NonNegativeInt | None = named("eoi_token_id", "eoi_token_index", default=None)
    mm_tokens_per_image: PositiveInt = 256
    spatial_merge_size: PositiveInt = 2
    vision_feature_layer: Annotated[Any, only(-1)] = -1


class _Family(NamedTuple):
    # Its third argument is max_image_tokens. It gives the fields of ImageSpec and of VisionSpec that are its own.
    read: Callable[[_Config, _Processor, int | None], tuple[dict[str, Any], dict[str, Any]]]
    config_defaults: dict[str, Any]
    processor_defaults: dict[str, Any]


def _qwen(config: _Config, processor: _Processor, most: int | None) -> tuple[dict[str, Any], dict[str, Any]]:
    tower = config.vision_config
    side = tower.patch_size * (tower.merge_size or 2)
    most_pixels = processor.max_pixels or processor.size.get("longest_edge") or 28 * 28 * 1280
    least_pixels = processor.min_pixels or processor.size.get("shortest_edge") or 56 * 56
    if most:
        most_pixels = most * side**2
        least_pixels = min(least_pixels, most_pixels // 4)  # enlarging rounds up
    is_vl = config.model_type.startswith("qwen3_vl")
    ropes = (config.text_config.rope_scaling, config.text_config.rope_parameters)
    stated = next((rope.mrope_section for rope in ropes if rope and rope.mrope_section), None)
    images = {"family": "qwen", "token_side": side, "most_pixels": most_pixels, "least_pixels": least_pixels}
    return images, {
        "deepstack": len(tower.deepstack_visual_indexes) if is_vl else 0,
        "rope_sections": stated or ((24, 20, 20) if is_vl else (11, 11, 10)),
    }


def _gemma3(config: _Config, processor: _Processor, most: int | None) -> tuple[dict[str, Any], dict[str, Any]]:
    edge = config.vision_config.image_size
    across = math.isqrt(config.mm_tokens_per_image)
    size = (processor.size.get("height") or 224, processor.size.get("width") or 224)
    if size != (edge, edge) or edge % across:
        raise CheckpointError(f"the processor's size is {size}, and the tower takes {edge} pixels by {edge}")
    images = {"family": "gemma3", "token_side": edge // across, "most_pixels": edge**2, "longest_edge": edge}
    return images, {"bidirectional_layers": "all"}


def _gemma4(config: _Config, processor: _Processor, most: int | None) -> tuple[dict[str, Any], dict[str, Any]]:
    tower = config.vision_config
    text = config.text_config
    side = tower.patch_size * (tower.merge_size or 3)
    tokens = min(most or processor.max_soft_tokens, _GEMMA4_TOKENS)
    if config.model_type == "gemma4_unified":  # there an image's tokens would see each other beyond the window
        tokens = min(tokens, text.sliding_window or tokens)
    images = {"family": "gemma4", "token_side": side, "most_pixels": tokens * side**2}
    if config.model_type == "gemma4":
        layers = "windowed" if text.use_bidirectional_attention else "none"
        return images, {"bidirectional_layers": layers, "pad_id": text.pad_token_id}
    is_causal = "use_bidirectional_attention" in text.model_fields_set and not text.use_bidirectional_attention
    return images, {"bidirectional_layers": "none" if is_causal else "all", "patch_size": side}


def _mistral3(config: _Config, processor: _Processor, most: int | None) -> tuple[dict[str, Any], dict[str, Any]]:
    side = config.vision_config.patch_size * config.spatial_merge_size
    edge = processor.size.get("longest_edge") or 1024
    if most:  # the tower has positions only up to its own size
        edge = min(math.isqrt(most) * side, edge)
    most_pixels = (math.ceil(edge / side) * side) ** 2
    images = {"family": "mistral3", "token_side": side, "most_pixels": most_pixels, "longest_edge": edge}
    return images, {"has_mask": True}


_GEMMA3 = _Family(
    _gemma3,
    {"image_id": 262144, "opening_id": 255999, "closing_id": 256000},
    {"resample": _BILINEAR, "image_mean": (0.5,) * 3, "image_std": (0.5,) * 3},
)
_GEMMA4 = _Family(
    _gemma4,
    {"image_id": 258880, "opening_id": 255999, "closing_id": 258882},
    {"do_normalize": False, "image_mean": (0,) * 3, "image_std": (1,) * 3},
)
# By model_type.
_FAMILIES = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _Family(_qwen, {"image_id": 248056}, {})),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), _Family(_qwen, {"image_id": 151655}, {})),
    **dict.fromkeys(("gemma4", "gemma4_unified"), _GEMMA4),
    "gemma3": _GEMMA3,
    "mistral3": _Family(_mistral3, {"image_id": 10}, {}),
}


class TextOnly(NamedTuple):
    """Why a model takes no images."""

    cause: str = TAKES_ONLY_TEXT
    is_fault: bool = False  # it would take them, if its folder were whole

    @classmethod
    def for_fault(cls, problem: object) -> "TextOnly":
        return cls(f"this model is served for text only, since {problem}", is_fault=True)


def read_vision(config: ModelConfig, model: ModelSpec, tensors: Tensors) -> VisionSpec | TextOnly:
    """It never raises for what only images need, since the model's text can be served without it."""
    folder = tensors.folder
    keys = read_json(folder / "config.json")
    if keys.get("model_type") not in _FAMILIES or model.pooling:
        return TextOnly()
    if config.text_only:
        return TextOnly("this model is served with text_only")
    try:
        if not (keys.get("vision_config") and tower_tensors(tensors)):
            raise CheckpointError("its checkpoint has no vision tower")
        return _spec(keys, _processor_keys(folder), model, config.max_image_tokens)
    except CheckpointError as error:
        return TextOnly.for_fault(str(error).replace(f"{folder}/", ""))  # callers read it too


def _processor_keys(folder: Path) -> dict[str, Any]:
    """transformers 5 saves them inside the whole processor's settings, which then count."""
    whole, own = (folder / name for name in PROCESSOR_FILES)
    keys = read_json(whole).get("image_processor") if whole.exists() else None
    if isinstance(keys, dict):
        return keys
    if not own.exists():
        raise CheckpointError(f"its folder has no {own.name}, which the base model's has")
    return read_json(own)


def _spec(keys: dict[str, Any], processor_keys: dict[str, Any], model: ModelSpec, most: int | None) -> VisionSpec:
    family = _FAMILIES[keys["model_type"]]
    config = parse_json(_Config, keys, "config.json")
    stated = {key: value for key, value in processor_keys.items() if value is not None}
    processor = parse_json(_Processor, family.processor_defaults | stated, "its image processor's settings")
    ids = family.config_defaults | config.model_dump(include=set(family.config_defaults), exclude_none=True)
    if max(ids.values()) >= model.vocab_size:
        raise CheckpointError(f"config.json gives its images the token {max(ids.values())}, beyond its vocabulary")
    of_images, own = family.read(config, processor, most)
    is_bidirectional = own.get("bidirectional_layers", "none") != "none"
    tower = config.vision_config
    spec = partial(
        VisionSpec,
        model_type=config.model_type,
        config=keys,
        images=ImageSpec(resample=processor.resample, is_bidirectional=is_bidirectional, **ids, **of_images),
        rescale=processor.rescale_factor if processor.do_rescale else 1,
        mean=processor.image_mean if processor.do_normalize else (0, 0, 0),
        std=processor.image_std if processor.do_normalize else (1, 1, 1),
        patch_size=tower.patch_size,
        tower_width=tower.hidden_size,
        tower_mlp_width=tower.intermediate_size,
        hidden_size=model.hidden_size,
    )
    return spec(**own)
