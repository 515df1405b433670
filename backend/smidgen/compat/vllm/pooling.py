"""vLLM's arguments for models that pool. Several of them say what the task is, so each rule reads them all."""

import reprlib
from typing import Any

from smidgen.compat.effect import Effect, no_effect
from smidgen.compat.vllm.values import Arguments, json_object
from smidgen.contracts.pooling.reader import CLASSIFIER_SUFFIX
from smidgen.errors import ConfigError

EDIT_CONFIG = "download the model to a folder (hf download MODEL --local-dir DIR)"

# The values of --runner, --convert and --task, with those of KServe's runtime and of our own --task.
_TASKS = {
    **dict.fromkeys(("auto", "none"), "auto"),
    **dict.fromkeys(("generate", "text_generation"), "generate"),
    **dict.fromkeys(("pool", "pooling", "classify", "sequence_classification"), "pool"),
    **dict.fromkeys(("embed", "embedding", "text_embedding"), "embed"),
    **dict.fromkeys(("rerank", "score"), "rerank"),
}
_BY_PRECISION = ("rerank", "embed", "pool", "generate", "auto")
_MODES = {"LAST": "lasttoken", "MEAN": "mean", "CLS": "cls"}
_ACTIVATIONS = ("use_activation", "activation", "normalize", "softmax")
_OF_A_RERANKER = {"architectures", "classifier_from_token", "is_original_qwen3_reranker", "method"}
_OF_DIMENSIONS = {"is_matryoshka", "matryoshka_dimensions"}


def task(value: Any, given: Arguments) -> Effect:
    if str(value) not in _TASKS:
        raise ConfigError(f"not supported as {reprlib.repr(value)}; it may be {' or '.join(_TASKS)}")
    return _task_of(given) if _TASKS[str(value)] != "auto" else no_effect("that is the default here")


def hf_overrides(value: Any, given: Arguments) -> Effect:
    """Only those that make a reranker of a causal model, or allow `dimensions`."""
    overrides = json_object(value)
    if overrides.keys() <= _OF_DIMENSIONS:
        return no_effect("any embedding takes dimensions")
    tokens = overrides.get("classifier_from_token")
    is_classifier = CLASSIFIER_SUFFIX in str(overrides.get("architectures", CLASSIFIER_SUFFIX))
    is_by_logits = overrides.get("method") in (None, "from_2_way_softmax", "no_post_processing")
    if not (overrides.keys() <= _OF_A_RERANKER and isinstance(tokens, list) and is_classifier and is_by_logits):
        raise ConfigError(
            f"not supported as {reprlib.repr(value)}: {EDIT_CONFIG}, put these keys into its config.json, "
            "and serve that folder"
        )
    if overrides.get("method") == "no_post_processing" and len(tokens) != 1:
        raise ConfigError("not supported with several labels in classifier_from_token")
    return Effect(_task_of(given).settings | {"score_tokens": tokens})


def pooler_config(value: Any, given: Arguments) -> Effect:
    settings = {}
    notes = []
    for name, each in json_object(value).items():
        if name in ("pooling_type", "seq_pooling_type") and str(each) in _MODES:
            settings["pooling"] = _MODES[each]
        elif name == "task" and each in ("embed", "classify"):
            continue
        elif name in _ACTIVATIONS and str(each).lower() == "true":
            notes.append(f"is followed, but for {name}: the model's files say that, or a request's use_activation")
        elif name in _ACTIVATIONS or name == "dimensions":
            raise ConfigError(f"its {name} is not supported: a request can give use_activation and dimensions")
        elif str(each).lower() != "false":
            raise ConfigError(f"its {name:.100} is not supported as {reprlib.repr(each)}")
    return Effect(settings, note=next(iter(notes), ""))


def _task_of(given: Arguments) -> Effect:
    stated = {_TASKS.get(str(given.get(name)), "auto") for name in ("runner", "convert", "task")}
    if "classifier_from_token" in str(given.get("hf_overrides")):
        stated.add("rerank")
    if "generate" in stated and stated - {"generate", "auto"}:
        raise ConfigError("one argument asks for a model that generates, and another for one that pools")
    return Effect({"task": min(stated, key=_BY_PRECISION.index)})
