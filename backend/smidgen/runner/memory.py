"""Sizes the KV cache from what is left after the largest step has really run."""

import logging
import sys
from itertools import accumulate

import torch

from smidgen.contracts.config import ModelConfig
from smidgen.contracts.sampling import MAX_LOGPROBS, SamplingParams
from smidgen.contracts.step import NO_ADAPTER, Admission, Step
from smidgen.errors import EngineError
from smidgen.runner.device import replicas_on
from smidgen.runner.graphs.piecewise import driver_bytes
from smidgen.runner.limits import (
    DEFAULT_FRACTION,
    UNMEASURED_GPU_BYTES,
    CacheCosts,
    CacheSize,
    StepLimits,
    cache_size,
    state_slots_for,
)
from smidgen.runner.runner import SCORED_AT_ONCE, Runner
from smidgen.runner.timing import dummy_step
from smidgen.system import host

log = logging.getLogger(__name__)

GIB = 2**30


def largest_step(limits: StepLimits, max_context: int, adapter_slot: int) -> Step:
    """As many tokens as a step can have, with every costly setting. All of it writes to the scratch page."""
    rows = list(range(min(limits.requests, limits.tokens)))
    counts = [1] * len(rows)
    for row in reversed(rows):
        counts[row] += min(max_context - 1, limits.tokens - sum(counts))
    sampling = SamplingParams(presence_penalty=1, logprobs=MAX_LOGPROBS)
    scored = min(SCORED_AT_ONCE, sum(counts))
    return Step(
        rows=rows,
        starts=[0] * len(rows),
        counts=counts,
        tokens=[0] * sum(counts),
        sampled=[end - 1 for end in accumulate(counts)],
        scored=list(range(scored)),
        successors=[0] * scored,
        admitted=[
            Admission(row=row, sampling=sampling, tokens=[0], prompt_length=1, adapter_slot=adapter_slot)
            for row in rows
        ],
    )


def _run(runner: Runner, step: Step) -> None:
    runner.forward(step)
    runner.sample(step).wait()


def _spare_gpu_bytes(runner: Runner, fraction: float, limits: StepLimits, piecewise_sizes: list[int]) -> int:
    torch.cuda.empty_cache()
    runner.allocate_cache(0, 0, [runner.most_sampled], piecewise_sizes[-1:])
    slot = 0 if runner.adapters else NO_ADAPTER  # empty, but its step is the larger one
    largest = largest_step(limits, runner.decoder.max_context, slot)
    _run(runner, largest)
    if runner.most_verified:
        count = min(len(largest.tokens), runner.draft_context)
        verifying = dummy_step(runner, runner.most_verified, 2)
        verifying.catch_up = Step(rows=[0], starts=[0], counts=[count], tokens=[0] * count)
        _run(runner, verifying)
    # The allocator still holds what the step needed at its peak.
    free, total = torch.cuda.mem_get_info()
    draft = runner.draft_model
    free -= driver_bytes(piecewise_sizes[:-1], runner.decoder.spec, draft, has_adapters=bool(runner.adapters))
    spare = min(int(total * fraction) - torch.cuda.memory_reserved(), free) - UNMEASURED_GPU_BYTES
    spare -= _reserved_for_images(runner)
    runner.allocate_cache(0, 0, [], [])
    torch.cuda.empty_cache()
    return spare


def _reserved_for_images(runner: Runner) -> int:
    """Just after the largest step."""
    if not (runner.images and runner.images.encoder):
        return 0
    with_step = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    of_step = with_step - torch.cuda.memory_reserved()
    return runner.images.spec.reserved_bytes(runner.decoder.max_context, runner.decoder.ops.target.dtype, of_step)


def _spare_host_bytes(fraction: float, ranks: int) -> int:
    """A CPU step is small beside the share that is left to others, and the cache takes memory only as it fills."""
    total, free = host.memory()
    return min(int(total * fraction) - host.process_bytes(), int(free * 0.9 / ranks))


def size_cache(
    runner: Runner,
    config: ModelConfig,
    *,
    limits: StepLimits,
    piecewise_sizes: list[int],
    device_share: float,
    least_context: int = 0,
) -> CacheSize:
    """Raises if memory would cut the context below `least_context`."""
    group = runner.group
    on_gpu = runner.device.type == "cuda"
    fraction = config.memory_fraction or DEFAULT_FRACTION[runner.device.type] * device_share
    sharers = group.ranks_on_device * replicas_on(runner.device, config)
    share = fraction / sharers
    spare = _spare_gpu_bytes(runner, share, limits, piecewise_sizes) if on_gpu else _spare_host_bytes(share, sharers)
    wanted = runner.decoder.max_context
    costs = CacheCosts(runner.block_bytes, runner.model.state_plan.slot_bytes)
    slots = group.smallest(
        state_slots_for(config, runner.layout, costs, spare=spare, limits=limits, max_context=wanted)
    )
    own = costs.fitting_blocks(spare, slots)
    spare -= costs.of_slots(slots)
    fitting = group.smallest(own)
    spare = group.smallest(spare if own == fitting else sys.maxsize)  # of the rank that sets the limit
    tokens = runner.layout.tokens_in(fitting)
    room = (
        f"memory_fraction {fraction:.2g} of the {'GPU' if on_gpu else 'host'} leaves {spare / GIB:.2f} GiB for the "
        f"KV cache{' of one rank' * (group.size > 1)}, which holds {tokens} tokens"
    )
    advice = "" if tokens else ". Raise memory_fraction, or lower max_batch_size and max_step_tokens"
    spec = runner.decoder.spec
    size = cache_size(
        config, spec, runner.layout, fitting=fitting, limits=limits, max_context=wanted, room=room + advice
    )
    if size.max_context < wanted:
        if config.kv_cache_tokens:
            cause = f"kv_cache_tokens is {config.kv_cache_tokens}"
        elif size.max_context < least_context:
            raise EngineError(f"out of memory: {room}")
        else:
            cause = room + ". text_only would free the vision tower's memory" * bool(runner.images)
            cause += ". speculate: 0 would free the draft head's memory" * bool(runner.draft_head)
        log.warning("The context is cut from %d to %d tokens: %s.", wanted, size.max_context, cause)
    return size._replace(state_slots=slots)
