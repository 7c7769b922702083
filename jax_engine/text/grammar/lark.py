"""Checks a caller's Lark grammar, and writes out each schema in it as we would write that schema alone."""

import re
from collections.abc import Iterator
from typing import Any

from jax_engine.text.grammar.json_grammar import json_grammar
from jax_engine.text.grammar.rules import GrammarError
from jax_engine.text.grammar.schema import read_json

# Strings, comments and regular expressions are matched only so that what they hold is passed over.
_LARK = re.compile(
    r'"(?:\\.|[^"\\])*"|(?:#|//)[^\n]*|/(?:\\.|[^/\\])+/|(?P<special><[^<>\s]+>)'
    r"|%(?P<directive>json|llguidance|regex)\s*|\b(?P<option>stop|max_tokens|temperature)[ \t]*="
)


def _features(text: str) -> Iterator[tuple[re.Match[str], Any, int]]:
    """Each match, with the JSON that a directive takes and where the whole ends."""
    end = 0
    while match := _LARK.search(text, end):
        value, end = read_json(text, match.end()) if match["directive"] else (None, match.end())
        yield match, value, end


def checked_lark(text: str, compact: bool, whitespace: str | None) -> str:
    parts = []
    copied = 0
    for match, value, end in _features(text):
        if match["option"]:  # llguidance cannot take a draft back after the first two, and we would ignore the third.
            raise GrammarError(f"the rule option {match['option']}= is not supported")
        if match["directive"] == "llguidance" and value != {}:
            raise GrammarError("options in %llguidance are not supported")
        if match["directive"] == "json":
            parts += [text[copied : match.start()], f"%lark {{\n{json_grammar(value, compact, whitespace)}\n}}"]
            copied = end
    return "".join(parts) + text[copied:]


def without_special_tokens(text: str) -> str:
    """For a trial, which does not know the model's. Each becomes a token that every vocabulary has."""
    parts = []
    copied = 0
    for match, _, end in _features(text):
        if match["special"]:
            parts += [text[copied : match.start()], "<[1]>"]
            copied = end
    return "".join(parts) + text[copied:]
