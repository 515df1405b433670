"""A replica's workers, one for each rank, made to look like one."""

import collections
import dataclasses
import functools
import secrets
import threading
from collections.abc import Callable
from pathlib import Path

from smidgen.contracts.config import check_degree
from smidgen.contracts.messages import (
    AdapterLoaded,
    Crash,
    FromWorker,
    Heartbeat,
    Load,
    LoadAdapter,
    Log,
    Place,
    Posted,
    Progress,
    Ready,
    SelfTest,
    ToWorker,
)
from smidgen.engine.replica.placement import OnThisMachine, Placement, Spot, Started
from smidgen.engine.replica.ray.client import InCluster
from smidgen.engine.replica.watchdog import Activity, Watchdog
from smidgen.engine.replica.worker_link import WorkerLink
from smidgen.errors import ConfigError, EngineError, SmidgenError
from smidgen.files.model_folder import read_json


class KernelFault(EngineError):
    """A kernel has ended its worker during its self-test."""

    kernel: str
    finding: str


class Workers:
    """Calls `on_message` for each message and `on_end` once, with the first cause. When one ends, all do."""

    def __init__(
        self, load: Load, spot: Spot, on_message: Callable[[FromWorker], None], on_end: Callable[[SmidgenError], None]
    ) -> None:
        self.load = load
        self._spot = spot
        self._on_message = on_message
        self._on_end = on_end
        self._links: list[WorkerLink] = []
        self._watchdog = Watchdog(load.config, on_message, self._end)
        self._placement: Placement | None = None
        self._names: list[str] = []
        self._ready: dict[int, Ready] = {}
        self._said_by: dict[Log | Progress, set[int]] = collections.defaultdict(set)  # what not all have said yet
        self._adapter_answers: dict[int, list[AdapterLoaded]] = collections.defaultdict(list)
        self._is_over = False
        self._lock = threading.RLock()

    def start(self) -> None:
        """A failure goes to `on_end`."""
        try:
            self._start()
        except SmidgenError as error:
            self.fail(error)
        except Exception as error:  # such as a lack of descriptors
            self.fail(EngineError(f"cannot start the workers: {error!r}"))

    def fail(self, cause: SmidgenError) -> None:
        self._end(None, cause)

    def _start(self) -> None:
        config = self.load.config
        if config.tensor_parallel > 1:
            _check_heads(config.tensor_parallel, self.load.folder)
        with self._lock:
            if self._is_over:
                return
            if config.ray_address:
                self._placement = InCluster(config, self.load.folder)
            else:
                self._placement = OnThisMachine(config, self.load.folder, self._spot)
        workers: list[Started] = []
        for rank, worker in enumerate(self._placement.start()):
            workers.append(worker)
            with self._lock:
                self._names.append(f"rank {rank} on {worker.node}" if worker.node else f"rank {rank}")
                self._watchdog.ranks.append(Activity(worker.process))
                on_message = functools.partial(self._hear, rank)
                on_end = functools.partial(self._end, rank)
                self._links.append(WorkerLink(worker.process, worker.socket, on_message, on_end))
            if self._is_over:
                self.stop(at_once=True)
                return self.join()
        self._on_message(self._watchdog.ranks[0].progress)
        self._watchdog.start()
        addresses = [worker.address for worker in workers]
        secret = secrets.token_bytes(32)
        for rank, (worker, link) in enumerate(zip(workers, self._links, strict=True)):
            neighbours = [other for other in range(len(workers)) if workers[other].node == worker.node]
            place = Place(
                rank=rank,
                addresses=addresses,
                local_rank=neighbours.index(rank),
                local_size=len(neighbours),
                secret=secret,
            )
            load = dataclasses.replace(self.load, folder=worker.folder, place=place if len(workers) > 1 else None)
            if config.ray_address:
                load = dataclasses.replace(load, draft_folder=worker.draft_folder)
            if worker.has_own_gpu:  # it must use that GPU, and may use all of it
                load = dataclasses.replace(load, config=config.replace(device="cuda"), device_share=1)
            link.send(load)

    def send(self, message: ToWorker) -> None:
        for link in self._links if isinstance(message, LoadAdapter) else self._links[:1]:
            link.send(message)

    def stop(self, at_once: bool) -> None:
        """Returns at once."""
        with self._lock:
            self._is_over = True
            links = self._links.copy()
        self._watchdog.stop()
        for link in links:
            link.stop(at_once)

    def join(self) -> None:
        """After `stop`. Returns when the processes are gone."""
        for link in self._links:
            link.join()
        if self._placement:
            self._placement.release()

    def _hear(self, rank: int, message: FromWorker) -> None:
        self._watchdog.hear(rank, message)
        match message:
            case Heartbeat() | SelfTest():
                pass
            case Posted():
                for link in self._links:
                    link.send(message)
            case Log() | Progress() | Ready():
                with self._lock:  # so that Ready cannot follow the end
                    if not self._is_over:
                        for each in self._merge(rank, message):
                            self._on_message(each)
            case AdapterLoaded(adapter_id):
                with self._lock:
                    answers = self._adapter_answers[adapter_id]
                    answers.append(message)
                    if len(answers) < len(self._links):
                        return
                    del self._adapter_answers[adapter_id]
                error = next((answer.error for answer in answers if answer.error is not None), None)
                self._on_message(AdapterLoaded(adapter_id, sum(answer.nbytes for answer in answers), error))
            case _:
                self._on_message(message)

    def _merge(self, rank: int, message: Log | Progress | Ready) -> list[FromWorker]:
        """What all ranks say while they load is passed on once, when the last has said it."""
        size = len(self._links)
        if isinstance(message, Ready):
            self._ready[rank] = message
            if len(self._ready) < size:
                return []
            return [*self._held_logs(), merged_ready([self._ready[rank] for rank in range(size)])]
        self._said_by[message].add(rank)
        if len(self._said_by[message]) == size:
            del self._said_by[message]
            return [message]
        return self._held_logs() if len(self._ready) == size else []

    def _held_logs(self) -> list[FromWorker]:
        """What only some ranks have said, under their names."""
        held = sorted(self._said_by.items(), key=lambda item: min(item[1]))
        self._said_by.clear()
        return [
            Log(message.level, f"{', '.join(self._names[rank] for rank in sorted(ranks))}: {message.text}")
            for message, ranks in held
            if isinstance(message, Log)
        ]

    def _end(self, rank: int | None, cause: SmidgenError) -> None:
        with self._lock:
            if self._is_over:
                return
            if rank is not None:
                cause = self._in_context(rank, cause)
            links = self._links.copy()
            logs = self._held_logs()
            self._is_over = True
        self._watchdog.stop()
        for log in logs:
            self._on_message(log)
        self._on_end(cause)
        for link in links:
            link.stop(at_once=True)
        if self._placement:
            self._placement.release()

    def _in_context(self, rank: int, cause: SmidgenError) -> SmidgenError:
        """A lone worker on this machine needs no name, and a wrong setting has no phase."""
        activity = self._watchdog.ranks[rank]
        config = self.load.config
        context = []
        if config.tensor_parallel > 1 or config.ray_address:
            context.append(self._names[rank])
        if isinstance(cause, Crash) and activity.self_test.kernel:
            context.append(f"while testing the kernel {activity.self_test}")
            fault = KernelFault(f"{', '.join(context)}: {cause}")
            fault.kernel = activity.self_test.kernel
            fault.finding = f"{activity.self_test}: {cause}"
            return fault
        if not isinstance(cause, ConfigError):
            context.append(f"while {activity.phase}")
        kind = EngineError if isinstance(cause, Crash) else type(cause)
        return kind(f"{', '.join(context)}: {cause}" if context else str(cause))


def _check_heads(size: int, folder: Path) -> None:
    """The workers check the degree in full, but a mistyped one must not start hundreds of them first."""
    settings = read_json(folder / "config.json")
    if isinstance(settings.get("text_config"), dict):
        settings = settings["text_config"]
    heads = settings.get("num_attention_heads", settings.get("n_head"))
    if isinstance(heads, int) and heads > 0:
        check_degree(size, heads, "query heads")


def merged_ready(ranks: list[Ready]) -> Ready:
    """The ranks have agreed on the limits. Sizes add up, and differences are listed."""

    def listed(values: list[str]) -> str:
        return ", ".join(dict.fromkeys(values))

    operations = dict.fromkeys(operation for rank in ranks for operation in rank.kernels)
    return dataclasses.replace(
        ranks[0],
        device=listed([rank.device for rank in ranks]),
        kv_bytes_per_token=sum(rank.kv_bytes_per_token for rank in ranks),
        weight_bytes=sum(rank.weight_bytes for rank in ranks),
        step_weight_bytes=sum(rank.step_weight_bytes for rank in ranks),
        kernels={name: listed([rank.kernels[name] for rank in ranks if name in rank.kernels]) for name in operations},
        compile_seconds=max(rank.compile_seconds for rank in ranks),
        self_test_seconds=max(rank.self_test_seconds for rank in ranks),
        fallbacks=list(dict.fromkeys(fallback for rank in ranks for fallback in rank.fallbacks)),
    )
