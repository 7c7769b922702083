"""Why a call was not served. Each transport gives these, and `InvalidRequestError`, its own statuses."""

import logging

from jax_engine.core.updates import NOT_FINITE

logger = logging.getLogger(__name__)


class UnauthenticatedError(Exception):
    """The call has no key, or a wrong one."""


class UnknownModelError(Exception):
    """The call names a model that is not the one served."""

    field = "model"


class QueueFullError(Exception):
    """The caller has its share of a full queue."""


class UnavailableError(Exception):
    """The server is starting, stopping or broken."""


class EngineUnavailableError(UnavailableError):
    def __init__(self) -> None:
        super().__init__("the engine has stopped; the server's log has the cause")  # which could tell of another caller


class SlowReaderError(Exception):
    """The caller left too much output unread, so its request was aborted."""


class UnknownHandleError(Exception):
    """A peer asks for pages that are not held for that tenant."""


class MismatchError(Exception):
    """A peer asks for pages that are of another model or prompt than its own."""


class RequestFailedError(Exception):
    """The request ended with a fault of ours. An exception's text could hold anything, so it stays in the log."""

    def __init__(self, cause: object) -> None:
        super().__init__(NOT_FINITE if cause == NOT_FINITE else "the request failed; the server's log has the cause")


def our_fault(error: Exception) -> RequestFailedError:
    """Logs any other exception, and returns what the caller is told in its place."""
    logger.error("A request failed", exc_info=error)
    return RequestFailedError(error)


def drop_frames(error: BaseException) -> None:
    """A traceback's frames hold the request's body, in a cycle that could wait long for the garbage collector."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
