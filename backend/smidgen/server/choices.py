"""Several answers to one call, for `n`, `best_of` and lists of prompts. Each is a request of its own."""

import asyncio
import copy
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from smidgen.errors import InvalidRequest
from smidgen.request import Delta, Request
from smidgen.server.dataplane import DataPlane
from smidgen.server.predictor import Headers, Predictor

MAX_CHOICES = 128  # in one call


def copies(request: Request, count: int) -> list[Request]:
    """The first draws as the request would alone. The others take the next seeds, or they would all be alike."""
    check_count(count)
    requests = [copy.copy(request) for _ in range(count)]
    if (seed := request.sampling.seed) is not None:
        for index, each in enumerate(requests[1:], 1):
            each.sampling = request.sampling.replace(seed=seed + index)
    return requests


def check_count(count: int) -> None:
    if count > MAX_CHOICES:
        raise InvalidRequest(f"one call may ask for at most {MAX_CHOICES} answers, not {count}")


def best_first(answers: Sequence[Delta]) -> list[int]:
    """Their places, by the mean log-probability of their tokens, which must have been asked for."""
    means = [sum(answer.logprobs) / max(len(answer.logprobs), 1) for answer in answers]
    return sorted(range(len(answers)), key=means.__getitem__, reverse=True)


async def whole_answers(
    dataplane: DataPlane, predictor: Predictor, requests: Sequence[Request], headers: Headers
) -> list[Delta]:
    answers = {index: delta async for index, delta in answer_all(dataplane, predictor, requests, headers, stream=False)}
    return [answers[index] for index in range(len(requests))]


async def answer_all(
    dataplane: DataPlane, predictor: Predictor, requests: Sequence[Request], headers: Headers, stream: bool
) -> AsyncGenerator[tuple[int, Delta], None]:
    """Each Delta as it comes, with the place of its request. The first failure ends them all."""
    check_count(len(requests))
    if len(requests) == 1:
        async with aclosing(dataplane.answer(predictor, requests[0], headers, stream)) as deltas:
            async for delta in deltas:
                yield 0, delta
        return
    news: asyncio.Queue[tuple[int, Delta] | Exception | None] = asyncio.Queue(1)

    async def pass_on(index: int) -> None:
        try:
            async with aclosing(dataplane.answer(predictor, requests[index], headers, stream)) as deltas:
                async for delta in deltas:
                    await news.put((index, delta))
        except Exception as error:
            await news.put(error)
        else:
            await news.put(None)

    tasks = [asyncio.create_task(pass_on(index)) for index in range(len(requests))]
    try:
        for _ in tasks:
            while (item := await news.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in tasks:
            task.cancel()
