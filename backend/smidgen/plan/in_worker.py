"""The plan that a worker makes before it reads a weight. It has imported torch already, so this takes little time."""

import logging

import torch

from smidgen.checkpoint import Checkpoint
from smidgen.contracts.messages import Load
from smidgen.model.spec import ModelSpec
from smidgen.plan.lossy import require_fit_device
from smidgen.plan.machine import Machine
from smidgen.plan.planner import Planner, draft_metadata

log = logging.getLogger(__name__)


def check_plan(load: Load, spec: ModelSpec, checkpoint: Checkpoint, device: torch.device) -> None:
    """Raises only for a model that surely cannot fit or take its lossy options. Otherwise measuring decides."""
    machine = Machine.of(device)
    require_fit_device(load.config, spec, machine)
    if load.place and load.place.rank:
        return
    if load.place and load.config.ray_address:
        log.info("No plan is made: the ranks may be on machines that differ.")
        return
    try:
        draft = draft_metadata(load.draft_folder, spec, load.config.tensor_parallel) if load.draft_folder else None
        planner = Planner(load.config, machine, spec, checkpoint, draft)
        refusal = planner.unfit_option() or planner.refusal(load.device_share)
        if not refusal:
            plan = planner.plan(load.device_share)
    except Exception as error:  # if the fault is the checkpoint's, loading it will say so
        log.info("No plan can be made, so loading goes ahead without one: %s", error)
        return
    if refusal:
        raise refusal
    if plan.fits:
        log.info("Plan: %s.", plan.summary)
    else:
        log.warning("It may not fit, which loading will show. By the plan: %s.", plan.summary)
