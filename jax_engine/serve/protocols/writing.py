"""Strict JSON in ASCII, so that no character that a model writes can end a line of a stream or of a batch output."""

import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from io import StringIO
from itertools import islice

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.pacing import pause

_ENCODER = json.JSONEncoder(allow_nan=False, check_circular=False, separators=(",", ":"), default=list)
as_json = _ENCODER.encode

_LISTS_OF_LARGE_ITEMS = ("choices", "data", "results")
_ITEMS_AT_ONCE = 64
_CHARACTERS_AT_ONCE = 2**16


@dataclass(frozen=True)
class Prewritten:
    """A value's JSON, which `fragments` takes as the value of a key."""

    text: str


def prewritten(field: str, value: object) -> Prewritten:
    """Writes a caller's value that a reply repeats. It may be large, so other threads get to run meanwhile."""
    text = StringIO()
    try:
        for piece in _ENCODER.iterencode(value):
            pause()
            text.write(piece)
    except ValueError:
        raise InvalidRequestError(field, f"{field} may hold only finite numbers") from None
    return Prewritten(text.getvalue())


def fragments(value: object, has_large_items: bool = False) -> Iterator[str]:
    """Yields a value's JSON a little at a time. An iterator is written as a list, and is read lazily.

    The items of a few lists can each be large, so they are split up too. Other lists are written in batches.
    """
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else ''}{as_json(key)}:"
            yield from fragments(item, key in _LISTS_OF_LARGE_ITEMS)
        yield "}"
    elif isinstance(value, list | tuple | array | Iterator):
        items = iter(value)
        comma = ""
        yield "["
        while batch := list(islice(items, 1 if has_large_items else _ITEMS_AT_ONCE)):
            pause()
            yield comma
            yield from fragments(batch[0]) if has_large_items else [as_json(batch)[1:-1]]
            comma = ","
        yield "]"
    elif isinstance(value, Prewritten):
        for start in range(0, len(value.text), _CHARACTERS_AT_ONCE):
            yield value.text[start : start + _CHARACTERS_AT_ONCE]
    else:
        yield as_json(value)
