"""The server's models and their state, as both transports see them."""

import logging
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from importlib import metadata
from typing import Any, NamedTuple

from smidgen.errors import ConfigError, InvalidRequest, NotReady, SmidgenError
from smidgen.request import Delta
from smidgen.server import sdk
from smidgen.server.limits import LargeRequests
from smidgen.server.predictor import Headers, Predictor
from smidgen.server.status import NotFound
from smidgen.server.v2 import MODEL_VERSION, Call

log = logging.getLogger(__name__)


class Target(NamedTuple):
    """What a model name in a call means."""

    predictor: Predictor
    adapter: str | None = None

    @property
    def name(self) -> str:
        return self.adapter or self.predictor.name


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
        self.draining = False
        self.open_requests = 0
        self.large_requests = LargeRequests()
        for predictor in predictors:
            for name in predictor.config.adapters:
                if self.has_model(name) or len(self.models_with_adapter(name)) > 1:
                    log.warning("%s's adapter %s shares its name, so only lora_name picks it", predictor.name, name)

    def has_model(self, name: str) -> bool:
        return name in self.predictors or name in self.failures

    def models_with_adapter(self, name: str) -> list[str]:
        return [model for model, predictor in self.predictors.items() if name in predictor.engine.adapter_names]

    def find(self, name: str, version: str) -> Target:
        """The model of that name, or else the one with such an adapter, ready or not."""
        models = [name] if self.has_model(name) else self.models_with_adapter(name)
        if not models:
            known = ", ".join(self.predictors)
            raise NotFound(f"there is no model {name!r}; this server has {known}")
        if len(models) > 1:
            raise InvalidRequest(f"{name} is an adapter of {' and of '.join(models)}: call one of them, with lora_name")
        [model] = models
        if version not in ("", MODEL_VERSION):
            raise NotFound(f"{name} has no version {version!r}; its only one is {MODEL_VERSION}")
        if model in self.failures:
            raise NotReady(f"{model} cannot be served: {self.failures[model]}")
        return Target(self.predictors[model], None if name == model else name)

    async def serving(self, name: str, version: str = "") -> Target:
        """The model, if it takes requests now. Raises NotReady with the cause if not."""
        target = self.find(name, version)
        predictor = target.predictor
        if self.draining:
            raise NotReady("the server is shutting down")
        if predictor.name in self.loading:
            raise NotReady(f"{name} is still loading")
        predictor.engine.check_ready()
        if not await predictor.healthy():
            raise NotReady(f"{name} reports that it is not healthy")
        return target

    async def respond(
        self, predictor: Predictor, call: Call, headers: Headers
    ) -> AsyncGenerator[tuple[Delta, dict[str, list[Any]]], None]:
        """Each part of the answer, with its output tensors."""
        self.open_requests += 1
        try:
            async with aclosing(predictor.answer(call.request, headers, call.stream)) as deltas:
                async for delta in deltas:
                    yield delta, call.outputs(delta, predictor.token_text)
        finally:
            self.open_requests -= 1

    async def respond_once(self, predictor: Predictor, call: Call, headers: Headers) -> dict[str, list[Any]]:
        [outputs] = [outputs async for _, outputs in self.respond(predictor, call, headers)]
        return outputs

    async def model_ready(self, model_name: str, disable_predictor_health_check: bool = False) -> bool:
        try:
            await self.serving(model_name)
        except NotReady:
            return False
        return True

    async def ready(self) -> bool:
        """Every model has had its turn to load, and at least one serves."""
        return not self.loading and any([await self.model_ready(name) for name in self.predictors])

    def metadata(self) -> dict[str, Any]:
        return {"name": "smidgen", "version": metadata.version("smidgen"), "extensions": ["generate"]}

    async def model_metadata(self, model_name: str, version: str = "") -> dict[str, Any]:
        predictor = self.find(model_name, version).predictor
        return {
            "name": model_name,
            "versions": [MODEL_VERSION],
            "platform": "smidgen",
            "inputs": predictor.get_input_types(),
            "outputs": predictor.get_output_types(),
        }
