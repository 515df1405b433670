"""Sizes the KV cache from what is left after the largest step has really run."""

import logging
import sys

import torch

from smidgen import host
from smidgen.config import ModelConfig
from smidgen.plan.limits import UNMEASURED_GPU_BYTES, cache_pages
from smidgen.plan.report import DEFAULT_FRACTION
from smidgen.runner.prompt_graphs import driver_bytes
from smidgen.runner.runner import SCORED_AT_ONCE, Runner
from smidgen.runner.timing import trial_step
from smidgen.sampling import MAX_LOGPROBS, SamplingParams
from smidgen.step import NO_ADAPTER, PAGE_SIZE, Admission, Step

log = logging.getLogger(__name__)

GIB = 2**30


def largest_step(requests: int, tokens: int, max_context: int, adapter_slot: int) -> Step:
    """As many tokens as a step can have, with every costly setting. All of it writes to the scratch page."""
    requests = min(requests, tokens)
    counts = [1] * requests
    for index in reversed(range(requests)):
        counts[index] += min(max_context - 1, tokens - sum(counts))
    sampling, scored = SamplingParams(presence_penalty=1, logprobs=MAX_LOGPROBS), min(SCORED_AT_ONCE, sum(counts))
    return Step(
        rows=list(range(requests)),
        starts=[0] * requests,
        counts=counts,
        tokens=[0] * sum(counts),
        sampled=list(range(requests)),
        scored=list(range(scored)),
        successors=[0] * scored,
        admitted=[
            Admission(row, sampling, 0, frozenset(), [0], 1, adapter_slot=adapter_slot) for row in range(requests)
        ],
    )


def _spare_gpu_bytes(runner: Runner, fraction: float, max_context: int, prompt_sizes: list[int]) -> int:
    torch.cuda.empty_cache()
    runner.allocate_cache(0, [runner.most_sampled], prompt_sizes[-1:])
    slot = 0 if runner.adapters else NO_ADAPTER  # empty, but its step is the larger one
    step = largest_step(runner.max_batch_size, runner.decoder.ops.target.max_tokens, max_context, slot)
    runner.forward(step)
    runner.sample(step)()
    if runner.most_verified:
        count, step = min(len(step.tokens), runner.draft_context), trial_step(runner, runner.most_verified, 2)
        step.catch_up = Step([0], [0], [count], [0] * count)
        runner.forward(step)
        runner.sample(step)()
    # The allocator still holds what the step needed at its peak.
    free, total = torch.cuda.mem_get_info()
    free -= driver_bytes(prompt_sizes[:-1], runner.decoder.spec, bool(runner.adapters), runner.draft_spec)
    spare = min(int(total * fraction) - torch.cuda.memory_reserved(), free) - UNMEASURED_GPU_BYTES
    runner.allocate_cache(0, [], [])
    torch.cuda.empty_cache()
    return spare


def _spare_host_bytes(fraction: float, ranks: int) -> int:
    """A CPU step is small beside the share that is left to others, and the cache takes memory only as it fills."""
    total, free = host.memory()
    return min(int(total * fraction) - host.process_bytes(), int(free * 0.9 / ranks))


def size_cache(
    runner: Runner, config: ModelConfig, max_context: int, prompt_sizes: list[int], device_share: float
) -> tuple[int, int]:
    """The number of pages, and the longest context that they allow."""
    on_gpu = runner.device.type == "cuda"
    fraction = config.memory_fraction or DEFAULT_FRACTION[runner.device.type] * device_share
    group = runner.group
    share = fraction / group.ranks_on_device
    if on_gpu:
        spare = _spare_gpu_bytes(runner, share, max_context, prompt_sizes)
    else:
        spare = _spare_host_bytes(share, group.ranks_on_device)
    own = max(spare, 0) // (runner.kv_bytes_per_token * PAGE_SIZE)
    fitting = group.smallest(own)
    spare = group.smallest(spare if own == fitting else sys.maxsize)  # of the rank that sets the limit
    room = (
        f"memory_fraction {fraction:.2g} of the {'GPU' if on_gpu else 'host'} leaves {spare / GIB:.2f} GiB for the "
        f"KV cache{' of one rank' * (group.size > 1)}, which holds {fitting * PAGE_SIZE} tokens"
    )
    advice = "" if fitting else ". Raise memory_fraction, or lower max_batch_size and max_step_tokens"
    pages = cache_pages(config, fitting, runner.max_batch_size, max_context, room + advice)
    if pages * PAGE_SIZE < max_context:
        cause = f"kv_cache_tokens is {config.kv_cache_tokens}" if config.kv_cache_tokens else room
        log.warning("The context is cut from %d to %d tokens: %s.", max_context, pages * PAGE_SIZE, cause)
    return pages, min(max_context, pages * PAGE_SIZE)
