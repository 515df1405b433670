"""The memory that a model needs on a machine, rank by rank, and the KV cache that a fraction of it then leaves."""

from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from smidgen.config import ModelConfig
from smidgen.errors import SmidgenError
from smidgen.model.sharding import Shard
from smidgen.model.spec import ModelSpec
from smidgen.ops.foresight import AbsentTarget, Foresight
from smidgen.plan.allocator import MIB
from smidgen.plan.limits import (
    UNMEASURED_GPU_BYTES,
    cache_pages,
    dtype_for,
    prompt_graph_tokens_for,
    step_limits_for,
    wanted_context,
)
from smidgen.plan.machine import Machine
from smidgen.plan.outline import ModelOutline
from smidgen.plan.rank_weights import RankWeights
from smidgen.plan.report import RankPlan, gib
from smidgen.plan.shares import Need
from smidgen.plan.workspace import step_bytes
from smidgen.runner.decode_graphs import decode_graph_sizes
from smidgen.runner.drafter import draft_context
from smidgen.runner.prompt_graphs import driver_bytes, prompt_graph_sizes
from smidgen.runner.timing import most_verified
from smidgen.step import PAGE_SIZE

# What cannot be derived from a model. tests/plan/test_on_the_gpu.py prints what it measures for the first four.
CONTEXT_BYTES_PER_PROCESSOR = 4 * MIB  # mostly the stacks of the threads that could run at once
LIBRARY_BYTES = 200 * MIB  # cuBLAS's and our kernels, and the decode graphs
SLACK_BYTES = 128 * MIB  # cuBLAS's workspace, our kernels' own, and the pool of small tensors
SLACK_OF_WEIGHTS = 0.015  # the holes that loading leaves between them
NCCL_BYTES = 500 * MIB
CPU_PROCESS_BYTES = 450 * MIB  # Python, torch and numba

_SURE_SHARE = 0.98  # of the weights' bytes. Headers hide a few things, such as which modules can be fused
_USEFUL_CONTEXT = 2048
_SHARING_MARGIN = 1.05


def slack_bytes(weights: int) -> int:
    return SLACK_BYTES + int(SLACK_OF_WEIGHTS * weights)


def _rotation_bytes(spec: ModelSpec, context: int) -> int:
    short = spec.short_context if spec.short_context and spec.short_context < context else 0
    return 4 * sum((context + short) * rope.rotated(spec.head_size) for rope in spec.ropes)


@dataclass(frozen=True)
class _Rank:
    plan: RankPlan  # with no cache yet
    counted: int  # of its bytes, against memory_fraction
    least: int  # of those, what is beyond doubt


class Sizing:
    def __init__(self, model: ModelOutline, config: ModelConfig, machine: Machine, draft: ModelOutline | None) -> None:
        spec, card = model.spec, machine.card
        self.model, self.config, self.machine, self.memory = model, config, machine, machine.memory
        self.context = wanted_context(config, spec)
        self.requests, self.step_tokens = step_limits_for(config, card.memory if card else None)
        self.dtype = dtype_for(config, spec, card.capability if card else None)
        target = AbsentTarget(
            torch.device(machine.kind),
            self.dtype,
            self.step_tokens,
            config.fp8_arithmetic,
            config.uses_adapters,
            posing_as=cast(Any, card),
            fp8_cache=config.kv_cache_dtype == "fp8",
            fp8_activations=config.fp8_activations,
            int8_head=config.head_quantization == "int8",
        )
        self.kernels = Foresight(target, config.disable_kernels)
        self._draft = None
        if draft:  # whole on rank 0, with no adapters and no trades
            dtype = dtype_for(config, draft.spec, card.capability if card else None)
            plain = AbsentTarget(target.device, dtype, self.step_tokens, config.fp8_arithmetic, posing_as=target.gpu)
            self._draft = RankWeights(draft, Shard.plan(draft.spec, 1, 0), Foresight(plain, config.disable_kernels), 0)
        self._sharers = machine.ranks_on_device(config.tensor_parallel)
        self.surely_weights: list[int] = []  # for each rank, the bytes of its weights that are beyond doubt
        self._ranks = [self._rank(Shard.plan(spec, config.tensor_parallel, n)) for n in range(config.tensor_parallel)]

    def ranks(self, pages: int) -> list[RankPlan]:
        tokens = pages * PAGE_SIZE
        return [replace(rank.plan, kv_cache=tokens * rank.plan.kv_bytes_per_token) for rank in self._ranks]

    def fitting_pages(self, fraction: float, at_best: bool = False) -> int:
        """`at_best` counts only the bytes that are beyond doubt."""
        return min(
            self._spare(rank, fraction, at_best) // (rank.plan.kv_bytes_per_token * PAGE_SIZE) for rank in self._ranks
        )

    def pages(self, fraction: float, at_best: bool = False) -> int | SmidgenError:
        """Of the KV cache, or the error that sizing it would raise."""
        rank = max(self._ranks, key=lambda each: each.counted)
        room = (
            f"memory_fraction {fraction:.2g} of the {'GPU' if self.machine.card else 'host'} gives "
            f"{'a rank' if len(self._ranks) > 1 else 'the model'} {gib(self.memory * fraction / self._sharers)}. "
            f"Its weights need {gib(rank.plan.weights)} and the rest about {gib(rank.counted - rank.plan.weights)}, "
            f"which leaves {gib(self._spare(rank, fraction))} for the KV cache: "
            f"{self.fitting_pages(fraction) * PAGE_SIZE} tokens"
        )
        try:
            return cache_pages(self.config, self.fitting_pages(fraction, at_best), self.requests, self.context, room)
        except SmidgenError as error:
            return error

    def is_useful(self, fraction: float) -> bool:
        """It fits, and with a context that is worth having."""
        pages = self.pages(fraction)
        return isinstance(pages, int) and pages * PAGE_SIZE >= self._least_tokens(min(self.context, _USEFUL_CONTEXT))

    @property
    def need(self) -> Need:
        def fraction(sizes: list[int], tokens: int) -> float:
            pairs = zip(sizes, self._ranks, strict=True)
            return (
                max(size + tokens * rank.plan.kv_bytes_per_token for size, rank in pairs) * self._sharers / self.memory
            )

        least = fraction([rank.least for rank in self._ranks], self._least_tokens(PAGE_SIZE))
        useful_tokens = self._least_tokens(min(self.context, _USEFUL_CONTEXT))
        return Need(least, _SHARING_MARGIN * fraction([rank.counted for rank in self._ranks], useful_tokens))

    def _least_tokens(self, otherwise: int) -> int:
        return self.config.kv_cache_tokens or self.config.max_context or otherwise

    def _spare(self, rank: _Rank, fraction: float, at_best: bool = False) -> int:
        allowed = int(self.memory * fraction / self._sharers)
        if at_best:
            return max(allowed - rank.least, 0)
        spare = allowed - rank.counted
        if self.machine.card:  # the context is outside the fraction, but not outside the card
            spare = min(spare, self.memory // self._sharers - rank.plan.beside_cache - UNMEASURED_GPU_BYTES)
        return max(spare, 0)

    def _rank(self, shard: Shard) -> _Rank:
        spec, config, card, itemsize = self.model.spec, self.config, self.machine.card, self.dtype.itemsize
        weights = RankWeights(self.model, shard, self.kernels, config.max_adapter_rank)
        draft = None if shard.rank else self._draft
        models = [each for each in (weights, draft) if each]
        nbytes, per_token = sum(each.nbytes for each in models), sum(each.kv_bytes_per_token for each in models)
        slots = config.uses_adapters * config.adapter_slots * weights.slot_values * itemsize
        state = _rotation_bytes(spec, self.context) + 4 * (self.requests + 1) * -(-self.context // PAGE_SIZE)
        if draft:
            state += _rotation_bytes(draft.spec, draft_context(draft.spec, spec, self.context))
        least = int(_SURE_SHARE * (nbytes - weights.doubtful_bytes))
        self.surely_weights.append(least)
        if not card:  # slots and counts take memory only once they are used
            plan = RankPlan(str(shard), nbytes, slots, state, 0, CPU_PROCESS_BYTES, 0, per_token)
            return _Rank(plan, plan.beside_cache - slots, least)

        state += 4 * self.requests * spec.vocab_size
        uses_graphs = self.kernels.fit_cuda_graphs and self._sharers == 1
        tokens = min(self.step_tokens, self.requests * self.context)
        verified = most_verified(config, self.requests, self.step_tokens, weights.target.device)
        sampled = max(self.requests, verified)
        prompt_graph_tokens = uses_graphs * prompt_graph_tokens_for(spec, card.memory, shard.size, tokens)
        step = step_bytes(weights, draft, sampled, tokens, prompt_graph_tokens)
        slack = slack_bytes(nbytes)
        # Each of the other decode graphs keeps its result.
        graphs = (
            uses_graphs
            * (1 + config.uses_adapters)
            * (sum(decode_graph_sizes(self.requests)[:-1]) + sum(decode_graph_sizes(verified)))
        )
        context = CONTEXT_BYTES_PER_PROCESSOR * card.processors + LIBRARY_BYTES + NCCL_BYTES * (shard.size > 1)
        prompt_sizes = prompt_graph_sizes(prompt_graph_tokens)
        context += driver_bytes(prompt_sizes, spec, config.uses_adapters, draft.spec if draft else None)
        workspace = step + graphs * spec.hidden_size * itemsize
        plan = RankPlan(str(shard), nbytes, slots, state, workspace, context + slack, 0, per_token)
        certain = slots + state + UNMEASURED_GPU_BYTES
        return _Rank(plan, nbytes + certain + step + slack, least + certain)
