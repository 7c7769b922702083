"""Pydantic's errors as refusals."""

from typing import Any

from pydantic import ValidationError

from jax_engine.core.checks import InvalidRequestError


def as_refusal(error: ValidationError, body: object) -> InvalidRequestError:
    """A union fails once for each of its members. The one that read furthest is what the caller meant."""
    found = [(_place(each, body), each) for each in error.errors(include_url=False, include_input=False)]
    place, worst = max(found, key=lambda each: len(each[0]))
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in place).removeprefix(".")
    if worst["type"] != "value_error":
        return InvalidRequestError(path or None, f"{path}: {worst['msg']}" if path else worst["msg"])
    if not isinstance(own := worst["ctx"]["error"], InvalidRequestError):
        raise own  # One of our validators has a bug.
    return own.renamed(f"{path}.{own.field}") if path else own


def _place(error: Any, value: Any) -> list[str | int]:
    """The steps of an error's location that are in the body. Pydantic adds the names of union members."""
    place = []
    for step in error["loc"]:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            place.append(step)
            value = value[step]
    missing = error["type"] == "missing" and place[-1:] != [error["loc"][-1]]
    return [*place, error["loc"][-1]] if missing else place
