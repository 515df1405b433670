"""`python -m smidgen.engine.replica.ray FD`: Ray's driver for one replica. It exits when the engine closes FD."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from smidgen.contracts.config import ModelConfig
from smidgen.contracts.messages import Failed, Log
from smidgen.engine.replica.devices import gpus_wanted, too_few
from smidgen.engine.replica.ray.host import Host, NodeInfo, versions
from smidgen.engine.replica.ray.messages import Ended, Seat, Seats, Wanted
from smidgen.errors import CheckpointError, ConfigError, EngineError, SmidgenError
from smidgen.files.model_folder import fingerprints

_CONNECT_SECONDS = 60  # Ray's own attempts go on for many minutes
_NODES_SECONDS = 1200  # other pods may still be pulling their image
_RESERVE_SECONDS = 60


def _connect(engine: Connection, address: str | None) -> None:
    problem = f"cannot join the Ray cluster at {address} (this machine must be one of its nodes)"
    timer = threading.Timer(_CONNECT_SECONDS, engine.send, [Failed(ConfigError(f"{problem}: it does not answer"))])
    timer.start()
    try:
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        raise ConfigError(f"{problem}: {error}") from None
    finally:
        timer.cancel()


def _await_nodes(engine: Connection, is_enough: Callable[[], bool] = lambda: False) -> None:
    """KServe says how many there will be."""
    expected = int(os.environ.get("RAY_NODE_COUNT") or 1)
    deadline = time.monotonic() + _NODES_SECONDS
    reported = 0
    while (count := sum(node["Alive"] for node in ray.nodes())) < expected and not is_enough():
        if time.monotonic() > deadline:
            raise EngineError(f"RAY_NODE_COUNT is {expected}, but the cluster has {count} after {_NODES_SECONDS} s")
        if count != reported:
            engine.send(Log(logging.INFO, f"Waiting for Ray nodes: {count} of {expected} have joined"))
        reported = count
        time.sleep(0.5)


def _device_kind(config: ModelConfig) -> str:
    on_gpus = config.device == "cuda" or (config.device == "auto" and bool(ray.cluster_resources().get("GPU")))
    return "GPU" if on_gpus else "CPU"


def _check_room(engine: Connection, config: ModelConfig) -> None:
    _await_nodes(engine)
    kind = _device_kind(config)
    if (total := int(ray.cluster_resources().get(kind, 0))) < gpus_wanted(config):
        raise too_few(config, kind, "the Ray cluster", total)


def _is_one_of_several_with_room(config: ModelConfig) -> bool:
    """Such a replica need not wait for another's node. Without a GPU in sight, `auto` could still mean either kind."""
    kind = "CPU" if config.device == "cpu" else "GPU"
    return config.data_parallel > 1 and ray.available_resources().get(kind, 0) >= config.tensor_parallel


def _reserve(config: ModelConfig) -> list[Any]:
    """A Host for each rank. GPUs are taken from as few nodes as possible; on CPUs, more nodes mean more cores."""
    size = config.tensor_parallel
    kind = _device_kind(config)
    on_gpus = kind == "GPU"
    needs = f"tensor_parallel is {size}, which needs as many {kind}s, but the Ray cluster has"
    if (total := int(ray.cluster_resources().get(kind, 0))) < size:
        raise ConfigError(f"{needs} {total}")
    group = ray.util.placement_group([{kind: 1}] * size, "PACK" if on_gpus else "SPREAD")
    if not group.wait(_RESERVE_SECONDS):
        raise EngineError(f"{needs} {int(ray.available_resources().get(kind, 0))} of its {total} free")
    host: Any = ray.remote(num_cpus=int(not on_gpus), num_gpus=int(on_gpus))(Host)
    return [
        host.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle)).remote()
        for bundle in range(size)
    ]


def _answers(calls: list[Any], names: list[str]) -> list[Any]:
    """The first failure is raised at once, under its caller's name."""
    pending = calls
    while pending:
        [done], pending = ray.wait(pending)
        try:
            ray.get(done)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            name = names[calls.index(done)]
            if isinstance(cause, SmidgenError):
                raise type(cause)(f"{name}: {cause}") from None
            raise EngineError(f"{name}: {cause or error}") from None
    return ray.get(calls)


def _place(engine: Connection, wanted: Wanted) -> tuple[list[Any], list[NodeInfo]]:
    """In the order of the ranks: a node's are adjacent, and this node's come first."""
    _await_nodes(engine, lambda: _is_one_of_several_with_room(wanted.config))
    hosts = _reserve(wanted.config)
    unnamed = ["Ray cannot start a rank (each node needs Smidgen installed)"] * len(hosts)
    nodes: list[NodeInfo] = _answers([host.node_info.remote() for host in hosts], unnamed)
    for node in nodes:
        if node.versions != versions():
            raise ConfigError(f"{node.name} has {node.versions}, but the server has {versions()}")
    here = ray.get_runtime_context().get_node_id()
    order = sorted(range(len(hosts)), key=lambda index: (nodes[index].node_id != here, nodes[index].node_id))
    return [hosts[index] for index in order], [nodes[index] for index in order]


def _settings(node: NodeInfo, nodes: list[NodeInfo]) -> dict[str, str]:
    settings = {}
    if threads := os.environ.get("OMP_NUM_THREADS"):
        settings["OMP_NUM_THREADS"] = threads
    if node.gpus:  # NCCL uses the links between GPUs only if a rank sees those of its neighbours
        gpus = [gpu for other in nodes if other.node_id == node.node_id for gpu in other.gpus]
        settings["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return settings


def _drive(engine: Connection, wanted: Wanted) -> None:
    _connect(engine, wanted.config.ray_address)
    if wanted.folder is None:
        _check_room(engine, wanted.config)
        return engine.send(Seats([]))
    hosts, nodes = _place(engine, wanted)
    names = [f"rank {rank} on {node.name}" for rank, node in enumerate(nodes)]
    engine.send(Log(logging.INFO, f"Finding {wanted.config.model} for {', '.join(names)}"))
    copies = _answers([host.find_model.remote(wanted.config) for host in hosts], names)
    ours = fingerprints(wanted.folder)
    for name, (folder, theirs) in zip(names, copies, strict=True):
        if differing := sorted(file for file in ours | theirs if ours.get(file) != theirs.get(file)):
            raise CheckpointError(f"{name}: {folder / differing[0]} differs from the server's copy, or only one has it")
    [(draft, of_head)] = _answers([hosts[0].find_draft_model.remote(wanted.config)], names[:1])
    drafts = [draft] + [None] * (len(hosts) - 1)
    for rank in range(1, len(hosts)) if of_head else ():
        [(drafts[rank], theirs)] = _answers([hosts[rank].find_draft_model.remote(wanted.config)], [names[rank]])
        if theirs != of_head:
            raise CheckpointError(f"{names[rank]}: the head in {drafts[rank]} differs from rank 0's copy")
    ports = _answers([host.listen.remote(rank, wanted.secret) for rank, host in enumerate(hosts)], names)
    running = {host.run.remote(_settings(nodes[rank], nodes)): rank for rank, host in enumerate(hosts)}
    seats = [
        Seat(
            node=node.name,
            address=node.address,
            port=port,
            folder=folder,
            has_own_gpu=bool(node.gpus),
            draft_folder=draft,
        )
        for node, port, (folder, _), draft in zip(nodes, ports, copies, drafts, strict=True)
    ]
    engine.send(Seats(seats))
    while running:
        [done], _ = ray.wait(list(running))
        try:
            how = ray.get(done)
        except ray.exceptions.RayError as error:
            how = EngineError(f"its node was lost, or Ray ended it ({type(error).__name__})")
            if isinstance(error, ray.exceptions.RayTaskError):
                how = EngineError(f"its worker could not be started: {error.cause!r}")
        engine.send(Ended(running.pop(done), how))


def _exit_with(engine: Connection) -> None:
    with contextlib.suppress(EOFError, OSError):
        engine.recv()
    os._exit(0)


def main() -> None:
    engine = Connection(int(sys.argv[1]))
    wanted = engine.recv()
    threading.Thread(target=_exit_with, args=(engine,)).start()
    try:
        _drive(engine, wanted)
    except Exception as error:
        engine.send(Failed(error if isinstance(error, SmidgenError) else EngineError(f"Ray failed: {error!r}")))


if __name__ == "__main__":
    main()
