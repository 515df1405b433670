"""The streams of open requests, which carry the worker's outputs from its thread to their event loops."""

import asyncio
import copy
from collections.abc import Callable

from smidgen.contracts.messages import Outputs
from smidgen.contracts.request import Delta
from smidgen.engine.text.output_processor import OutputProcessor
from smidgen.errors import EngineError, InvalidRequest, SmidgenError


class Stream:
    """One open request. Only its own event loop touches it."""

    def __init__(self, output_processor: OutputProcessor, on_over: Callable[[], None]) -> None:
        self.output_processor = output_processor
        self.on_over = on_over  # once the worker is done with it, however slowly its answer is read
        self.loop = asyncio.get_running_loop()
        self._news: asyncio.Future[None] | None = None  # its one reader waits for this; an Event is slower
        self.error: SmidgenError | None = None

    async def next_delta(self) -> Delta:
        """Every token that has come since the last call, waiting for at least one."""
        while not (self.output_processor.delta.token_ids or self.output_processor.delta.finish_reason):
            if self.error:
                raise self.error
            self._news = self.loop.create_future()
            await self._news
        return self.output_processor.take()

    def wake(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)

    def fail(self, error: SmidgenError) -> None:
        self.error = error
        self.wake()


class Streams:
    """The requests that the worker is still working on."""

    def __init__(self, abort: Callable[[int], None]) -> None:
        self._open: dict[int, Stream] = {}
        self._abort = abort

    def __len__(self) -> int:
        return len(self._open)

    def add(self, request_id: int, stream: Stream) -> None:
        self._open[request_id] = stream

    def abort(self, request_id: int) -> None:
        if stream := self._open.pop(request_id, None):
            self._abort(request_id)
            stream.on_over()

    def deliver(self, outputs: Outputs) -> None:
        """From any thread. Wakes each loop once, however many requests it has."""
        streams = map(self._open.get, (*outputs.request_ids, *outputs.pooled, *outputs.failed, *outputs.refused))
        for loop in {stream.loop for stream in streams if stream}:
            self._call_on(loop, self._deliver_on, loop, outputs)

    def fail_all(self, error: SmidgenError) -> None:
        """From any thread."""
        for stream in self._open.copy().values():
            self._call_on(stream.loop, stream.fail, copy.copy(error))  # each gathers its own traceback

    def _call_on(self, loop: asyncio.AbstractEventLoop, function: Callable[..., None], *args: object) -> None:
        try:
            loop.call_soon_threadsafe(function, *args)
        except RuntimeError:  # the loop was closed under its streams
            for request_id, stream in self._open.copy().items():
                if stream.loop is loop:
                    self.abort(request_id)

    def _deliver_on(self, loop: asyncio.AbstractEventLoop, outputs: Outputs) -> None:
        request_ids = outputs.request_ids
        for place, (request_id, token_id) in enumerate(zip(request_ids, outputs.token_ids, strict=True)):
            stream = self._open.get(request_id)
            if stream is None or stream.loop is not loop:
                continue
            processor = stream.output_processor
            if place in outputs.logprobs:
                processor.delta.logprobs.append(outputs.logprobs[place])
                processor.delta.top_logprobs.append(outputs.top_logprobs.get(place, {}))
            if request_id in outputs.prompt_logprobs:
                processor.delta.prompt_logprobs = outputs.prompt_logprobs[request_id]
                processor.delta.prompt_top_logprobs = outputs.prompt_top_logprobs[request_id]
            if request_id in outputs.cached_tokens:
                processor.delta.num_cached_tokens = outputs.cached_tokens[request_id]
            if request_id in outputs.queue_seconds:
                processor.delta.queue_seconds = outputs.queue_seconds[request_id]
            is_last = request_id in outputs.finished and request_id not in request_ids[place + 1 : place + 2]
            processor.add(token_id, outputs.finished[request_id] if is_last else None)
            if is_last:
                self._open.pop(request_id).on_over()
            elif processor.finished:  # by a stop string, which the worker knows nothing of
                self.abort(request_id)
            stream.wake()
        for request_id, pooled in outputs.pooled.items():
            stream = self._open.get(request_id)
            if stream and stream.loop is loop:
                delta = stream.output_processor.delta
                delta.pooled = pooled
                delta.finish_reason = "stop"
                delta.num_cached_tokens = outputs.cached_tokens.get(request_id, 0)
                delta.queue_seconds = outputs.queue_seconds[request_id]
                self._open.pop(request_id).on_over()
                stream.wake()
        for error_type, causes in ((EngineError, outputs.failed), (InvalidRequest, outputs.refused)):
            for request_id, cause in causes.items():
                stream = self._open.get(request_id)
                if stream and stream.loop is loop:
                    self._open.pop(request_id).on_over()
                    stream.fail(error_type(cause))
