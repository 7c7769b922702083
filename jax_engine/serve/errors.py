"""Why a call was not served. A `ValueError` is a bad request. Each transport gives these its own statuses."""

from jax_engine.core.updates import NOT_FINITE


class UnauthenticatedError(Exception):
    """The call has no key, or a wrong one."""


class UnknownModelError(Exception):
    """The call names a model that is not the one served."""


class QueueFullError(Exception):
    """The caller has its share of a full queue."""


class UnavailableError(Exception):
    """The server is starting, stopping or broken."""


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
