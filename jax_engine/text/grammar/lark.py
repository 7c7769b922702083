"""Checks a Lark grammar that the caller wrote, and refuses the features that we cannot support.

Each `%json` schema in it is replaced by the grammar that `json_grammar.py` writes, so that a schema means the same
inside a grammar as it does alone. `%arguments` is our own directive, for a tool's schema in its model's notation.
"""

import re
from collections.abc import Iterator
from typing import Any

from jax_engine.text.grammar.arguments import arguments_grammar
from jax_engine.text.grammar.json_grammar import json_grammar
from jax_engine.text.grammar.rules import GrammarError
from jax_engine.text.grammar.schema import read_json

# Strings and comments are matched only so that their contents are skipped.
_LARK = re.compile(
    r'"(?:\\.|[^"\\])*"|(?:#|//)[^\n]*|(?P<regex>/(?:\\.|[^/\\])+/)|(?P<special><[^<>\s]+>)'
    r"|%(?P<directive>json|arguments|llguidance|regex)\s*|\b(?P<option>stop|max_tokens|temperature)[ \t]*="
    r"|(?P<terminal>[A-Z~]|%ignore|%import)"
)
_ANY_TEXT = "/(?s:.*)/"
_NO_FORCING = '\n%llguidance {"no_forcing": true}'


def _features(text: str) -> Iterator[tuple[re.Match[str], Any, int]]:
    """Yields each match of `_LARK`, the JSON that follows it if it is a directive, and the position after both."""
    end = 0
    while match := _LARK.search(text, end):
        value, end = read_json(text, match.end()) if match["directive"] else (None, match.end())
        yield match, value, end


def _may_force_text_for_ever(match: re.Match[str], value: Any) -> bool:
    """Whether this may be a terminal that leaves the lexer just one possible byte for ever, as in `/a+/ "a"`.

    llguidance works out all the forced text before it returns a mask, so it would hang. Such a grammar turns that off.
    """
    if match["directive"] == "json":  # A number may go on with zeros.
        return value.get("type") not in ("object", "array", "string")
    return bool(match["terminal"]) or match["regex"] not in (None, _ANY_TEXT)


def checked_lark(text: str, compact: bool, whitespace: str | None) -> str:
    parts = []
    copied = 0
    options = ""
    for match, value, end in _features(text):
        if match["option"]:
            # llguidance cannot roll a draft back past stop= or max_tokens=, and we would ignore temperature=.
            raise GrammarError(f"the rule option {match['option']}= is not supported")
        if match["directive"] == "llguidance" and value != {}:
            raise GrammarError("options in %llguidance are not supported")
        if write := {"json": json_grammar, "arguments": arguments_grammar}.get(match["directive"]):
            parts += [text[copied : match.start()], f"%lark {{\n{write(value, compact, whitespace)}\n}}"]
            copied = end
        if _may_force_text_for_ever(match, value):
            options = _NO_FORCING
    return "".join(parts) + text[copied:] + options


def without_special_tokens(text: str) -> str:
    """Replaces each special token by one that every vocabulary has, since the trial does not know the model's."""
    parts = []
    copied = 0
    for match, _, end in _features(text):
        if match["special"]:
            parts += [text[copied : match.start()], "<[1]>"]
            copied = end
    return "".join(parts) + text[copied:]
