"""Writes a caller's structure as an llguidance grammar. It runs in the trial process, so it may be slow or recurse."""

import json
import re
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

MAX_SCHEMA_DEPTH = 100

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
_ASKING_NOTHING = {"uniqueItems": False, "propertyNames": {"type": "string"}}
_EXACT_INTEGERS = 2**53  # llguidance holds a schema's numbers as doubles.
_WIDEST_BOUND = 9.2e18  # It refuses a range that does not fit in int64.
_INWARDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}

# llguidance's own formats allow the year 0, a 29 February in any year and a 60th second, which parsers refuse.
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_MINUTE})"
_FORMATS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}

# Strings, comments and regular expressions are matched only so that what they hold is passed over.
_LARK = re.compile(
    r'"(?:\\.|[^"\\])*"|(?:#|//)[^\n]*|/(?:\\.|[^/\\])+/|(?P<special><[^<>\s]+>)'
    r"|%(?P<directive>json|llguidance)\s*|\b(?P<option>stop|max_tokens|temperature)[ \t]*="
)


def _check_values(value: Any, depth: int, is_literal: bool) -> None:
    if depth > MAX_SCHEMA_DEPTH:
        raise ValueError(f"it is nested more than {MAX_SCHEMA_DEPTH} deep")
    if isinstance(value, dict):
        for key, each in value.items():
            _check_values(each, depth + 1, is_literal or key == "const" or (key == "enum" and isinstance(each, list)))
    elif isinstance(value, list):
        for each in value:
            _check_values(each, depth + 1, is_literal)
    elif is_literal and isinstance(value, int) and abs(value) > _EXACT_INTEGERS:
        raise ValueError("an integer beyond 2**53 in const or enum cannot be enforced")


def _bound(key: str, value: float) -> float:
    """A bound that a double cannot hold is moved inwards, so that whatever is written keeps to it."""
    if abs(value) <= _EXACT_INTEGERS:
        return value
    if value * _INWARDS[key] > 0:
        raise ValueError(f"a {key} that leaves only numbers beyond 2**53 cannot be enforced")
    return -_INWARDS[key] * min(abs(value), _WIDEST_BOUND) * (1 - 2**-50)


def _enforceable(schema: Any, closed: bool) -> Any:
    """Refuses what llguidance would pass over. It visits unknown keywords too, since $ref may point into them."""
    if isinstance(schema, list):
        return [_enforceable(each, closed) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if "x-guidance" in schema:
        raise ValueError("x-guidance is not supported")
    if isinstance(target := schema.get("$ref"), str) and not target.startswith("#"):
        raise ValueError("$ref must begin with #, since nothing is fetched")
    least, required = schema.get("minProperties"), schema.get("required")
    if isinstance(least, int | float) and least > 1 + (len(required) if isinstance(required, list) else 0):
        raise ValueError("minProperties cannot be enforced, since keys that are not required could repeat")
    kept: dict[str, Any] = {}
    for key, value in schema.items():
        # Under an old $schema, the keywords of later drafts would be ignored.
        if key == "$schema" or (key, value) in _ASKING_NOTHING.items():
            continue
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            kept[key] = {name: _enforceable(each, closed) for name, each in value.items()}
        elif key in _INWARDS and isinstance(value, int | float):
            kept[key] = _bound(key, value)
        else:
            kept[key] = value if key in _DATA else _enforceable(value, closed)
    if isinstance(kept.get("format"), str) and kept["format"] in _FORMATS and isinstance(kept.get("allOf", []), list):
        kept["allOf"] = [*kept.get("allOf", []), {"pattern": _FORMATS[kept.pop("format")]}]
    if closed and kept.keys() & {"properties", "patternProperties"}:
        kept.setdefault("additionalProperties", False)
    return kept


def _schema(schema: Any, compact: bool, whitespace: str | None, closed: bool) -> dict[str, Any]:
    """Fixed separators leave a model no room to pad, and make all the text from a value to the next a free draft."""
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    _check_values(schema, 1, is_literal=False)
    space = "" if compact or whitespace else " "
    layout = {"item_separator": f",{space}", "key_separator": f":{space}", "whitespace_pattern": whitespace}
    return {**_enforceable(schema, closed), "x-guidance": {**layout, "whitespace_flexible": False}}


def _unescaped(match: re.Match[str]) -> str:
    if not (digits := match[1] or match[2]):
        return match[0]
    return chr(code) if (code := int(digits, 16)) > 0x7F else f"\\x{code:02x}"


def _as_lark(text: str) -> str:
    """The GBNF converter drops the leading zeros of a Unicode escape, so it is given none."""
    if "::=" not in text or is_lark_syntax(text):
        return text
    return gbnf_to_lark(re.sub(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)", _unescaped, text))


def _lark(text: str, special_token: str | None, *layout: Any) -> str:
    parts, copied, at = [], 0, 0
    while match := _LARK.search(text, at):
        at = match.end()
        if match["option"]:  # llguidance cannot take a draft back after the first two, and we would ignore the third.
            raise ValueError(f"the rule option {match['option']}= is not supported")
        if match["special"] and special_token:
            parts += [text[copied : match.start()], special_token]
            copied = at
        elif match["directive"]:
            value, at = json.JSONDecoder().raw_decode(text, at)
            if match["directive"] == "json":
                parts += [text[copied : match.end()], json.dumps(_schema(value, *layout), allow_nan=False)]
                copied = at
            elif value != {}:
                raise ValueError("options in %llguidance are not supported")
    return "".join(parts) + text[copied:]


def translate(kind: str, text: str, *layout: Any, special_token: str | None = None) -> str:
    """Takes the fields of a `Structure`. A `special_token` replaces each one that a Lark grammar names."""
    grammar: dict[str, Any]
    if kind == "regex":  # Digits and word characters are ASCII's, as in a schema's pattern.
        if (len(text) - len(text.rstrip("\\"))) % 2:  # llguidance would drop it.
            raise ValueError("it ends with a backslash that escapes nothing")
        grammar = {"lark_grammar": f"start: /{regex_to_lark(text, 'dw')}/"}
    elif kind == "choice":  # One terminal, since the parser would weigh each alternative of a rule at every step.
        grammar = {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, json.loads(text)))}
    elif kind == "grammar":
        grammar = {"lark_grammar": _lark(_as_lark(text), special_token, *layout)}
    else:
        grammar = {"json_schema": _schema(json.loads(text), *layout)}
    return json.dumps({"grammars": [grammar]}, allow_nan=False)
