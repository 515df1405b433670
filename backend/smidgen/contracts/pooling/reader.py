"""From a checkpoint's files and the config to how the model pools, if it does."""

import reprlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

from smidgen.contracts.config import ModelConfig
from smidgen.contracts.pooling.spec import Dense, InputForm, LogitScore, Pooling, PoolingMode, ScoreHead
from smidgen.errors import CheckpointError, ConfigError
from smidgen.files.encoders import refuse_encoder
from smidgen.files.model_folder import read_json
from smidgen.files.modules import INPUT_SETTINGS, MODEL_SETTINGS, MODULE_WEIGHTS, MODULES, Module, read_modules

CLASSIFIER_SUFFIX = "ForSequenceClassification"

# Before it had pooling_mode, the module had a flag for each.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_weightedmean_tokens": "weightedmean",
}
_DENSE_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_SERVED_MODULES = "a Transformer, and then LogitScore, or Pooling with any Dense and a last Normalize"
_NEEDLESS_KEYS = ("speculate", "draft_model", "head_quantization")
_MOST_LABELS = 2**16
_KIND_NAMES = {bool: "true or false", int: "a whole number", str: "a string", dict: "a JSON object"}
_REQUIRED: Any = object()


class _Keys(NamedTuple):
    """A JSON object whose values are checked as they are read. A null is as good as no key."""

    source: Path
    values: dict[str, Any]

    @classmethod
    def of(cls, source: Path) -> "_Keys":
        """Empty if there is no such file."""
        return cls(source, read_json(source) if source.exists() else {})

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value: Any = self.values.get(key)
        if value is None and default is not _REQUIRED:
            return default
        if type(value) is not kind or (isinstance(value, int) and value < 0):
            raise CheckpointError(f"{self.source}: {key} must be {_KIND_NAMES[kind]}, not {reprlib.repr(value)}")
        return value

    def within(self, key: str) -> "_Keys":
        return _Keys(self.source, self.get(key, dict, {}))

    def torch_class(self, key: str, allowed: Collection[str]) -> str | None:
        stated = self.get(key, str)
        name = stated and stated.rpartition(".")[2]
        if stated and not (stated.startswith("torch.") and name in allowed):
            raise CheckpointError(f"{self.source}: {key} is {stated!r:.100}; supported: torch's {', '.join(allowed)}")
        return name


def read_pooling(folder: Path, config: ModelConfig) -> Pooling | None:
    """None for a model that generates."""
    model = _Keys(folder / "config.json", read_json(folder / "config.json"))
    refuse_encoder(model.values, model.source)
    pooling = None if config.task == "generate" else _as_stored(folder, model) or _of_causal_model(config)
    _check_config(config, pooling)
    if pooling is None:
        return None
    _check_causal(model, pooling)
    if config.score_tokens:
        *false, true = config.score_tokens
        pooling = replace(pooling, head=LogitScore(true, next(iter(false), None)))
    return replace(pooling, mode=config.pooling) if config.pooling != "auto" else pooling


def _check_config(config: ModelConfig, pooling: Pooling | None) -> None:
    if config.score_tokens and not (pooling and isinstance(pooling.head, LogitScore)):
        raise ConfigError("score_tokens is for a causal model that is served with task: rerank")
    if config.pooling != "auto" and (pooling is None or (pooling.head and config.pooling != pooling.mode)):
        raise ConfigError("pooling is for a model that embeds; if its files do not say that it does, set task: embed")
    if pooling is None:
        return
    if config.task in ("embed", "rerank") and config.task != pooling.task:
        raise ConfigError(f"task is {config.task}, but by its files the model's is {pooling.task}")
    for key in _NEEDLESS_KEYS:
        if getattr(config, key) not in (None, 0, "none"):
            raise ConfigError(f"{key} is for a model that generates, and this one's task is {pooling.task}")


def _check_causal(model: _Keys, pooling: Pooling) -> None:
    """Some embedders call themselves a decoder, and drop its mask in their own code. Their vectors would look sound."""
    if model.values.get("use_bidirectional_attention") is True:
        raise CheckpointError(f"{model.source}: use_bidirectional_attention is true, and only causal models are served")
    loaded_as = f"AutoModel{CLASSIFIER_SUFFIX}" if isinstance(pooling.head, ScoreHead) else "AutoModel"
    code = model.values.get("auto_map")
    has_own_code = isinstance(code, dict) and loaded_as in code and not isinstance(pooling.head, LogitScore)
    if has_own_code and model.values.get("is_causal") is None:  # the family refuses false
        raise CheckpointError(
            f"{model.source}: auto_map names code of its own for {loaded_as}, which is never run. In such a model it "
            "often makes attention bidirectional, which is not supported. If it does not, put is_causal: true there"
        )


def _of_causal_model(config: ModelConfig) -> Pooling | None:
    """Quantizers leave the files of sentence-transformers behind, and then only the config can say."""
    if config.task == "rerank":
        return Pooling(task="rerank", head=LogitScore("yes", "no"), activation="sigmoid")
    return None if config.task == "auto" else Pooling(task="embed", activation="normalize")


def _as_stored(folder: Path, model: _Keys) -> Pooling | None:
    modules = [module for module in read_modules(folder) if module.kind != "Dropout"]
    is_classifier = CLASSIFIER_SUFFIX in str(model.values.get("architectures"))
    if not modules and not is_classifier:
        return None
    settings = _Keys.of(folder / MODEL_SETTINGS)
    form = _input_form(folder, settings)
    if not modules:  # an older cross-encoder notes its library in config.json, and was trained with no template
        form = replace(form, uses_template=False if "sentence_transformers" in model.values else None)
    kinds = [module.kind for module in modules]
    if is_classifier and kinds in ([], ["Transformer"]):
        return _classifier(model, settings, form)
    if kinds == ["Transformer", "LogitScore"]:
        keys = _Keys(modules[1].source, modules[1].settings())
        head = LogitScore(keys.get("true_token_id", int, _REQUIRED), keys.get("false_token_id", int))
        return Pooling(task="rerank", head=head, activation="sigmoid", is_activated=_has_sigmoid(settings), form=form)
    dense = [module for module in modules if module.kind == "Dense"]
    before_last = ["Transformer", "Pooling", *["Dense"] * len(dense)]
    if kinds not in (before_last, [*before_last, "Normalize"]):
        raise CheckpointError(f"{folder / MODULES} has the modules {', '.join(kinds)}; supported: {_SERVED_MODULES}")
    keys = _Keys(modules[1].source, modules[1].settings())
    pooling = Pooling(
        task="embed",
        mode=_mode(keys),
        dense=tuple(map(_dense, dense)),
        activation="normalize",
        is_activated=kinds[-1] == "Normalize",
        dimensions=settings.get("truncate_dim", int),
        form=replace(form, pools_prompt=keys.get("include_prompt", bool, True)),
    )
    if settings.get("model_type", str) != "CrossEncoder":
        return pooling
    if kinds[-1] != "Dense" or pooling.dense[-1].outputs != 1:
        raise CheckpointError(f"{folder / MODULES}: a CrossEncoder with Pooling must end in a Dense with one output")
    return replace(pooling, task="rerank", activation="sigmoid", is_activated=_has_sigmoid(settings))


def _classifier(model: _Keys, settings: _Keys, form: InputForm) -> Pooling:
    names = model.within("id2label")
    count = len(names.values) or model.get("num_labels", int) or 2
    if count > _MOST_LABELS:
        raise CheckpointError(f"{model.source} has {count} labels, and at most {_MOST_LABELS} are supported")
    labels = tuple(names.get(str(index), str, f"LABEL_{index}") for index in range(count))
    pad_id = model.values.get("pad_token_id")
    head = ScoreHead(labels, pad_id if isinstance(pad_id, int) else None)
    if count == 1:
        has_sigmoid = _has_sigmoid(settings, model.within("sentence_transformers"))
        return Pooling(task="rerank", head=head, activation="sigmoid", is_activated=has_sigmoid, form=form)
    problem = model.get("problem_type", str)
    return Pooling(
        task="classify",
        head=head,
        activation="sigmoid" if problem == "multi_label_classification" else "softmax",
        is_activated=problem != "regression",
        form=form,
    )


def _has_sigmoid(*places: _Keys) -> bool:
    """By the first that says."""
    stated = (keys.torch_class("activation_fn", ("Sigmoid", "Identity")) for keys in places)
    return next(filter(None, stated), "Sigmoid") == "Sigmoid"


def _mode(keys: _Keys) -> PoolingMode:
    flagged = [mode for flag, mode in _MODE_FLAGS.items() if keys.get(flag, bool)]
    stated = keys.values.get("pooling_mode") or flagged or "mean"
    mode: Any = stated[0] if isinstance(stated, list) and len(stated) == 1 else stated
    if mode not in get_args(PoolingMode):
        supported = ", ".join(get_args(PoolingMode))
        raise CheckpointError(f"{keys.source}: the pooling mode is {reprlib.repr(mode)}; supported: one of {supported}")
    return mode


def _dense(module: Module) -> Dense:
    keys = _Keys(module.source, module.settings())
    if keys.get("use_residual", bool) or keys.get("module_input_name", str) not in (None, "sentence_embedding"):
        raise CheckpointError(f"{keys.source}: only a Dense of the pooled vector, with no residual, is supported")
    return Dense(
        weights=module.folder / MODULE_WEIGHTS,
        inputs=keys.get("in_features", int, _REQUIRED),
        outputs=keys.get("out_features", int, _REQUIRED),
        has_bias=keys.get("bias", bool, True),
        activation=keys.torch_class("activation_function", _DENSE_ACTIVATIONS) or "Tanh",
    )


def _input_form(folder: Path, settings: _Keys) -> InputForm:
    inputs = _Keys.of(folder / INPUT_SETTINGS)
    modalities = inputs.within("modality_config")
    named = settings.within("prompts")
    prompts = {name: named.get(name, str, "") for name in named.values}
    default_name = settings.get("default_prompt_name", str)
    if default_name and default_name not in prompts:
        raise CheckpointError(f"{settings.source}: default_prompt_name is {default_name!r:.100}, which prompts lacks")
    return InputForm(
        uses_template="message" in modalities.values,
        content_in_parts=modalities.within("message").get("format", str) == "structured",
        template_options=inputs.within("processing_kwargs").get("chat_template", dict, {}),
        prompts=prompts,
        default_prompt=prompts.get(default_name, ""),
        lower_case=inputs.get("do_lower_case", bool, False),
        max_tokens=inputs.get("max_seq_length", int) or _tokenizer_length(folder),
    )


def _tokenizer_length(folder: Path) -> int | None:
    """Where newer releases keep max_seq_length."""
    length = _Keys.of(folder / "tokenizer_config.json").values.get("model_max_length")
    return length if isinstance(length, int) and length > 1 else None
