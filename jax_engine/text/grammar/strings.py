"""Writes the terminals for JSON strings and for an object's keys.

A plain string is a repeated character. One with a pattern or a format is left to llguidance's own compiler of schemas.
llguidance also answers our questions about regexes, such as whether any text satisfies several at once.
"""

import json
from collections.abc import Iterator, Sequence
from functools import cache

from llguidance import LLMatcher, LLTokenizer

from jax_engine.text.grammar.patterns import key_terminal, schema_pattern
from jax_engine.text.grammar.rules import MAX_REPEATS, NEVER, GrammarError, Repeat, Rules, literal
from jax_engine.text.grammar.shapes import Shape

# A surrogate comes only in a pair, which counts as one character.
_UNICODE_ESCAPE = r"\\u(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2}|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2})"
_CHARACTER = rf'/[^"\\\x00-\x1f]|\\["\\\x2fbfnrt]|{_UNICODE_ESCAPE}/'
# Each key has only one spelling. Otherwise an unlisted key could spell a listed one with escapes and replace its value.
_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f]))*"/'
_KEY_WITHOUT_ESCAPES = r'/"[^"\\\x00-\x1f]*"/'

# llguidance's own formats allow the year 0, a 29 February in any year and a 60th second, which parsers refuse.
_MULTIPLE_OF_FOUR = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_MINUTE})"
# llguidance's own hostnames and email addresses may be of any length. It also allows "--" after a label's first two
# characters, which is reserved for Punycode.
_END = "[0-9A-Za-z]"
_INNER = "[0-9A-Za-z-]"
_LABEL = f"{_END}({_INNER}{{0,2}}{_END}|{_INNER}({_END}{_INNER}|-{_END}){_INNER}{{0,58}}{_END})?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_WORD = r"[0-9A-Za-z!#$%&'*+/=?^_`{|}~-]+"
_FORMATS = {
    "date": [f"^{_DATE}$"],
    "time": [f"^{_TIME}$"],
    "date-time": [f"^{_DATE}T{_TIME}$"],
}
_ADDRESSES = {
    "hostname": [f"^{_HOST}$", "^.{1,253}$"],
    "email": [rf"^{_WORD}(\.{_WORD})*@{_HOST}$", "^[!-?A-~]{1,64}@[!-?A-~]{1,189}$"],
}


def quoted(text: str) -> str:
    """Returns the Lark for a JSON string that holds this text."""
    return literal(json.dumps(text, ensure_ascii=False))


def _is_satisfiable(schema: dict[str, object]) -> bool:
    error = LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))
    if error and not error.startswith("Unsatisfiable"):
        lines = error.strip().splitlines()
        raise GrammarError(" ".join(dict.fromkeys([lines[0][:300], lines[-1][:100]])))
    return not error


def _keywords(shape: Shape, wide: bool) -> list[dict[str, str]]:
    """Returns the shape's patterns and formats as schemas for llguidance.

    With `wide`, formats are left out: a validator need not check them, so they cannot prove that a text does not match.
    """
    patterns = [{"pattern": schema_pattern(pattern, wide)} for pattern in shape.values("pattern", str, "a string")]
    formats = [] if wide else shape.values("format", str, "a string")
    # Our address patterns count characters. Combined with the caller's pattern, llguidance would give up on proving
    # that they match anything, so its own formats are used then.
    known = _FORMATS if patterns else _FORMATS | _ADDRESSES
    format_patterns = [{"pattern": pattern} for name in formats for pattern in known.get(name, [])]
    return patterns + format_patterns + [{"format": name} for name in formats if name not in known]


def _has_text(keywords: Sequence[object], text: str) -> bool:
    return not keywords or _is_satisfiable({"type": "string", "allOf": [*keywords, {"const": text}]})


def _string_schema(shape: Shape, wide: bool) -> dict[str, object]:
    least, most = shape.sizes("Length")
    lengths = {"minLength": least} | ({} if most is None else {"maxLength": min(most, MAX_REPEATS)})
    return {"type": "string", **lengths, "allOf": _keywords(shape, wide)}


def admits_text(shape: Shape, text: str, wide: bool) -> bool:
    least, most = shape.sizes("Length")
    return least <= len(text) and (most is None or len(text) <= most) and _has_text(_keywords(shape, wide), text)


def may_have_text(shape: Shape) -> bool:
    return _is_satisfiable(_string_schema(shape, wide=True))


def patterns_matching(shape: Shape, name: str, wide: bool) -> list[str]:
    return [pattern for pattern in shape.key_patterns if _has_text([{"pattern": schema_pattern(pattern, wide)}], name)]


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def _matches_a_key(terminal: str) -> bool:
    matcher = LLMatcher(_byte_tokenizer(), f"start: KEY\nKEY: {terminal}", log_level=0)
    if matcher.is_error():
        raise GrammarError(f"a regex in patternProperties cannot be enforced: {matcher.get_error()[-200:]}")
    return matcher.validate_tokens([ord('"')]) == 1


def unlisted_keys(shape: Shape) -> Iterator[tuple[str, list[str]]]:
    """Splits the keys that a shape does not list by the patterns that they match. Yields (terminal, patterns)."""
    keys = _KEY_WITHOUT_ESCAPES if shape.key_patterns else _KEY
    if shape.names:
        keys += f" & ~({' | '.join(map(quoted, shape.names))})"
    groups: list[tuple[str, list[str]]] = [(keys, [])]
    for pattern in shape.key_patterns:
        inside = [(f"{keys} & {key_terminal(pattern)}", [*matched, pattern]) for keys, matched in groups]
        outside = [(f"{keys} & ~{key_terminal(pattern, wide=True)}", matched) for keys, matched in groups]
        groups = [group for group in inside + outside if _matches_a_key(group[0])]
    for keys, matched in groups:
        if matched or not shape.is_closed:
            yield keys, matched


class StringWriter:
    """Adds the terminals for strings to a grammar."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._constrained = cache(self._write_constrained)

    def symbol(self, shape: Shape) -> str:
        least, most = shape.sizes("Length")
        if most is not None and least > most:
            return NEVER
        if shape.values("pattern") or shape.values("format"):
            return self._constrained(json.dumps(_string_schema(shape, wide=False)))
        characters = Repeat(self._rules.terminal(_CHARACTER), least, most)
        return self._rules.terminal(f'"\\"" {characters} "\\""')

    def _write_constrained(self, text: str) -> str:
        schema = json.loads(text)
        return self._rules.embedded(schema) if _is_satisfiable(schema) else NEVER
