"""The kserve.Model that every protocol goes through, and that users subclass."""

import asyncio
import inspect
import os
import reprlib
from collections.abc import AsyncGenerator, AsyncIterable, Iterable
from contextlib import aclosing, nullcontext
from typing import Any, Protocol, TypeVar

from smidgen.contracts.config import ModelConfig
from smidgen.contracts.request import Delta, Request
from smidgen.engine import Engine
from smidgen.engine.pooling.calls import pool_all
from smidgen.errors import ConfigError, EngineError
from smidgen.server import sdk
from smidgen.server.answer_size import LogprobBudget
from smidgen.server.tensors import pooling, stock, values

Headers = dict[str, str]
T = TypeVar("T")

_LONG_PROMPT = 2**16  # characters
_PARTS_TO_JOIN = 64  # of an unstreamed answer; a Delta for each token would take ten times the memory


class Observer(Protocol):
    """Sees a request as preprocess left it, and each Delta as predict gives it, also those that are then joined."""

    def on_request(self, request: Request) -> None: ...
    def on_delta(self, delta: Delta) -> None: ...


class Predictor(sdk.Model):
    """Serves one model. Override load, preprocess, predict or postprocess; the last three may be sync or async."""

    def __init__(self, name: str, config: ModelConfig | str | os.PathLike[str], **config_keys: Any) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"a model's name must be a non-empty string, not {name!r}")
        super().__init__(name)
        self.engine = Engine(config, **config_keys)
        self._long_prompts = asyncio.Semaphore(2)  # or tokenizing them would take gigabytes, and every thread
        self.engine.name = name
        self.ready = True  # KServe registers no model without this; healthy() says whether it can answer

    @property
    def config(self) -> ModelConfig:
        return self.engine.config

    def load(self) -> bool:
        """Download the model and start its engine. Blocks until it is ready."""
        self.engine.start()
        return True

    async def preprocess(self, request: Request, headers: Headers | None = None) -> Request:
        """Tokenize the prompt, and check the request against the model."""
        source = request.source()
        is_long = isinstance(source, str) and len(source) > _LONG_PROMPT
        async with self._long_prompts if is_long else nullcontext():
            return await self.engine.prepare(request)

    async def predict(self, request: Request, headers: Headers | None = None) -> AsyncGenerator[Delta, None]:
        """Generate the answer, part by part."""
        async with aclosing(self.engine.stream(request)) as deltas:
            async for delta in deltas:
                yield delta

    async def postprocess(self, delta: Delta, headers: Headers | None = None) -> Delta:
        """Called for each part of a streamed answer, and once for the whole of an unstreamed one."""
        return delta

    async def answer(
        self,
        request: Request,
        headers: Headers,
        stream: bool,
        observer: Observer | None = None,
        budget: LogprobBudget | None = None,
    ) -> AsyncGenerator[Delta, None]:
        """Run the three hooks. Unless `stream` is set, there is exactly one Delta.

        `budget` is that of the call, if the request is one of several.
        """
        request = _returned(Request, "preprocess", await _resolve(self.preprocess(request, headers)))
        if observer:
            observer.on_request(request)
        budget = budget or LogprobBudget(1)
        request = await budget.fit(request, self.engine)
        # The stock hook changes nothing, and calling it would cost each token of a stream.
        has_postprocess = getattr(self.postprocess, "__func__", None) is not _STOCK_POSTPROCESS
        joined: list[Delta] = []
        parts: list[Delta] = []
        async with aclosing(_deltas(await _resolve(self.predict(request, headers)))) as deltas:
            async for delta in deltas:
                if observer:
                    observer.on_delta(delta)
                if stream:
                    yield await self._postprocessed(delta, headers) if has_postprocess else delta
                else:
                    parts.append(delta)
                if len(parts) == _PARTS_TO_JOIN:
                    joined.append(Delta.join(parts))
                    parts.clear()
        if not stream:
            yield await self._postprocessed(Delta.join(joined + parts), headers)

    async def _postprocessed(self, delta: Delta, headers: Headers) -> Delta:
        return _returned(Delta, "postprocess", await _resolve(self.postprocess(delta, headers)))

    def token_text(self, token_id: int) -> str:
        return self.engine.tokenizer.token_text(token_id)

    # The rest is what KServe calls.

    def start(self) -> None:
        """Run load(), unless the user already has."""
        if not self.engine.has_started and self.load() is False:
            raise EngineError(f"{type(self).__name__}.load() returned False")
        if self.engine.failure or not self.engine.has_started:
            raise self.engine.failure or ConfigError(f"{type(self).__name__}.load() must call super().load()")

    def stop(self) -> None:
        super().stop()
        self.engine.close()

    async def healthy(self) -> bool:
        return self.ready and self.engine.ready

    def get_input_types(self) -> list[dict[str, Any]]:
        pools = self.engine.pooling
        return values.describe(pooling.inputs_of(pools.task) if pools else values.INPUTS)

    def get_output_types(self) -> list[dict[str, Any]]:
        pools = self.engine.pooling
        return pooling.describe_outputs(pools.task) if pools else values.describe(values.OUTPUTS)

    async def __call__(self, body: Any, headers: Headers | None = None, verb: Any = None) -> tuple[Any, Headers]:
        with stock.kserve_errors(self.name):
            self.engine.check_ready()
            call = stock.read_call(body, self.engine)
            if isinstance(call, pooling.PoolingCall):
                results = await pool_all(call.requests, lambda each: self.answer(each, headers or {}, stream=False))
                return stock.response(body, call.outputs(results)), {}
            [delta] = [delta async for delta in self.answer(call.request, headers or {}, stream=False)]
            return stock.response(body, await call.outputs(delta, self.token_text)), {}


_STOCK_POSTPROCESS = Predictor.postprocess


async def _resolve(result: Any) -> Any:
    while inspect.isawaitable(result):  # twice, if an async override returns super()'s coroutine
        result = await result
    return result


def _returned(wanted: type[T], hook: str, result: object) -> T:
    if not isinstance(result, wanted):
        raise EngineError(f"{hook} must give a smidgen.{wanted.__name__}, not {reprlib.repr(type(result))}")
    return result


async def _deltas(result: Any) -> AsyncGenerator[Delta, None]:
    """What predict gave: an iterable of Deltas, async or not, or a single one."""
    if not isinstance(result, AsyncIterable):
        for delta in result if isinstance(result, Iterable) else [result]:
            yield _returned(Delta, "predict", delta)
        return
    try:
        async for delta in result:
            yield _returned(Delta, "predict", delta)
    finally:
        if isinstance(result, AsyncGenerator):
            await result.aclose()
