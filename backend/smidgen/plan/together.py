"""The plans of the models that one server would load."""

import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from smidgen.contracts.config import ModelConfig
from smidgen.engine.adapters.expert_room import with_room_for_experts
from smidgen.engine.download import draft_config
from smidgen.engine.replica.devices import Gpus, by_replica, gpus_wanted, too_few
from smidgen.errors import ConfigError, SmidgenError
from smidgen.model.draft_head import StoredHead
from smidgen.model.spec import ModelSpec
from smidgen.plan.hub import header_folder, planned_expert_rank
from smidgen.plan.machine import Machine
from smidgen.plan.metadata import ModelMetadata
from smidgen.plan.planner import Planner, draft_metadata, open_model
from smidgen.plan.report import Outcome, gib
from smidgen.plan.shares import divide
from smidgen.plan.sizing import check_host_memory
from smidgen.plan.spread import Claim, sharers, spread
from smidgen.runner.limits import DEFAULT_FRACTION


def plan_together(
    configs: Mapping[str, ModelConfig],
    machine_for: Callable[[ModelConfig], Machine],
    left_out: Collection[str] = (),
    started: Collection[str] = (),
) -> dict[str, Outcome]:
    """The models that are `left_out` get no plan, but still GPUs and a share. Those that have `started` keep theirs."""
    with tempfile.TemporaryDirectory(prefix="smidgen-plan-") as scratch:
        return _plan_together(configs, machine_for, left_out, started, scratch=Path(scratch))


def _plan_together(
    configs: Mapping[str, ModelConfig],
    machine_for: Callable[[ModelConfig], Machine],
    left_out: Collection[str],
    started: Collection[str],
    *,
    scratch: Path,
) -> dict[str, Outcome]:
    outcomes = {name: Outcome() for name in configs}
    planners = {}
    machines = {}
    for name, config in configs.items():
        try:
            machines[name] = machine_for(config)
            _count_gpus(config, machines[name], outcomes[name])
            if name not in left_out:
                planners[name] = _planner(config, machines[name], outcomes[name], scratch)
        except SmidgenError as error:
            outcomes[name].error = error
    here = {name: configs[name] for name, machine in machines.items() if machine.is_host_of(configs[name])}
    _add_up_host_caches(here, outcomes)
    for machine in set(machines.values()):
        names = [name for name in machines if machines[name] == machine and not outcomes[name].is_refused]
        chosen = _spread(machine, {name: configs[name] for name in names}, planners, started)
        for on_device in sharers(chosen):
            _share(machine, {name: configs[name] for name in on_device}, planners, outcomes)
        if any(map(any, chosen.values())):  # or all are on the first device
            for name in names:
                outcomes[name].gpus = () if configs[name].ray_address else by_replica(configs[name], chosen[name])
    for name, planner in planners.items():
        outcome = outcomes[name]
        if not outcome.is_refused:
            outcome.plan = planner.plan(outcome.device_share)
        elif planner.refusal():
            outcome.plan = planner.plan()
    return outcomes


def _count_gpus(config: ModelConfig, machine: Machine, outcome: Outcome) -> None:
    """The Planner counts only for one replica, since a worker plans too, and sees no other's GPUs."""
    is_short = machine.gpus is not None and machine.gpus < gpus_wanted(config)
    if is_short and config.data_parallel > 1 and not config.ray_address:
        outcome.is_refused = True
        raise too_few(config, "GPU", "the machine", machine.gpus or 0)


def _add_up_host_caches(configs: Mapping[str, ModelConfig], outcomes: dict[str, Outcome]) -> None:
    """Models on different GPUs still share the host. Where not all fit, the first ones do."""
    earlier: dict[str, ModelConfig] = {}
    for name, config in configs.items():
        if not config.host_cache_mib or outcomes[name].is_refused:
            continue
        try:
            check_host_memory(config, earlier)
            earlier[name] = config
        except ConfigError as error:
            outcomes[name].error = error
            outcomes[name].is_refused = True


def _draft(config: ModelConfig, served: ModelSpec, scratch: Path) -> ModelMetadata | StoredHead | None:
    if (draft := draft_config(config)) is None:
        return None
    try:
        with header_folder(draft, scratch) as folder:
            return draft_metadata(folder, served, config.tensor_parallel)
    except SmidgenError as error:
        raise type(error)(f"draft_model: {error}") from None


def _planner(config: ModelConfig, machine: Machine, outcome: Outcome, scratch: Path) -> Planner:
    with header_folder(config, scratch) as folder:
        try:
            spec, checkpoint = open_model(folder, config)
        except SmidgenError:
            outcome.is_refused = True
            raise
        config = with_room_for_experts(config, map(planned_expert_rank, config.adapters.values()))
        planner = Planner(config, machine, spec, checkpoint, _draft(config, spec, scratch))
        if error := planner.unfit_option():
            outcome.is_refused = True
            raise error
    outcome.error = planner.refusal()
    outcome.is_refused = outcome.error is not None
    return planner


def _spread(
    machine: Machine, configs: Mapping[str, ModelConfig], planners: Mapping[str, Planner], started: Collection[str]
) -> dict[str, Gpus]:
    """A CPU counts as one device. A card that differs from the first is left alone, since no plan is made for it."""
    if not machine.has_gpu_for_each_rank:
        return dict.fromkeys(configs, (0,))
    claims = {
        name: Claim(
            gpus=1 if config.ray_address else gpus_wanted(config),
            size=config.memory_fraction or (planners[name].sizing.need.likely if name in planners else None),
        )
        for name, config in configs.items()
    }
    most_claimed = max((claim.gpus for claim in claims.values()), default=1)
    return spread(claims, machine.first_other_gpu or machine.gpus or most_claimed, started)


def _share(
    machine: Machine, configs: Mapping[str, ModelConfig], planners: Mapping[str, Planner], outcomes: dict[str, Outcome]
) -> None:
    """Of one device. A model on several gets the least of its shares.

    On a Ray cluster a model has GPUs of its own, so its memory_fraction is not of this device.
    """
    stated = {
        name: each.memory_fraction for name, each in configs.items() if each.memory_fraction and not each.ray_address
    }
    needs = {
        name: planners[name].need if name in planners else None
        for name, config in configs.items()
        if not config.memory_fraction
    }
    memory = f"the {gib(machine.memory)} of the {'GPU' if machine.card else 'host'}"
    division = divide(needs, stated, DEFAULT_FRACTION[machine.kind], memory)
    for name, share in division.shares.items():
        outcomes[name].device_share = min(share, outcomes[name].device_share)
    for name, error in division.refused.items():
        outcomes[name].error = error
        outcomes[name].is_refused = True
