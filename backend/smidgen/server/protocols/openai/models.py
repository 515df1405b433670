"""The list of models, and what the `model` of a call means."""

import reprlib
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from starlette.requests import Request

from smidgen.engine.adapters.registry import AdapterRefused
from smidgen.errors import InvalidRequest, NotReady
from smidgen.server.dataplane import DataPlane, ResolvedModel
from smidgen.server.protocols.openai.errors import ModelNotFound
from smidgen.server.status import NotFound
from smidgen.server.transport.http_endpoint import Handler, Json

_STARTED = int(time.time())


def list_models(dataplane: DataPlane) -> Handler:
    async def handle(request: Request, body: bytes) -> Json:
        await _check_any_serves(dataplane)
        cards = []
        for model, predictor in dataplane.predictors.items():
            if model not in dataplane.failures:
                card = _card(dataplane, ResolvedModel(predictor))
                cards += [card | {"id": name} for name in dataplane.names_of(model)]
                cards += [
                    _card(dataplane, ResolvedModel(predictor, name))
                    for name in predictor.engine.adapter_names
                    if not dataplane.has_model(name) and len(dataplane.models_with_adapter(name)) == 1
                ]
        names = [name for model in dataplane.predictors for name in dataplane.names_of(model)]
        return {"object": "list", "data": cards, "models": names}  # the last is KServe's V1

    return handle


async def _check_any_serves(dataplane: DataPlane) -> None:
    """Probes and scripts that were written for vLLM take a list of models to mean that the server is ready."""
    causes = []
    for model in dataplane.predictors:
        try:
            await dataplane.serving(model)
            return
        except NotReady as error:
            causes.append(str(error))
    raise NotReady("; ".join(dict.fromkeys(causes)))


def describe_model(dataplane: DataPlane) -> Handler:
    async def handle(request: Request, body: bytes) -> Json:
        name = dataplane.meant_by(request.path_params["name"])
        try:
            target = await dataplane.serving(name)
        except NotFound as error:
            raise ModelNotFound(str(error)) from None
        return _card(dataplane, target) | {"id": name, "name": name, "ready": True}  # as KServe's V1 has it

    return handle


@asynccontextmanager
async def receiving(dataplane: DataPlane, http: Request, model: Any) -> AsyncIterator[ResolvedModel]:
    """DataPlane.receiving, where a name that is not known may also be that of an adapter in adapter_sources."""
    if not isinstance(model, str | None):
        raise InvalidRequest(f"model must be a string, not {reprlib.repr(model)}")
    name = dataplane.meant_by(model, http.query_params.get("model"))
    adapter = None
    if not dataplane.has_model(name) and not dataplane.models_with_adapter(name):
        searching = [each for each, predictor in dataplane.predictors.items() if predictor.config.adapter_sources]
        if len(searching) == 1:
            adapter = name
            name = searching[0]
    try:
        async with dataplane.receiving(name) as target:
            yield ResolvedModel(target.predictor, adapter or target.adapter)
    except NotFound as error:
        raise ModelNotFound(str(error)) from None


@contextmanager
def naming_a_wrong_model(dataplane: DataPlane, target: ResolvedModel) -> Iterator[None]:
    """Whether adapter_sources has a name is known only once the request runs."""
    try:
        yield
    except AdapterRefused as error:
        predictor, name = target
        if name is None or name in predictor.engine.adapter_names:
            raise
        known = ", ".join(dataplane.predictors)
        raise ModelNotFound(f"there is no model {name!r:.100}; this server has {known}; and {error}") from None


def _card(dataplane: DataPlane, target: ResolvedModel) -> Json:
    info = dataplane.info(target.predictor.name)
    config = target.predictor.config
    return {
        "id": target.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "smidgen",
        "root": config.adapters.get(target.adapter, target.adapter) if target.adapter else config.model,
        "parent": target.predictor.name if target.adapter else None,
        "max_model_len": info.max_context if info else None,
    }
