"""vLLM's arguments for speculative decoding, in their three forms, as config keys."""

from typing import Any

from smidgen.compat.effect import Effect, checked, no_effect
from smidgen.compat.vllm.values import Arguments, json_object
from smidgen.contracts.config import MAX_DRAFTS, is_written_as_path
from smidgen.errors import ConfigError

# Each stands for a field of speculative_config. The last two are older.
_SHORTHANDS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
}
ARGUMENTS = ("speculative_config", *_SHORTHANDS)

_BY_LOOKUP = ("ngram", "[ngram]", "ngram_gpu")
_HEADS = ("eagle3", "dflash", "dspark")
# Where no method is given, a word in the model's name tells it. The first that fits counts.
_METHOD_OF_WORD = {
    "eagle3": "eagle3",
    "eagle": "eagle",
    "medusa": "medusa",
    "-accelerator": "mlp_speculator",
    "dspark": "dspark",
    "dflash": "dflash",
    "-assistant": "mtp",
    "-mtp": "mtp",
}


def speculation(value: Any, given: Arguments) -> Effect:
    """Of all those arguments together. Drafts change no answer, so what we cannot follow does not stop the start."""
    try:
        return _followed(_settings(given), given.get("model"))
    except ConfigError as error:
        return no_effect(f"{error}. The model is served without it, and gives the same answers")


def _settings(given: Arguments) -> dict[str, Any]:
    settings = json_object(given.get("speculative_config", {}))
    for name, field in _SHORTHANDS.items():
        if name in given and str(settings.setdefault(field, given[name])) != str(given[name]):
            raise ConfigError(f"{name} conflicts with another value of speculative_config.{field}")
    return settings


def _followed(settings: dict[str, Any], served: Any) -> Effect:
    model = settings.pop("model", None)
    count = settings.pop("num_speculative_tokens", None)
    implied = "mtp" if model and model == served else _method_for(str(model))
    method = str(settings.pop("method", None) or implied)
    if "revision" in settings and model and model != served and not is_written_as_path(str(model)):
        model = f"{model}@{settings.pop('revision')}"
    if method == "mtp" or method.endswith("_mtp"):
        if model not in (None, served):
            raise ConfigError("speculation by mtp is supported only with the head in the model's own checkpoint")
        keys = _count_for_a_head(count)
    elif method in _HEADS:
        if not model:
            raise ConfigError(f"speculation by {method} needs a model")
        if "dflash2" in _name_of(str(model)):
            raise ConfigError("speculation by dflash2 is not supported")
        keys = _count_for_a_head(count) | {"draft_model": checked("draft_model", model)}
    elif method in (*_BY_LOOKUP, "draft_model"):
        if not count or not (model or method in _BY_LOOKUP):
            raise ConfigError("speculation needs num_speculative_tokens, and a model or the method ngram")
        keys = {"speculate": checked("speculate", count)}
        keys |= {"proposer": "ngram"} if method in _BY_LOOKUP else {"draft_model": checked("draft_model", model)}
    else:
        supported = ", ".join(("ngram", "draft_model", "mtp", *_HEADS))
        raise ConfigError(f"speculation by {method:.50} is not supported, only by {supported}")
    tuning = ", ".join(f"{name:.100}" for name in settings)
    return Effect(keys, note=tuning and f"is followed, but for what only tunes vLLM's drafts: {tuning}")


def _count_for_a_head(count: Any) -> dict[str, Any]:
    """A head has a usual count of its own. One for blocks of 16 is often asked for 16."""
    if not count:
        return {}
    return {"speculate": MAX_DRAFTS if str(count) == str(MAX_DRAFTS + 1) else checked("speculate", count)}


def _method_for(model: str) -> str:
    if model in _BY_LOOKUP:
        return model
    return next((method for word, method in _METHOD_OF_WORD.items() if word in _name_of(model)), "draft_model")


def _name_of(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2].lower()
