"""Validates the options that constrain an answer's text: `structured_outputs` and `bad_words`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError

MAX_STRUCTURE_LENGTH = 2_000_000  # characters; a schema or a list of choices counts as its JSON
MAX_STRUCTURE_CHOICES = 20_000
MAX_WHITESPACE_PATTERN_LENGTH = 256
MAX_BAD_WORDS = 4096
MAX_BAD_WORD_LENGTH = 128
STRUCTURE_KINDS = ("json", "regex", "choice", "grammar", "json_object")


@dataclass(kw_only=True, slots=True)
class StructuredOutputsParams:
    """The structure that the answer must have, with vLLM's names. Set exactly one of the first five.

    JSON is laid out as `json.dumps` does it, on one line, unless one of the two whitespace options is set.
    """

    json: str | Mapping[str, Any] | type | None = None  # a schema, or a pydantic class
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None  # a regex for what may stand between any two of JSON's tokens
    disable_additional_properties: bool = False  # changes nothing, since this is always done


class Structure(NamedTuple):
    """Validated `StructuredOutputsParams`. `check_structure` bounds the size of the text, but does not parse it."""

    kind: str  # one of STRUCTURE_KINDS
    text: str  # the schema, regex or grammar, or the choices as JSON
    compact: bool
    whitespace: str | None


def _refusal(fault: str) -> InvalidRequestError:
    return InvalidRequestError("structured_outputs", f"structured_outputs {fault}")


def _as_json(name: str, value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise InvalidRequestError(name, f"{name} is nested too deeply") from None
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(name, f"{name} cannot be written as JSON: {error}") from None


def _schema_of(name: str, model: Any) -> Any:
    if not hasattr(model, "model_json_schema"):
        raise InvalidRequestError(name, f"{name} must be a schema or a pydantic model, not the class {model.__name__}")
    try:
        return model.model_json_schema()
    except Exception as error:  # It runs the caller's own hooks, which may raise anything.
        raise InvalidRequestError(name, f"{name} has no JSON schema: {error}") from error


def _text(kind: str, value: object) -> str:
    name = f"structured_outputs.{kind}"
    if kind == "json_object":
        checks.flag(name, value)
        return '{"type": "object"}'
    if kind == "json" and isinstance(value, type):
        value = _schema_of(name, value)
    if kind == "json" and isinstance(value, Mapping):
        value = _as_json(name, dict(value))
    elif kind == "choice":
        choices = checks.items(name, value, MAX_STRUCTURE_CHOICES)
        if not choices or not all(isinstance(choice, str) for choice in choices):
            raise InvalidRequestError(name, f"{name} must hold one or more strings, not {checks.shown(value)}")
        value = _as_json(name, choices)
    return checks.text(name, value, MAX_STRUCTURE_LENGTH)


def check_structure(params: object) -> Structure:
    if not isinstance(params, StructuredOutputsParams):
        raise _refusal(f"must be a StructuredOutputsParams, not {checks.shown(params)}")
    kinds = [kind for kind in STRUCTURE_KINDS if (value := getattr(params, kind)) is not None and value is not False]
    if len(kinds) != 1:
        raise _refusal(f"must set exactly one of {', '.join(STRUCTURE_KINDS)}, not {len(kinds)}")
    compact = checks.flag("structured_outputs.disable_any_whitespace", params.disable_any_whitespace)
    checks.flag("structured_outputs.disable_additional_properties", params.disable_additional_properties)
    if (whitespace := params.whitespace_pattern) is not None:
        checks.text("structured_outputs.whitespace_pattern", whitespace, MAX_WHITESPACE_PATTERN_LENGTH)
        if compact:
            raise _refusal("cannot have both whitespace_pattern and disable_any_whitespace")
    return Structure(kinds[0], _text(kinds[0], getattr(params, kinds[0])), compact, whitespace)


def check_bad_words(words: object) -> tuple[str, ...]:
    listed = checks.items("bad_words", words, MAX_BAD_WORDS)
    return tuple(checks.text("bad_words", word, MAX_BAD_WORD_LENGTH, is_item=True) for word in listed)
