"""From a config to a runner that is ready: device, kernels, weights, cache and graphs."""

from collections.abc import Callable

import torch

from smidgen.checkpoint import Checkpoint
from smidgen.config import ModelConfig
from smidgen.errors import ConfigError
from smidgen.group import Group
from smidgen.messages import Load, Progress, Ready
from smidgen.model.adapter_slots import AdapterSlots
from smidgen.model.config_json import read_spec
from smidgen.model.loading import layer_shape, load_decoder
from smidgen.model.sharding import Shard
from smidgen.model.spec import ModelSpec
from smidgen.ops import Ops, Target
from smidgen.runner.adapters import Adapters
from smidgen.runner.device import choose_device
from smidgen.runner.graphs import graph_sizes
from smidgen.runner.memory import GIB, size_cache
from smidgen.runner.runner import Runner
from smidgen.step import PAGE_SIZE


def _choose_dtype(config: ModelConfig, spec: ModelSpec, group: Group) -> torch.dtype:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if group.device.type == "cpu":
        return torch.float32
    has_bfloat16 = group.smallest(torch.cuda.get_device_capability(group.device)[0]) >= 8
    if spec.overflows_float16:
        return torch.bfloat16 if has_bfloat16 else torch.float32
    return torch.bfloat16 if has_bfloat16 and spec.dtype != "float16" else torch.float16


def _step_limits(config: ModelConfig, device: torch.device) -> tuple[int, int]:
    """The most requests and tokens in a step. Larger steps gain little speed, and hold up every stream."""
    if device.type == "cpu":
        requests, tokens = 32, 256
    elif torch.cuda.get_device_properties(device).total_memory > 60 * GIB:
        requests, tokens = 1024, 8192
    else:
        requests, tokens = 256, 2048
    if config.max_step_tokens and config.max_step_tokens < (config.max_batch_size or 0):
        raise ConfigError(
            f"max_batch_size ({config.max_batch_size}) must be at most max_step_tokens ({config.max_step_tokens}): "
            "each running request needs a token in every step"
        )
    tokens = config.max_step_tokens or max(tokens, config.max_batch_size or 0)
    return min(config.max_batch_size or requests, tokens), tokens


def start_runner(load: Load, report: Callable[[Progress], None], group: Group | None = None) -> tuple[Runner, Ready]:
    config, spec = load.config, read_spec(load.folder)
    max_context = config.max_context or spec.max_context
    if max_context > spec.max_context:
        raise ConfigError(f"max_context is {max_context}, but the model allows at most {spec.max_context}")
    group = group or Group(choose_device(config))
    device, shard = group.device, Shard.plan(spec, group.size, group.rank)
    max_batch_size, max_step_tokens = map(group.smallest, _step_limits(config, device))
    target = Target(
        device, _choose_dtype(config, spec, group), max_step_tokens, config.fp8_arithmetic, config.uses_adapters
    )
    checkpoint = Checkpoint(load.folder, config.quantization, device)

    report(Progress("testing kernels", 0, 1))
    ops = Ops(target, layer_shape(spec, shard, max_context, PAGE_SIZE), spec.vocab_size)
    report(Progress("testing kernels", 1, 1))

    layers = len(spec.layers)
    decoder = load_decoder(
        spec, checkpoint, ops, group, max_context, lambda done: report(Progress("loading layers", done, layers))
    )
    quantization = checkpoint.quantization
    del checkpoint  # its mapped files would count as memory in use

    report(Progress("sizing the cache", 0, 1))
    adapters = None
    if config.uses_adapters:
        slots = AdapterSlots(ops, decoder.adapter_sites, config.adapter_slots, config.max_adapter_rank)
        adapters = Adapters(decoder, slots, load.folder, config.quantization)
    runner = Runner(decoder, max_batch_size, max_context, adapters)
    pages, max_context = size_cache(runner, config, max_context, load.device_share)
    runner.allocate_cache(pages, graph_sizes(max_batch_size))
    report(Progress("sizing the cache", 1, 1))
    return runner, Ready(
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        dtype=str(target.dtype).removeprefix("torch."),
        quantization=quantization,
        vocab_size=spec.vocab_size,
        max_context=max_context,
        max_batch_size=max_batch_size,
        kv_cache_tokens=pages * PAGE_SIZE,
        kv_bytes_per_token=runner.kv_bytes_per_token,
        weight_bytes=decoder.nbytes,
        step_weight_bytes=decoder.step_bytes,
        kernels=ops.kernels,
        fallbacks=ops.fallbacks,
    )
