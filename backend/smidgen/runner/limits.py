"""The limits that follow from the config, the device and its memory. The worker and the plan both take them here."""

from typing import NamedTuple

import torch

from smidgen.contracts.cache import CacheLayout, most_running
from smidgen.contracts.config import ModelConfig
from smidgen.errors import ConfigError, EngineError
from smidgen.model.spec import ModelSpec
from smidgen.ranks.group import Group

DEFAULT_FRACTION = {"cuda": 0.9, "cpu": 0.5}
UNMEASURED_GPU_BYTES = 2**29  # kept free for the smaller decode graphs, and kernels that libraries load on first use
_LARGE_GPU_BYTES = 60 * 2**30
USUAL_LENGTH = 2048  # of a request, for dividing memory between its state and its pages
USEFUL_CONTEXT = 2048  # a model whose memory cuts it below this hardly serves
_FEWEST_SNAPSHOTS = 16
_POOLING_CONTEXT = 16384  # by default; the KV cache of a model that pools is as large as its longest text
_POOLING_STEPS = 3  # whose texts hold pages at once: the one that runs, the one that is planned, and the rest of a text
_POOLING_STATES = 32


class StepLimits(NamedTuple):
    requests: int
    tokens: int


class CacheCosts(NamedTuple):
    """In bytes, on one rank."""

    block: int
    slot: int  # of a recurrent state; 0 if the model has none

    def of_slots(self, slots: int) -> int:
        """With the scratch slot."""
        return (slots + 1) * self.slot

    def fitting_blocks(self, spare: int, slots: int) -> int:
        return max(spare - self.of_slots(slots), 0) // self.block


class CacheSize(NamedTuple):
    blocks: int
    max_context: int  # less than was wanted, if the cache cannot hold so long a request
    state_slots: int = 0

    def most_running(self, max_batch_size: int) -> int:
        return min(max_batch_size, most_running(self.state_slots)) if self.state_slots else max_batch_size


def dtype_for(config: ModelConfig, spec: ModelSpec, capability: int | None) -> torch.dtype:
    """`capability` is the oldest GPU's, as in 86, or None on a CPU."""
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if capability is None:
        return torch.float32
    has_bfloat16 = capability >= 80
    if spec.overflows_float16:
        return torch.bfloat16 if has_bfloat16 else torch.float32
    return torch.bfloat16 if has_bfloat16 and spec.dtype != "float16" else torch.float16


def step_limits_for(config: ModelConfig, spec: ModelSpec, gpu_bytes: int | None) -> StepLimits:
    """Larger steps gain little speed, and hold up every stream."""
    if gpu_bytes is None:
        default = StepLimits(32, 256)
    elif gpu_bytes > _LARGE_GPU_BYTES:
        requests = 512 if spec.has_state else 1024  # few more states would fit, and sampling takes room
        default = StepLimits(requests, 8192)
    else:
        default = StepLimits(256, 2048)
    if spec.pooling and spec.has_state:
        default = default._replace(requests=_POOLING_STATES)
    if config.max_step_tokens and config.max_step_tokens < (config.max_batch_size or 0):
        raise ConfigError(
            f"max_batch_size ({config.max_batch_size}) must be at most max_step_tokens ({config.max_step_tokens}): "
            "each running request needs a token in every step"
        )
    tokens = config.max_step_tokens or max(default.tokens, config.max_batch_size or 0)
    return StepLimits(min(config.max_batch_size or default.requests, tokens), tokens)


def most_verified(config: ModelConfig, limits: StepLimits, device: torch.device) -> int:
    """The most decode tokens in a step with drafts. Beyond that a step is bound by arithmetic, so drafts cannot pay."""
    ceiling = 256 if device.type == "cuda" else 32
    return min(ceiling, limits.requests * (1 + config.speculate), limits.tokens) if config.speculate else 0


def piecewise_tokens_for(spec: ModelSpec, gpu_bytes: int | None, ranks: int, largest_step: int) -> int:
    """Beyond about so many tokens, the GPU takes longer to run a layer than the host to launch it."""
    if gpu_bytes is None:
        return 0
    most = 1024 if gpu_bytes > _LARGE_GPU_BYTES else 256  # for an 8B model, whose hidden size is 4096
    with_as_much_work = most * 4096**2 * ranks // spec.hidden_size**2
    if spec.has_experts:  # a layer has twice the launches, and a narrow one little work
        most *= min(max(4096**2 // spec.hidden_size**2, 1), 4)
    return min(most, max(64, with_as_much_work // 64 * 64), largest_step)


def wanted_context(config: ModelConfig, spec: ModelSpec) -> int:
    """Before memory has had its say."""
    usual = spec.max_context
    if spec.pooling:
        usual = min(usual, spec.pooling.form.max_tokens or usual, _POOLING_CONTEXT)
    max_context = config.max_context or usual
    if max_context > spec.max_context:
        raise ConfigError(f"max_context is {max_context}, but the model allows at most {spec.max_context}")
    return max_context


def state_slots_for(
    config: ModelConfig, layout: CacheLayout, costs: CacheCosts, *, spare: int, limits: StepLimits, max_context: int
) -> int:
    """How many recurrent states get a place in the `spare` bytes. The rest is for pages."""
    if not costs.slot:
        return 0
    if config.kv_cache_tokens:
        for_pages = layout.blocks_for_tokens(config.kv_cache_tokens) * costs.block
    else:
        usual = layout.blocks_for_tokens(min(USUAL_LENGTH, max_context)) * costs.block
        longest = layout.blocks_for_request(max_context, limits.tokens) * costs.block
        if not config.max_context:
            longest = min(longest, spare * 3 // 4)
        for_pages = max(spare * usual // (usual + costs.slot), longest)
    return max(1, min(useful_slots(limits), (spare - for_pages) // costs.slot - 1))


def useful_slots(limits: StepLimits) -> int:
    return limits.requests + max(limits.requests, _FEWEST_SNAPSHOTS)


def useful_blocks(spec: ModelSpec, layout: CacheLayout, limits: StepLimits, max_context: int) -> int:
    """The most that the KV cache takes by default. A model that pools keeps a text only while it computes it."""
    for_all_rows = limits.requests * layout.blocks_for_tokens(max_context)
    if not spec.pooling:
        return for_all_rows
    longest = layout.blocks_for_request(max_context, limits.tokens)
    return max(longest, min(layout.blocks_for_tokens(_POOLING_STEPS * limits.tokens), for_all_rows))


def cache_size(
    config: ModelConfig,
    spec: ModelSpec,
    layout: CacheLayout,
    *,
    fitting: int,
    limits: StepLimits,
    max_context: int,
    room: str,
) -> CacheSize:
    """How many of the `fitting` blocks the KV cache takes. `room` says where that number came from."""
    if config.kv_cache_tokens:
        blocks = layout.blocks_for_tokens(config.kv_cache_tokens)
        if blocks > fitting:
            raise ConfigError(f"kv_cache_tokens is {config.kv_cache_tokens}, but {room}")
        room = f"kv_cache_tokens is {config.kv_cache_tokens}"
    elif not layout.tokens_in(fitting):
        raise EngineError(f"out of memory: {room}")
    else:
        blocks = min(fitting, useful_blocks(spec, layout, limits, max_context))
    longest = layout.longest_request(blocks, limits.tokens, at_most=max_context)
    if config.max_context and longest < max_context:
        raise ConfigError(f"max_context is {max_context}, but {room}")
    return CacheSize(blocks, longest)


def choose_dtype(config: ModelConfig, spec: ModelSpec, group: Group) -> torch.dtype:
    if group.device.type == "cpu":
        return dtype_for(config, spec, None)
    return dtype_for(config, spec, group.smallest(10 * torch.cuda.get_device_capability(group.device)[0]))


def gpu_bytes_of(device: torch.device) -> int | None:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
