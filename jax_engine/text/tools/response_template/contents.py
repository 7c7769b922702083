"""Turns the text of a response template's field into tool calls."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import regex

from jax_engine.core.events import ToolCall
from jax_engine.text.tools.offer import Offer
from jax_engine.text.tools.reader import Reader
from jax_engine.text.tools.syntaxes.json_objects import call_of_object
from jax_engine.text.tools.syntaxes.pythonic import LFM2
from jax_engine.text.tools.values import parse_value, typed_value

Options = Mapping[str, Any]

_MAX_SEARCH_SECONDS = 1  # The checkpoint's pattern may take quadratic time on a malformed call.
_PLACEHOLDER = re.compile(r"\{(\w+(?:\.\w+)*)\}")


def _text(text: str, options: Options) -> str:
    return text.strip() if options.get("strip", True) else text


def _json(text: str, options: Options) -> Any:
    """Keys need no quotes here, whatever `unquoted_keys` says."""
    written = text
    for opener, closer in options.get("string_delims", ()):
        delimited = re.compile(rf"{re.escape(opener)}(.*?)(?:{re.escape(closer)}|\Z)", re.DOTALL)
        text = delimited.sub(lambda string: json.dumps(string[1]), text)
    try:
        return parse_value(text)
    except ValueError:
        if options.get("allow_non_json"):
            return _text(written, options)
        raise


def _inner(text: str, parser: Options | None) -> Any:
    return text if parser is None else CONTENT_PARSERS[parser.get("name", "text")](text, parser.get("args", {}))


def _tags(text: str, options: Options) -> dict[str, Any]:
    values: dict[str, list[Any]] = {}
    choice = options.get("value_parser_by")
    for tag in regex.finditer(options["tag_pattern"], text, regex.DOTALL, timeout=_MAX_SEARCH_SECONDS):
        parser = options.get("value_parser")
        if choice:
            parser = choice["parsers"].get(tag[choice["group"]], parser)
        values.setdefault(tag["key"], []).append(_inner(tag.groupdict().get("value") or "", parser))
    merges = options.get("merge_duplicates")
    return {key: found if merges and found[1:] else found[-1] for key, found in values.items()}


def _lines(text: str, options: Options) -> dict[str, Any]:
    lines = [line.partition(options.get("kv_sep", ":")) for line in text.split(options.get("line_sep", "\n"))]
    parser = options.get("value_parser")
    return {_text(key, options): _inner(_text(value, options), parser) for key, found, value in lines if found}


def _python_calls(text: str, options: Options) -> list[dict[str, Any]]:
    reader = Reader()
    reader.add(LFM2.opener + text, last=True)
    calls: list[ToolCall] = []
    next(LFM2.read(reader, Offer(), calls.extend), None)
    return [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls]


CONTENT_PARSERS: dict[str, Callable[[str, Options], Any]] = {
    "text": _text,
    "int": lambda text, _: int(text),
    "float": lambda text, _: float(text),
    "bool": lambda text, _: text.strip().lower() in ("true", "1"),
    "json": _json,
    "xml-inline": _tags,
    "kv-lines": _lines,
    "python-call-list": _python_calls,
}


def _filled(transform: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(transform, dict):
        return {key: _filled(item, values) for key, item in transform.items()}
    if isinstance(transform, list):
        return [_filled(item, values) for item in transform]
    if not (isinstance(transform, str) and (placeholder := _PLACEHOLDER.fullmatch(transform))):
        return transform
    value: Any = values
    for key in placeholder[1].split("."):
        value = value[key]
    return value


def _typed(call: ToolCall, offer: Offer) -> ToolCall:
    types = offer.types_of(call.name)
    arguments = json.loads(call.arguments)
    strings = {key: value for key, value in arguments.items() if isinstance(value, str)}
    return offer.call(call.name, arguments | {key: typed_value(text, types.of(key)) for key, text in strings.items()})


def calls_of_field(settings: Options, text: str, captures: Mapping[str, str], offer: Offer) -> list[ToolCall]:
    """`captures` are the named groups of the field's opener and closer. Raises a ValueError if there is no call."""
    parser = settings.get("content", "text")
    options = settings.get("content_args", {})
    try:
        value = CONTENT_PARSERS[parser](text, options)
        if settings.get("transform_each"):
            value = [_filled(settings["transform"], {**captures, **item}) for item in value]
        elif settings.get("transform") is not None:
            value = _filled(settings["transform"], {**captures, "content": value})
        calls = [call_of_object(each, offer) for each in (value if isinstance(value, list) and value else [value])]
        has_bare_values = parser in ("xml-inline", "kv-lines") and "value_parser_by" not in options
    except (AttributeError, LookupError, TypeError, TimeoutError, regex.error) as error:
        raise ValueError("the field is not a tool call") from error
    return [_typed(call, offer) for call in calls] if has_bare_values else calls
