"""Strict JSON in ASCII, so that no character of a model's can end a line of a stream or of a batch output."""

import json
from array import array
from collections.abc import Iterator
from itertools import islice

from jax_engine.core.pacing import pause

as_json = json.JSONEncoder(allow_nan=False, check_circular=False, separators=(",", ":"), default=list).encode

_ITEMS_AT_ONCE = 64


def fragments(value: object, is_choices: bool = False) -> Iterator[str]:
    """A value's JSON, a little at a time. An iterator is written as a list, and is read only as far as is asked for."""
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else ''}{as_json(key)}:"
            yield from fragments(item, key == "choices")
        yield "}"
    elif isinstance(value, list | tuple | array | Iterator):
        items, comma = iter(value), ""
        yield "["
        while some := list(islice(items, 1 if is_choices else _ITEMS_AT_ONCE)):
            pause()
            yield comma
            yield from fragments(some[0]) if is_choices else [as_json(some)[1:-1]]
            comma = ","
        yield "]"
    else:
        yield as_json(value)
