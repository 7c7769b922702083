"""Checks of values from outside. Each returns a plain Python value, or raises an error that names the field."""

import copy
import json
import reprlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

import numpy as np

INT64_MIN = -(2**63)
INT64_MAX = 2**63 - 1


class InvalidRequestError(ValueError):
    """What the caller asked for cannot be done. `field` is the argument at fault, or None if no single one is.

    Every refusal of a request has this type. A server answers it with 400 or INVALID_ARGUMENT, and treats any other
    exception as its own fault.
    """

    def __init__(self, field: str | None, message: str) -> None:
        super().__init__(field, message)
        self.field = field
        self.message = message

    def __str__(self) -> str:
        return self.message

    def renamed(self, field: str) -> Self:
        """The same refusal, for a protocol that has another name for the field."""
        error = copy.copy(self)
        error.field = field
        error.message = self.message.replace(self.field, field, 1) if self.field else self.message
        error.args = (error.field, error.message)
        return error


class PromptTooLongError(InvalidRequestError):
    """The prompt does not fit in the context. An agent that recognises this shortens its history and tries again."""

    def __init__(self, field: str | None, message: str, max_model_len: int = 0, tokens: int | None = None) -> None:
        """`tokens` is as many as were counted. Counting stops once past the context, so the prompt may have more.

        Copying or unpickling an exception passes only the first two arguments, and then restores its attributes.
        """
        super().__init__(field, message)
        self.max_model_len = max_model_len
        self.tokens = tokens or max_model_len + 1


def shown(value: object) -> str:
    """The value as an error message shows it: short and on one line, whatever it holds."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a value too large to print"


def _refusal(name: str, is_item: bool, rule: str, value: object) -> InvalidRequestError:
    """`is_item` says that the value is one item of the field, and not the whole field."""
    subject = f"each item of {name}" if is_item else name
    return InvalidRequestError(name, f"{subject} must be {rule}, not {shown(value)}")


def integer(name: str, value: object, lowest: int, highest: int, is_item: bool = False) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not lowest <= int(value) <= highest:
        raise _refusal(name, is_item, f"an integer from {lowest} to {highest}", value)
    return int(value)


def number(name: str, value: Any, lowest: float, highest: float, above: bool = False, is_item: bool = False) -> float:
    """`above` leaves out the lowest value itself."""
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            real = float(value)  # NumPy would round the bounds to the value's own type, which may make them infinite.
            if (lowest < real if above else lowest <= real) and real <= highest:  # NaN fails every comparison.
                return real
    start = f"above {lowest:g} and at most" if above else f"from {lowest:g} to"
    raise _refusal(name, is_item, f"a number {start} {highest:g}", value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise _refusal(name, False, "True or False", value)
    return bool(value)


def text(name: str, value: object, longest: int, is_item: bool = False) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= longest:
        raise _refusal(name, is_item, f"a string of 1 to {longest} characters", value)
    return value


def plain(value: object) -> object:
    """Converts an array of any library to Python values, and returns anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def items(name: str, value: object, most: int) -> list[object]:
    listed = plain(value)
    if not isinstance(listed, Collection) or isinstance(listed, str | bytes | Mapping):
        raise _refusal(name, False, "a list", value)
    if len(listed) > most:
        raise InvalidRequestError(name, f"{name} may hold at most {most} items, not {len(listed)}")
    return list(listed)


def one_per_prompt(name: str, value: object, count: int) -> list[Any]:
    """A list must have an item for each prompt. Any other value serves all of them."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise InvalidRequestError(name, f"{name} has {len(value)} items for {count} prompts")
    return list(value)


def token_ids(name: str, value: object, vocab_size: int, most: int) -> tuple[int, ...]:
    return tuple(
        id if type(id) is int and 0 <= id < vocab_size else integer(name, id, 0, vocab_size - 1, is_item=True)
        for id in items(name, value, most)
    )


def json_object(file: Path) -> dict[str, Any]:
    """Reads one of a model's JSON files. A missing file gives an empty dict."""
    if not file.exists():
        return {}
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{file} must hold a JSON object")
    return content
