"""The engine's side of the grammar checker, which is started for the first request that has a grammar."""

import asyncio
import copy
import hashlib
import itertools
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future

from smidgen.engine.child_process import ChildProcess
from smidgen.engine.worker_link import WorkerLink
from smidgen.errors import EngineError, InvalidRequest, NotReady, SmidgenError
from smidgen.grammar.matchers import grammar_of
from smidgen.messages import CheckGrammar, FromWorker, GrammarChecked, Vocabulary
from smidgen.structured import StructuredOutputs

_REMEMBERED = 4096


class GrammarChecks:
    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        self._vocabulary = vocabulary
        self._link: WorkerLink | None = None
        self._verdicts: dict[bytes, Future[str | None]] = {}  # by the grammar's hash; the least recently used first
        self._awaited: dict[int, Future[str | None]] = {}
        self._ids = itertools.count()
        self._is_closed = False
        self._lock = threading.Lock()

    async def check(self, wanted: StructuredOutputs) -> None:
        try:
            grammar = grammar_of(wanted)
        except ValueError as error:
            raise InvalidRequest(f"structured_outputs cannot be used: {error}") from None
        verdict = self._ask(grammar) if self._link else await asyncio.to_thread(self._ask, grammar)
        if (complaint := await asyncio.wrap_future(verdict)) is not None:
            raise InvalidRequest(f"structured_outputs cannot be used: {complaint}")

    def close(self) -> None:
        with self._lock:
            self._is_closed, link = True, self._link
        if link:
            link.stop(at_once=True)
            link.join()

    def _ask(self, grammar: str) -> Future[str | None]:
        key = hashlib.sha256(grammar.encode()).digest()
        with self._lock:
            if self._is_closed:
                raise NotReady("the engine was closed")
            if (verdict := self._verdicts.pop(key, None)) is None:
                self._link, check_id = self._link or self._start(), next(self._ids)
                verdict = self._awaited[check_id] = Future()
                verdict.set_running_or_notify_cancel()  # a caller who leaves must not cancel it for the others
                self._link.send(CheckGrammar(check_id, grammar))
            self._verdicts[key] = verdict
            if len(self._verdicts) > _REMEMBERED:
                del self._verdicts[next(iter(self._verdicts))]
        return verdict

    def _start(self) -> WorkerLink:
        vocabulary = self._vocabulary()
        ours, theirs = socket.socketpair()
        link = WorkerLink(ChildProcess("smidgen.grammar.checker", theirs), ours, self._on_message, self._on_end)
        link.send(vocabulary)
        return link

    def _on_message(self, message: FromWorker) -> None:
        assert isinstance(message, GrammarChecked)
        with self._lock:
            self._awaited.pop(message.check_id).set_result(message.complaint)

    def _on_end(self, cause: SmidgenError) -> None:
        """The next grammar starts another."""
        if isinstance(cause, EngineError):
            cause = EngineError(f"the grammar checker has ended: {cause}")
        with self._lock:
            self._link, self._verdicts = None, {}
            while self._awaited:
                self._awaited.popitem()[1].set_exception(copy.copy(cause))
