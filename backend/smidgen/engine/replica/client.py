"""The worker client: it connects callers with whichever workers serve as one replica, and fails them when those go."""

import collections
import copy
import dataclasses
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from smidgen.contracts.messages import (
    Abort,
    AdapterLoaded,
    AskStats,
    FromWorker,
    Log,
    Outputs,
    Progress,
    Ready,
    Stats,
    StepBegins,
    Submit,
    ToWorker,
    Vocabulary,
)
from smidgen.engine.adapters.registry import Registry
from smidgen.engine.replica.workers import Workers
from smidgen.engine.streams import Stream, Streams
from smidgen.errors import NotReady, SmidgenError

log = logging.getLogger(__name__)


class Model(Protocol):
    """What a model's replicas have in common."""

    lock: threading.RLock  # nothing begins to wait for workers that have gone
    adapters: Registry | None

    def on_progress(self, client: "WorkerClient", progress: Progress) -> None: ...

    def on_ready(self, client: "WorkerClient", info: Ready) -> None:
        """Under the lock, just before it serves."""

    def on_given_up(self, client: "WorkerClient", cause: SmidgenError) -> None:
        """Under the lock."""


class WorkerClient:
    def __init__(self, model: Model, number: int, is_alone: bool) -> None:
        self.number = number
        self.streams = Streams(abort=lambda request_id: self.send(Abort(request_id)))
        self.loaded: Future[None] = Future()  # for the first time
        self.info: Ready | None = None  # of the latest workers
        self.workers: Workers | None = None  # while they serve
        self.failure: SmidgenError | None = None
        self._model = model
        self._label = "" if is_alone else f"replica {number}: "
        self._has_vocabulary: Workers | None = None
        self._last_loss: SmidgenError | None = None
        self._stats_waiters: collections.deque[Future[Stats]] = collections.deque()
        self._last_stats = Stats(
            running=0, waiting=0, pages_in_use=0, total_pages=0, preemptions=0, prefix_hit_tokens=0
        )
        self._earlier_counts: Stats | None = None  # of the workers that have gone

    def serving(self) -> Workers:
        if workers := self.workers:
            return workers
        raise self.not_ready()

    def not_ready(self) -> NotReady:
        if self.failure:
            return NotReady(f"the model has stopped: {self.failure}")
        if self._last_loss and self.info:
            return NotReady(f"the model is restarting after a failure: {self._last_loss}")
        return NotReady("the model is not loaded: start the engine first")

    def send(self, message: ToWorker) -> None:
        if workers := self.workers:
            workers.send(message)

    def submit(self, workers: Workers, request: Submit, stream: Stream, vocabulary: Callable[[], Vocabulary]) -> None:
        """To the workers that hold its adapter, if it still fits them."""
        with self._model.lock:
            assert self.info
            answer_tokens = 0 if self.info.pooled_width else max(request.max_tokens, 1)
            is_too_long = len(request.prompt_ids) + answer_tokens > self.info.max_context
            if workers is not self.serving() or is_too_long:
                raise NotReady(f"the model has just restarted after a failure: {self._last_loss}")
            self.streams.add(request.request_id, stream)
            if request.grammar and workers is not self._has_vocabulary:
                self._has_vocabulary = workers
                workers.send(vocabulary())
        workers.send(request)

    def ask_stats(self) -> Future[Stats]:
        waiter: Future[Stats] = Future()
        with self._model.lock:
            self.serving().send(AskStats())
            self._stats_waiters.append(waiter)
        return waiter

    def stats_in_step(self) -> Stats:
        """Only the counters, while it does not serve."""
        stats = self._last_stats
        open_requests = len(self.streams) if self.workers else 0
        running = min(stats.running, open_requests)
        return dataclasses.replace(stats, running=running, waiting=open_requests - running)

    def on_message(self, message: FromWorker) -> None:
        match message:
            case Outputs():
                self.streams.deliver(message)
            case AdapterLoaded() if self._model.adapters:
                self._model.adapters.on_loaded(self.number, message)
            case Log(level, text):
                log.log(level, "%s%s", self._label, text)
            case Progress():
                self._model.on_progress(self, message)
            case StepBegins(stats):
                with self._model.lock:
                    self._note(stats)
            case Stats():
                with self._model.lock:
                    self._note(message)
                    if self._stats_waiters:
                        self._stats_waiters.popleft().set_result(self._last_stats)

    def on_ready(self, workers: Workers, info: Ready) -> None:
        with self._model.lock:
            if self.failure:
                return
            if self._model.adapters:
                self._model.adapters.workers_ready(self.number, workers.send)
            self._last_stats = dataclasses.replace(self._last_stats, total_pages=info.kv_cache_blocks)
            self.info = info
            self._model.on_ready(self, info)
            self.workers = workers
            if not self.loaded.done():
                self.loaded.set_result(None)

    def on_lost(self, cause: SmidgenError) -> None:
        with self._model.lock:
            self._last_loss = self._labelled(cause)
            self._fail_the_waiting(self._last_loss)

    def on_end(self, cause: SmidgenError) -> None:
        cause = self._labelled(cause)
        with self._model.lock:
            if not self.failure:
                self.failure = cause
                self._model.on_given_up(self, cause)
                self.end(cause)

    def end(self, cause: SmidgenError) -> None:
        """The first cause stands."""
        with self._model.lock:
            self.failure = self.failure or cause
            self._fail_the_waiting(self.failure)
            if not self.loaded.done():
                self.loaded.set_exception(copy.copy(self.failure))

    def _labelled(self, cause: SmidgenError) -> SmidgenError:
        return type(cause)(f"{self._label}{cause}") if self._label else cause

    def _note(self, stats: Stats) -> None:
        if self.workers:  # or these are the last words of workers that have been counted
            self._last_stats = stats + self._earlier_counts if self._earlier_counts else stats

    def _fail_the_waiting(self, cause: SmidgenError) -> None:
        if not self.workers:
            return
        self.workers = None
        # A sum over the replicas that fell only in part would look like a reset, and then like a burst.
        self._last_stats = self._earlier_counts = self._last_stats.counters()
        self.streams.fail_all(cause)
        while self._stats_waiters:
            self._stats_waiters.popleft().set_exception(copy.copy(cause))
        if self._model.adapters:
            self._model.adapters.workers_lost(self.number, cause)
