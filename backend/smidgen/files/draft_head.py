"""Tells a draft head's config.json from a model's."""

from typing import Any

# A word in the lower-case name of an architecture, and the kind of head that it means. The first that fits counts.
_KINDS = {"dflash2": "dflash2", "dspark": "dspark", "dflash": "dflash", "eagle3": "eagle3", "eagle": "eagle"}


def head_kind(config: dict[str, Any]) -> str | None:
    """As the `speculators` package and vLLM name it, served or not. None for anything else."""
    if kind := config.get("speculators_model_type"):
        return str(kind)
    model_type = str(config.get("model_type"))
    if model_type.endswith("_assistant"):
        return model_type
    architectures = str(config.get("architectures")).lower()
    kind = next((kind for word, kind in _KINDS.items() if word in architectures), None)
    # The first EAGLE-3 heads call themselves plain Llamas.
    return kind or ("eagle3" if "draft_vocab_size" in config else None)
