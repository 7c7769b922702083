"""Reads the values in a tool call: JSON with the slips that models make, Python's literals, and Gemma 4's notation.

All are rewritten as JSON and given to the JSON parser, so nothing that a model writes is ever run.
"""

import json
import math
import re
from contextlib import suppress
from typing import Any, NoReturn

from jax_engine.text.grammar.notation import BARE_KEY, GEMMA_QUOTE
from jax_engine.text.grammar.parameter_types import BARE_NUMBER, BARE_WORDS, BRACKETS, Types
from jax_engine.text.tools.reader import Reader, Reading

_CLOSING = {"{": "}", "[": "]", "(": ")"}
_LONG_QUOTES = (GEMMA_QUOTE, '"""', "'''")
_DELIMITERS = (*_CLOSING, *_CLOSING.values(), '"', "'", *_LONG_QUOTES)
_BETWEEN_DELIMITERS = re.compile(r"""[^"'<()\[\]{}]+""")
_INSIDE_STRING = {quote: re.compile(rf"(?:[^{quote}\\\n]++|\\[^\n])++") for quote in "\"'"}

# A string with no closing quote matches to the end, or the search would start again at each later quote.
_TOKEN = re.compile(
    r'(?P<long><\|"\|>|"""|\'\'\')(?P<long_text>.*?)(?:(?P<long_end>(?P=long))|\Z)'
    r"""|(?P<quote>["'])(?P<text>(?:[^"'\\]++|\\.|(?!(?P=quote))["'])*+)(?P<end>(?P=quote))?"""
    rf"|(?P<word>{BARE_KEY})(?P<is_key>(?=\s*+[:=]))?"
    r"|,(?=\s*+[)\]}])|[()=]",
    re.DOTALL,
)
_IN_JSON = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]", "=": ":", ",": ""}
_ESCAPE = re.compile(
    r'(?P<json>\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\(?P<code>x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5})|\\\'?|"'
)
_NUMBER = re.compile(BARE_NUMBER)


def _not_json(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(strict=False, parse_constant=_not_json)


def _json_escape(match: re.Match[str]) -> str:
    """As in Python, a backslash that begins no escape stands for itself."""
    if match["code"]:
        return json.dumps(chr(int(match["code"][1:], 16)))[1:-1]
    return match["json"] or {'"': '\\"', "\\'": "'", "\\": "\\\\"}[match[0]]


def _json_token(match: re.Match[str]) -> str:
    if match["long"] or match["quote"]:
        if not (match["long_end"] or match["end"]):
            raise ValueError("a string has no end")
        text = match["long_text"] or match["text"] or ""
        return json.dumps(text) if match["long"] == GEMMA_QUOTE else f'"{_ESCAPE.sub(_json_escape, text)}"'
    return json.dumps(match[0]) if match["is_key"] is not None else _IN_JSON.get(match[0], match[0])


def parse_value(text: str) -> Any:
    """Raises a ValueError if the text is not a value."""
    try:
        with suppress(ValueError):
            return _DECODER.decode(text)
        return _DECODER.decode(_TOKEN.sub(_json_token, text))
    except RecursionError:
        raise ValueError("the value is nested too deeply") from None


def typed_value(text: str, types: Types) -> Any:
    """Reads a bare value as one of these types. What does not convert stays a string.

    Where a string is allowed, only an exact spelling converts, since the grammar must keep strings clear of them all.
    """
    spelling = text if "string" in types else text.strip()
    for kind, words in BARE_WORDS.items():
        word = spelling if "string" in types else spelling.capitalize().replace("Null", "null")
        if kind in types and word in words:
            return words[word]
    with suppress(ValueError):
        if "integer" in types and _NUMBER.fullmatch(spelling):
            number = parse_value(spelling)
            if isinstance(number, int) or (math.isfinite(number) and "number" in types):
                return number
            if number.is_integer():
                return int(number)
        if any(spelling.startswith(bracket) for kind, bracket in BRACKETS.items() if kind in types):
            return parse_value(spelling)
    return text


def read_bracketed(reader: Reader, stops: tuple[str, ...] = (), opened: str = "") -> Reading[tuple[str, str]]:
    """Reads from an opening bracket until the brackets balance. Returns that text, and the brackets that it lacks.

    It also ends before any of `stops`, so that a malformed call does not swallow the next. `opened` is the first
    bracket, if that has been read already. One brace too many or too few before a list's end is put right.
    """
    if not (opened := opened or (yield from reader.read_marker(*_CLOSING))):
        raise ValueError("no bracket opens the value")
    parts = [opened]
    expected = [_CLOSING[opened]]
    while expected:
        parts.append((yield from reader.read_while(_BETWEEN_DELIMITERS)))
        delimiter = yield from reader.peek(*_DELIMITERS, *stops)
        if delimiter not in _DELIMITERS:
            break
        yield from reader.read_marker(delimiter)
        if delimiter in _CLOSING:
            expected.append(_CLOSING[delimiter])
        elif delimiter in _LONG_QUOTES:
            delimiter += (yield from reader.read_until(delimiter)) + (yield from reader.read_marker(delimiter))
        elif delimiter in _INSIDE_STRING:
            delimiter += yield from _read_string(reader, delimiter, stops)
        elif delimiter == expected[-1]:
            expected.pop()
        elif delimiter == "]" and expected == ["]", "}"]:
            delimiter = "}]"
            expected.clear()
        elif delimiter == "}" and expected == ["]"]:
            delimiter = ""
        else:
            raise ValueError("the brackets do not match")
        parts.append(delimiter)
    return "".join(parts), "".join(reversed(expected))


def _read_string(reader: Reader, quote: str, stops: tuple[str, ...]) -> Reading[str]:
    """Reads the rest of a string. It may hold raw line breaks, but a stop after one shows that it has no end."""
    parts = []
    while True:
        parts.append((yield from reader.read_while(_INSIDE_STRING[quote])))
        parts.append(found := (yield from reader.read_marker(quote, "\\", "\n")))
        if found == quote:
            return "".join(parts)
        if found == "\\":
            parts.append((yield from reader.read_marker(quote, "\\")))
        elif not found or (yield from reader.peek(*stops)):
            raise ValueError("a string has no end")
