"""Turns the service's errors into HTTP statuses and OpenAI's error objects."""

import re
from http import HTTPStatus

from jax_engine.core.checks import InvalidRequestError
from jax_engine.serve import errors
from jax_engine.serve.protocols.bodies import Json

STATUSES: dict[type[Exception], HTTPStatus] = {
    InvalidRequestError: HTTPStatus.BAD_REQUEST,
    errors.UnauthenticatedError: HTTPStatus.UNAUTHORIZED,
    errors.UnknownModelError: HTTPStatus.NOT_FOUND,
    errors.SlowReaderError: HTTPStatus.REQUEST_TIMEOUT,
    errors.QueueFullError: HTTPStatus.TOO_MANY_REQUESTS,
    errors.RequestFailedError: HTTPStatus.INTERNAL_SERVER_ERROR,
    errors.UnavailableError: HTTPStatus.SERVICE_UNAVAILABLE,
}
_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    408: "RequestTimeoutError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
_LONGEST_MESSAGE = 1000  # A template's or a grammar's complaint may quote all that it was given.


def error_object(status: int, message: str, param: str | None = None) -> Json:
    text = message[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
    kind = _TYPES.get(status, "BadRequestError")
    return {"error": {"message": text, "type": kind, "param": param, "code": int(status)}}


def refusal(error: Exception) -> Json:
    """The error object for any exception. One that is not in `STATUSES` is an internal error, and is logged."""
    shown = error if isinstance(error, tuple(STATUSES)) else errors.internal_error(error)
    errors.drop_frames(error)
    status = next(status for kind, status in STATUSES.items() if isinstance(shown, kind))
    field = shown.field if isinstance(shown, InvalidRequestError | errors.UnknownModelError) else None
    # `param` is the outermost name in the field's path. /inference/v1/generate nests what other routes have at the top.
    param = field and re.split(r"\W", field.removeprefix("sampling_params."))[0]
    return error_object(status, str(shown), param)
