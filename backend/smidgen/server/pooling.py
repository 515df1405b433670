"""The texts of one call for embeddings or scores, whichever protocol brought them."""

from collections.abc import AsyncGenerator

from smidgen.contracts.request import Delta, Request
from smidgen.engine.pooling.calls import AT_ONCE, Requests, pool_all
from smidgen.server.choices import take_priority
from smidgen.server.dataplane import DataPlane, most_open_requests
from smidgen.server.predictor import Headers, Predictor


async def pooled(dataplane: DataPlane, predictor: Predictor, requests: Requests, headers: Headers) -> list[Delta]:
    take_priority(headers, requests.each)

    def answer(request: Request) -> AsyncGenerator[Delta, None]:
        return dataplane.answer(predictor, request, headers, stream=False)

    return await pool_all(requests, answer, at_once=min(AT_ONCE, most_open_requests(predictor)))
