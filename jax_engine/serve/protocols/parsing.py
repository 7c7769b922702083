"""Parses a caller's bytes as a JSON object, in bounded time and memory."""

import json
import re
from collections.abc import Iterator
from itertools import cycle

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.pacing import pause
from jax_engine.serve.protocols.bodies import Json

MAX_JSON_DEPTH = 128
MAX_JSON_MARKS = 2**19  # strings and brackets
MAX_JSON_ITEMS = 2**21  # counted by their commas; each can cost tens of bytes once parsed
MAX_JSON_DIGITS = 1000  # Python is slow to read an integer of thousands of digits, and then refuses to.
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_PIECE_BYTES = 2**16  # No other thread runs during a call into C, so none is given more than this.
# Estimates of the memory of a string or bracket, and of an item, once they are parsed.
_MARK_BYTES = 100
_ITEM_BYTES = 40
_NUMBERS_AT_ONCE = 256
_BRACKET = re.compile(rb"[\[\]{}]")


def parse_object(raw: bytes | bytearray, name: str = "the body") -> Json:
    return parse_and_measure(raw, name)[0]


def parse_and_measure(raw: bytes | bytearray, name: str = "the body") -> tuple[Json, int]:
    """Returns the object, and an estimate of the memory that it takes in addition to its text.

    NaN, infinities and huge integers pass, so that the check of their field can name it.
    """
    size = _check_shape(raw, name)
    should_pause = cycle([False] * (_NUMBERS_AT_ONCE - 1) + [True])

    # Floats are slow to read, and a hook written in Python lets other threads run during a long list of them.
    def parse_float(digits: str) -> float:
        if next(should_pause):
            pause()
        return float(digits)

    try:
        text = raw.decode("utf-8-sig")
        pause()
        fields = json.loads(text, parse_float=parse_float)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InvalidRequestError(None, f"{name} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequestError(None, f"{name} must be a JSON object, not {checks.shown(fields)}")
    return fields, size


def _runs(raw: bytes | bytearray) -> Iterator[tuple[int, bytes | bytearray]]:
    """Splits the text at each unescaped quote and at the end of each piece, and counts the quotes before each run.

    A run with an even count is outside any string.
    """
    quotes = 0
    escape = b""
    for start in range(0, len(raw), _PIECE_BYTES):
        pause()
        piece = (escape + raw[start : start + _PIECE_BYTES]).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        escape = b"\\" if piece.endswith(b"\\") else b""
        runs = piece.split(b'"')
        yield from enumerate(runs, quotes)
        quotes += len(runs) - 1


def _check_shape(raw: bytes | bytearray, name: str) -> int:
    """Checks the limits before the text is parsed, and returns the estimate of its memory."""
    depth = items = brackets = quotes = 0
    key: bytes | bytearray = b""  # the last string of the outermost object, which names any list or object after it
    for quotes, run in _runs(raw):
        deepest = depth
        has_long_number = False
        if quotes % 2 == 0:
            items += run.count(b",")
            has_long_number = len(run) > MAX_JSON_DIGITS and b"0" * (MAX_JSON_DIGITS + 1) in run.translate(
                _DIGITS_AS_ZEROS
            )
            for bracket in _BRACKET.findall(run):
                depth += 1 if bracket in b"[{" else -1
                deepest = max(deepest, depth)
                brackets += 1
        elif depth == 1:
            key = run[:64]
        if (
            has_long_number
            or deepest > MAX_JSON_DEPTH
            or quotes // 2 + brackets > MAX_JSON_MARKS
            or items > MAX_JSON_ITEMS
        ):
            field = key.decode(errors="replace")
            raise InvalidRequestError(
                field or None,
                f"{field or name} takes the JSON past its limits: nesting {MAX_JSON_DEPTH} deep, "
                f"{MAX_JSON_DIGITS} digits, {MAX_JSON_ITEMS} items, and {MAX_JSON_MARKS} strings and brackets",
            )
    return (quotes // 2 + brackets) * _MARK_BYTES + items * _ITEM_BYTES
