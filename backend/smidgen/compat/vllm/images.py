"""The rules for vLLM's arguments about images."""

from typing import Any

from smidgen.compat.effect import Effect, no_effect
from smidgen.compat.vllm.values import Arguments, json_object, size, words
from smidgen.contracts.config import MAX_IMAGES

_PIXELS_IN_A_TOKEN = 32 * 32  # in Qwen's models, which alone take max_pixels
_LONGEST_EDGE = 2**14  # a larger longest_edge is Qwen's, which is an area


def limits(value: Any, given: Arguments) -> Effect:
    """JSON, or image=4,video=0 as in older releases."""
    is_pairs = isinstance(value, str) and "=" in value and not value.lstrip().startswith("{")
    by_kind = dict(pair.strip().partition("=")[::2] for pair in value.split(",")) if is_pairs else json_object(value)
    count = by_kind.get("image")
    if isinstance(count, dict):  # its other keys size vLLM's profiling run
        count = count.get("count")
    if count is None:
        return no_effect("it gives no number of images, and audio and video are always refused")
    return Effect({"text_only": True} if str(count) == "0" else {"max_images": min(size(count), MAX_IMAGES)})


def hosts(value: Any, given: Arguments) -> Effect:
    return Effect({"image_hosts": words(value)})


def processor_settings(value: Any, given: Arguments) -> Effect:
    settings = json_object(value)
    settings |= json_object(settings.pop("images_kwargs", {}))
    edge = json_object(settings.get("size", {})).get("longest_edge")
    if "max_soft_tokens" in settings:
        tokens = size(settings.pop("max_soft_tokens"))
    elif "max_pixels" in settings:
        tokens = size(settings.pop("max_pixels")) // _PIXELS_IN_A_TOKEN
    elif edge and size(edge) > _LONGEST_EDGE:
        tokens = size(edge) // _PIXELS_IN_A_TOKEN
        del settings["size"]
    else:
        return no_effect("--max-image-tokens sets an image's size, and all else comes from the model's processor")
    others = ", ".join(f"{name:.100}" for name in settings)
    return Effect({"max_image_tokens": max(tokens, 4)}, note=others and f"is followed, but for {others}")
