"""From a config to a runner that is ready: device, kernels, weights, cache and graphs."""

import contextlib
import gc
import logging
from collections.abc import Callable

import torch

from smidgen.checkpoint import Checkpoint
from smidgen.contracts.messages import Load, Progress, Ready
from smidgen.errors import ConfigError, EngineError
from smidgen.model.config_json import read_spec
from smidgen.model.heads.choice import choose_head, most_drafts
from smidgen.model.heads.loading import without_head
from smidgen.model.lora import AdapterSlots
from smidgen.model.spec import ModelSpec
from smidgen.model.vision.families import TextOnly, read_vision
from smidgen.ranks.group import Group
from smidgen.runner.adapters import Adapters
from smidgen.runner.device import choose_device
from smidgen.runner.graphs.decode import decode_graph_sizes
from smidgen.runner.graphs.piecewise import piecewise_graph_sizes
from smidgen.runner.host_cache.copies import HostCache
from smidgen.runner.host_cache.memory import check_free_memory, take_memory
from smidgen.runner.host_cache.sizing import host_size, rank_bytes, staging_bytes
from smidgen.runner.images.loading import NO_ROOM, load_images, log_text_only, with_room_for_an_image
from smidgen.runner.images.steps import Images
from smidgen.runner.kv_cache import cache_layout
from smidgen.runner.limits import (
    USEFUL_CONTEXT,
    CacheCosts,
    CacheSize,
    StepLimits,
    choose_dtype,
    gpu_bytes_of,
    most_verified,
    piecewise_tokens_for,
    step_limits_for,
    wanted_context,
)
from smidgen.runner.loading import Loaded, Report, load_decoder, load_draft_model, target_for
from smidgen.runner.memory import size_cache
from smidgen.runner.runner import Runner
from smidgen.runner.timing import time_prefills, time_steps

log = logging.getLogger(__name__)

Vet = Callable[[Load, ModelSpec, Checkpoint, torch.device], None]  # may refuse a model before a weight is read


def start_runner(
    load: Load, report: Report, group: Group | None = None, vet: Vet | None = None
) -> tuple[Runner, Ready]:
    report(Progress("opening the checkpoint", 0, 1))
    config = load.config
    spec = read_spec(load.folder, config)
    context = wanted_context(config, spec)
    group = group or Group(choose_device(config))
    spec.check_ranks(group.size)
    limits = StepLimits(*map(group.smallest, step_limits_for(config, spec, gpu_bytes_of(group.device))))
    checkpoint = Checkpoint(load.folder, config.quantization, group.device)
    vision = read_vision(config, spec, checkpoint.tensors)
    limits = with_room_for_an_image(limits, vision)
    target = target_for(config, group.device, choose_dtype(config, spec, group), limits.tokens)
    if vet:
        vet(load, spec, checkpoint, group.device)
    images = load_images(
        vision, config, checkpoint, group=group, dtype=target.dtype, max_context=context, report=report
    )
    head = choose_head(config, spec, checkpoint, load.draft_folder)
    loaded = [
        load_decoder(load, spec, checkpoint, target=target, group=group, max_context=context, report=report, head=head)
    ]
    quantization = checkpoint.quantization
    del checkpoint, head  # their mapped files would count as memory in use
    if load.draft_folder and not loaded[0].decoder.draft_head and group.rank == 0:
        loaded.append(load_draft_model(load, loaded[0].decoder, report))

    report(Progress("sizing the cache", 0, 1))
    runner = _all_but_the_cache(load, loaded, limits, images, report)
    del images  # the runner may have to give them up
    # Nobody has asked for the model's own draft head or its vision tower, so they must not keep it from serving text.
    has_own_head = runner.draft_head and not load.draft_folder
    size = _allocate_useful_cache(runner, load, limits, report) if has_own_head else None
    if has_own_head and not size:
        images = runner.images or runner.text_only
        loaded[0] = loaded[0]._replace(decoder=without_head(loaded[0].decoder))
        del runner
        gc.collect()  # the head's graphs refer back to it
        runner = _all_but_the_cache(load, loaded, limits, images, report)
        del images
        log.warning("The MTP head is left out, so it cannot draft: it leaves too little memory for the KV cache.")
    if runner.images and not size:
        size = _allocate_useful_cache(runner, load, limits, report)
        if not size:
            runner.take_images(NO_ROOM)
    size = size or _allocate_cache(runner, load, limits, report)
    log_text_only(runner.text_only, group)
    if runner.host_cache:
        pages = [stack for model in runner.models for stack in model.cache_plan.stacks]
        runner.host_cache.attach(pages, runner.model.state_plan.stacks)
    if runner.most_drafts:
        runner.costs = time_steps(runner, runner.most_drafts, size.max_context, report)
    limits_delay = config.prefill_delay_ms or (runner.device.type == "cuda" and not config.max_step_tokens)
    if limits_delay and not spec.pooling:  # which has no streams to delay
        runner.prefill_costs = time_prefills(runner, size.max_context, report)
    return runner, _ready(runner, loaded, quantization, size)


def _all_but_the_cache(
    load: Load, loaded: list[Loaded], limits: StepLimits, images: Images | TextOnly, report: Report
) -> Runner:
    """The KV cache is sized beside all this."""
    runner = _runner_for(load, loaded, limits)
    runner.take_images(images)
    if load.config.host_cache_mib:
        runner.host_cache = _host_cache_for(runner, load, report)
    return runner


def _runner_for(load: Load, loaded: list[Loaded], limits: StepLimits) -> Runner:
    decoder, *drafts = (each.decoder for each in loaded)
    head = decoder.draft_head.spec if decoder.draft_head else None
    config = load.config.replace(speculate=most_drafts(load.config, head))
    adapters = None
    if config.uses_adapters:
        slots = AdapterSlots(decoder.ops, decoder.lora_layers, config.adapter_slots, config.max_adapter_rank)
        adapters = Adapters(decoder, slots, load.folder, config.quantization)
    layout = cache_layout(
        decoder.spec,
        decoder.max_context,
        ranks=decoder.shard.size,
        has_draft_model=bool(decoder.group.largest(len(drafts))),
        has_head=decoder.draft_head is not None,
    )
    return Runner(
        decoder,
        layout,
        max_batch_size=limits.requests,
        adapters=adapters,
        most_drafts=config.speculate or 0,
        most_verified=most_verified(config, limits, decoder.group.device),
        draft=drafts[0] if drafts else None,
    )


def _host_cache_for(runner: Runner, load: Load, report: Report) -> HostCache:
    check_free_memory(load)  # no rank takes any before all have come to the sum below
    own = CacheCosts(runner.block_bytes, runner.model.state_plan.slot_bytes)
    of_all = CacheCosts(*runner.group.all_reduce(torch.tensor(own, device=runner.device)).tolist())
    size = host_size(load.config, runner.layout, of_all, runner.decoder.max_context)
    staging = torch.empty(staging_bytes(size, own), dtype=torch.uint8, device=runner.device)
    return HostCache(size, take_memory(rank_bytes(size, own), runner.device, report), staging)


def _allocate_useful_cache(runner: Runner, load: Load, limits: StepLimits, report: Report) -> CacheSize | None:
    """None if there is too little room for one."""
    with contextlib.suppress(ConfigError, EngineError):
        return _allocate_cache(runner, load, limits, report, least_context=USEFUL_CONTEXT)
    return None


def _allocate_cache(
    runner: Runner, load: Load, limits: StepLimits, report: Report, least_context: int = 0
) -> CacheSize:
    """With the graphs."""
    largest_step = min(limits.tokens, limits.requests * runner.decoder.max_context)
    most = piecewise_tokens_for(runner.decoder.spec, gpu_bytes_of(runner.device), runner.group.size, largest_step)
    most = runner.group.smallest(most)
    piecewise_sizes = piecewise_graph_sizes(most) if runner.model.uses_graphs else []
    size = size_cache(
        runner,
        load.config,
        limits=limits,
        piecewise_sizes=piecewise_sizes,
        device_share=load.device_share,
        least_context=least_context,
    )
    if runner.device.type == "cuda":
        report(Progress("recording CUDA graphs", 0, 1))
    most_decoded = max(size.most_running(runner.max_batch_size), runner.most_verified)
    decode_sizes = [*decode_graph_sizes(most_decoded), 1 + runner.most_drafts]
    if runner.decoder.spec.pooling:
        decode_sizes = []
    runner.allocate_cache(size.blocks, size.state_slots, decode_sizes, piecewise_sizes)
    return size


def _ready(runner: Runner, loaded: list[Loaded], quantization: str, size: CacheSize) -> Ready:
    served = runner.decoder
    selectors = [each.decoder.ops.selector for each in loaded]
    compiled_ahead = sum(each.compile_ahead_seconds for each in loaded)
    kv_bytes = sum(model.cache_plan.bytes_per_token for model in runner.models)
    by_window = runner.models[0].cache_plan.bytes_by_window
    return Ready(
        device=torch.cuda.get_device_name(runner.device) if runner.device.type == "cuda" else "cpu",
        dtype=str(served.ops.target.dtype).removeprefix("torch."),
        quantization=quantization,
        vocab_size=served.spec.vocab_size,
        max_context=size.max_context,
        max_batch_size=size.most_running(runner.max_batch_size),
        kv_cache_tokens=runner.layout.tokens_in(runner.blocks),
        kv_cache_blocks=runner.blocks,
        kv_bytes_per_token=kv_bytes,
        window_shares={window: nbytes / kv_bytes for window, nbytes in by_window.items()},
        weight_bytes=sum(each.decoder.nbytes for each in loaded) + (runner.images.nbytes if runner.images else 0),
        step_weight_bytes=served.step_bytes,
        pooled_width=served.pooling_head.width if served.pooling_head else 0,
        kernels=served.ops.kernels,
        images=runner.images.spec.images if runner.images else None,
        why_no_images=runner.text_only.cause,
        fallbacks=[cause for selector in selectors for cause in selector.fallbacks],
        compile_seconds=compiled_ahead + sum(selector.compile_seconds for selector in selectors),
        self_test_seconds=sum(selector.test_seconds for selector in selectors),
    )
