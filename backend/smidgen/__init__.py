"""Smidgen serves quantized language models."""

import importlib
from typing import TYPE_CHECKING, Any

from smidgen.errors import CheckpointError, ConfigError, EngineError, InvalidRequest, NotReady, SmidgenError

if TYPE_CHECKING:
    from smidgen.contracts.config import ModelConfig
    from smidgen.contracts.pooling.params import PoolingParams
    from smidgen.contracts.request import Delta, Request
    from smidgen.contracts.sampling import SamplingParams
    from smidgen.engine.engine import Engine
    from smidgen.server.lifecycle import serve
    from smidgen.server.predictor import Predictor

__all__ = [
    "CheckpointError",
    "ConfigError",
    "Delta",
    "Engine",
    "EngineError",
    "InvalidRequest",
    "ModelConfig",
    "NotReady",
    "PoolingParams",
    "Predictor",
    "Request",
    "SamplingParams",
    "SmidgenError",
    "serve",
]

# Imported on first use: the worker needs none of the server, and kserve cannot share a process with tritonclient.
_MODULES = {
    "Delta": "smidgen.contracts.request",
    "Engine": "smidgen.engine.engine",
    "ModelConfig": "smidgen.contracts.config",
    "PoolingParams": "smidgen.contracts.pooling.params",
    "Predictor": "smidgen.server.predictor",
    "Request": "smidgen.contracts.request",
    "SamplingParams": "smidgen.contracts.sampling",
    "serve": "smidgen.server.lifecycle",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'smidgen' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
