"""The one mapping from a failure to what the caller is told."""

import logging
from typing import NamedTuple

from grpc import StatusCode

from smidgen.errors import InvalidRequest, NotReady, SmidgenError
from smidgen.server import sdk

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 16 * 2**20
_MAX_MESSAGE = 1000  # gRPC sends the message in a header, and drops a call whose headers are too large


class NotFound(SmidgenError):
    """There is no such model or version."""


class TooLarge(SmidgenError):
    """The request is above MAX_REQUEST_BYTES."""


class Unsupported(SmidgenError):
    """A part of the protocol that we do not serve."""


class Status(NamedTuple):
    http: int
    grpc: StatusCode
    message: str


# KServe's errors are here because a subclass's hooks may raise them.
_STATUSES = [
    ((InvalidRequest, sdk.InvalidInput), 400, StatusCode.INVALID_ARGUMENT),
    ((NotFound, sdk.ModelNotFound), 404, StatusCode.NOT_FOUND),
    ((TooLarge,), 413, StatusCode.RESOURCE_EXHAUSTED),
    ((Unsupported,), 501, StatusCode.UNIMPLEMENTED),
    ((NotReady, sdk.ModelNotReady, sdk.ServerNotReady), 503, StatusCode.UNAVAILABLE),
    ((SmidgenError, sdk.InferenceError), 500, StatusCode.INTERNAL),
]


def status_of(error: Exception) -> Status:
    for types, http, grpc in _STATUSES:
        if isinstance(error, types):
            return Status(http, grpc, str(error)[:_MAX_MESSAGE])
    log.error("A request failed unexpectedly", exc_info=error)
    return Status(500, StatusCode.INTERNAL, f"internal error ({type(error).__name__}); the server's log has the cause")
