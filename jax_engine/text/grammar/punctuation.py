"""Lays JSON out as the caller's whitespace options ask."""

from jax_engine.text.grammar.patterns import regex_terminal
from jax_engine.text.grammar.rules import Rules


class Punctuation:
    """The terminals for JSON's commas, colons and brackets.

    Whitespace is fixed unless the caller gives a pattern. A model then cannot pad its answer endlessly, and all the
    text between two values is forced, so it can be drafted for free.
    """

    def __init__(self, rules: Rules, compact: bool, whitespace: str | None) -> None:
        gap = ""
        if whitespace:  # The pattern is limited to JSON's own whitespace.
            gap = rules.terminal(rf'({regex_terminal(whitespace)} & /[ \t\n\r]*/) | ""')
        after = gap or ("" if compact else '" "')
        self.comma = rules.terminal(f'{gap} "," {after}')
        self.colon = rules.terminal(f'{gap} ":" {after}')
        self.opening = {bracket: rules.terminal(f'"{bracket}" {gap}') for bracket in "[{"}
        self.closing = {bracket: rules.terminal(f'{gap} "{bracket}"') for bracket in "]}"}
        self.closing_if_empty = {bracket: rules.terminal(f'"{bracket}"') for bracket in "]}"}
