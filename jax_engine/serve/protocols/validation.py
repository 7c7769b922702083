"""Turns pydantic's errors into an `InvalidRequestError` that names the field."""

from typing import Any

from pydantic import ValidationError

from jax_engine.core.checks import InvalidRequestError


def as_refusal(error: ValidationError, body: object) -> InvalidRequestError:
    """A union fails once for each of its members. The one that read furthest is what the caller meant.

    Of those that read equally far, one that did not even take the value's type says least.
    """
    located = [(_location(detail, body), detail) for detail in error.errors(include_url=False, include_input=False)]
    steps, deepest = max(located, key=lambda pair: (len(pair[0]), not _is_wrong_type(pair[1])))
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in steps).removeprefix(".")
    if deepest["type"] != "value_error":
        # Pydantic's own words for this error name one of our classes.
        reason = "Input should be a JSON object" if deepest["type"] == "model_type" else deepest["msg"]
        return InvalidRequestError(path or None, f"{path}: {reason}" if path else reason)
    cause = deepest["ctx"]["error"]
    if not isinstance(cause, InvalidRequestError):
        raise cause  # One of our validators has a bug.
    return cause.renamed(f"{path}.{cause.field}") if path else cause


def _is_wrong_type(error: Any) -> bool:
    return error["type"].endswith("_type") or error["type"] == "literal_error"


def _location(error: Any, value: Any) -> list[str | int]:
    """The steps of an error's location that are in the body. Pydantic adds the names of union members."""
    steps = []
    for step in error["loc"]:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            steps.append(step)
            value = value[step]
    missing = error["type"] == "missing" and steps[-1:] != [error["loc"][-1]]
    return [*steps, error["loc"][-1]] if missing else steps
