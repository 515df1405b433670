"""Loads a server's models."""

import logging
import time

from smidgen.errors import EngineError, SmidgenError
from smidgen.server.dataplane import DataPlane
from smidgen.server.predictor import Predictor

log = logging.getLogger(__name__)


def load_all(dataplane: DataPlane) -> None:
    """One after another, so that each measures the memory that the earlier ones have left."""
    predictors = list(dataplane.predictors.values())
    for predictor in predictors:
        if dataplane.draining:
            return
        try:
            mine = predictor.config.device
            sharing = sum(other.config.device == mine or "auto" in (other.config.device, mine) for other in predictors)
            predictor.engine.device_share = 1 / sharing
            _load(predictor)
        except BaseException as error:  # sys.exit() would end only this thread, and the model would load for ever
            if not isinstance(error, SmidgenError):  # a subclass's own mistake, whose author needs the traceback
                log.error("%s.load() failed", type(predictor).__name__, exc_info=error)
                error = EngineError(f"load() raised {type(error).__name__}: {error}")
            predictor.engine.close()
            dataplane.failures[predictor.name] = error
        dataplane.loading.discard(predictor.name)


def _load(predictor: Predictor) -> None:
    log.info("Loading %s from %s", predictor.name, predictor.config.model)
    began = time.monotonic()
    predictor.start()
    info = predictor.engine.info
    log.info(
        "%s is ready after %.0f s: %s, %s on %s; max_context %d, KV cache of %d tokens",
        *(predictor.name, time.monotonic() - began, info.quantization, info.dtype, info.device),
        *(info.max_context, info.kv_cache_tokens),
    )
