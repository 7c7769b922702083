"""Rewrites a caller's regex for llguidance, so that its matches are matches in JavaScript, Python and Rust alike.

The three disagree on what `\\d`, `\\w`, `\\s` and `.` hold beyond ASCII. A class that uses one is narrowed to what all
of them accept. To prove that a text does not match, it is widened to what any of them accepts.
"""

import re
from collections.abc import Iterator

from jax_engine.text.grammar.rules import GrammarError

_SPACES = r"\t-\r\x20\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_DIALECTS = (
    {"d": "0-9", "w": "0-9A-Za-z_", "s": _SPACES + r"\ufeff"},
    {"d": r"\p{Nd}", "w": r"\p{L}\p{N}_", "s": _SPACES + r"\x1c-\x1f\x85"},
    {"d": r"\p{Nd}", "w": r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\u200c\u200d", "s": _SPACES + r"\x85"},
)
_COMMON = {"d": "0-9", "w": "0-9A-Za-z_", "s": _SPACES}

_ESCAPE = r"\\(?:[pPxuU]\{[^}]*\}|[pP].|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)"
_POSIX_CLASS = r"\[:\^?[a-z]+:\]"
_TOKEN = re.compile(rf"{_ESCAPE}|\(\?P?<\w+>|\(\?[a-zA-Z-]*[:)]|[^\\\[().^$\"]+|.", re.DOTALL)
_CLASS_OPENER = re.compile(r"\[\^?\]?")
_CLASS_ITEM = re.compile(rf"{_ESCAPE}|{_POSIX_CLASS}|.", re.DOTALL)
_SHORTHAND = re.compile(r"\\(?:([dwsDWS])|.)", re.DOTALL)
_SETS_DOTALL = re.compile(r"\(\?[a-zA-Z]*(-?)[a-zA-Z]*s[a-zA-Z-]*[:)]")


def _class_end(pattern: str, at: int, nested: bool) -> int:
    """Where the class that opens here ends. Only in Rust's syntax does a bracket inside it open another."""
    depth = 0
    while item := _CLASS_ITEM.match(pattern, at):
        at = item.end()
        if not depth or (nested and item[0] == "["):
            opener = _CLASS_OPENER.match(pattern, item.start())
            assert opener
            at = opener.end()
            depth += 1
        elif item[0] == "]":
            depth -= 1
            if not depth:
                return at
    raise GrammarError("a regex has an unclosed character class")


def _without_set_operators(characters: str) -> str:
    """JavaScript and Python read `[`, `&&`, `~~` and `--` in a class as characters, where Rust reads operators."""
    opener = "[^" if characters.startswith("[^") else "["
    items = _CLASS_ITEM.findall(characters[len(opener) : -1])
    escaped = [f"\\{item}" if item in ("[", "]", "&", "~", "-", "^") else item for item in items]
    at = 0
    while at + 2 < len(items):
        is_range = items[at + 1] == "-" and not any(re.match(r"\\[dwsDWSpP]|\[:", each) for each in items[at : at + 3])
        if is_range:
            escaped[at + 1] = "-"
        at += 3 if is_range else 1
    return f"{opener}{''.join(escaped)}]"


def _tokens(pattern: str, in_schema: bool) -> Iterator[str]:
    at = 0
    while match := _TOKEN.match(pattern, at):
        if match[0] == "\\":
            raise GrammarError("a regex ends with a backslash that escapes nothing")
        at = _class_end(pattern, at, not in_schema) if match[0] == "[" else match.end()
        token = pattern[match.start() : at]
        yield _without_set_operators(token) if in_schema and match[0] == "[" else token


def _spelt_out(token: str, dialect: dict[str, str]) -> str:
    def spelling(match: re.Match[str]) -> str:
        return f"[{'^' * match[1].isupper()}{dialect[match[1].lower()]}]" if match[1] else match[0]

    return _SHORTHAND.sub(spelling, token)


def _agreed(token: str, wide: bool) -> str:
    if "\\" not in token or not any(_SHORTHAND.findall(token)):
        return token
    if not wide and not re.search(r"\^|--|~~|\\[DWS]", token):  # The same set, without Unicode's large tables.
        return _spelt_out(token, _COMMON)
    readings = dict.fromkeys(_spelt_out(token, dialect) for dialect in _DIALECTS)
    return f"[{('' if wide else '&&').join(readings)}]"


def _rewritten(pattern: str, in_schema: bool, wide: bool) -> Iterator[str]:
    dotall = [False]  # for each open group
    for token in _tokens(pattern, in_schema):
        if token.startswith("("):
            if not token.endswith(")"):
                dotall.append(dotall[-1])
            if flags := _SETS_DOTALL.fullmatch(token):
                dotall[-1] = not flags[1]
        elif token == ")" and len(dotall) > 1:
            dotall.pop()
        if token == "." and in_schema and not wide and not dotall[-1]:
            yield r"[^\n\r\u2028\u2029]"
        else:
            yield _agreed(token, wide)


def _in_lark(regex: str) -> str:
    escapes = {"/": r"\x2f", "\\/": r"\x2f", "\\\n": r"\n"}
    return "/" + (re.sub(r"(?s)\\.|/", lambda match: escapes.get(match[0], match[0]), regex) or "()") + "/"


def regex_terminal(regex: str) -> str:
    """The texts that a regex in Rust's syntax matches whole."""
    return _in_lark("".join(_rewritten(regex, in_schema=False, wide=False)))


def schema_pattern(pattern: str, wide: bool = False) -> str:
    """For the `pattern` of a schema that llguidance compiles.

    It lets an escaped quote or backslash into any class that holds all the control characters, such as `[^"]`. So each
    class goes without one of those that nobody uses.
    """
    tokens = _rewritten(pattern, in_schema=True, wide=wide)
    return "".join(rf"[{each}--\x15]" if not wide and each.startswith(("[", r"\p", r"\P")) else each for each in tokens)


def key_terminal(pattern: str, wide: bool = False) -> str:
    """Matches a quoted key with no escapes if the pattern is found in it. The quotes stand for the anchors."""
    parts = []
    for token in _rewritten(pattern, in_schema=True, wide=wide):
        if token in ("^", "$", r"\A", r"\z"):
            parts.append('"')
        elif token == ".":
            parts.append('[^"]')
        elif token[0] in '["\\':
            parts.append(f'[{token}&&[^"]]')
        else:
            parts.append(token)
    return _in_lark(f"(?s:.*)(?:{''.join(parts)})(?s:.*)")
