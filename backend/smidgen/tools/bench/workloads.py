"""Requests through the whole engine: scheduling, sampling and text included."""

import asyncio
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice, pairwise
from statistics import mean, median

from smidgen.contracts.messages import Ready
from smidgen.contracts.request import Delta, Request
from smidgen.contracts.sampling import SamplingParams
from smidgen.engine import Engine
from smidgen.errors import EngineError

PROMPT_TOKENS = 128
DECODE_TOKENS = 256
OFFLINE_TOKENS = 128
TEMPERATURE = 0.8
TOP_P = 0.95
# Mean gap between the log-probabilities of decoding and of one pass. Rounding gives hundredths; a fault, several.
LOGPROB_LIMIT = 0.2
# In these operations, rounding can tip a value to the next FP8 number or a token to another expert, which gives tenths.
STEPPED_OPERATIONS = {"fp8_matmul", "fp8_over_4_bits", "expert_route"}
STEPPED_LOGPROB_LIMIT = 0.6


@dataclass
class _Timeline:
    sent: float
    arrivals: list[tuple[float, int]] = field(default_factory=list)  # when, and how many tokens
    parts: list[Delta] = field(default_factory=list)


def _requests(
    engine: Engine,
    count: int,
    tokens: int,
    adapters: Sequence[str] = (),
    logprobs: int | None = None,
    prompt_tokens: int = PROMPT_TOKENS,
) -> list[Request]:
    """They take the adapters in turn."""
    sampling = SamplingParams(
        max_tokens=tokens, temperature=TEMPERATURE, top_p=TOP_P, ignore_eos=True, logprobs=logprobs
    )
    vocabulary = range(engine.info.vocab_size)
    return [
        Request(prompt_ids=random.choices(vocabulary, k=prompt_tokens), sampling=each)
        for each in islice(cycle([sampling.replace(lora_name=name) for name in adapters] or [sampling]), count)
    ]


def _run(engine: Engine, requests: list[Request]) -> list[_Timeline]:
    async def follow(request: Request) -> _Timeline:
        timeline = _Timeline(time.perf_counter())
        async for delta in engine.stream(request):
            timeline.arrivals.append((time.perf_counter(), len(delta.token_ids)))
            timeline.parts.append(delta)
        return timeline

    async def follow_all() -> list[_Timeline]:
        return await asyncio.gather(*map(follow, requests))

    timelines = asyncio.run(follow_all())
    for request, timeline in zip(requests, timelines, strict=True):
        answer = Delta.join(timeline.parts)
        if len(answer.token_ids) != request.sampling.max_tokens or not answer.text:
            raise EngineError(
                f"a benchmark request got {len(answer.token_ids)} tokens and {len(answer.text)} characters"
            )
    return timelines


def check_kernels(model: Ready) -> None:
    if model.fallbacks:
        raise EngineError(f"a kernel fell back, so the figures would not be Smidgen's: {model.fallbacks[0]}")


def check_gap(gap: float, model: Ready, batch: int) -> None:
    if not gap < (STEPPED_LOGPROB_LIMIT if STEPPED_OPERATIONS & model.kernels.keys() else LOGPROB_LIMIT):
        raise EngineError(f"at batch {batch}, decoding and scoring disagree by {gap:.2f} in log-probability")


def check_answers(
    engine: Engine, batch: int, adapters: Sequence[str] = (), prompt_tokens: int = PROMPT_TOKENS
) -> float:
    """Tokens that were decoded in a batch must be as likely when their text is scored alone, in one pass."""
    requests = _requests(engine, batch, 16, adapters, logprobs=0, prompt_tokens=prompt_tokens)
    timelines = _run(engine, requests)
    gaps = []
    for index in {0, batch // 2, batch - 1}:
        answer = Delta.join(timelines[index].parts)
        text = [*(requests[index].prompt_ids or []), *answer.token_ids]
        scored = engine.generate(text, max_tokens=1, prompt_logprobs=0, lora_name=requests[index].sampling.lora_name)
        scores = scored.prompt_logprobs[prompt_tokens - 1 :]
        gaps.append(mean(abs(decoded - score) for decoded, score in zip(answer.logprobs, scores, strict=True)))
        check_gap(gaps[-1], engine.info, batch)
    return max(gaps)


def _latencies(timelines: list[_Timeline]) -> dict[str, float]:
    gaps = [(now - before) / tokens for line in timelines for (before, _), (now, tokens) in pairwise(line.arrivals)]
    return {
        "first_token_ms": 1e3 * median(line.arrivals[0][0] - line.sent for line in timelines),
        "inter_token_ms": 1e3 * median(gaps or [0.0]),
    }


def decode(
    engine: Engine, batch: int, adapters: Sequence[str] = (), prompt_tokens: int = PROMPT_TOKENS
) -> dict[str, float]:
    """The rate from when every request has its first token."""
    timelines = _run(engine, _requests(engine, batch, DECODE_TOKENS, adapters, prompt_tokens=prompt_tokens))
    start, end = (max(line.arrivals[index][0] for line in timelines) for index in (0, -1))
    rate = sum(tokens for line in timelines for when, tokens in line.arrivals if when > start) / (end - start)
    context_bytes = batch * cache_bytes_read(engine.info, prompt_tokens + DECODE_TOKENS / 2)
    bytes_per_second = (engine.info.step_weight_bytes + context_bytes) * rate / batch
    return {"tokens_per_second": rate, **_latencies(timelines), "bytes_per_second": bytes_per_second}


def cache_bytes_read(info: Ready, context: float) -> float:
    """For one token. A layer with a window reads no further back than that."""
    unread = sum(share * max(context - window, 0) for window, share in info.window_shares.items())
    return (context - unread) * info.kv_bytes_per_token


def verify(engine: Engine) -> dict[str, float]:
    """The time of a step at batch 1, on an engine that always drafts. An accepted draft is a token without a step."""
    before = engine.stats()
    seconds = (DECODE_TOKENS - 1) / decode(engine, 1)["tokens_per_second"]
    after = engine.stats()
    steps = DECODE_TOKENS - 1 - (after.accepted_tokens - before.accepted_tokens)
    drafts = (after.drafted_tokens - before.drafted_tokens) / steps
    if drafts < 0.9 * (engine.config.speculate or 0):  # an answer's first and last steps have fewer
        raise EngineError(f"a step verified {drafts:.1f} drafts on average, not {engine.config.speculate}")
    return {"step_ms": 1e3 * seconds / steps, "drafts_per_step": drafts}


def first_token_ms(engine: Engine, adapters: Sequence[str]) -> float:
    """The median, of requests that run one after another."""
    timelines = [_run(engine, [request])[0] for request in _requests(engine, 20, 8, adapters)]
    return _latencies(timelines)["first_token_ms"]


def offline(engine: Engine, count: int) -> dict[str, float]:
    """Output tokens over the whole time, with every request sent at once."""
    timelines = _run(engine, _requests(engine, count, OFFLINE_TOKENS))
    seconds = max(line.arrivals[-1][0] for line in timelines) - min(line.sent for line in timelines)
    return {"tokens_per_second": count * OFFLINE_TOKENS / seconds, **_latencies(timelines)}
