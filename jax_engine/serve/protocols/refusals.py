"""Turns the service's errors into refusals, which have an HTTP status, and those into each protocol's error object."""

import re
from http import HTTPStatus
from typing import NamedTuple

from jax_engine.core.checks import InvalidRequestError, PromptTooLongError
from jax_engine.serve import errors
from jax_engine.serve.protocols.bodies import Json

RESPONSES_PATH = "/v1/responses"
MESSAGES_PATH = "/v1/messages"

STATUSES: dict[type[Exception], HTTPStatus] = {
    InvalidRequestError: HTTPStatus.BAD_REQUEST,
    errors.AbortedError: HTTPStatus.BAD_REQUEST,
    errors.UnauthenticatedError: HTTPStatus.UNAUTHORIZED,
    errors.ForbiddenError: HTTPStatus.FORBIDDEN,
    errors.UnknownModelError: HTTPStatus.NOT_FOUND,
    errors.SlowReaderError: HTTPStatus.REQUEST_TIMEOUT,
    errors.QueueFullError: HTTPStatus.TOO_MANY_REQUESTS,
    errors.RequestFailedError: HTTPStatus.INTERNAL_SERVER_ERROR,
    errors.UnavailableError: HTTPStatus.SERVICE_UNAVAILABLE,
    errors.StorageError: HTTPStatus.INTERNAL_SERVER_ERROR,
}
_LONGEST_MESSAGE = 1000  # A template's or a grammar's complaint may quote all that it was given.


class _Names(NamedTuple):
    """What each protocol calls the errors of one status."""

    vllm_type: str
    openai_type: str
    openai_code: str | None
    anthropic_type: str


_NAMES = {
    400: _Names("BadRequestError", "invalid_request_error", None, "invalid_request_error"),
    401: _Names("AuthenticationError", "invalid_request_error", "invalid_api_key", "authentication_error"),
    403: _Names("PermissionDeniedError", "invalid_request_error", None, "permission_error"),
    404: _Names("NotFoundError", "invalid_request_error", None, "not_found_error"),
    408: _Names("RequestTimeoutError", "server_error", "server_error", "timeout_error"),
    413: _Names("BadRequestError", "invalid_request_error", None, "request_too_large"),
    429: _Names("RateLimitError", "rate_limit_error", "rate_limit_exceeded", "rate_limit_error"),
    500: _Names("InternalServerError", "server_error", "server_error", "api_error"),
    503: _Names("ServiceUnavailableError", "server_error", "server_error", "overloaded_error"),
}


class Refusal(NamedTuple):
    """Why a call was not answered, in no protocol's shape yet."""

    status: int
    message: str
    param: str | None = None
    too_long: PromptTooLongError | None = None
    is_for_image: bool = False  # whether it is because the model takes only text

    @property
    def names(self) -> _Names:
        return _NAMES.get(self.status, _NAMES[400])

    @property
    def is_unknown_model(self) -> bool:
        return (self.status, self.param) == (404, "model")


def refusal(error: Exception) -> Refusal:
    """The refusal for any exception. One that is not in `STATUSES` is an internal error, and is logged."""
    shown = error if isinstance(error, tuple(STATUSES)) else errors.internal_error(error)
    errors.drop_frames(error)
    status = next(status for kind, status in STATUSES.items() if isinstance(shown, kind))
    field = shown.field if isinstance(shown, InvalidRequestError | errors.UnknownModelError) else None
    # `param` is the outermost name in the field's path. /inference/v1/generate nests what other routes have at the top.
    param = field and re.split(r"\W", field.removeprefix("sampling_params."))[0]
    message = str(shown)[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
    too_long = shown if isinstance(shown, PromptTooLongError) else None
    return Refusal(int(status), message, param, too_long, isinstance(shown, errors.TextOnlyModelError))


def error_object(refused: Refusal, path: str) -> Json:
    """The refusal in the shape of the protocol that this path belongs to."""
    if f"{path}/".startswith(f"{MESSAGES_PATH}/"):
        return _anthropic_error(refused)
    if f"{path}/".startswith(f"{RESPONSES_PATH}/"):
        return _openai_error(refused)
    return _vllm_error(refused)


def _vllm_error(refused: Refusal) -> Json:
    kind = refused.names.vllm_type
    return {"error": {"message": refused.message, "type": kind, "param": refused.param, "code": refused.status}}


def _openai_error(refused: Refusal) -> Json:
    code = refused.names.openai_code
    if refused.too_long:
        code = "context_length_exceeded"
    elif refused.is_unknown_model:
        code = "model_not_found"
    kind = refused.names.openai_type
    return {"error": {"message": refused.message, "type": kind, "param": refused.param, "code": code}}


def _anthropic_error(refused: Refusal) -> Json:
    message = refused.message
    if too_long := refused.too_long:
        # Clients parse these very words. A prompt that just fills the context is refused too, as it leaves no room.
        maximum = min(too_long.max_model_len, too_long.tokens - 1)
        message = f"prompt is too long: {too_long.tokens} tokens > {maximum} maximum"
    elif refused.is_for_image:
        # On exactly these words Claude Code replaces the image with a note. On any others, every later turn fails too.
        message = "jax-engine does not support image input."
    elif refused.is_unknown_model:
        message += ". Claude Code takes it from ANTHROPIC_MODEL and ANTHROPIC_DEFAULT_{HAIKU,SONNET,OPUS,FABLE}_MODEL"
    error: Json = {"type": refused.names.anthropic_type, "message": message}
    if refused.param == "thread":
        error["details"] = {"error_code": "thread_not_found"}  # The SDK then sends the whole conversation.
    return {"type": "error", "error": error}
