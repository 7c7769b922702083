"""Writes the terminal for the contents of the JSON strings in which a pattern finds a match.

llguidance's regexes have no lookaround, but its terminals have intersection and complement, which can say the same:
`(?=a)b` is `a.* & b`, and `a(?<!b)` is `a & ~(.*b)`. Each character has the one spelling that `json.dumps` gives it,
so a complement cannot be dodged with an escape.

Some texts cannot be judged, because dialects disagree on them or because an assertion in a loop looks beyond its own
round. A terminal leaves those out, and a `wide` one includes them. A negative assertion swaps the two.
"""

import json
import math
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from jax_engine.text.grammar.compiled import byte_matcher
from jax_engine.text.grammar.pattern_tree import (
    ANY_CHARACTER,
    ANY_TEXT,
    END,
    START,
    Character,
    Choice,
    Look,
    Loop,
    Node,
    has_assertion,
    parse_pattern,
)
from jax_engine.text.grammar.patterns import in_lark, with_portable_classes
from jax_engine.text.grammar.rules import GrammarError, Repeat, Rules

_ESCAPED = ['"', "\\", *map(chr, range(0x20))]
_ALL_ESCAPES = r'["\\bfnrt]|u00(?:0[0-7bef]|1[0-9a-f])'
_EMPTY = '""'
_NOTHING = r"/[^\x00-\x{10ffff}]/"
# llguidance knows at once that the complement of this is empty, which it must search to learn about `/(?s:.*)/`.
_ANY_BYTES = f"(~{_NOTHING})"


@cache
def spelt_class(members: str, ignores_case: bool, wide: bool, is_raw: bool) -> str:
    """Returns the regex for one character of a class, as it is spelt inside a JSON string or in a raw one."""
    if members == ".":
        members = r"[^\n]" if wide else r"[^\n\r\u2028\u2029]"
    members = with_portable_classes(members, wide)
    flags = "i" if ignores_case else ""
    if is_raw or members[1:-1].isalnum():
        return f"(?{flags}:{members})"
    first_bytes = byte_matcher(f"start: {in_lark(members)}").compute_logit_bias()
    escapes = [json.dumps(character)[2:-1] for character in _ESCAPED if first_bytes[ord(character)]]
    if not escapes:
        return f"(?{flags}:{members})"
    endings = _ALL_ESCAPES if len(escapes) == len(_ESCAPED) else "|".join(escapes).replace("\\", r"\\")
    return rf'(?:(?{flags}:[{members}&&[^"\\\x00-\x1f]])|\\(?:{endings}))'


def _regex(node: Node, wide: bool, is_raw: bool) -> str | None:
    """Returns a node as one regex, or None if there is an assertion anywhere in it."""
    match node:
        case Character(members, ignores_case):
            return spelt_class(members, ignores_case, wide, is_raw)
        case Loop(body, least, most) if inner := _regex(body, wide, is_raw):
            return f"(?:{inner}){{{least},{'' if most is None else most}}}"
        case Choice(branches) if not has_assertion(node):
            parts = [[_regex(item, wide, is_raw) for item in branch] for branch in branches]
            if all(map(all, parts)):
                return f"(?:{'|'.join(''.join(filter(None, branch)) for branch in parts)})"
    return None


class _Before(NamedTuple):
    """The text that has been matched since the last lookahead, which is as far back as a lookbehind can see."""

    text: str = _EMPTY
    is_from_start: bool = False


class _Mode(NamedTuple):
    wide: bool
    sees_end: bool  # False in a loop's round or a lookbehind, after which more text may follow
    tail: str = _EMPTY  # what follows the last node


class PatternWriter:
    """Adds the terminals for patterns to a grammar."""

    def __init__(self, rules: Rules, is_raw: bool = False) -> None:
        self.is_raw = is_raw  # Raw strings have no quotes and no escapes.
        self._rules = rules
        self._sequence = cache(self._write_sequence)

    def terminal(self, pattern: str, wide: bool = False) -> str:
        try:
            tree = parse_pattern(pattern)
            anything = self.characters(0, None)
            return self._sequence((tree,), _Before(anything, True), _Mode(wide, True, anything))
        except GrammarError as error:
            raise GrammarError(f"the pattern {json.dumps(pattern[:100])} cannot be enforced: {error}") from None

    def characters(self, least: int, most: int | None) -> str:
        """Returns the terminal for any text of this length."""
        return self._rules.terminal(str(Repeat(self._plain(ANY_CHARACTER, False), least, most)))

    def _joined(self, *terminals: str) -> str:
        kept = [terminal for terminal in terminals if terminal != _EMPTY] or [_EMPTY]
        return self._rules.terminal(" ".join(kept)) if kept[1:] else kept[0]

    def _plain(self, node: Node, wide: bool) -> str:
        """Returns the terminal for a node that does not depend on the text around it."""
        if regex := _regex(node, wide, self.is_raw):
            return self._rules.terminal(in_lark(regex))
        if isinstance(node, Loop):
            one_round = self._sequence((node.body,), _Before(), _Mode(wide, False))
            return self._rules.terminal(str(Repeat(self._rules.terminal(one_round), node.least, node.most)))
        assert isinstance(node, Choice)
        options = [self._joined(*(self._plain(item, wide) for item in branch)) for branch in node.branches]
        return self._rules.terminal(" | ".join(options))

    def _write_sequence(self, nodes: tuple[Node, ...], before: _Before, mode: _Mode) -> str:
        """Returns the terminal for the text before, then these nodes, and then the mode's tail."""
        if plain := tuple(takewhile(lambda node: not has_assertion(node), nodes)):
            text = self._joined(before.text, self._plain(Choice([plain]), mode.wide))
            return self._sequence(nodes[len(plain) :], before._replace(text=text), mode)
        if not nodes:
            return self._joined(before.text, mode.tail)
        if before != _Before() and not any(node.looks_behind for node in nodes):
            # The paths that reach these nodes then share one terminal for them.
            return self._joined(before.text, self._sequence(nodes, _Before(), mode))
        node, rest = nodes[0], nodes[1:]
        if isinstance(node, Choice):
            options = [self._sequence(branch + rest, before, mode) for branch in node.branches]
            return self._rules.terminal(" | ".join(options)) if options[1:] else options[0]
        if node is START:
            if not (before.is_from_start or mode.wide):
                return _NOTHING
            nothing_before = self._rules.terminal(f"{before.text} & {_EMPTY}")
            return self._joined(nothing_before, self._sequence(rest, _Before(_EMPTY, True), mode))
        if isinstance(node, Look) and node.is_behind:
            text = self._rules.terminal(f"{before.text} & {self._allowed_by(node, before, mode)}")
            return self._sequence(rest, before._replace(text=text), mode)
        here = _Before(_EMPTY, before.is_from_start and before.text == _EMPTY)
        if node is END:  # Python's `$` also matches before a final line break.
            line_break = r"/\n?/" if self.is_raw else r"/(\\n)?/"
            allowed = line_break if mode.wide else _EMPTY if mode.sees_end else _NOTHING
        else:
            assert isinstance(node, Look)
            allowed = self._allowed_by(node, here, mode)
        return self._joined(before.text, self._rules.terminal(f"{self._sequence(rest, here, mode)} & {allowed}"))

    def _allowed_by(self, look: Look, before: _Before, mode: _Mode) -> str:
        """Returns what the text on the side that an assertion looks at may be."""
        wide = mode.wide != look.is_negative
        if look.is_behind:
            sees_all = before.is_from_start
            found = self._sequence((ANY_TEXT, look.body), _Before(_EMPTY, sees_all), _Mode(wide, False))
        else:
            sees_all = mode.sees_end
            found = self._sequence((look.body,), before, _Mode(wide, sees_all, _ANY_BYTES))
        if wide and not sees_all and look.reach:  # A text that is too short to tell might be part of a match.
            too_short = self.characters(0, None if look.reach == math.inf else int(look.reach) - 1)
            found = f"{found} | {too_short}"
        return f"~({found})" if look.is_negative else f"({found})"
