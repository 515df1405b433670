"""From a config to a runner that is ready: device, kernels, weights, cache and graphs."""

from collections.abc import Callable
from dataclasses import replace

import torch

from smidgen.checkpoint import Checkpoint
from smidgen.errors import CheckpointError, ConfigError
from smidgen.group import Group
from smidgen.messages import Load, Progress, Ready, Trial
from smidgen.model.adapter_slots import AdapterSlots
from smidgen.model.config_json import read_spec
from smidgen.model.decoder import Decoder
from smidgen.model.loading import layer_shape, load_decoder
from smidgen.model.sharding import Shard
from smidgen.model.spec import ModelSpec
from smidgen.model_files import fingerprints
from smidgen.ops import Ops, Target
from smidgen.ops.compile_ahead import compile_ahead
from smidgen.ops.selector import Rules
from smidgen.ops.verdicts import Verdicts, verdicts_path
from smidgen.plan.in_worker import check_plan
from smidgen.plan.limits import choose_dtype, gpu_bytes_of, prompt_graph_tokens_for, step_limits_for, wanted_context
from smidgen.runner.adapters import Adapters
from smidgen.runner.decode_graphs import decode_graph_sizes
from smidgen.runner.device import choose_device
from smidgen.runner.drafter import draft_context
from smidgen.runner.memory import size_cache
from smidgen.runner.prompt_graphs import prompt_graph_sizes
from smidgen.runner.runner import Runner
from smidgen.runner.timing import most_verified, time_steps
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


def _load_decoder(
    load: Load, spec: ModelSpec, checkpoint: Checkpoint, target: Target, group: Group, max_context: int, report: Report
) -> tuple[Decoder, float]:
    """With the seconds that its kernels took to compile ahead."""
    report(Progress("testing kernels", 0, 1))
    shape = layer_shape(spec, Shard.plan(spec, group.size, group.rank), max_context, PAGE_SIZE)
    rules = _kernel_rules(load, target, (fingerprints(load.folder), shape, group.rank, group.size), report)

    def load_model(rules: Rules, layers_loaded: Callable[[int], None]) -> Decoder:
        ops = Ops(target, shape, spec.vocab_size, rules)
        return load_decoder(spec, checkpoint, ops, group, max_context, layers_loaded)

    seconds = compile_ahead(load, target, rules, report, load_model)
    return load_model(rules, lambda done: report(Progress("loading layers", done, len(spec.layers)))), seconds


def _load_draft(load: Load, served: Decoder, max_context: int, report: Report) -> tuple[Decoder, float]:
    """Whole, as it is stored, and with no adapters."""
    assert load.draft_folder

    def report_as_draft(news: Progress | Trial) -> None:
        report(replace(news, phase=f"{news.phase} of the draft model") if isinstance(news, Progress) else news)

    config, device = load.config.replace(quantization="auto"), served.ops.target.device
    load, group = replace(load, config=config, folder=load.draft_folder, place=None), Group(device)
    try:
        spec = read_spec(load.folder)
        target = Target(device, choose_dtype(config, spec, group), served.ops.target.max_tokens, config.fp8_arithmetic)
        checkpoint, context = Checkpoint(load.folder, "auto", device), draft_context(spec, served.spec, max_context)
        return _load_decoder(load, spec, checkpoint, target, group, context, report_as_draft)
    except (CheckpointError, ConfigError) as error:
        raise type(error)(f"draft_model: {error}") from None


def start_runner(load: Load, report: Report, group: Group | None = None) -> tuple[Runner, Ready]:
    report(Progress("opening the checkpoint", 0, 1))
    config, spec = load.config, read_spec(load.folder)
    max_context = wanted_context(config, spec)
    group = group or Group(choose_device(config))
    device = group.device
    Shard.plan(spec, group.size, group.rank)  # a wrong degree is said first
    gpu_bytes = gpu_bytes_of(device)
    max_batch_size, max_step_tokens = map(group.smallest, step_limits_for(config, gpu_bytes))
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
    decoder, compile_seconds = _load_decoder(load, spec, checkpoint, target, group, max_context, report)
    quantization, draft = checkpoint.quantization, None
    del checkpoint  # its mapped files would count as memory in use
    if load.draft_folder and group.rank == 0:
        draft, seconds = _load_draft(load, decoder, max_context, report)
        compile_seconds += seconds

    report(Progress("sizing the cache", 0, 1))
    adapters = None
    if config.uses_adapters:
        slots = AdapterSlots(decoder.ops, decoder.adapter_sites, config.adapter_slots, config.max_adapter_rank)
        adapters = Adapters(decoder, slots, load.folder, config.quantization)
    verified = most_verified(config, max_batch_size, max_step_tokens, device)
    runner = Runner(decoder, max_batch_size, max_context, adapters, verified, draft)
    largest_step = min(max_step_tokens, max_batch_size * max_context)
    prompt_graph_tokens = group.smallest(prompt_graph_tokens_for(spec, gpu_bytes, group.size, largest_step))
    prompt_sizes = prompt_graph_sizes(prompt_graph_tokens) if runner.model.uses_graphs else []
    pages, max_context = size_cache(runner, config, max_context, prompt_sizes, load.device_share)
    if device.type == "cuda":
        report(Progress("recording CUDA graphs", 0, 1))
    decode_sizes = [*decode_graph_sizes(runner.most_sampled), 1 + config.speculate]
    runner.allocate_cache(pages, decode_sizes, prompt_sizes)
    if config.speculate:
        runner.costs = time_steps(runner, config.speculate, max_context, report)
    decoders = [decoder, draft] if draft else [decoder]
    return runner, Ready(
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        dtype=str(target.dtype).removeprefix("torch."),
        quantization=quantization,
        vocab_size=spec.vocab_size,
        max_context=max_context,
        max_batch_size=max_batch_size,
        kv_cache_tokens=pages * PAGE_SIZE,
        kv_bytes_per_token=runner.kv_bytes_per_token,
        weight_bytes=sum(each.nbytes for each in decoders),
        step_weight_bytes=decoder.step_bytes,
        kernels=decoder.ops.kernels,
        fallbacks=[cause for each in decoders for cause in each.ops.fallbacks],
        compile_seconds=compile_seconds + sum(each.ops.compile_seconds for each in decoders),
        self_test_seconds=sum(each.ops.self_test_seconds for each in decoders),
    )
