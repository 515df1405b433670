"""/metrics: each worker's Stats, read when they are scraped."""

import contextlib
from collections.abc import Iterator

from prometheus_client import REGISTRY, CollectorRegistry, exposition
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from smidgen.errors import SmidgenError
from smidgen.server.dataplane import DataPlane

_STATS_SECONDS = 5
_METRICS = {  # by field of Stats
    "running": (GaugeMetricFamily, "smidgen_requests_running", "Requests in the batch"),
    "waiting": (GaugeMetricFamily, "smidgen_requests_waiting", "Requests that wait for room in the batch"),
    "pages_in_use": (GaugeMetricFamily, "smidgen_kv_pages_in_use", "KV cache pages that requests hold"),
    "total_pages": (GaugeMetricFamily, "smidgen_kv_pages", "KV cache pages in all"),
    "adapter_slots_in_use": (GaugeMetricFamily, "smidgen_adapter_slots_in_use", "Adapter slots that requests hold"),
    "preemptions": (CounterMetricFamily, "smidgen_preemptions", "Times that a request had to give up its pages"),
    "prefix_hit_tokens": (CounterMetricFamily, "smidgen_prefix_hit_tokens", "Prompt tokens found in the prefix cache"),
}


class _StatsCollector(Collector):
    def __init__(self, dataplane: DataPlane) -> None:
        self._dataplane = dataplane

    def collect(self) -> Iterator[Metric]:
        yield from REGISTRY.collect()  # the process's metrics, and any that a subclass adds
        stats = {}
        for name, predictor in self._dataplane.predictors.items():
            with contextlib.suppress(SmidgenError, TimeoutError):  # no sample is truer than an old one
                stats[name] = predictor.engine.stats(_STATS_SECONDS)
        for field, (kind, metric_name, description) in _METRICS.items():
            family = kind(metric_name, description, labels=["model_name"])
            for name, values in stats.items():
                family.add_metric([name], getattr(values, field))
            yield family


def route(dataplane: DataPlane) -> Route:
    registry = CollectorRegistry()
    registry.register(_StatsCollector(dataplane))

    def scrape(request: Request) -> Response:  # not async, so that it waits for the workers on a thread
        encode, content_type = exposition.choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), headers={"content-type": content_type})

    return Route("/metrics", scrape)
