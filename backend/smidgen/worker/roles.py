"""The two roles of a worker: rank 0 takes requests and schedules, and the other ranks replay its Steps."""

import gc
import logging
import os

import torch

from smidgen.contracts.images import DropPixels, HoldPixels
from smidgen.contracts.messages import Abort, AskStats, DropAdapter, Load, Progress, Ready, Submit, Vocabulary
from smidgen.contracts.step import Step
from smidgen.ops.late_compiles import report_late_compiles
from smidgen.plan.in_worker import check_plan
from smidgen.ranks.group import Group
from smidgen.ranks.steps import Followers, Leader
from smidgen.runner.device import choose_device, ranks_share
from smidgen.runner.memory import GIB
from smidgen.runner.runner import Runner
from smidgen.runner.startup import start_runner
from smidgen.system import host
from smidgen.worker.adapter_loader import start_loading_adapters
from smidgen.worker.engine_link import EngineLink
from smidgen.worker.grammars import Compiled, Grammars
from smidgen.worker.loop import Loop

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.1


def serve(engine: EngineLink) -> None:
    load = engine.inbox.get()
    assert isinstance(load, Load)
    torch.set_grad_enabled(False)
    if load.place is None:
        return _lead(engine, Loop(load, engine.send))
    from smidgen.ranks.joining import join  # late: some builds of torch have no torch.distributed

    engine.send(Progress("joining the ranks", 0, 1))
    device = choose_device(load.config, load.place.local_rank, load.place.local_size)
    group, steps = join(
        place=load.place, device=device, shares_device=ranks_share(device), board=engine.board, give_up=engine.fail
    )
    log.info("%d ranks passed a test all-reduce over %s", group.size, group.backend)
    if isinstance(steps, Followers):
        _lead(engine, Loop(load, engine.send, group, steps.send))
    else:
        _follow(engine, load, group, steps)


def _lead(engine: EngineLink, loop: Loop) -> None:
    _announce(engine, loop.runner, loop.ready)
    while True:
        while loop.scheduler.is_idle or not engine.inbox.empty():
            message = engine.inbox.get()
            with engine.serving:
                _obey(message, engine, loop)
        with engine.serving:
            engine.steps += loop.turn(engine.send, engine.step_begins)


def _obey(message: object, engine: EngineLink, loop: Loop) -> None:
    match message:
        case Submit(grammar=None) as request:
            loop.submit(request, engine.send)
        case Submit() as request:
            assert loop.grammars
            loop.grammars.compile(request, engine.inbox.put)
        case Compiled() as grammar if loop.grammars and loop.grammars.follow(grammar, engine.send):
            loop.submit(grammar.request, engine.send)
        case Vocabulary() as vocabulary:
            loop.grammars = Grammars(vocabulary, loop.runner.device)
        case Abort(request_id):
            loop.abort(request_id)
        case DropAdapter() as drop:
            loop.drop_adapter(drop)
        case HoldPixels() | DropPixels() if loop.runner.images and loop.runner.images.encoder:
            loop.runner.images.encoder.note(message)
        case AskStats():
            engine.send(loop.scheduler.stats())


def _follow(engine: EngineLink, load: Load, group: Group, leader: Leader) -> None:
    """It cannot run far ahead of its device: rank 0 waits for tokens, which need every rank, before it plans on."""
    runner, ready = start_runner(load, engine.send, group, vet=check_plan)
    _announce(engine, runner, ready)
    while True:
        order = leader.receive()
        with engine.serving:
            match order:
                case Step() as step:
                    runner.forward(step)
                    runner.sample(step)
                    engine.steps += 1
                case DropAdapter(adapter_id) if runner.adapters:
                    runner.adapters.drop(adapter_id)
            if runner.device.type == "cuda" and leader.is_silent_for(_IDLE_SECONDS):
                torch.cuda.synchronize()  # if a kernel has failed here, rank 0 waits for it and sends nothing more


def _announce(engine: EngineLink, runner: Runner, ready: Ready) -> None:
    if runner.group.size > 1:
        on_gpu = runner.device.type == "cuda"
        log.info(
            "process %d on %s; %s; weights %.2f GiB, KV cache %.2f GiB, %.2f GiB in use",
            os.getpid(),
            f"{runner.device} ({ready.device})" if on_gpu else f"cpu ({torch.get_num_threads()} threads)",
            runner.decoder.spec.describe(runner.decoder.shard),
            ready.weight_bytes / GIB,
            runner.cache_bytes / GIB,
            (torch.cuda.memory_reserved() if on_gpu else host.process_bytes()) / GIB,
        )
    if runner.adapters:
        start_loading_adapters(engine, runner.adapters, runner.device)
    report_late_compiles()
    gc.freeze()  # collections then skip the model's objects, and do not stall a step
    engine.send(ready)
