"""The server's models and their state, as both transports see them."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from importlib import metadata
from typing import Any

from smidgen.errors import ConfigError, NotReady, SmidgenError
from smidgen.request import Delta
from smidgen.server import sdk
from smidgen.server.predictor import Headers, Predictor
from smidgen.server.status import NotFound
from smidgen.server.v2 import MODEL_VERSION, Call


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

    def find(self, name: str, version: str) -> Predictor:
        """The model, ready or not."""
        if name not in self.predictors and name not in self.failures:
            known = ", ".join(self.predictors)
            raise NotFound(f"there is no model {name!r}; this server has {known}")
        if version not in ("", MODEL_VERSION):
            raise NotFound(f"{name} has no version {version!r}; its only one is {MODEL_VERSION}")
        if name in self.failures:
            raise NotReady(f"{name} cannot be served: {self.failures[name]}")
        return self.predictors[name]

    async def serving(self, name: str, version: str = "") -> Predictor:
        """The model, if it takes requests now. Raises NotReady with the cause if not."""
        predictor = self.find(name, version)
        if self.draining:
            raise NotReady("the server is shutting down")
        if name in self.loading:
            raise NotReady(f"{name} is still loading")
        predictor.engine.check_ready()
        if not await predictor.healthy():
            raise NotReady(f"{name} reports that it is not healthy")
        return predictor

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
        predictor = self.find(model_name, version)
        return {
            "name": model_name,
            "versions": [MODEL_VERSION],
            "platform": "smidgen",
            "inputs": predictor.get_input_types(),
            "outputs": predictor.get_output_types(),
        }
