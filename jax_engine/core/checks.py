"""The one refusal, and the checks of values from outside. Each returns a plain Python value, or refuses by name."""

import json
import reprlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


class InvalidRequestError(ValueError):
    """What the caller asked for cannot be done. `field` is the argument at fault, or None if no single one is.

    A server answers it with 400 or INVALID_ARGUMENT. It takes any other exception for a fault of its own.
    """

    def __init__(self, field: str | None, message: str) -> None:
        super().__init__(field, message)
        self.field, self.message = field, message

    def __str__(self) -> str:
        return self.message

    def renamed(self, field: str) -> "InvalidRequestError":
        """The same refusal, for a protocol that has another name for the field."""
        return InvalidRequestError(field, self.message.replace(self.field, field, 1) if self.field else self.message)


def shown(value: object) -> str:
    """A short form on one line, whatever the value holds."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a value too large to print"


def _refusal(name: str, each: bool, rule: str, value: object) -> InvalidRequestError:
    """`each` says that the value is one item of the field."""
    return InvalidRequestError(name, f"{'each item of ' * each}{name} must be {rule}, not {shown(value)}")


def integer(name: str, value: object, lowest: int, highest: int, each: bool = False) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not lowest <= int(value) <= highest:
        raise _refusal(name, each, f"an integer from {lowest} to {highest}", value)
    return int(value)


def number(name: str, value: Any, lowest: float, highest: float, above: bool = False, each: bool = False) -> float:
    """`above` leaves out the lowest value itself."""
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            real = float(value)  # NumPy would round the bounds to the value's own type, which may make them infinite.
            if (lowest < real if above else lowest <= real) and real <= highest:  # NaN fails every comparison.
                return real
    start = f"above {lowest:g} and at most" if above else f"from {lowest:g} to"
    raise _refusal(name, each, f"a number {start} {highest:g}", value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise _refusal(name, False, "True or False", value)
    return bool(value)


def text(name: str, value: object, longest: int, each: bool = False) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= longest:
        raise _refusal(name, each, f"a string of 1 to {longest} characters", value)
    return value


def plain(value: object) -> object:
    """Any library's array as Python values."""
    return value.tolist() if hasattr(value, "tolist") else value


def items(name: str, value: object, most: int) -> list[object]:
    listed = plain(value)
    if not isinstance(listed, Collection) or isinstance(listed, str | bytes | Mapping):
        raise _refusal(name, False, "a list", value)
    if len(listed) > most:
        raise InvalidRequestError(name, f"{name} may hold at most {most} items, not {len(listed)}")
    return list(listed)


def token_ids(name: str, value: object, vocab_size: int, most: int) -> tuple[int, ...]:
    return tuple(
        id if type(id) is int and 0 <= id < vocab_size else integer(name, id, 0, vocab_size - 1, each=True)
        for id in items(name, value, most)
    )


def json_object(file: Path) -> dict[str, Any]:
    """What a model's file holds, or nothing if there is no such file."""
    if not file.exists():
        return {}
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{file} must hold a JSON object")
    return content
