"""Checks a caller's Lark grammar, and writes out each schema in it as we would write that schema alone."""

import re
from collections.abc import Iterator
from typing import Any

from jax_engine.text.grammar.json_grammar import json_grammar
from jax_engine.text.grammar.rules import GrammarError
from jax_engine.text.grammar.schema import read_json

# Strings, comments and regular expressions are matched only so that what they hold is passed over.
_LARK = re.compile(
    r'"(?:\\.|[^"\\])*"|(?:#|//)[^\n]*|(?P<regex>/(?:\\.|[^/\\])+/)|(?P<special><[^<>\s]+>)'
    r"|%(?P<directive>json|llguidance|regex)\s*|\b(?P<option>stop|max_tokens|temperature)[ \t]*="
    r"|(?P<terminal>[A-Z~]|%ignore|%import)"
)
_ANY_TEXT = "/(?s:.*)/"
_NO_FORCING = '\n%llguidance {"no_forcing": true}'


def _features(text: str) -> Iterator[tuple[re.Match[str], Any, int]]:
    """Each match, with the JSON that a directive takes and where the whole ends."""
    end = 0
    while match := _LARK.search(text, end):
        value, end = read_json(text, match.end()) if match["directive"] else (None, match.end())
        yield match, value, end


def _may_read_for_ever(match: re.Match[str], value: Any) -> bool:
    """Whether this may be a terminal that leaves the lexer one byte to take, again and again, as in `/a+/ "a"`.

    llguidance works out all the forced text before it makes a mask, so it would never return.
    """
    if match["directive"] == "json":  # A number may go on with zeros.
        return value.get("type") not in ("object", "array", "string")
    return bool(match["terminal"]) or match["regex"] not in (None, _ANY_TEXT)


def checked_lark(text: str, compact: bool, whitespace: str | None) -> str:
    parts = []
    copied = 0
    options = ""
    for match, value, end in _features(text):
        if match["option"]:  # llguidance cannot take a draft back after the first two, and we would ignore the third.
            raise GrammarError(f"the rule option {match['option']}= is not supported")
        if match["directive"] == "llguidance" and value != {}:
            raise GrammarError("options in %llguidance are not supported")
        if match["directive"] == "json":
            parts += [text[copied : match.start()], f"%lark {{\n{json_grammar(value, compact, whitespace)}\n}}"]
            copied = end
        if _may_read_for_ever(match, value):
            options = _NO_FORCING
    return "".join(parts) + text[copied:] + options


def without_special_tokens(text: str) -> str:
    """For a trial, which does not know the model's. Each becomes a token that every vocabulary has."""
    parts = []
    copied = 0
    for match, _, end in _features(text):
        if match["special"]:
            parts += [text[copied : match.start()], "<[1]>"]
            copied = end
    return "".join(parts) + text[copied:]
