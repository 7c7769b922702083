"""A caller's bytes as a JSON object, in bounded time and memory."""

import json
import re

from jax_engine.core import checks
from jax_engine.serve.openai.bodies import Json

MAX_JSON_DEPTH = 128
MAX_JSON_MARKS = 2**19  # strings and brackets
MAX_JSON_ITEMS = 2**21  # counted by their commas; each can cost tens of bytes once parsed
_DIGITS_READ = 400  # An integer this long is already beyond every field's range, and beyond a float's.

# A string that is never closed matches too, or each quote in it would start another search to the end.
_MARK = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[\[\]{}]|\Z', re.DOTALL)


def parse_object(raw: bytes | bytearray) -> Json:
    """NaN, infinities and huge integers pass, so that the check of their field can name it."""
    _check_shape(raw)
    try:
        # A hook written in Python also lets other threads run during a long list of ids.
        fields = json.loads(raw.decode("utf-8-sig"), parse_int=lambda digits: int(digits[:_DIGITS_READ]))
    except ValueError as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"the body must be a JSON object, not {checks.shown(fields)}")
    return fields


def _check_shape(raw: bytes | bytearray) -> None:
    depth = items = end = 0
    field = slice(0)  # the last string of the outermost object, which is the name of any list or object after it
    for marks, match in enumerate(_MARK.finditer(raw)):
        start = match.start()
        items, end, mark = items + raw.count(b",", end, start), match.end(), raw[start : start + 1]
        if mark != b'"':
            depth += 1 if mark in (b"[", b"{") else -1
        elif depth == 1:
            field = slice(start + 1, min(end - 1, start + 65))
        if depth > MAX_JSON_DEPTH or marks > MAX_JSON_MARKS or items > MAX_JSON_ITEMS:
            name = raw[field].decode(errors="replace") or "the body"
            raise ValueError(
                f"{name} takes the JSON past its limits: nesting {MAX_JSON_DEPTH} deep, "
                f"{MAX_JSON_ITEMS} items, and {MAX_JSON_MARKS} strings and brackets"
            )
