"""The one place that imports kserve, whose import parses sys.argv and exits on a flag that it finds ambiguous."""

import sys

_PLAIN_FLAGS = ("--workers", "--protocol", "--event-loop", "--timeout-keep-alive")  # its others have an underscore


def _is_safe(argument: str) -> bool:
    """Keeps KServe's own flags for a stock ModelServer, and hides what it would take for their abbreviations."""
    flag = argument.partition("=")[0]
    return not flag.startswith("--") or "_" in flag or flag in _PLAIN_FLAGS


_argv = sys.argv
sys.argv = list(filter(_is_safe, _argv))
try:
    from kserve import InferOutput, InferRequest, InferResponse, Model, ModelRepository
    from kserve.errors import InferenceError, InvalidInput, ModelNotFound, ModelNotReady, ServerNotReady
    from kserve.model_server import app
    from kserve.protocol.dataplane import DataPlane
    from kserve.protocol.model_repository_extension import ModelRepositoryExtension
    from kserve.protocol.rest.server import RESTServer
finally:
    sys.argv = _argv

__all__ = [
    "DataPlane",
    "InferOutput",
    "InferRequest",
    "InferResponse",
    "InferenceError",
    "InvalidInput",
    "Model",
    "ModelNotFound",
    "ModelNotReady",
    "ModelRepository",
    "ModelRepositoryExtension",
    "RESTServer",
    "ServerNotReady",
    "app",
]
