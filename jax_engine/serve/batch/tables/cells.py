"""The values that cells hold, whatever the file: JSON's values, in columns that each have a kind."""

import base64
import json
import math
import sys
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

import numpy as np

from jax_engine.core import checks

# What a column holds, for the formats that have types. A list or an object in a "text" column is written as its JSON.
Kind = Literal["text", "integer", "number", "boolean", "texts", "integers", "numbers", "booleans", "vector"]
Cells = dict[str, Any]  # a row, by the names of its columns

_LISTED_NAMES = 12
_LARGEST_EXACT = 2**53  # A larger integer, such as a seed, may have lost its last digits in a column of floats.


def json_value(cell: object) -> Any:
    """A value of Arrow's, NumPy's or pandas' as JSON's. NaN and NA are null, bytes base64, and dates are text."""
    if isinstance(cell, str | int | None):
        return cell
    if isinstance(cell, np.datetime64 | np.timedelta64) and np.datetime_data(cell.dtype)[0] == "ns":
        cell = cell.astype(cell.dtype.name.replace("[ns]", "[us]"))  # Otherwise it would become an integer.
    if isinstance(cell, np.float32):  # Python would show 0.1 as 0.10000000149011612.
        cell = float(str(cell))
    value = checks.plain(cell)
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, Mapping):
        return {key: json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(json_value, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    pandas = sys.modules.get("pandas")  # A cell can hold pandas' NA only if pandas has been imported.
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return None
    return value if isinstance(value, int | None) else str(value)


def restored(value: Any) -> Any:
    """Undoes what a table does to a JSON value: it gives a row every key that any row has, and integers as floats."""
    if isinstance(value, dict):
        return {key: restored(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(restored, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < _LARGEST_EXACT else value


as_json = json.JSONEncoder(ensure_ascii=False).encode  # It leaves other alphabets readable.


def as_text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else as_json(value)


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def listed(names: Iterable[str]) -> str:
    """Columns' names, for a message."""
    shown = [checks.shown(name) for name in names]
    rest = len(shown) - _LISTED_NAMES
    return ", ".join(shown[:_LISTED_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def loose_name(name: str) -> str:
    """What is left of a column's name without the differences that people do not see or mean."""
    visible = (character for character in name if unicodedata.category(character) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", "".join(visible)).casefold().split())


def find_columns(names: Iterable[str], columns: Collection[str]) -> dict[str, str]:
    """For each name that has one, the column of that name, or else the only one that differs in case or spacing."""
    by_loose_name: dict[str, list[str]] = {}
    for column in columns:
        by_loose_name.setdefault(loose_name(str(column)), []).append(column)
    found = {}
    for name in names:
        similar = by_loose_name.get(loose_name(name), [])
        if len(similar) > 1 and name not in similar:
            raise ValueError(f"the column {checks.shown(name)} could be any of {listed(similar)}; spell it exactly")
        if similar:
            found[name] = name if name in similar else similar[0]
    return found
