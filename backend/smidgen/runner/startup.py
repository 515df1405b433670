"""From a config to a runner that is ready: device, kernels, weights, cache and graphs."""

from collections.abc import Callable

import torch

from smidgen.checkpoint import Checkpoint
from smidgen.group import Group
from smidgen.messages import Load, Progress, Ready, Trial
from smidgen.model.adapter_slots import AdapterSlots
from smidgen.model.config_json import read_spec
from smidgen.model.loading import layer_shape, load_decoder
from smidgen.model.sharding import Shard
from smidgen.model_files import fingerprints
from smidgen.ops import Ops, Target
from smidgen.ops.selector import Rules
from smidgen.ops.verdicts import Verdicts, verdicts_path
from smidgen.plan.in_worker import check_plan
from smidgen.plan.limits import choose_dtype, step_limits, wanted_context
from smidgen.runner.adapters import Adapters
from smidgen.runner.device import choose_device
from smidgen.runner.graphs import graph_sizes
from smidgen.runner.memory import size_cache
from smidgen.runner.runner import Runner
from smidgen.step import PAGE_SIZE

Report = Callable[[Progress | Trial], None]


def _kernel_rules(load: Load, target: Target, use: object, report: Report) -> Rules:
    config = load.config
    # What counts as a hang depends on the time limit.
    path = verdicts_path(target.device, repr((target, use, config.quantization, config.stall_timeout)))
    verdicts = Verdicts(path, load.trust)
    if config.strict_kernels:
        verdicts.faults.clear()  # the model would otherwise fail for ever on a fault that may be gone
    if load.faulty_kernels:
        verdicts.faults |= load.faulty_kernels
        verdicts.save()
    return Rules(config.strict_kernels, config.disable_kernels, verdicts, report)


def start_runner(load: Load, report: Report, group: Group | None = None) -> tuple[Runner, Ready]:
    report(Progress("opening the checkpoint", 0, 1))
    config, spec = load.config, read_spec(load.folder)
    max_context = wanted_context(config, spec)
    group = group or Group(choose_device(config))
    device, shard = group.device, Shard.plan(spec, group.size, group.rank)
    max_batch_size, max_step_tokens = map(group.smallest, step_limits(config, device))
    target = Target(
        device,
        choose_dtype(config, spec, group),
        max_step_tokens,
        config.fp8_arithmetic,
        config.uses_adapters,
        fp8_cache=config.kv_cache_dtype == "fp8",
        fp8_activations=config.fp8_activations,
        int8_head=config.head_quantization == "int8",
    )
    checkpoint = Checkpoint(load.folder, config.quantization, device)
    check_plan(load, spec, checkpoint, device)

    report(Progress("testing kernels", 0, 1))
    shape = layer_shape(spec, shard, max_context, PAGE_SIZE)
    rules = _kernel_rules(load, target, (fingerprints(load.folder), shape, group.rank, group.size), report)
    ops = Ops(target, shape, spec.vocab_size, rules)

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
    if device.type == "cuda":
        report(Progress("recording CUDA graphs", 0, 1))
    runner.allocate_cache(pages, graph_sizes(max_batch_size))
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
        compile_seconds=ops.compile_seconds,
        self_test_seconds=ops.self_test_seconds,
    )
