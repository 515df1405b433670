"""Several answers to one call, for `n`, `best_of` and lists of prompts. Each is a request of its own."""

import asyncio
import copy
import functools
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing

from smidgen.contracts.request import Delta, Request
from smidgen.engine.siblings import Siblings
from smidgen.errors import InvalidRequest
from smidgen.server.answer_size import LogprobBudget
from smidgen.server.dataplane import DataPlane, most_open_requests
from smidgen.server.predictor import Headers, Predictor

MAX_CHOICES = 128  # in one call
MAX_PROMPT_IDS = 2**22  # of all its answers together, since each answer's are checked on the event loop
PRIORITY_HEADER = "x-vllm-priority"  # a gateway sets it, so it overrules the body

OnRequest = Callable[[int, Request], None]  # DataPlane.answer's, with the request's place


def copies(prompts: Sequence[Request], count: int) -> list[Request]:
    """`count` of each, side by side.

    The first draws as the request would alone. The others take the next seeds, or they would all be alike.
    """
    answers = len(prompts) * count
    if answers > MAX_CHOICES:
        raise InvalidRequest(f"one call may ask for at most {MAX_CHOICES} answers, not {answers}")
    ids = count * sum(len(each.prompt_ids or ()) for each in prompts)
    if ids > MAX_PROMPT_IDS:
        raise InvalidRequest(f"the prompts of a call's answers may have {MAX_PROMPT_IDS} token ids in all, not {ids}")
    return [copy_of(prompt, index) for prompt in prompts for index in range(count)]


def copy_of(request: Request, seeds_on: int = 0) -> Request:
    """One that a hook may change, ids and all."""
    other = copy.copy(request)
    other.prompt_ids = copy.copy(request.prompt_ids)
    other.images = copy.copy(request.images)
    seed = request.sampling.seed
    if seeds_on and seed is not None:
        other.sampling = request.sampling.replace(seed=seed + seeds_on)
    return other


def best_first(answers: Sequence[Delta]) -> list[int]:
    """Their places, by the mean log-probability of their tokens, which must have been asked for."""
    means = [sum(answer.logprobs) / max(len(answer.logprobs), 1) for answer in answers]
    return sorted(range(len(answers)), key=means.__getitem__, reverse=True)


def take_priority(headers: Headers, requests: Sequence[Request]) -> None:
    """Gives them the priority that the header names, if any."""
    if priority := headers.get(PRIORITY_HEADER):
        try:
            for request in requests:
                request.sampling = request.sampling.replace(priority=priority)
        except InvalidRequest as error:
            raise InvalidRequest(f"the header X-Vllm-Priority: {error}") from None


async def whole_answers(
    dataplane: DataPlane,
    predictor: Predictor,
    requests: Sequence[Request],
    headers: Headers,
    on_request: OnRequest | None = None,
) -> list[Delta]:
    deltas = answer_all(dataplane, predictor, requests, headers, stream=False, on_request=on_request)
    answers = {index: delta async for index, delta in deltas}
    return [answers[index] for index in range(len(requests))]


async def answer_all(
    dataplane: DataPlane,
    predictor: Predictor,
    requests: Sequence[Request],
    headers: Headers,
    stream: bool,
    on_request: OnRequest | None = None,
) -> AsyncGenerator[tuple[int, Delta], None]:
    """Each Delta as it comes, with the place of its request. The first failure ends them all."""
    take_priority(headers, requests)
    budget = LogprobBudget(len(requests), dataplane.intake.prompt_logprobs_holder())

    def answer(index: int) -> AsyncGenerator[Delta, None]:
        told = functools.partial(on_request, index) if on_request else None
        return dataplane.answer(predictor, requests[index], headers, stream=stream, on_request=told, budget=budget)

    if len(requests) == 1:
        async with aclosing(answer(0)) as deltas:
            async for delta in deltas:
                yield 0, delta
        return
    most = most_open_requests(predictor)
    if len(requests) > most:  # a 429 would be tried again, and never pass
        raise InvalidRequest(
            f"this call asks for {len(requests)} answers, and {predictor.name} takes at most {most} requests at once"
        )
    news: asyncio.Queue[tuple[int, Delta] | Exception | None] = asyncio.Queue(1)
    siblings = Siblings()

    async def pass_on(index: int) -> None:
        siblings.join()
        try:
            async with aclosing(answer(index)) as deltas:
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
