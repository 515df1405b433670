"""The server's models and their state, as both transports see them."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from importlib import metadata
from typing import Any, NamedTuple

from smidgen.contracts.config import VersionedConfig
from smidgen.contracts.messages import Ready
from smidgen.contracts.request import Delta, Request
from smidgen.errors import ConfigError, InvalidRequest, NotReady, Overloaded, SmidgenError
from smidgen.server import sdk
from smidgen.server.answer_size import LogprobBudget
from smidgen.server.monitoring.traffic import Record, Traffic
from smidgen.server.places import Places
from smidgen.server.predictor import Headers, Predictor
from smidgen.server.status import NotFound, log_unexpected
from smidgen.server.transport.drain import Drain
from smidgen.server.transport.limits import Intake

log = logging.getLogger(__name__)

_PLACEHOLDER_NAMES = ("tgi", "dummy")  # TGI's documentation and huggingface_hub send these
_EXTENSIONS = ["binary_tensor_data", "generate", "model_configuration", "model_repository", "parameters"]


class ResolvedModel(NamedTuple):
    """What a model name in a call means."""

    predictor: Predictor
    adapter: str | None = None

    @property
    def name(self) -> str:
        return self.adapter or self.predictor.name

    @property
    def version(self) -> str:
        config = self.predictor.config
        return str(config.version) if isinstance(config, VersionedConfig) else "1"


class DataPlane(sdk.DataPlane):
    def __init__(self, predictors: Sequence[Predictor], failures: dict[str, SmidgenError]) -> None:
        super().__init__(sdk.ModelRepository())
        self.predictors: dict[str, Predictor] = {}
        for predictor in predictors:
            if predictor.name in self.predictors:
                raise ConfigError(f"two models have the name {predictor.name}")
            self.predictors[predictor.name] = predictor
            self.model_registry.update(predictor)
        self.loading = set(self.predictors)
        self.failures = dict(failures)  # the models that will not serve, and why
        self.drain = Drain()
        self._aliases: dict[str, str] = {}  # each to its model's first name
        for predictor in predictors:
            for alias in predictor.config.aliases:
                if self.has_model(alias) and self.first_name(alias) != predictor.name:
                    raise ConfigError(f"two models have the name {alias}, which is one of {predictor.name}'s aliases")
                self._aliases[alias] = predictor.name
        self.traffic = {name: Traffic() for name in (*self.predictors, *failures)}
        self._places = {name: Places() for name in self.predictors}
        self.intake = Intake()
        for predictor in predictors:
            for name in predictor.config.adapters:
                if self.has_model(name) or len(self.models_with_adapter(name)) > 1:
                    log.warning("%s's adapter %s shares its name, so only lora_name picks it", predictor.name, name)

    @property
    def has_open_requests(self) -> bool:
        return any(places.taken for places in self._places.values())

    def has_model(self, name: str) -> bool:
        return name in self.predictors or name in self.failures or name in self._aliases

    def first_name(self, name: str) -> str:
        """The one under which a model answers, and is counted. Any name that is no alias stays as it is."""
        return self._aliases.get(name, name)

    def names_of(self, model: str) -> list[str]:
        return list(dict.fromkeys([model, *self.predictors[model].config.aliases]))

    def _models_named(self, name: str) -> list[str]:
        return [self.first_name(name)] if self.has_model(name) else self.models_with_adapter(name)

    def version_of(self, model: str) -> str:
        """Empty if the model's config could not be read."""
        model = self.first_name(model)
        return ResolvedModel(self.predictors[model]).version if model in self.predictors else ""

    def models_with_adapter(self, name: str) -> list[str]:
        return [model for model, predictor in self.predictors.items() if name in predictor.engine.adapter_names]

    def meant_by(self, name: str | None, in_query: str | None = None) -> str:
        """Other protocols' clients send no name, or a placeholder, or the hub id that the server was started with.

        `in_query` is the name in the URL, which is all that some of them let a user choose.
        """
        if in_query and name and self.first_name(name) not in (self.first_name(in_query), *_PLACEHOLDER_NAMES):
            raise InvalidRequest("the body and the query name different models")
        name = in_query or name
        if name and (self.has_model(name) or self.models_with_adapter(name)):
            return name
        models = [*self.predictors, *(self.failures.keys() - self.predictors.keys())]
        if name and name not in _PLACEHOLDER_NAMES:
            sources = [model for model, predictor in self.predictors.items() if predictor.config.model == name]
            return sources[0] if len(sources) == 1 else name
        if len(models) > 1:
            raise InvalidRequest(f"this server has several models, so the call must name one: {', '.join(models)}")
        return models[0]

    def find(self, name: str, version: str) -> ResolvedModel:
        """The model of that name, or else the one with such an adapter, ready or not."""
        models = self._models_named(name)
        if not models:
            known = ", ".join(self.predictors)
            raise NotFound(f"there is no model {name!r:.300}; this server has {known}")
        if len(models) > 1:
            raise InvalidRequest(f"{name} is an adapter of {' and of '.join(models)}: call one of them, with lora_name")
        [model] = models
        if version:
            served = self.version_of(model)
            if served not in ("", version):
                raise NotFound(f"{name} has no version {version!r:.100}; its only one is {served}")
        if model in self.failures:
            raise NotReady(f"{model} cannot be served: {self.failures[model]}")
        return ResolvedModel(self.predictors[model], None if self.has_model(name) else name)

    async def serving(self, name: str, version: str = "") -> ResolvedModel:
        """The model, if it takes requests now. Raises NotReady with the cause if not."""
        target = self.find(name, version)
        self._check_open(target.predictor)
        if not await _is_healthy(target.predictor):
            raise NotReady(f"{name} reports that it is not healthy")
        return target

    @asynccontextmanager
    async def receiving(self, name: str, version: str = "") -> AsyncIterator[ResolvedModel]:
        """Like serving(), around the reading of a request: one that is refused here is counted and logged too."""
        try:
            yield await self.serving(name, version)
        except Exception as error:
            models = self._models_named(name)
            if len(models) == 1:
                record = Record(models[0], self.traffic[models[0]], self.predictors.get(models[0]))
                record.asks_for(None if self.has_model(name) else name)
            else:
                record = Record(None, Traffic(), None)
            record.end(error)
            raise

    async def answer(
        self,
        predictor: Predictor,
        request: Request,
        headers: Headers,
        stream: bool,
        on_request: Callable[[Request], None] | None = None,
        budget: LogprobBudget | None = None,
    ) -> AsyncGenerator[Delta, None]:
        """The one way in, for every protocol. Unless `stream` is set, there is exactly one Delta.

        Close it (contextlib.aclosing) unless it is read to its end: until then, it has a place in the queue.
        `on_request` sees the request as it came, and again as preprocess left it.
        """
        record = Record(predictor.name, self.traffic[predictor.name], predictor, on_request)
        record.on_request(request)
        try:
            with self._place_in_queue(predictor):
                async with aclosing(predictor.answer(request, headers, stream, record, budget)) as deltas:
                    async for delta in deltas:
                        yield delta
        except BaseException as error:
            record.end(error)
            raise
        record.end(None)

    @contextmanager
    def _place_in_queue(self, predictor: Predictor) -> Iterator[None]:
        self._check_open(predictor)
        batch = predictor.engine.info.max_batch_size
        queue = predictor.config.max_queue
        places = self._places[predictor.name]
        if places.are_full(batch + queue):
            raise Overloaded(
                f"the queue of {predictor.name} is full (max_batch_size {batch}, max_queue {queue}); try again later"
            )
        most = predictor.config.max_concurrent_requests
        if most and places.are_full(most):
            raise Overloaded(f"{predictor.name} is at its max_concurrent_requests, {most}; try again later")
        with places.take():
            yield

    def _check_open(self, predictor: Predictor) -> None:
        self.drain.check_accepted()
        if predictor.name in self.loading:
            raise NotReady(f"{predictor.name} is still loading")
        predictor.engine.check_ready()

    async def model_ready(self, model_name: str, disable_predictor_health_check: bool = False) -> bool:
        try:
            await self.serving(model_name)
        except NotReady:
            return False
        return True

    async def ready(self) -> bool:
        """Every model has had its turn to load, and at least one serves."""
        return not self.loading and any([await self.model_ready(name) for name in self.predictors])

    def info(self, model: str) -> Ready | None:
        """The model as it was loaded, if it was."""
        try:
            return self.predictors[model].engine.info if model in self.predictors else None
        except NotReady:
            return None

    def metadata(self) -> dict[str, Any]:
        return {"name": "smidgen", "version": metadata.version("smidgen"), "extensions": _EXTENSIONS}

    async def model_metadata(self, model_name: str, version: str = "") -> dict[str, Any]:
        predictor = self.find(model_name, version).predictor
        info = self.info(predictor.name)
        return {
            "name": model_name,
            "versions": [self.version_of(predictor.name)],
            "platform": "smidgen",
            "inputs": predictor.get_input_types(),
            "outputs": predictor.get_output_types(),
            "properties": _properties(info) if info else {},
        }


def most_open_requests(predictor: Predictor) -> int:
    places = predictor.engine.info.max_batch_size + predictor.config.max_queue
    return min(places, predictor.config.max_concurrent_requests or places)


async def _is_healthy(predictor: Predictor) -> bool:
    try:
        return await predictor.healthy()
    except Exception as error:  # a subclass's; a probe needs no key, so it must not be told
        log_unexpected(f"The health check of {predictor.name}", error)
        return False


def _properties(info: Ready) -> dict[str, str]:
    """The protocol allows only strings."""
    return {
        "quantization": info.quantization,
        "dtype": info.dtype,
        "device": info.device,
        "max_context": str(info.max_context),
        "kernels": "; ".join(f"{operation}: {kernel}" for operation, kernel in info.kernels.items()),
        "fallbacks": str(len(info.fallbacks)),
    } | {f"fallback_{number}": cause for number, cause in enumerate(info.fallbacks, 1)}
