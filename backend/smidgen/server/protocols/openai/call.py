"""One OpenAI call: it runs the requests, and puts their choices in OpenAI's envelope, whole or as chunks."""

import dataclasses
import functools
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from importlib import metadata

from starlette.requests import Request as HttpRequest

from smidgen.contracts.messages import FinishReason
from smidgen.contracts.request import Delta, Request
from smidgen.server import choices
from smidgen.server.chat.events import Usage
from smidgen.server.dataplane import DataPlane, ResolvedModel
from smidgen.server.own_prompts import OwnPrompts
from smidgen.server.protocols.openai.models import naming_a_wrong_model
from smidgen.server.protocols.openai.settings import CommonBody
from smidgen.server.transport import request_ids
from smidgen.server.transport.http_endpoint import Events, Json

ChunkWriter = Callable[[Delta], Awaitable[Json]]  # of one request; gives a chunk's fields beside its envelope
Opening = Callable[[int, Delta], Awaitable[list[Json]]]  # gives the first chunks, for the call's first Delta

DONE = "[DONE]"


class OpenAICall:
    def __init__(
        self,
        *,
        dataplane: DataPlane,
        target: ResolvedModel,
        http: HttpRequest,
        body: CommonBody,
        requests: Sequence[Request],
        per_prompt: int,
        only_prompt: bool = False,
    ) -> None:
        """Each prompt has `per_prompt` requests, side by side. `only_prompt` drops what they generate."""
        self._requests = requests
        self.prompts = OwnPrompts(target.predictor.engine, requests, per_prompt)
        self.tokenizer = target.predictor.engine.tokenizer
        self.reasoning_tokens = 0  # of the answers that have ended; their writers add to it
        self._dataplane = dataplane
        self._target = target
        self._headers = dict(http.headers)
        self._stream_options = body.stream_options
        self._per_prompt = per_prompt
        self._only_prompt = only_prompt
        self._id = request_ids.name_request(http.headers.get(request_ids.HEADER), body.request_id)

    def envelope(self, id_prefix: str, kind: str) -> Json:
        return {
            "id": f"{id_prefix}-{self._id}",
            "object": kind,
            "created": int(time.time()),
            "model": self.prompts.given(0).sampling.lora_name or self._target.name,
            "system_fingerprint": _fingerprint(),
        }

    async def whole_answers(self) -> list[Delta]:
        with naming_a_wrong_model(self._dataplane, self._target):
            answers = await choices.whole_answers(
                dataplane=self._dataplane,
                predictor=self._target.predictor,
                requests=self._requests,
                headers=self._headers,
                on_request=self.prompts.on_request,
            )
        return list(map(_without_answer, answers)) if self._only_prompt else answers

    def usage(self, answers: Sequence[Delta]) -> Json:
        return self._usage([_tokens_of(answer) for answer in answers])

    async def chunks(self, envelope: Json, writers: Sequence[ChunkWriter], opening: Opening | None = None) -> Events:
        """One chunk for each Delta. `opening` goes with the first, so that a refusal still gets its status."""
        options = self._stream_options
        is_continuous = options.include_usage and options.continuous_usage_stats
        if options.include_usage:
            envelope = envelope | {"usage": None}
        counts = [Usage() for _ in writers]
        unfinished = set(range(len(writers)))
        deltas = choices.answer_all(
            self._dataplane,
            self._target.predictor,
            self._requests,
            self._headers,
            stream=True,
            on_request=self.prompts.on_request,
        )
        with naming_a_wrong_model(self._dataplane, self._target):
            async with aclosing(deltas):
                async for index, delta in deltas:
                    if self._only_prompt:
                        delta = _without_answer(delta)
                    if delta.finish_reason:
                        unfinished.discard(index)
                    count = counts[index]
                    count.prompt_tokens = delta.num_prompt_tokens or count.prompt_tokens
                    count.cached_tokens = delta.num_cached_tokens or count.cached_tokens
                    events: list[Json | str] = []
                    if opening:
                        so_far = {"usage": _totals(count)} if is_continuous else {}
                        events += [envelope | fields | so_far for fields in await opening(index, delta)]
                        opening = None
                    count.answer_tokens += len(delta.token_ids)
                    chunk = envelope | await writers[index](delta)
                    if is_continuous:
                        chunk["usage"] = _totals(count)
                    events.append(chunk)
                    yield events
        for index in sorted(unfinished):  # a subclass's hooks gave no finish_reason, and a writer may hold text back
            yield [envelope | await writers[index](Delta(finish_reason="stop"))]
        last: list[Json | str] = [envelope | {"choices": [], "usage": self._usage(counts)}]
        yield [*last, DONE] if options.include_usage else [DONE]

    def _usage(self, counts: Sequence[Usage]) -> Json:
        """Each prompt counts once, and is cached as far as it was for all its answers: one may leave it to the rest."""
        prompts = [counts[start : start + self._per_prompt] for start in range(0, len(counts), self._per_prompt)]
        total = Usage(
            prompt_tokens=sum(answers[0].prompt_tokens for answers in prompts),
            cached_tokens=sum(min(each.cached_tokens for each in answers) for answers in prompts),
            answer_tokens=sum(each.answer_tokens for each in counts),
        )
        return _totals(total) | {
            "prompt_tokens_details": {"cached_tokens": total.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }


def _without_answer(delta: Delta) -> Delta:
    reason: FinishReason | None = "length" if delta.finish_reason else None
    return dataclasses.replace(delta, text="", token_ids=[], logprobs=[], top_logprobs=[], finish_reason=reason)


def _tokens_of(answer: Delta) -> Usage:
    return Usage(answer.num_prompt_tokens, answer.num_cached_tokens, len(answer.token_ids))


def _totals(usage: Usage) -> Json:
    total = usage.prompt_tokens + usage.answer_tokens
    return {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.answer_tokens, "total_tokens": total}


@functools.cache
def _fingerprint() -> str:
    return f"smidgen-{metadata.version('smidgen')}"
