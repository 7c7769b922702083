"""Translates a caller's structure into llguidance's Lark.

This runs in the trial process, which has limits on its time, memory and stack. So the translators need not guard
against a structure that makes them slow or deeply recursive.
"""

import json
import re

from jax_engine.text.grammar.gbnf import is_gbnf, read_gbnf
from jax_engine.text.grammar.json_grammar import json_grammar
from jax_engine.text.grammar.lark import checked_lark
from jax_engine.text.grammar.lexemes import exact_lark
from jax_engine.text.grammar.patterns import regex_terminal
from jax_engine.text.grammar.rules import GrammarError, literal
from jax_engine.text.grammar.schema import read_json


def translate(kind: str, text: str, compact: bool, whitespace: str | None) -> str:
    """Returns the Lark for a structure. The arguments are the fields of a `Structure`."""
    if re.search(r"[\ud800-\udfff]", text + (whitespace or "")):
        raise GrammarError("it holds surrogates, which are not text")
    if kind == "regex":
        return f"start: {regex_terminal(text)}"
    if kind == "choice":  # It is one terminal, since each alternative of a rule would slow every mask.
        return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, json.loads(text)))
    if kind == "grammar":
        return exact_lark(read_gbnf(text)) if is_gbnf(text) else checked_lark(text, compact, whitespace)
    text = text.strip()
    schema, end = read_json(text, 0)
    if end < len(text):
        raise GrammarError(f"more text follows the schema, at character {end}")
    return json_grammar(schema, compact, whitespace)


def as_source(lark: str) -> str:
    """Wraps Lark in JSON. Unwrapped, llguidance would read a text that begins with a brace as a list of grammars."""
    return json.dumps({"grammars": [{"lark_grammar": lark}]})
