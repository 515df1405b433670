"""A server from start to end: listen, load each model, serve, drain, stop."""

import asyncio
import logging
import signal
import threading
import time
from collections.abc import Sequence

from smidgen.errors import ConfigError, SmidgenError
from smidgen.server.dataplane import DataPlane
from smidgen.server.listeners import listening
from smidgen.server.loading import load_all
from smidgen.server.monitoring import traces
from smidgen.server.options import DRAIN_SECONDS, Options
from smidgen.server.predictor import Predictor
from smidgen.server.repository import none_can_serve
from smidgen.server.transport.access import Access
from smidgen.server.transport.reloading import FilePath
from smidgen.server.transport.send_queues import wait_for_delivery
from smidgen.system.logs import show_logs, without_secrets
from smidgen.system.termination import write_termination_log

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1


def serve(
    predictors: Sequence[Predictor],
    host: str = "127.0.0.1",
    http_port: int = 8080,
    grpc_port: int = 8081,
    *,
    api_key_file: FilePath | None = None,
    tls_cert: FilePath | None = None,
    tls_key: FilePath | None = None,
    public_metrics: bool = False,
    drain_seconds: float = DRAIN_SECONDS,
    log_format: str = "text",
    otlp_traces_endpoint: str | None = None,
) -> None:
    """Load the models and serve them until SIGTERM or Ctrl-C. Raises SmidgenError when none can be served."""
    try:
        if not (isinstance(predictors, Sequence) and predictors and all(isinstance(p, Predictor) for p in predictors)):
            raise ConfigError(f"serve() takes a list of one or more Predictors, not {predictors!r}")
        show_logs(log_format)
        options = Options(
            host=host,
            http_port=http_port,
            grpc_port=grpc_port,
            access=Access(api_key_file, tls_cert, tls_key, public_metrics=public_metrics),
            drain_seconds=drain_seconds,
            otlp_traces_endpoint=otlp_traces_endpoint,
        )
        Server(predictors, {}, options).run()
    except SmidgenError as error:
        write_termination_log(without_secrets(str(error)))
        raise


class Server:
    def __init__(self, predictors: Sequence[Predictor], failures: dict[str, SmidgenError], options: Options) -> None:
        """`failures` are the models that already cannot be served, for their config."""
        self._dataplane = DataPlane(predictors, failures)
        self._predictors = list(predictors)
        self._options = options
        self._deadline = 0.0  # after SIGTERM: how long open calls may go on
        self._reported: set[str] = set()

    def run(self) -> None:
        with self._options.access.refreshing(), traces.exporting(self._options.otlp_traces_endpoint):
            asyncio.run(self._run())

    async def _run(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        drain = self._dataplane.drain
        async with listening(self._dataplane, self._options, self._seconds_left) as connections:
            # A daemon, since a download cannot be interrupted and must not hold up the exit.
            threading.Thread(target=load_all, args=(self._dataplane,), name="smidgen-loader", daemon=True).start()
            try:
                await self._watch()
                while drain.open_calls and self._seconds_left():
                    await asyncio.sleep(_TICK_SECONDS)
                await wait_for_delivery(connections(), self._seconds_left)
            finally:
                drain.has_begun = True
                drain.end()
                await asyncio.gather(*(asyncio.to_thread(predictor.stop) for predictor in self._predictors))

    def _on_signal(self, number: int) -> None:
        drain = self._dataplane.drain
        may_drain = number == signal.SIGTERM and not drain.has_begun
        self._deadline = time.monotonic() + (self._options.drain_seconds if may_drain else 0)
        drain.has_begun = True
        log.info("%s: stopping, with %d open calls", signal.Signals(number).name, drain.open_calls)

    def _seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    async def _watch(self) -> None:
        """Return when a signal has come."""
        plane = self._dataplane
        while not plane.drain.has_begun:
            for name, predictor in plane.predictors.items():
                if name not in plane.loading and predictor.engine.failure:
                    plane.failures.setdefault(name, predictor.engine.failure)
            failures = plane.failures.copy()
            if failures.keys() >= plane.predictors.keys():
                raise none_can_serve(failures)
            for name in failures.keys() - self._reported:
                self._reported.add(name)
                log.error("%s cannot be served: %s", name, failures[name])
            await asyncio.sleep(_TICK_SECONDS)
