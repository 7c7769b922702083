"""Why a call was not served. Each transport maps these, and `InvalidRequestError`, to its statuses."""

import logging

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.updates import NOT_FINITE

logger = logging.getLogger(__name__)


class UnauthenticatedError(Exception):
    """The call has no key, or a wrong one."""


class ForbiddenError(Exception):
    """The operator has not turned on what the call asks for."""


class UnknownModelError(Exception):
    """The call names a model or an adapter that is not served."""

    def __init__(self, message: str, field: str = "model") -> None:
        super().__init__(message)
        self.field = field


class TextOnlyModelError(InvalidRequestError):
    """The call has an image, and the model takes none. An agent that recognises this goes on without the image."""


class QueueFullError(Exception):
    """The server is at one of its limits, and the tenant already has its fair share of it."""


class UnavailableError(Exception):
    """The server is starting, asleep, stopping or broken."""


class EngineUnavailableError(UnavailableError):
    """The engine has stopped. The message leaves out the cause, which could reveal another caller's request."""

    def __init__(self) -> None:
        super().__init__("the engine has stopped; the server's log has the cause")


class StorageError(Exception):
    """An update could not read or write its files. Only the admin sees the message."""

    def __init__(self, cause: OSError) -> None:
        advice = "The server must be able to read the files, and its TMPDIR needs room for uploads and the old weights"
        super().__init__(f"the update failed: {cause}. {advice}")


class AbortedError(Exception):
    """The caller aborted a request for embeddings or scores, whose reply has no finish reason to say so."""


class SlowReaderError(Exception):
    """The caller left too much output unread, so its request was aborted."""


class UnknownHandleError(Exception):
    """A peer asks for pages or features that are not held for that tenant."""


class PeerMismatchError(Exception):
    """A peer asks for pages or features that are of another model or prompt than its own."""


class RequestFailedError(Exception):
    """The request failed inside the server. An exception's text could hold anything, so it goes only to the log."""

    def __init__(self, cause: object) -> None:
        super().__init__(NOT_FINITE if cause == NOT_FINITE else "the request failed; the server's log has the cause")


def internal_error(error: Exception) -> RequestFailedError:
    """Logs an unexpected exception, and returns the error to show the caller instead."""
    logger.error("A request failed", exc_info=error)
    return RequestFailedError(error)


def drop_frames(error: BaseException) -> None:
    """Frees the request's body now. A traceback holds it in a cycle, which would wait for the garbage collector."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
