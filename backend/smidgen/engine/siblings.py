"""Requests that one call makes together, as for `n`. They share their tokenizing, and take turns at the event loop."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

from smidgen.contracts.request import Request
from smidgen.errors import InvalidRequest, SmidgenError

Tokenize = Callable[[], Awaitable[list[int]]]
LoadImages = Callable[[], Awaitable[list[Any]]]

_call_ids = itertools.count()


class Siblings:
    def __init__(self) -> None:
        self.call_id = next(_call_ids)
        self._turn = asyncio.Lock()
        self._tokenized: dict[Hashable, list[int] | InvalidRequest] = {}
        self._images: dict[Hashable, tuple[Sequence[object], list[Any] | SmidgenError]] = {}

    def join(self) -> None:
        """For the rest of the current task, and so through any hook of a Predictor."""
        _current.set(self)

    async def ids(self, request: Request, model: Hashable, tokenize: Tokenize) -> list[int]:
        async with self._turn:
            await asyncio.sleep(0)  # or all of them would check their ids in one round of the loop
            source = request.source()
            if isinstance(source, list):
                return await tokenize()
            sampling = request.sampling
            key = model, source, request.is_chat, type(sampling), sampling.truncate_prompt_tokens, sampling.max_tokens
            if key not in self._tokenized:
                try:
                    self._tokenized[key] = await tokenize()
                except InvalidRequest as error:
                    self._tokenized[key] = error
        outcome = self._tokenized[key]
        if isinstance(outcome, InvalidRequest):
            raise outcome
        return outcome

    async def images(self, given: Sequence[object], model: Hashable, load: LoadImages) -> list[Any]:
        key = model, *map(id, given)
        async with self._turn:
            if key not in self._images:
                outcome: list[Any] | SmidgenError
                try:
                    outcome = await load()
                except SmidgenError as error:
                    outcome = error
                self._images[key] = tuple(given), outcome  # they are kept, so that no other object gets their ids
        _, outcome = self._images[key]
        if isinstance(outcome, SmidgenError):
            raise outcome
        return outcome


_current: ContextVar[Siblings | None] = ContextVar("siblings", default=None)


def call_id() -> int | None:
    """That of the current task's call, if it makes several requests."""
    siblings = _current.get()
    return siblings.call_id if siblings else None


async def shared_ids(request: Request, model: Hashable, tokenize: Tokenize) -> list[int]:
    """What `tokenize` gives for the request, unless a sibling with the same text has run it."""
    siblings = _current.get()
    return await (siblings.ids(request, model, tokenize) if siblings else tokenize())


async def shared_images(given: Sequence[object], model: Hashable, load: LoadImages) -> list[Any]:
    """What `load` gives for them, unless a sibling with the same images has run it."""
    siblings = _current.get()
    return await (siblings.images(given, model, load) if siblings else load())
