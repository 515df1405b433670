"""A call with many texts. Each is a request of its own, and only some are open at a time."""

import asyncio
import reprlib
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple

from smidgen.contracts.pooling.params import SHARED_SETTINGS, PoolingParams
from smidgen.contracts.pooling.spec import PoolingTask
from smidgen.contracts.request import Delta, Request
from smidgen.contracts.sampling import SamplingParams
from smidgen.engine.siblings import Siblings
from smidgen.errors import EngineError, InvalidRequest

Texts = str | Sequence[str] | Sequence[int] | Sequence[list[int]]  # one or several, each as text or as token ids
Answer = Callable[[Request], AsyncGenerator[Delta, None]]

AT_ONCE = 128  # of one call: enough to fill the steps, while other calls still find places in the queue
MAX_TEXTS = 2048  # in one call to a server, as at OpenAI


class Requests(NamedTuple):
    each: list[Request]
    name: str  # of the caller's field that held the texts
    is_single: bool  # it held one, and no list of them


def listed(texts: Any, name: str) -> tuple[list[Any], bool]:
    """Each text, and whether one came alone."""
    is_list = isinstance(texts, list | tuple)
    if not (isinstance(texts, str) or (is_list and texts)):
        raise InvalidRequest(f"{name} must be a text, token ids, or a list of either, not {reprlib.repr(texts)}")
    is_single = not is_list or type(texts[0]) is int
    each = [texts] if is_single else list(texts)
    for index, text in enumerate(each):
        if not (isinstance(text, str) or (isinstance(text, list) and set(map(type, text)) <= {int})):
            place = name if is_single else f"{name}.{index}"
            raise InvalidRequest(f"{place} must be a text or token ids, not {reprlib.repr(text)}")
    return each, is_single


def check_count(name: str, texts: object) -> None:
    """Before a request is made of each. A list of token ids is one text."""
    if isinstance(texts, list) and len(texts) > MAX_TEXTS and not isinstance(texts[0], int):
        raise InvalidRequest(f"{name} must have at most {MAX_TEXTS} texts, not {len(texts)}")


def requests_of(task: PoolingTask, texts: Any, settings: Mapping[str, Any], *, name: str) -> Requests:
    """`settings` has the fields of PoolingParams, and those of SamplingParams that count here too."""
    sampling = SamplingParams(**{key: value for key, value in settings.items() if key in SHARED_SETTINGS})
    own: dict[str, Any] = {key: value for key, value in settings.items() if key not in SHARED_SETTINGS}
    if own.pop("task", task) != task:
        raise InvalidRequest(f"task must be {task} here")
    pooling = PoolingParams(task=task, **own)
    each, is_single = listed(texts, name)
    requests = [
        Request(text, sampling=sampling, pooling=pooling)
        if isinstance(text, str)
        else Request(prompt_ids=text, sampling=sampling, pooling=pooling)
        for text in each
    ]
    return Requests(requests, name, is_single)


async def pool_all(requests: Requests, answer: Answer, *, at_once: int = AT_ONCE) -> list[Delta]:
    """In their order. The first failure ends them all. Some are tokenized while others already run."""
    siblings = Siblings()
    waiting = enumerate(requests.each)
    results: dict[int, Delta] = {}

    async def work() -> None:
        siblings.join()
        for index, request in waiting:
            try:
                results[index] = await _whole(answer(request))
            except InvalidRequest as error:
                if requests.is_single or not str(error).startswith("the text"):
                    raise
                raise InvalidRequest(f"{requests.name}.{index}: {error}") from None

    tasks = [asyncio.create_task(work()) for _ in range(min(len(requests.each), at_once))]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)  # until each has freed its request
    return [results[index] for index in range(len(requests.each))]


async def _whole(parts: AsyncGenerator[Delta, None]) -> Delta:
    async with aclosing(parts):
        [delta] = [delta async for delta in parts]
    if delta.pooled is None:
        raise EngineError("a hook gave a Delta without `pooled`, which a request for an embedding or a score needs")
    return delta
