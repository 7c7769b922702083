"""The service's errors as statuses and OpenAI's error objects."""

import re
from http import HTTPStatus
from typing import Any

from pydantic import ValidationError

from jax_engine.serve import errors
from jax_engine.serve.openai.bodies import Json

STATUSES: dict[type[Exception], HTTPStatus] = {
    ValueError: HTTPStatus.BAD_REQUEST,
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


def refusal(error: Exception, fields: Json) -> Json:
    """`error` is one of `STATUSES`, and `fields` is the body if it has been parsed."""
    status = next(status for kind, status in STATUSES.items() if isinstance(error, kind))
    if isinstance(error, ValidationError):
        return error_object(status, *_invalid(error, fields))
    at_fault = isinstance(error, ValueError | errors.UnknownModelError)
    return error_object(status, str(error), _first_named(str(error), fields) if at_fault else None)


def _first_named(message: str, fields: Json) -> str | None:
    """Every check names its field before any other."""
    sampling = fields.get("sampling_params")
    for word in re.findall(r"[\w']+", message[:_LONGEST_MESSAGE]):
        if word in fields or (isinstance(sampling, dict) and word in sampling):
            return word
    return None


def _invalid(error: ValidationError, fields: Json) -> tuple[str, str | None]:
    """A union fails once for each of its members. The one that read furthest is what the caller meant."""
    found = [(_place(each, fields), each["msg"]) for each in error.errors(include_url=False, include_input=False)]
    place, complaint = max(found, key=lambda each: len(each[0]))
    complaint = complaint.removeprefix("Value error, ")
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in place).removeprefix(".")
    message = f"{path}: {complaint}" if path else complaint
    inner = [step for step in place if step != "sampling_params"]
    return message, str(inner[0]) if inner else _first_named(complaint, fields) or path or None


def _place(error: Any, value: Any) -> list[str | int]:
    """The steps of an error's location that are in the body. Pydantic adds the names of union members."""
    place = []
    for step in error["loc"]:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            place.append(step)
            value = value[step]
    missing = error["type"] == "missing" and place[-1:] != [error["loc"][-1]]
    return [*place, error["loc"][-1]] if missing else place
