"""Rewrites a caller's regex for llguidance, so that whatever it matches also matches in JavaScript, Python and Rust.

The caller may check our output with any of the three, and they disagree on which characters beyond ASCII belong to
`\\d`, `\\w`, `\\s` and `.`. So for writing text, a class that uses one is narrowed to what all three accept. For
proving that a text does not match, the functions take `wide=True`, which widens it to what any of them accepts.
"""

import re
from collections.abc import Iterator

from jax_engine.text.grammar.rules import GrammarError

_SPACES = r"\t-\r\x20\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_DIALECTS = (
    # JavaScript, Python and Rust, in that order
    {"d": "0-9", "w": "0-9A-Za-z_", "s": _SPACES + r"\ufeff"},
    {"d": r"\p{Nd}", "w": r"\p{L}\p{N}_", "s": _SPACES + r"\x1c-\x1f\x85"},
    {"d": r"\p{Nd}", "w": r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\u200c\u200d", "s": _SPACES + r"\x85"},
)
_COMMON = {"d": "0-9", "w": "0-9A-Za-z_", "s": _SPACES}

_ESCAPE = r"\\(?:[pPxuU]\{[^}]*\}|[pP].|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)"
_POSIX_CLASS = r"\[:\^?[a-z]+:\]"
_TOKEN = re.compile(rf"{_ESCAPE}|[^\\\[]+|.", re.DOTALL)
_CLASS_OPENER = re.compile(r"\[\^?\]?")
_CLASS_ITEM = re.compile(rf"{_ESCAPE}|{_POSIX_CLASS}|.", re.DOTALL)
_SHORTHAND = re.compile(r"\\(?:([dwsDWS])|.)", re.DOTALL)
# Escapes that JavaScript or Python allows in a class, and Rust does not
_FOREIGN_ESCAPES = {r"\0": r"\x00", r"\b": r"\x08", r"\<": "<", r"\>": ">"}


def class_end(pattern: str, position: int, nested: bool) -> int:
    """Finds the end of the class that opens here. Only in Rust's syntax does a bracket inside it open another."""
    depth = 0
    while item := _CLASS_ITEM.match(pattern, position):
        position = item.end()
        if not depth or (nested and item[0] == "["):
            opener = _CLASS_OPENER.match(pattern, item.start())
            assert opener
            position = opener.end()
            depth += 1
        elif item[0] == "]":
            depth -= 1
            if not depth:
                return position
    raise GrammarError("a regex has an unclosed character class")


def without_set_operators(characters: str) -> str:
    """Escapes `[`, `&&`, `~~` and `--` in a class. They are operators in Rust, but text in JavaScript and Python."""
    opener = "[^" if characters.startswith("[^") else "["
    items = [_FOREIGN_ESCAPES.get(item, item) for item in _CLASS_ITEM.findall(characters[len(opener) : -1])]
    escaped = [f"\\{item}" if item in ("[", "]", "&", "~", "-", "^") else item for item in items]
    position = 0
    while position + 2 < len(items):
        is_range = items[position + 1] == "-" and not any(
            re.match(r"\\[dwsDWSpP]|\[:", item) for item in items[position : position + 3]
        )
        if is_range:
            escaped[position + 1] = "-"
        position += 3 if is_range else 1
    return f"{opener}{''.join(escaped)}]"


def _tokens(regex: str) -> Iterator[str]:
    """Splits a regex in Rust's syntax into classes, escapes and the text between them."""
    position = 0
    while match := _TOKEN.match(regex, position):
        if match[0] == "\\":
            raise GrammarError("a regex ends with a backslash that escapes nothing")
        position = class_end(regex, position, nested=True) if match[0] == "[" else match.end()
        yield regex[match.start() : position]


def _expand_shorthands(token: str, dialect: dict[str, str]) -> str:
    def spelling(match: re.Match[str]) -> str:
        if not (letter := match[1]):
            return match[0]
        negation = "^" if letter.isupper() else ""
        return f"[{negation}{dialect[letter.lower()]}]"

    return _SHORTHAND.sub(spelling, token)


def with_portable_classes(token: str, wide: bool) -> str:
    """Replaces a token that uses a shorthand by the intersection of the dialects' readings, or by their union."""
    if "\\" not in token or not any(_SHORTHAND.findall(token)):
        return token
    if not wide and not re.search(r"\^|--|~~|\\[DWS]", token):
        # With nothing negated, this is the intersection, and it avoids Unicode's large tables.
        return _expand_shorthands(token, _COMMON)
    readings = dict.fromkeys(_expand_shorthands(token, dialect) for dialect in _DIALECTS)
    operator = "" if wide else "&&"
    return f"[{operator.join(readings)}]"


def in_lark(regex: str) -> str:
    escapes = {"/": r"\x2f", "\\/": r"\x2f", "\\\n": r"\n"}
    return "/" + (re.sub(r"(?s)\\.|/", lambda match: escapes.get(match[0], match[0]), regex) or "()") + "/"


def regex_terminal(regex: str) -> str:
    """Returns the Lark terminal for the texts that a regex in Rust's syntax matches in full."""
    return in_lark("".join(with_portable_classes(token, wide=False) for token in _tokens(regex)))
