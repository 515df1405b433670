"""Request statistics: a model's totals, and the record of one request that feeds them, the log and its span."""

import bisect
import logging
import time
from collections.abc import Callable
from typing import Any, get_args

from smidgen.contracts.messages import FinishReason
from smidgen.contracts.request import Delta, Request
from smidgen.contracts.sampling import SamplingParams
from smidgen.contracts.tenant import current_tenant
from smidgen.server.monitoring import traces
from smidgen.server.monitoring.refused_field import refused_field
from smidgen.server.monitoring.summary import Summary
from smidgen.server.predictor import Predictor
from smidgen.server.status import EXPECTED_ERRORS, Outcome, outcome_of
from smidgen.server.transport import request_ids
from smidgen.system import logs

MAX_ADAPTER_LABELS = 32  # of one model
OTHER_ADAPTERS = "__other__"

_FIRST_TOKEN_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_INTER_TOKEN_BOUNDS = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 5)
_REQUEST_BOUNDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 600)
_PROMPT_BOUNDS = tuple(2**power for power in range(4, 21))


class Histogram:
    """prometheus_client's takes locks, and cannot add several tokens' samples in one step."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def add(self, value: float, shared_by: int = 1) -> None:
        self.counts[bisect.bisect_left(self.bounds, value / shared_by)] += shared_by
        self.sum += value


class Totals:
    """Of the base model, or of one adapter. Only the server's event loop changes them."""

    def __init__(self) -> None:
        self.outcomes = dict.fromkeys(get_args(Outcome), 0)
        self.finish_reasons = dict.fromkeys(get_args(FinishReason), 0)
        self.prompt_tokens = 0
        self.generated_tokens = 0
        self.prompt_length = Histogram(_PROMPT_BOUNDS)
        self.queue = Histogram(_FIRST_TOKEN_BOUNDS)
        self.first_token = Histogram(_FIRST_TOKEN_BOUNDS)
        self.inter_token = Histogram(_INTER_TOKEN_BOUNDS)
        self.request = Histogram(_REQUEST_BOUNDS)


class Traffic:
    """Of one model."""

    def __init__(self) -> None:
        self.by_adapter = {"": Totals()}
        self.with_adapter: set[Record] = set()  # the open requests that ask for one

    def adapters_in_use(self) -> tuple[set[str], set[str]]:
        """Those of the open requests that have had a token, and of those that wait for their first."""
        running = {record.real_adapter() for record in self.with_adapter if record.has_answered}
        waiting = {record.real_adapter() for record in self.with_adapter if not record.has_answered}
        return running - {"", OTHER_ADAPTERS}, waiting - {"", OTHER_ADAPTERS}

    def label(self, adapter: str) -> str:
        """The key in `by_adapter` under which this real adapter counts."""
        if adapter not in self.by_adapter and len(self.by_adapter.keys() - {"", OTHER_ADAPTERS}) >= MAX_ADAPTER_LABELS:
            adapter = OTHER_ADAPTERS
        if adapter not in self.by_adapter:
            self.by_adapter[adapter] = Totals()
        return adapter


class Record:
    """One request. It passes on no text of the caller's but an adapter's name that has proved real."""

    def __init__(
        self,
        model: str | None,
        traffic: Traffic,
        predictor: Predictor | None,
        also_tell: Callable[[Request], None] | None = None,
    ) -> None:
        self._model = model
        self._traffic = traffic
        self._predictor = predictor
        self._also_tell = also_tell
        self._asked_adapter = ""
        self._began = time.monotonic()
        self._tenant = current_tenant.get()
        self._trace_headers = request_ids.trace_headers.get()
        self._sampling: SamplingParams | None = None
        self._queue_seconds: float | None = None
        self._first_token_at = self._last_token_at = 0.0
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0
        self._finish_reason: str | None = None
        self._has_pooled = False
        self._resolved: tuple[str, Totals] | None = None

    @property
    def has_answered(self) -> bool:
        return self._generated_tokens > 0 or self._has_pooled

    def asks_for(self, adapter: str | None) -> None:
        self._asked_adapter = adapter or ""

    def on_request(self, request: Request) -> None:
        self.asks_for(OTHER_ADAPTERS if request.sampling.merged_adapters else request.sampling.lora_name)
        self._sampling = None if request.pooling else request.sampling
        if self._asked_adapter:
            self._traffic.with_adapter.add(self)
        if self._also_tell:
            self._also_tell(request)

    def on_delta(self, delta: Delta) -> None:
        self._finish_reason = delta.finish_reason
        if not (count := len(delta.token_ids)):
            if delta.pooled is not None and not self._has_pooled:
                self._has_pooled = True
                self._last_token_at = time.monotonic()
                self._on_first_tokens(delta, self._resolve()[1], self._last_token_at)
            return
        now = time.monotonic()
        is_first = not self._generated_tokens
        self._generated_tokens += count
        _, totals = self._resolved or self._resolve()
        if is_first:
            self._on_first_tokens(delta, totals, now)
        else:
            totals.inter_token.add(now - self._last_token_at, shared_by=count)
        self._last_token_at = now
        totals.generated_tokens += count

    def _on_first_tokens(self, delta: Delta, totals: Totals, now: float) -> None:
        self._first_token_at = now
        self._prompt_tokens = delta.num_prompt_tokens
        self._cached_tokens = delta.num_cached_tokens
        self._queue_seconds = delta.queue_seconds
        totals.prompt_tokens += delta.num_prompt_tokens
        totals.prompt_length.add(delta.num_prompt_tokens)
        if delta.queue_seconds is not None:
            totals.queue.add(delta.queue_seconds)
        totals.first_token.add(now - self._began)
        if len(delta.token_ids) > 1:
            totals.inter_token.add(0, shared_by=len(delta.token_ids) - 1)

    def end(self, error: BaseException | None) -> None:
        seconds = time.monotonic() - self._began
        self._traffic.with_adapter.discard(self)
        outcome = "ok" if error is None else outcome_of(error)
        if isinstance(error, GeneratorExit) and self._finish_reason:  # the caller left with the whole answer
            outcome = "ok"
        adapter, totals = self._resolved or self._resolve()
        totals.outcomes[outcome] += 1
        if outcome == "ok":
            totals.request.add(seconds)
        if self._finish_reason in totals.finish_reasons:  # a hook may give any other
            totals.finish_reasons[self._finish_reason] += 1

        level = logging.ERROR if outcome == "failed" else logging.INFO
        if not traces.spans and not logs.request_log.isEnabledFor(level):
            return
        summary = Summary(
            request_id=logs.request_id.get(),
            tenant=self._tenant,
            model=self._model,
            adapter=adapter,
            outcome=outcome,
            refused_field=refused_field(str(error)) if outcome == "invalid" else None,
            finish_reason=self._finish_reason,
            sampling=self._sampling,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=self._generated_tokens,
            queue_seconds=self._queue_seconds,
            first_token_seconds=self._first_token_at - self._began if self.has_answered else None,
            last_token_seconds=self._last_token_at - self._began if self.has_answered else None,
            seconds=seconds,
        )
        trace_id = traces.spans.add(summary, self._trace_headers) if traces.spans else None
        _log(level, summary, error, trace_id)

    def real_adapter(self) -> str:
        """A name that is no adapter's counts as the base model, so that callers cannot make up series."""
        adapter = self._asked_adapter
        predictor = self._predictor
        is_real = predictor is not None and (
            (self.has_answered and (adapter == OTHER_ADAPTERS or predictor.config.adapter_sources))
            or adapter in predictor.engine.adapter_names
        )
        return adapter if is_real else ""

    def _resolve(self) -> tuple[str, Totals]:
        adapter = self.real_adapter()
        self._resolved = adapter, self._traffic.by_adapter[self._traffic.label(adapter)]
        return self._resolved


def _log(level: int, request: Summary, error: BaseException | None, trace_id: str | None) -> None:
    fields: dict[str, Any] = {
        "model": request.model,
        "adapter": request.adapter,
        "outcome": request.outcome,
        "finish_reason": request.finish_reason,
        "prompt_tokens": request.prompt_tokens,
        "generated_tokens": request.generated_tokens,
        "queue_seconds": _rounded(request.queue_seconds),
        "first_token_seconds": _rounded(request.first_token_seconds),
        "seconds": _rounded(request.seconds),
    }
    where_known = {"tenant": request.tenant, "field": request.refused_field, "trace_id": trace_id}
    fields |= {key: value for key, value in where_known.items() if value}
    cause = f": {request.refused_field}" if request.refused_field else ""
    if request.outcome in ("failed", "unavailable"):  # the text of any other error may quote the request
        cause = f": {error if isinstance(error, EXPECTED_ERRORS) else type(error).__name__}"
    named = request.request_id, request.model or "an unknown model"
    logs.request_log.log(level, "Request %s to %s: %s%s", *named, request.outcome, cause, extra={"fields": fields})


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 4)
