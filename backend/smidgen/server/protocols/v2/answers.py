"""The responses to a V2 call. With `n`, a tensor has an element for each answer, as in Triton's vLLM backend."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from smidgen.contracts.request import Delta
from smidgen.server import choices, pooling
from smidgen.server.dataplane import DataPlane
from smidgen.server.predictor import Headers, Predictor
from smidgen.server.tensors.pooling import PoolingCall
from smidgen.server.tensors.reading import Call
from smidgen.server.tensors.values import OutputTensors


async def whole_response(dataplane: DataPlane, predictor: Predictor, call: Call, headers: Headers) -> OutputTensors:
    if isinstance(call, PoolingCall):
        return call.outputs(await pooling.pooled(dataplane, predictor, call.requests, headers))
    answers = await choices.whole_answers(dataplane, predictor, choices.copies([call.request], call.best_of), headers)
    if call.best_of > call.n:
        answers.sort(key=lambda answer: -sum(answer.logprobs))  # vLLM ranks by the sum, where others take the mean
    return _side_by_side([await call.outputs(answers[index], predictor.token_text, index) for index in range(call.n)])


async def responses(
    dataplane: DataPlane, predictor: Predictor, call: Call, headers: Headers
) -> AsyncGenerator[tuple[OutputTensors, bool], None]:
    """Each response, and whether every answer has finished with it."""
    if isinstance(call, PoolingCall) or not call.stream:
        yield await whole_response(dataplane, predictor, call, headers), True
        return
    requests = choices.copies([call.request], call.n)
    unfinished = set(range(call.n))
    idle = [await call.outputs(Delta(), predictor.token_text, index, echo=False) for index in range(call.n)]
    async with aclosing(choices.answer_all(dataplane, predictor, requests, headers, stream=True)) as deltas:
        async for index, delta in deltas:
            outputs = await call.outputs(delta, predictor.token_text, index)
            if delta.finish_reason:
                unfinished.discard(index)
            if call.n > 1:
                outputs = _side_by_side([*idle[:index], outputs, *idle[index + 1 :]])
                idle[index] = await call.outputs(Delta(finish_reason=delta.finish_reason), predictor.token_text, index)
            yield outputs, not unfinished


def _side_by_side(answers: list[OutputTensors]) -> OutputTensors:
    joined = {name: [value for answer in answers for value in answer[name]] for name in answers[0]}
    if "num_input_tokens" in joined:  # the prompt is one, and an answer with nothing new has 0 here
        joined["num_input_tokens"] = [max(joined["num_input_tokens"])]
    return joined
