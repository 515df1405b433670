"""A model's workers, one for each rank, made to look like one."""

import collections
import dataclasses
import functools
import secrets
import threading
from collections.abc import Callable
from pathlib import Path

from smidgen.config import ModelConfig, check_degree
from smidgen.engine.cluster.client import InCluster
from smidgen.engine.placement import OnThisMachine, Placement, Started
from smidgen.engine.worker_link import WorkerLink
from smidgen.errors import NotReady, SmidgenError
from smidgen.messages import AdapterLoaded, FromWorker, Load, LoadAdapter, Log, Place, Posted, Progress, Ready, ToWorker
from smidgen.model_files import read_json


class Workers:
    """Calls `on_message` for each message and `on_end` once, with the first cause. When one ends, all do."""

    def __init__(self, on_message: Callable[[FromWorker], None], on_end: Callable[[SmidgenError], None]) -> None:
        self._on_message, self._on_end = on_message, on_end
        self._links: list[WorkerLink] = []
        self._placement: Placement | None = None
        self._names: list[str] = []
        self._is_named = False  # a lone worker on this machine needs no name
        self._ready: dict[int, Ready] = {}
        self._said_by: dict[Log | Progress, set[int]] = collections.defaultdict(set)  # what not all have said yet
        self._adapter_answers: dict[int, list[AdapterLoaded]] = collections.defaultdict(list)
        self._is_over = False
        self._cause: SmidgenError | None = None
        self._lock = threading.Lock()

    def start(self, config: ModelConfig, folder: Path, device_share: float) -> None:
        if config.tensor_parallel > 1:
            _check_heads(config.tensor_parallel, folder)
        with self._lock:
            self._check_wanted()
            self._placement = (InCluster if config.ray_address else OnThisMachine)(config, folder)
        self._is_named = config.tensor_parallel > 1 or bool(config.ray_address)
        workers: list[Started] = []
        for rank, worker in enumerate(self._placement.start()):
            workers.append(worker)
            with self._lock:
                self._names.append(f"rank {rank}" + f" on {worker.node}" * bool(worker.node))
                on_message, on_end = functools.partial(self._hear, rank), functools.partial(self._end, rank)
                self._links.append(WorkerLink(worker.process, worker.socket, on_message, on_end))
        self._check_wanted()
        addresses, secret = [worker.address for worker in workers], secrets.token_bytes(32)
        for rank, (worker, link) in enumerate(zip(workers, self._links, strict=True)):
            neighbours = [other for other in range(len(workers)) if workers[other].node == worker.node]
            place = Place(rank, addresses, neighbours.index(rank), len(neighbours), secret)
            load = Load(config, worker.folder, device_share, place if len(workers) > 1 else None)
            if worker.has_own_gpu:  # it must use that GPU, and may use all of it
                load = dataclasses.replace(load, config=config.replace(device="cuda"), device_share=1)
            link.send(load)

    def send(self, message: ToWorker) -> None:
        for link in self._links if isinstance(message, LoadAdapter) else self._links[:1]:
            link.send(message)

    def stop(self, at_once: bool) -> None:
        """Return when the processes are gone."""
        with self._lock:
            self._is_over, links = True, self._links.copy()
        for link in links:
            link.stop(at_once)
        for link in links:
            link.join()
        if self._placement:
            self._placement.release()

    def _check_wanted(self) -> None:
        if self._is_over:
            raise self._cause or NotReady("the engine was closed")

    def _hear(self, rank: int, message: FromWorker) -> None:
        match message:
            case _ if len(self._links) == 1:
                self._on_message(message)
            case Posted():
                for link in self._links:
                    link.send(message)
            case Log() | Progress() | Ready():
                with self._lock:
                    merged = self._merge(rank, message)
                for each in merged:
                    self._on_message(each)
            case AdapterLoaded(adapter_id):
                with self._lock:
                    (answers := self._adapter_answers[adapter_id]).append(message)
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

    def _end(self, rank: int, cause: SmidgenError) -> None:
        with self._lock:
            if self._is_over:
                return
            if self._is_named:
                cause = type(cause)(f"{self._names[rank]}: {cause}")
            self._is_over, self._cause, links, logs = True, cause, self._links.copy(), self._held_logs()
        for log in logs:
            self._on_message(log)
        self._on_end(cause)
        for link in links:
            link.stop(at_once=True)
        if self._placement:
            self._placement.release()


def _check_heads(size: int, folder: Path) -> None:
    """The workers check the degree in full, but a mistyped one must not start hundreds of them first."""
    settings = read_json(folder / "config.json")
    settings = text if isinstance(text := settings.get("text_config"), dict) else settings
    if isinstance(heads := settings.get("num_attention_heads", settings.get("n_head")), int) and heads > 0:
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
        fallbacks=list(dict.fromkeys(fallback for rank in ranks for fallback in rank.fallbacks)),
    )
