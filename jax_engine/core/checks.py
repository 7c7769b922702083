"""Range checks for values from outside. Each returns a plain Python value, or raises a ValueError that names it."""

import reprlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import numpy as np

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def shown(value: object) -> str:
    """A short form on one line, whatever the value holds."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a value too large to print"


def integer(name: str, value: object, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not lowest <= int(value) <= highest:
        raise ValueError(f"{name} must be an integer from {lowest} to {highest}, not {shown(value)}")
    return int(value)


def number(name: str, value: Any, lowest: float, highest: float, above: bool = False) -> float:
    """`above` leaves out the lowest value itself."""
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            real = float(value)  # NumPy would round the bounds to the value's own type, which may make them infinite.
            if (lowest < real if above else lowest <= real) and real <= highest:  # NaN fails every comparison.
                return real
    start = f"above {lowest:g} and at most" if above else f"from {lowest:g} to"
    raise ValueError(f"{name} must be a number {start} {highest:g}, not {shown(value)}")


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {shown(value)}")
    return bool(value)


def text(name: str, value: object, longest: int) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= longest:
        raise ValueError(f"{name} must be a string of 1 to {longest} characters, not {shown(value)}")
    return value


def plain(value: object) -> object:
    """Any library's array as Python values."""
    return value.tolist() if hasattr(value, "tolist") else value


def items(name: str, value: object, most: int) -> list[object]:
    listed = plain(value)
    if not isinstance(listed, Collection) or isinstance(listed, str | bytes | Mapping):
        raise ValueError(f"{name} must be a list, not {shown(value)}")
    if len(listed) > most:
        raise ValueError(f"{name} may hold at most {most} items, not {len(listed)}")
    return list(listed)


def token_ids(name: str, value: object, vocab_size: int, most: int) -> tuple[int, ...]:
    label = f"each id in {name}"
    return tuple(
        id if type(id) is int and 0 <= id < vocab_size else integer(label, id, 0, vocab_size - 1)
        for id in items(name, value, most)
    )
