"""What each flag and variable of TGI's and LoRAX's launchers means here."""

import ipaddress
from collections.abc import Callable

from smidgen.compat.effect import Effect, api_keys, boolean, checked, no_effect, step_tokens
from smidgen.contracts.config import ModelConfig
from smidgen.errors import ConfigError

_DEFAULT_SLOTS = ModelConfig.model_fields["adapter_slots"].default


Rule = Callable[[str], Effect]  # raises ConfigError for a value that is wrong, or that we cannot honour


def sets(key: str, note: str = "") -> Rule:
    return lambda value: Effect({key: value}, note=note)


def fixes(key: str, value: str, note: str = "") -> Rule:
    return lambda _: Effect({key: value}, note=note)


def unneeded(why: str) -> Rule:
    return lambda _: no_effect(why)


def refused(why: str) -> Rule:
    def refuse(value: str) -> Effect:
        raise ConfigError(f"not supported: {why}")

    return refuse


def by_value(rules: dict[str, Rule]) -> Rule:
    def pick(value: str) -> Effect:
        if (choice := value.lower().replace("_", "-")) not in rules:
            raise ConfigError(f"must be one of {', '.join(rules)}")
        return rules[choice](choice)

    return pick


def _whole(value: str) -> int:
    if not value.isdecimal():
        raise ConfigError("must be a whole number")
    return int(value)


def _number_for(key: str) -> Rule:
    return lambda value: Effect({key: _whole(value)})


def _model(value: str) -> Effect:
    """LoRAX allows owner/name@revision."""
    model, _, revision = value.partition("@")
    is_hub_id = model.count("/") == 1 and not model.startswith((".", "/", "~"))
    return Effect({"model": model, "revision": revision} if revision and is_hub_id else {"model": value})


def _host_variable(value: str) -> Effect:
    """Every container has its own name in HOSTNAME, so only an address can be meant for us."""
    try:
        ipaddress.ip_address(value)
    except ValueError:
        return Effect()
    return Effect({"host": value})


def _memory_fraction(value: str) -> Effect:
    """Their default of 1 is not all of the memory either: they keep a margin of their own."""
    if checked("memory_fraction", value) == 1:
        return no_effect("at 1, the default memory_fraction applies, which leaves a margin")
    return Effect({"memory_fraction": value})


def _adapter_slots(value: str) -> Effect:
    """Theirs is only a bound. Each of our slots takes memory from the start."""
    if _whole(value) <= _DEFAULT_SLOTS:
        return Effect({"adapter_slots": value})
    return no_effect(f"{_DEFAULT_SLOTS} adapters run at once, unless --adapter-slots sets aside more")


def _adapters(value: str) -> Effect:
    """Each is ID or NAME=SOURCE, with or without @REVISION. Requests call it by the ID or the NAME."""
    entries = filter(None, map(str.strip, value.split(",")))
    return Effect(adapters=tuple(each if "=" in each else f"{each.partition('@')[0]}={each}" for each in entries))


def _default_adapter(value: str) -> Effect:
    name = value.partition("@")[0]
    return Effect({"default_adapter": name}, (f"{name}={value}",))


def _source(value: str) -> Effect:
    if value.lower() in ("s3", "pbase"):
        raise ConfigError("not supported: models and adapters come from the hub or a folder, so copy them to one")
    return no_effect("a name is a folder if there is one, and otherwise a hub id")


_OWN_ROUNDING = "is int8 in groups of 128, with unrounded activations, so answers may differ slightly"
_NO_SUCH_FORMAT = refused("that format cannot be read; use a GPTQ, AWQ or compressed-tensors checkpoint")
_QUANTIZE = {
    **dict.fromkeys(("awq", "gptq", "compressed-tensors", "fp8"), sets("quantization")),
    "bitsandbytes": fixes("quantization", "int8", f"on an unquantized checkpoint {_OWN_ROUNDING}"),
    "eetq": fixes("quantization", "int8", _OWN_ROUNDING),
    "bitsandbytes-nf4": fixes("quantization", "nf4"),
    "bitsandbytes-fp4": refused("use bitsandbytes-nf4, or leave it out for a checkpoint that is stored in fp4"),
    "fp8-kv": lambda _: Effect({"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    **dict.fromkeys(("exl2", "marlin", "hqq-4bit", "hqq-3bit", "hqq-2bit"), _NO_SUCH_FORMAT),
}

# A row has names of one meaning. A flag is also a variable in upper case, unless _NOT_VARIABLES has it.
# --revision, --dtype, --kv-cache-dtype, --speculate, --max-batch-size and --max-concurrent-requests are our own flags
# too, so only their variables are here.
_ROWS: dict[str, Rule] = {
    # The model
    "--model-id HF_MODEL_ID": _model,
    "REVISION HF_MODEL_REVISION": sets("revision"),
    "--quantize HF_MODEL_QUANTIZE": by_value(_QUANTIZE),
    "DTYPE": sets("dtype"),
    "--source --adapter-source --default-adapter-source --preloaded-adapter-source": _source,
    "--trust-remote-code HF_MODEL_TRUST_REMOTE_CODE": unneeded("a repository's code is never run"),
    "--rope-scaling --rope-factor": refused("set rope_scaling in the model's config.json"),
    "KV_CACHE_DTYPE": sets("kv_cache_dtype"),
    "--tokenizer-config-path": refused("put that file in the model's folder, as tokenizer_config.json"),
    "--weights-cache-override": refused("give the folder of the weights as --model-id"),
    "--embedding-dim --embedding-model": refused("use --task embed, and call /v1/embeddings"),
    "--download-only": refused("use `hf download`"),
    # The hub
    "--huggingface-hub-cache": sets("HF_HUB_CACHE"),
    "HUGGING_FACE_HUB_TOKEN HF_API_TOKEN": sets("HF_TOKEN"),
    # Devices
    "--num-shard SM_NUM_GPUS": sets("tensor_parallel"),
    "--sharded": lambda value: Effect({"sharded": boolean(value)}),
    "--cuda-memory-fraction": _memory_fraction,
    "--memory-wiggle-room TGI_WIGGLE_ROOM": unneeded("--memory-fraction sets the margin"),
    "--master-addr --master-port --shard-uds-path": unneeded("the ranks find each other by themselves"),
    # Limits
    "--max-input-tokens --max-input-length": sets("max_prompt_tokens"),
    "--max-total-tokens": sets("max_context"),
    "--max-batch-prefill-tokens": lambda value: step_tokens(_whole(value)),
    "--max-batch-total-tokens": sets("kv_cache_tokens"),
    "MAX_BATCH_SIZE": sets("max_batch_size"),
    "MAX_CONCURRENT_REQUESTS": sets("max_concurrent_requests"),
    "--max-best-of --max-stop-sequences --max-top-n-tokens --max-client-batch-size --payload-limit": unneeded(
        "the limits on one request are fixed"
    ),
    # Adapters
    "--lora-adapters --preloaded-adapter-ids": _adapters,
    "--adapter-id": _default_adapter,
    "--max-active-adapters": _adapter_slots,
    "--merge-adapter-weights": unneeded("--adapter-id applies to every request that names no other adapter"),
    "--adapter-memory-fraction --adapter-cycle-time-s": unneeded("--adapter-slots sets the room for adapters"),
    "--predibase-api-token": unneeded("adapters come from the hub or a folder"),
    # Speed
    "--prefix-caching": lambda value: Effect({"prefix_cache": boolean(value)}),
    "--waiting-served-ratio --max-waiting-tokens --eager-prefill --chunked-prefill PREFILL_CHUNKING": unneeded(
        "prompts join the running batch at once, in chunks"
    ),
    "SPECULATE --speculative-tokens": sets("speculate"),
    "--speculation-max-batch-size": unneeded("speculation backs off by itself when it does not pay"),
    "--cuda-graphs --enable-cuda-graphs --compile --eager --compile-batch-size --compile-max-batch-size "
    "--compile-max-rank": unneeded("CUDA graphs are chosen at start"),
    "--backend --disable-custom-kernels --disable-sgmv ATTENTION USE_FLASH_ATTENTION FLASH_INFER DISABLE_EXLLAMA "
    "EXLLAMA_VERSION": unneeded("kernels are chosen and tested at start, and --disable-kernels turns one off"),
    "--validation-workers": unneeded("long prompts are tokenized on threads"),
    # The server
    "--hostname": sets("host"),
    "HOSTNAME": _host_variable,
    "--port -p SAGEMAKER_BIND_TO_PORT": _number_for("http_port"),
    "--api-key": api_keys,
    "--graceful-termination-timeout -g": _number_for("drain_seconds"),
    "--json-output": fixes("log_format", "json"),
    "--prometheus-port": unneeded("/metrics is on the HTTP port"),
    "--otlp-endpoint --otlp-service-name": unneeded("traces go where --otlp-traces-endpoint says"),
    "--usage-stats --disable-usage-stats --disable-crash-reports": unneeded("no statistics are sent"),
    "--cors-allow-origin --cors-allow-header --cors-allow-headers --cors-expose-header --cors-allow-method "
    "--cors-allow-methods --cors-allow-credentials": unneeded("no CORS headers are sent, so browsers need a gateway"),
    "--enable-prefill-logprobs --disable-grammar-support --messages-api-enabled": unneeded("that feature is always on"),
    "--watermark-gamma --watermark-delta": unneeded("a request that asks for a watermark is refused"),
    "--ngrok": refused("run the tunnel beside the server"),
    "--ngrok-authtoken --ngrok-edge --ngrok-domain --ngrok-username --ngrok-password": unneeded("there is no tunnel"),
    "--env -e": unneeded("`smidgen check` describes the machine"),
}
_NOT_VARIABLES = ("--hostname", "--env", "-e", "-g", "-p")

# These take no value as flags, and true or false as variables.
SWITCHES = {
    "--trust-remote-code", "HF_MODEL_TRUST_REMOTE_CODE", "--download-only", "--embedding-model",
    "--merge-adapter-weights", "--enable-cuda-graphs", "--compile", "--eager", "--disable-custom-kernels",
    "--disable-sgmv", "--json-output", "--disable-usage-stats", "--disable-crash-reports", "--enable-prefill-logprobs",
    "--disable-grammar-support", "--messages-api-enabled", "--ngrok", "--env", "-e",
}  # fmt: skip


def variable_of(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_").upper()


_RULES = {name: rule for names, rule in _ROWS.items() for name in names.split()}
FLAGS = {name: rule for name, rule in _RULES.items() if name.startswith("-")}
VARIABLES = {variable_of(name): rule for name, rule in _RULES.items() if name not in _NOT_VARIABLES}
