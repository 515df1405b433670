"""The memory that a model needs on a machine, rank by rank, and the KV cache that a fraction of it then leaves."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch

from smidgen.contracts.cache import PAGE_SIZE, HostSize
from smidgen.contracts.config import ModelConfig
from smidgen.errors import CheckpointError, ConfigError, SmidgenError
from smidgen.model.draft_head import StoredHead
from smidgen.model.heads.choice import most_drafts, own_head
from smidgen.model.lora import slot_values
from smidgen.model.sharding import Shard
from smidgen.model.spec import ModelSpec
from smidgen.model.vision.families import read_vision
from smidgen.model.vision.spec import VisionSpec, tower_bytes
from smidgen.ops import Ops, Target
from smidgen.ops.estimate import AssumingSelector
from smidgen.plan.cards import Card
from smidgen.plan.machine import Machine
from smidgen.plan.metadata import HeadMetadata, ModelMetadata
from smidgen.plan.report import RankPlan, gib
from smidgen.plan.shares import Need
from smidgen.plan.weights import NO_MEMORY, RankWeights
from smidgen.plan.workspace import head_bytes, step_bytes
from smidgen.runner.graphs.decode import decode_graph_sizes, verifying_sizes
from smidgen.runner.graphs.piecewise import driver_bytes, piecewise_graph_sizes
from smidgen.runner.host_cache.sizing import host_size, rank_bytes, staging_bytes
from smidgen.runner.images.loading import with_room_for_an_image
from smidgen.runner.kv_cache import CachePlan, cache_layout, draft_layout
from smidgen.runner.limits import (
    UNMEASURED_GPU_BYTES,
    USEFUL_CONTEXT,
    CacheCosts,
    CacheSize,
    cache_size,
    dtype_for,
    most_verified,
    piecewise_tokens_for,
    state_slots_for,
    step_limits_for,
    useful_blocks,
    useful_slots,
    wanted_context,
)
from smidgen.runner.loading import draft_target, target_for
from smidgen.runner.rows import empty_page_tables
from smidgen.runner.sampling.penalties import empty_counts
from smidgen.runner.speculation.draft_model import draft_context
from smidgen.runner.states import StatePlan
from smidgen.system import host

MIB = 2**20

# What cannot be derived from a model. tests/plan/test_on_the_gpu.py prints what it measures for the first four.
CONTEXT_BYTES_PER_PROCESSOR = 4 * MIB  # mostly the stacks of the threads that could run at once
LIBRARY_BYTES = 200 * MIB  # cuBLAS's and our kernels, and the decode graphs
SLACK_BYTES = 128 * MIB  # cuBLAS's workspace, our kernels' own, and the pool of small tensors
SLACK_OF_WEIGHTS = 0.015  # the holes that loading leaves between them
NCCL_BYTES = 500 * MIB
CPU_PROCESS_BYTES = 450 * MIB  # Python, torch and numba

_SURE_SHARE = 0.98  # of the weights' bytes. Headers hide a few things, such as which modules can be fused
_SHARING_MARGIN = 1.05
_POOLING_MARGIN = 1.15  # it does not take what it does not need, and a share that is too small would cut its context


def slack_bytes(weights: int) -> int:
    return SLACK_BYTES + int(SLACK_OF_WEIGHTS * weights)


@dataclass(frozen=True, kw_only=True)
class _Rank:
    plan: RankPlan  # with no cache yet
    costs: CacheCosts
    counted: int  # of its bytes, against memory_fraction
    least: int  # of those, what is beyond doubt
    for_images: int = 0  # of those too


class Sizing:
    def __init__(
        self, model: ModelMetadata, config: ModelConfig, machine: Machine, draft: ModelMetadata | StoredHead | None
    ) -> None:
        spec = model.spec
        card = machine.card
        spec.check_ranks(config.tensor_parallel)
        head = self.head = _head_metadata(model, config, draft)
        config = config.replace(speculate=most_drafts(config, head.head_spec if head else None))
        self.config = config
        self._spec = spec
        self.machine = machine
        self.memory = machine.memory
        self.context = wanted_context(config, spec)
        vision = read_vision(config, spec, model.checkpoint.tensors)
        self.takes_images = isinstance(vision, VisionSpec)
        self.limits = with_room_for_an_image(step_limits_for(config, spec, card.memory if card else None), vision)
        self.layout = cache_layout(
            spec, self.context, ranks=config.tensor_parallel, has_draft_model=bool(draft), has_head=bool(head)
        )
        self._sharers = machine.ranks_on_device(config.tensor_parallel * config.data_parallel)
        target = target_for(config, torch.device(machine.kind), self._dtype(spec), self.limits.tokens)
        self.ops = self._ops(spec, replace(target, posing_as=cast(Any, card)))
        shards = [Shard(rank, config.tensor_parallel) for rank in range(config.tensor_parallel)]
        ranks = [[RankWeights(model, shard, self.ops, self.context)] for shard in shards]
        if head:
            for models in ranks:
                models.append(RankWeights(head, models[0].shard, self.ops, self.context))
                models[1].share_tables(models[0])
        elif isinstance(draft, ModelMetadata):
            ops = self._ops(draft.spec, draft_target(self.ops.target, self._dtype(draft.spec)))
            ranks[0].append(RankWeights(draft, Shard(), ops, draft_context(draft.spec, spec, self.context)))
        # For each rank, the bytes of its weights that are beyond doubt.
        self.surely_weights = [_surely(models) for models in ranks]
        self._ranks = [self._rank(models) for models in ranks]
        if isinstance(vision, VisionSpec):
            self._ranks[0] = self._with_images(self._ranks[0], vision, model)
        self.host = HostSize(0, 0, 0, 0)
        self.host_problem: ConfigError | None = None
        if config.host_cache_mib:
            try:
                self._add_host_cache()
            except ConfigError as error:
                self.host_problem = error

    def ranks(self, size: CacheSize) -> list[RankPlan]:
        return [
            replace(
                rank.plan,
                kv_cache=size.blocks * rank.costs.block,
                recurrent_state=rank.costs.of_slots(size.state_slots),
            )
            for rank in self._ranks
        ]

    def state_slots(self, fraction: float, at_best: bool = False) -> int:
        slots_for = partial(state_slots_for, self.config, self.layout, limits=self.limits, max_context=self.context)
        return min(slots_for(rank.costs, spare=self._spare(rank, fraction, at_best)) for rank in self._ranks)

    def fitting_blocks(self, fraction: float, at_best: bool = False) -> int:
        """`at_best` counts only the bytes that are beyond doubt."""
        slots = self.state_slots(fraction, at_best)
        return min(rank.costs.fitting_blocks(self._spare(rank, fraction, at_best), slots) for rank in self._ranks)

    def cache(self, fraction: float, at_best: bool = False) -> CacheSize | SmidgenError:
        """Its size, or the error that sizing it would raise."""
        if self.host_problem:
            return self.host_problem
        rank = max(self._ranks, key=lambda each: each.counted)
        host_cache = 0 if self.machine.card else rank.plan.host_cache
        whole = "a replica" if self.config.data_parallel > 1 else "the model"
        room = (
            f"memory_fraction {fraction:.2g} of the {'GPU' if self.machine.card else 'host'} gives "
            f"{'a rank' if len(self._ranks) > 1 else whole} {gib(self.memory * fraction / self._sharers)}. "
            f"Its weights need {gib(rank.plan.weights)}{f', the host cache {gib(host_cache)}' * bool(host_cache)} "
            f"and the rest about {gib(rank.counted - rank.plan.weights - host_cache)}, "
            f"which leaves {gib(self._spare(rank, fraction))} for the KV cache: "
            f"{self.layout.tokens_in(self.fitting_blocks(fraction))} tokens"
        )
        fitting = self.fitting_blocks(fraction, at_best)
        try:
            size = cache_size(
                self.config,
                self._spec,
                self.layout,
                fitting=fitting,
                limits=self.limits,
                max_context=self.context,
                room=room,
            )
        except SmidgenError as error:
            return error
        return size._replace(state_slots=self.state_slots(fraction, at_best))

    def is_useful(self, fraction: float) -> bool:
        """It fits, and with a context that is worth having."""
        size = self.cache(fraction)
        return isinstance(size, CacheSize) and size.blocks >= self._least_blocks(USEFUL_CONTEXT)

    @property
    def need(self) -> Need:
        least = max(rank.least + self._least_bytes(rank, PAGE_SIZE) for rank in self._ranks)
        likely = max(rank.counted + self._least_bytes(rank, USEFUL_CONTEXT) for rank in self._ranks)
        for_text = max(rank.counted - rank.for_images + self._least_bytes(rank, USEFUL_CONTEXT) for rank in self._ranks)
        per_byte = self._sharers / self.memory
        with_margin = _SHARING_MARGIN * per_byte
        need = Need(least * per_byte, likely * with_margin, optional=(likely - for_text) * with_margin)
        if not self._spec.pooling:
            return need
        most = max(rank.counted + self._most_bytes(rank) for rank in self._ranks)
        return replace(need, most=_POOLING_MARGIN * most * per_byte)

    def _with_images(self, rank: _Rank, vision: VisionSpec, model: ModelMetadata) -> _Rank:
        """None of it is beyond doubt, since a worker that lacks the room serves text only."""
        dtype = self.ops.target.dtype
        tower = tower_bytes(model.checkpoint.tensors, dtype)
        images = vision.cache_bytes(self.config.image_cache_mib, self.context, dtype)
        counted = 0  # on a CPU the cache takes memory only as it fills
        if self.machine.card:
            images += vision.reserved_bytes(self.context, dtype, rank.plan.workspace)
            counted = images
        plan = replace(rank.plan, weights=rank.plan.weights + tower, images=images)
        return replace(rank, plan=plan, counted=rank.counted + tower + counted, for_images=tower + counted)

    def _add_host_cache(self) -> None:
        of_all = CacheCosts(sum(rank.costs.block for rank in self._ranks), sum(rank.costs.slot for rank in self._ranks))
        self.host = host_size(self.config, self.layout, of_all, self.context)
        self._ranks = [self._with_host_cache(rank) for rank in self._ranks]
        if self.machine.is_host_of(self.config):
            check_host_memory(self.config, others={})

    def _with_host_cache(self, rank: _Rank) -> _Rank:
        """On a CPU it is within memory_fraction, and the staging buffer takes memory only once it is used."""
        own = rank_bytes(self.host, rank.costs)
        staging = staging_bytes(self.host, rank.costs)
        counted = staging if self.machine.card else own
        plan = replace(rank.plan, host_cache=own, workspace=rank.plan.workspace + staging * bool(self.machine.card))
        return replace(rank, plan=plan, counted=rank.counted + counted, least=rank.least + counted)

    def _least_bytes(self, rank: _Rank, default_context: int) -> int:
        return self._least_blocks(default_context) * rank.costs.block + rank.costs.of_slots(1)

    def _most_bytes(self, rank: _Rank) -> int:
        useful = useful_blocks(self._spec, self.layout, self.limits, self.context)
        blocks = self._least_blocks(self.context) if self.config.kv_cache_tokens else useful
        return blocks * rank.costs.block + rank.costs.of_slots(useful_slots(self.limits))

    def _least_blocks(self, default_context: int) -> int:
        if self.config.kv_cache_tokens:
            return self.layout.blocks_for_tokens(self.config.kv_cache_tokens)
        context = self.config.max_context or min(self.context, default_context)
        return self.layout.blocks_for_request(context, self.limits.tokens)

    def _spare(self, rank: _Rank, fraction: float, at_best: bool = False) -> int:
        allowed = int(self.memory * fraction / self._sharers)
        if at_best:
            return max(allowed - rank.least, 0)
        spare = allowed - rank.counted
        if self.machine.card:  # the context is outside the fraction, but not outside the card
            spare = min(spare, self.memory // self._sharers - rank.plan.beside_cache - UNMEASURED_GPU_BYTES)
        return max(spare, 0)

    def _dtype(self, spec: ModelSpec) -> torch.dtype:
        return dtype_for(self.config, spec, self.machine.card.capability if self.machine.card else None)

    def _ops(self, spec: ModelSpec, target: Target) -> Ops:
        return Ops(AssumingSelector(target, self.config.disable_kernels), spec.norm_shape, spec.vocab_size)

    def _rank(self, models: list[RankWeights]) -> _Rank:
        """The served model comes first, and then any draft model or head."""
        config = self.config
        served = models[0]
        caches = [
            CachePlan(each.spec.caches(each.shard, each.max_context), layout, each.target.cache_dtype)
            for each, layout in zip(models, (self.layout, draft_layout(self.layout)), strict=False)
        ]
        states = StatePlan(served.spec.caches(served.shard, self.context), served.target.dtype, config.speculate or 0)
        slot_bytes = slot_values(served.lora_shapes.elements(), config.max_adapter_rank) * served.target.dtype.itemsize
        page_tables = empty_page_tables(self.layout, self.limits.requests, self.context, NO_MEMORY)
        plan = RankPlan(
            shard=served.spec.describe(served.shard),
            weights=sum(each.nbytes for each in models),
            adapter_slots=config.adapter_slots * slot_bytes if config.uses_adapters else 0,
            state=page_tables.nbytes + sum(each.rope_bytes + each.scratch_bytes for each in models),
            workspace=0,
            overhead=CPU_PROCESS_BYTES,
            kv_cache=0,
            kv_bytes_per_token=sum(cache.bytes_per_token for cache in caches),
        )
        # On a CPU, slots and the penalties' counts take memory only once they are used.
        rank = _Rank(
            plan=plan,
            costs=CacheCosts(sum(cache.block_bytes for cache in caches), states.slot_bytes),
            counted=plan.beside_cache - plan.adapter_slots,
            least=_surely(models),
        )
        return self._on_gpu(rank, models, self.machine.card) if self.machine.card else rank

    def _on_gpu(self, rank: _Rank, models: list[RankWeights], card: Card) -> _Rank:
        config = self.config
        limits = self.limits
        served, *drafts = models
        spec = served.spec
        tokens = min(limits.tokens, limits.requests * self.context)
        verified = most_verified(config, limits, served.target.device)
        sampled = max(limits.requests, verified)
        graph_tokens = 0
        graph_results = 0
        overhead = CONTEXT_BYTES_PER_PROCESSOR * card.processors + LIBRARY_BYTES + NCCL_BYTES * (served.shard.size > 1)
        if self.ops.fit_cuda_graphs and self._sharers == 1:
            piecewise_tokens = piecewise_tokens_for(spec, card.memory, served.shard.size, tokens)
            graph_tokens = max(piecewise_tokens, sampled)
            # Each of the smaller decode graphs keeps its result.
            rows = sum(decode_graph_sizes(limits.requests)[:-1]) + sum(verifying_sizes(decode_graph_sizes(verified), 0))
            rows = 0 if spec.pooling else rows
            graph_results = (1 + config.uses_adapters) * rows * spec.hidden_size * served.target.dtype.itemsize
            draft = drafts[0].spec if drafts and not self.head else None
            sizes = piecewise_graph_sizes(piecewise_tokens)
            overhead += driver_bytes(sizes, spec, draft, has_adapters=config.uses_adapters)
        step = step_bytes(models, tokens=tokens, sampled=sampled, graph_tokens=graph_tokens)
        if self.head:
            step += head_bytes(served, self.head.head_spec, requests=limits.requests, verified=verified)
        slack = slack_bytes(rank.plan.weights)
        counts = empty_counts(limits.requests, 0 if spec.pooling else spec.vocab_size, NO_MEMORY)
        state = rank.plan.state + counts.nbytes
        certain = rank.plan.adapter_slots + state + UNMEASURED_GPU_BYTES
        return replace(
            rank,
            plan=replace(rank.plan, state=state, workspace=step + graph_results, overhead=overhead + slack),
            counted=rank.plan.weights + certain + step + slack,
            least=rank.least + certain,
        )


def check_host_memory(config: ModelConfig, others: Mapping[str, ModelConfig]) -> None:
    """That its host caches fit beside those of the `others`, which are models on the same machine."""
    every = [config, *others.values()]
    workers = sum(each.data_parallel * each.tensor_parallel for each in every) * CPU_PROCESS_BYTES // MIB
    caches = [each.data_parallel * each.host_cache_mib for each in every]
    total = host.memory()[0] // MIB
    if sum(caches) + workers <= total:
        return
    replicas = f" for each of {config.data_parallel} replicas" * (config.data_parallel > 1)
    beside = f" and the host caches of {', '.join(others)} take {sum(caches[1:])}" * bool(others)
    raise ConfigError(
        f"host_cache_mib is {config.host_cache_mib}{replicas}, but this machine or container has {total} MiB, "
        f"of which the workers need at least {workers}{beside}"
    )


def _head_metadata(
    model: ModelMetadata, config: ModelConfig, draft: ModelMetadata | StoredHead | None
) -> HeadMetadata | None:
    head = draft if isinstance(draft, StoredHead) else own_head(config, model.spec, model.checkpoint)
    try:
        return HeadMetadata(head, model) if head else None
    except CheckpointError as error:
        if head and head.is_optional:
            return None
        raise CheckpointError(f"draft_model: {error}") from None


def _surely(models: list[RankWeights]) -> int:
    return int(_SURE_SHARE * sum(each.nbytes - each.doubtful_bytes for each in models))
