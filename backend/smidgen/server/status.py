"""The one mapping from a failure to what the caller is told."""

import logging
import traceback
from typing import Literal, NamedTuple

from grpc import StatusCode

from smidgen.errors import InvalidRequest, NotReady, Overloaded, SmidgenError
from smidgen.server import sdk
from smidgen.system import logs

log = logging.getLogger(__name__)

Outcome = Literal["ok", "invalid", "rejected", "unavailable", "failed", "cancelled"]

_MAX_MESSAGE = 1000  # gRPC sends the message in a header, and drops a call whose headers are too large


class NotFound(SmidgenError):
    """There is no such model or version."""


class Unauthenticated(SmidgenError):
    def __init__(self) -> None:
        super().__init__("the API key is missing or wrong; send it in the header Authorization, as Bearer KEY")


class TooLarge(SmidgenError):
    """The request is above the limit on size."""


class TooSlow(SmidgenError):
    """The caller took too long to send or to read."""


class Unsupported(SmidgenError):
    """A part of the protocol that we do not serve."""


class Status(NamedTuple):
    http: int
    grpc: StatusCode
    message: str


# KServe's errors are here because a subclass's hooks may raise them.
_STATUSES: list[tuple[tuple[type[Exception], ...], int, StatusCode, Outcome]] = [
    ((InvalidRequest, sdk.InvalidInput), 400, StatusCode.INVALID_ARGUMENT, "invalid"),
    ((Unauthenticated,), 401, StatusCode.UNAUTHENTICATED, "invalid"),
    ((NotFound, sdk.ModelNotFound), 404, StatusCode.NOT_FOUND, "invalid"),
    ((TooSlow,), 408, StatusCode.DEADLINE_EXCEEDED, "invalid"),
    ((TooLarge,), 413, StatusCode.RESOURCE_EXHAUSTED, "invalid"),
    ((Overloaded,), 429, StatusCode.RESOURCE_EXHAUSTED, "rejected"),
    ((Unsupported,), 501, StatusCode.UNIMPLEMENTED, "invalid"),
    ((NotReady, sdk.ModelNotReady, sdk.ServerNotReady), 503, StatusCode.UNAVAILABLE, "unavailable"),
    ((SmidgenError, sdk.InferenceError), 500, StatusCode.INTERNAL, "failed"),
]
EXPECTED_ERRORS = tuple(error_type for types, *_ in _STATUSES for error_type in types)


def status_of(error: Exception) -> Status:
    for types, http, grpc, _ in _STATUSES:
        if isinstance(error, types):
            return Status(http, grpc, logs.without_secrets(str(error))[:_MAX_MESSAGE])
    log_unexpected(f"Request {logs.request_id.get()}".strip(), error)
    return Status(500, StatusCode.INTERNAL, f"internal error ({type(error).__name__}); the server's log says where")


def outcome_of(error: BaseException) -> Outcome:
    if not isinstance(error, Exception):
        return "cancelled"
    return next((outcome for types, _, _, outcome in _STATUSES if isinstance(error, types)), "failed")


def log_unexpected(what: str, error: BaseException) -> None:
    """Where it was raised, but not its text, which may quote a prompt or an answer."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.insert(0, link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    frames = ("".join(traceback.format_tb(each.__traceback__)) + type(each).__name__ for each in chain)
    log.error("%s failed unexpectedly, at:\n%s", what, "\nwhich led to:\n".join(frames))
