"""Why a call was not served. A `ValueError` is a bad request. Each transport gives these its own statuses."""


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
    """The request ended with an error of its own."""
