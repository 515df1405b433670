"""A model's settings: the keys of config.yaml, which are also flags."""

import contextlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import Field, ValidationInfo, field_validator, model_validator

from smidgen.contracts import kernel_names, template_variables
from smidgen.contracts.sampling import SamplingParams
from smidgen.contracts.validation import Settings, unknown_name
from smidgen.errors import ConfigError, InvalidRequest
from smidgen.files.config_file import beside, read_keys, spelt_as

StoredFormat = Literal["gptq", "awq", "fp8", "compressed-tensors", "bitsandbytes", "modelopt", "auto-round", "mxfp4"]
LoadTimeScheme = Literal["int8", "int4", "nf4"]
Text = Annotated[str, Field(min_length=1)]

MAX_ADAPTER_NAME = 255
KEY_VARIABLE = "SMIDGEN_API_KEY"  # a secret, so it is no key of the file
MAX_STEP_TOKENS = 32768
MAX_BATCH_SIZE = 4096
MAX_DRAFTS = 15
MAX_IMAGES = 4096
MAX_ADAPTER_RANK = 512
_FP8_IN_FULL = ("fp8_e4m3", "fp8_e4m3fn")  # as vLLM and TGI have it
_NAMES_AND_PATHS = (
    "model",
    "score_tokens",
    "draft_model",
    "adapter_sources",
    "default_adapter",
    "chat_template",
    "aliases",
)
SAMPLING_DEFAULTS = (
    "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty",
    "max_tokens", "skip_special_tokens",
)  # fmt: skip


class ModelConfig(Settings):
    error_type = ConfigError
    key_kind = "key"

    model: str = Field(min_length=1, description="a hub id, or a folder (in a file: relative to that file)")
    revision: str | None = Field(default=None, min_length=1, description="the hub branch, tag or commit")
    aliases: tuple[Text, ...] = Field(default=(), description="more names by which calls may ask for the model")
    task: Literal["auto", "generate", "pool", "embed", "rerank"] = Field(
        default="auto", description="what the model does, where its files do not say; pool is anything but generate"
    )
    pooling: Literal["auto", "lasttoken", "mean", "weightedmean", "cls"] = Field(
        default="auto", description="which tokens make an embedding; auto: as the model's files say, or else the last"
    )
    score_tokens: tuple[Text, ...] = Field(
        default=(), max_length=2, description="a causal reranker's tokens for false and true; default: no and yes"
    )
    quantization: Literal["auto", StoredFormat, LoadTimeScheme] = Field(
        default="auto",
        description="a stored format to check the checkpoint against, or a scheme to apply while loading",
    )
    tensor_parallel: int = Field(default=1, ge=1, description="how many devices share the model")
    data_parallel: int = Field(default=1, ge=1, le=64, description="how many replicas serve, each on its own devices")
    ray_address: str | None = Field(
        default=None, min_length=1, description="run the ranks on this Ray cluster: auto, or its head's HOST:PORT"
    )
    adapters: dict[str, Text] = Field(default={}, description="LoRA adapters, as name: folder or hub id[@revision]")
    default_adapter: Text | None = Field(default=None, description="the one of `adapters` for requests that name none")
    adapter_sources: tuple[Text, ...] = Field(
        default=(), description="folders and hub owners from which a request may load an adapter"
    )
    adapter_api: bool = Field(default=False, description="let the V2 repository calls load and unload adapters")
    adapter_cache_mib: float = Field(default=4096, gt=0, le=2**30, description="host memory for adapters, in MiB")
    adapter_disk_mib: int = Field(default=16384, ge=1, description="disk for adapters loaded at run time, in MiB")
    adapter_slots: int = Field(default=8, ge=1, le=256, description="how many different adapters can run at once")
    max_adapter_rank: int = Field(default=64, ge=1, le=MAX_ADAPTER_RANK, description="the highest rank of an adapter")
    max_expert_adapter_rank: int | None = Field(
        default=None,
        ge=0,
        le=MAX_ADAPTER_RANK,
        description="the highest rank of an adapter on routed experts; default: the highest among `adapters`",
    )
    chat_template: Text | None = Field(default=None, description="a Jinja file, in place of the model's own template")
    chat_template_kwargs: dict[str, Any] = Field(
        default={}, description="the template's variables, such as enable_thinking, unless a request sets them"
    )
    thinking_token_budget: int | None = Field(
        default=None, ge=0, le=2**30, description="the most tokens of a chat's thinking, unless a request says"
    )
    use_generation_config: bool = Field(
        default=True, description="take the sampling defaults of OpenAI's routes from generation_config.json"
    )
    sampling_defaults: dict[str, Any] = Field(
        default={}, description="sampling defaults for those routes, such as temperature, over the model's own"
    )
    text_only: bool = Field(default=False, description="leave out the model's vision tower, and refuse images")
    image_hosts: tuple[str, ...] = Field(
        default=(), description="the hosts from which an image's URL may be fetched, each as HOST or HOST:PORT"
    )
    max_images: int = Field(default=64, ge=1, le=MAX_IMAGES, description="the most images in one request")
    max_image_pixels: int = Field(
        default=8192 * 6144, ge=1, le=2**27, description="the most pixels of an image as it is sent"
    )
    max_image_tokens: int | None = Field(
        default=None, ge=4, le=2**16, description="an image is resized to at most these; default: the model's own"
    )
    image_cache_mib: int = Field(
        default=256, ge=0, le=2**20, description="device memory for encoded images, in MiB; the largest always fits"
    )
    dtype: Literal["auto", "float16", "bfloat16", "float32"] = Field(
        default="auto", description="the type of activations"
    )
    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="auto takes a GPU where there is one")
    max_context: int | None = Field(
        default=None,
        ge=2,
        description="the most tokens in a prompt and its answer; default: the model's, if memory allows",
    )
    max_prompt_tokens: int | None = Field(default=None, ge=1, description="the most tokens in a prompt")
    max_answer_tokens: int | None = Field(default=None, ge=1, description="the most tokens in an answer")
    memory_fraction: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="the share of the device's memory for this model; default 0.9, or 0.5 on a CPU",
    )
    kv_cache_tokens: int | None = Field(default=None, ge=16, description="the KV cache's size; default: measured")
    # The upper bounds keep offsets into logits and activations within 32 bits.
    max_batch_size: int | None = Field(
        default=None, ge=1, le=MAX_BATCH_SIZE, description="the most requests that run at once; default: by device"
    )
    max_step_tokens: int | None = Field(
        default=None, ge=1, le=MAX_STEP_TOKENS, description="the most tokens in one step; default: by device"
    )
    prefill_delay_ms: float | None = Field(
        default=None,
        gt=0,
        le=10**7,
        description="the most time that prompts add to a step of running streams; default on a GPU: 50 or more",
    )
    fp8_arithmetic: bool = Field(
        default=True, description="round activations to FP8 where an FP8 model asks for it and the GPU can"
    )
    kv_cache_dtype: Literal["auto", "fp8"] = Field(
        default="auto", description="fp8 halves the KV cache, and changes the output a little"
    )
    fp8_activations: bool = Field(
        default=False, description="multiply 4-bit layers in FP8 in large steps, which changes the output a little"
    )
    head_quantization: Literal["none", "int8"] = Field(
        default="none", description="int8 rounds the output head while loading, which changes the output a little"
    )
    speculate: int | None = Field(
        default=None,
        ge=0,
        le=MAX_DRAFTS,
        description="the most tokens to draft in one step, or 0 for none; default: 3 if the model has an MTP head",
    )
    proposer: Literal["auto", "ngram"] = Field(
        default="auto", description="ngram drafts by prompt lookup even if the model has an MTP head"
    )
    draft_model: Text | None = Field(
        default=None,
        description="the small model or head that drafts, as a folder or hub id[@revision]",
    )
    prefix_cache: bool = Field(default=True, description="reuse the KV cache between prompts that begin alike")
    host_cache_mib: int = Field(
        default=0, ge=0, le=2**30, description="each replica's host memory for pages that leave the KV cache, in MiB"
    )
    max_queue: int = Field(default=4096, ge=0, description="how many requests may wait beyond max_batch_size")
    max_concurrent_requests: int | None = Field(
        default=None, ge=1, description="the most requests that run and wait, together"
    )
    strict_kernels: bool = Field(default=False, description="fail, where a slower kernel would take over")
    disable_kernels: tuple[str, ...] = Field(
        default=(), description="kernels not to use: a kind, an operation, KIND.OPERATION, or all"
    )
    stall_timeout: float = Field(default=300, gt=0, description="the seconds that start-up may go without progress")
    step_timeout: float | None = Field(
        default=None, gt=0, description="the seconds that one step may take; default 60, or 600 on a CPU"
    )
    max_restarts: int = Field(default=5, ge=0, description="how many times in a row failed workers are restarted")

    @field_validator("*", mode="before")
    @classmethod
    def _accept_any_spelling(cls, value: Any, info: ValidationInfo) -> Any:
        """Of a choice, a boolean or a number. Names and paths keep their case."""
        if not isinstance(value, str) or info.field_name in _NAMES_AND_PATHS:
            return value
        kind = cls.model_fields[str(info.field_name)].annotation
        return spelt_as(value.strip(), get_args(kind) if get_origin(kind) is Literal else ())

    @field_validator("kv_cache_dtype", mode="before")
    @classmethod
    def _accept_the_full_name(cls, value: Any) -> Any:
        return "fp8" if spelt_as(str(value), _FP8_IN_FULL) in _FP8_IN_FULL else value

    @field_validator("model", "draft_model", "chat_template", mode="before")
    @classmethod
    def _accept_path(cls, value: Any) -> Any:
        return os.path.abspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("aliases", "score_tokens", mode="before")
    @classmethod
    def _accept_one_name(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("chat_template_kwargs", "sampling_defaults", mode="before")
    @classmethod
    def _accept_json_text(cls, value: Any) -> Any:
        """As a flag gives it."""
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value) if isinstance(value, str) else value
        return value

    @field_validator("chat_template_kwargs")
    @classmethod
    def _check_template_variables(cls, value: dict[str, Any]) -> dict[str, Any]:
        template_variables.check_variables(value)
        return value

    @field_validator("sampling_defaults")
    @classmethod
    def _check_sampling_defaults(cls, value: dict[str, Any]) -> dict[str, Any]:
        for name in value:
            if name not in SAMPLING_DEFAULTS:
                raise ConfigError(f"sampling_defaults: {unknown_name('setting', name, SAMPLING_DEFAULTS)}")
        try:
            sampling = SamplingParams(**value)
        except InvalidRequest as error:
            raise ConfigError(f"sampling_defaults: {error}") from None
        return {name: getattr(sampling, name) for name in value if value[name] is not None}

    @field_validator("ray_address")
    @classmethod
    def _check_ray_address(cls, value: str) -> str:
        # Ray reads other forms as orders to start a cluster, or to use a remote client.
        value = spelt_as(value, ["auto"])
        if not re.fullmatch(r"auto|[^/\s]+:\d+", value):
            raise ConfigError(f"ray_address must be auto, or the HOST:PORT of the cluster's head, not {value!r}")
        return value

    @field_validator("adapters", mode="before")
    @classmethod
    def _accept_adapter_paths(cls, value: Any) -> Any:
        return {name: cls._accept_path(source) for name, source in value.items()} if isinstance(value, dict) else value

    @field_validator("adapters")
    @classmethod
    def _check_adapter_names(cls, value: dict[str, str]) -> dict[str, str]:
        for name in value:
            check_adapter_name(name, slash=True)  # TGI's and LoRAX's clients call an adapter by its hub id
        return value

    @field_validator("adapter_sources", mode="before")
    @classmethod
    def _accept_source_paths(cls, value: Any) -> Any:
        sources = [value] if isinstance(value, str | os.PathLike) else value
        return list(map(cls._accept_path, sources)) if isinstance(sources, list | tuple) else value

    @field_validator("image_hosts", mode="before")
    @classmethod
    def _read_hosts(cls, value: Any) -> Any:
        given = [value] if isinstance(value, str) else value
        if not (isinstance(given, list | tuple) and all(isinstance(each, str) for each in given)):
            return value
        hosts = ",".join(given).lower().replace(",", " ").split()
        for host in hosts:
            if not re.fullmatch(r"([\w.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?", host, re.ASCII):
                raise ConfigError(f"image_hosts: each must be HOST or HOST:PORT, such as example.com, not {host!r}")
        return hosts

    @field_validator("disable_kernels", mode="before")
    @classmethod
    def _read_kernel_names(cls, value: Any) -> Any:
        given = [value] if isinstance(value, str) else value
        if not (isinstance(given, list | tuple) and all(isinstance(each, str) for each in given)):
            return value
        names = ",".join(given).lower().replace(",", " ").split()
        for name in names:
            if name not in kernel_names.NAMES:
                known = kernel_names.NAMES if "." in name else kernel_names.SHORT_NAMES
                raise ConfigError(f"disable_kernels: {unknown_name('kernel', name, known)}")
        return names

    @model_validator(mode="after")
    def _check_host_cache(self) -> Self:
        if self.host_cache_mib and not self.prefix_cache:
            raise ConfigError("host_cache_mib is a tier of the prefix cache, but prefix_cache is false: change one")
        return self

    @property
    def uses_adapters(self) -> bool:
        """Otherwise no memory is set aside for them."""
        return bool(self.adapters or self.adapter_sources or self.adapter_api)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Read a config.yaml. `overrides` take the place of the file's values."""
        path = Path(path)
        values = {}
        for key, (line, value) in read_keys(path, cls.model_fields).items():
            if key not in overrides:
                values[key] = template_variables.typed(value) if key == "chat_template_kwargs" else value
                try:
                    cls(**{"model": "any", key: values[key]})  # each key alone, so that an error has its line
                except ConfigError as error:
                    raise ConfigError(f"{path}, line {line}: {error}") from None
        if model := values.get("model"):
            values["model"] = beside(path, model, is_written_as_path(model))
        elif "model" not in overrides:
            raise ConfigError(f"{path}: model is required: a hub id, or a folder")
        if draft := values.get("draft_model"):
            values["draft_model"] = beside(path, draft, is_written_as_path(draft.partition("@")[0]))
        if template := values.get("chat_template"):
            values["chat_template"] = beside(path, template, True)
        if adapters := values.get("adapters"):
            values["adapters"] = {
                name: beside(path, source, is_written_as_path(source.partition("@")[0]))
                for name, source in adapters.items()
            }
        if sources := cls(model="any", adapter_sources=values.get("adapter_sources") or ()).adapter_sources:
            check_owners(sources, path.parent)
            values["adapter_sources"] = [
                each if is_hub_owner(each) else beside(path, each, is_folder=True) for each in sources
            ]
        return cls(**values | overrides)


class VersionedConfig(ModelConfig):
    """Of a model from a Triton repository. The version is its folder's number, so it is no key and no flag."""

    version: int = Field(ge=1)


def check_adapter_name(name: str, slash: bool = False) -> None:
    """Without a slash, it does as a model's name in a URL."""
    is_text = isinstance(name, str) and 0 < len(name) <= MAX_ADAPTER_NAME and name.isprintable()
    if not (is_text and (slash or "/" not in name)):
        allowed = f"1 to {MAX_ADAPTER_NAME} printable characters{'' if slash else ' with no slash'}"
        raise ConfigError(f"an adapter's name must be {allowed}, not {name!r:.100}")


def is_hub_owner(source: str) -> bool:
    """By its form alone, or a folder that went missing would open the server to whoever has its name on the hub."""
    return re.fullmatch(r"\w[\w.-]*", source, re.ASCII) is not None


def check_owners(sources: Iterable[str], here: Path) -> None:
    for source in filter(is_hub_owner, sources):
        if os.path.isdir(here / source):
            raise ConfigError(
                f"adapter_sources: {source} means a hub owner, but {here / source} is a folder; write ./{source} for it"
            )


def check_degree(size: int, most: int, scarce: str) -> None:
    if size > most:
        raise ConfigError(
            f"tensor_parallel is {size}, but the model has {most} {scarce}, and each rank needs one; "
            f"allowed for it: {'1' if most == 1 else f'1 to {most}'}"
        )


def is_written_as_path(model: str) -> bool:
    """Whether `model` can only mean a folder, whether or not there is one."""
    return model.startswith((".", "/", "~")) or model.endswith("/") or model.count("/") > 1
