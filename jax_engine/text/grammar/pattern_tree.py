"""Parses a schema's `pattern` into a tree. It reads the syntax of JavaScript, of Python and of Rust."""

import math
import re
from dataclasses import dataclass
from functools import cached_property

from jax_engine.text.grammar.patterns import class_end, without_set_operators
from jax_engine.text.grammar.rules import GrammarError

_TOKEN = re.compile(
    r"(?P<quantifier>[*+?]|\{(?P<least>[0-9]+)(?P<comma>,(?P<most>[0-9]*))?\})(?P<manner>[?+]?)"
    r"|\(\?(?P<on>[aimsuxU]*)(?:-(?P<off>[imsuxU]*))?(?P<scope>[:)])"
    r"|(?P<look>\(\?<?[=!])|(?P<group>\(\?P?<\w+>|\((?!\?))"
    r"|(?P<unsupported>\\[1-9kB]|\(\?.|\{,[0-9]+\}|\\$)"
    r"|\\(?:[pPxuU]\{[^}]*\}|[pP].|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.",
    re.DOTALL,
)
_SPACE_OR_COMMENT = re.compile(r"(?:\s|#.*)*")
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class Node:
    """A part of a pattern. Nodes are compared by identity, so that hashing one does not walk its tree."""

    looks_ahead = False  # whether it depends on the text after its own
    looks_behind = False  # whether it depends on the text before its own
    width: float = 0  # the most characters that it matches


@dataclass(eq=False)
class Character(Node):
    """One character of a class."""

    members: str  # a class in Rust's syntax, whose shorthands have not been expanded, or "."
    ignores_case: bool = False
    width = 1


@dataclass(eq=False)
class Choice(Node):
    """Any one of several sequences."""

    branches: list[tuple[Node, ...]]

    def __post_init__(self) -> None:
        self.looks_ahead = any(node.looks_ahead for branch in self.branches for node in branch)
        self.looks_behind = any(node.looks_behind for branch in self.branches for node in branch)
        self.width = max(sum(node.width for node in branch) for branch in self.branches)


@dataclass(eq=False)
class Loop(Node):
    """A repeated node. Assertions in its body see only the text of their own round."""

    body: Node
    least: int = 0
    most: int | None = None

    def __post_init__(self) -> None:
        self.width = math.inf if self.most is None or self.body.width == math.inf else self.body.width * self.most


@dataclass(eq=False)
class Look(Node):
    """A lookahead or a lookbehind."""

    body: Node
    is_behind: bool = False
    is_negative: bool = False

    def __post_init__(self) -> None:
        self.looks_ahead = not self.is_behind or self.body.looks_ahead
        self.looks_behind = self.is_behind or self.body.looks_behind

    @cached_property
    def reach(self) -> float:
        """How many characters it may need to see."""
        return math.inf if has_assertion(self.body) else self.body.width


class _Start(Node):
    looks_behind = True


class _End(Node):
    looks_ahead = True


START = _Start()
END = _End()
ANY_CHARACTER = Character(r"[\x00-\x{10ffff}]")
ANY_TEXT = Loop(ANY_CHARACTER)


def has_assertion(node: Node) -> bool:
    return node.looks_ahead or node.looks_behind


_WORD = Character(r"[\w]")
_WORD_BOUNDARY = Choice(
    [
        (Look(_WORD, is_behind=True), Look(_WORD, is_negative=True)),
        (Look(_WORD, is_behind=True, is_negative=True), Look(_WORD)),
    ]
)
_ASSERTIONS = {"^": START, r"\A": START, "$": END, r"\z": END, r"\Z": END, r"\b": _WORD_BOUNDARY}
_MULTILINE_ASSERTIONS = {
    "^": Choice([(START,), (Look(Character(r"[\n]"), is_behind=True),)]),
    "$": Choice([(END,), (Look(Character(r"[\n]")),)]),
}


def _repeated(body: Node, least: int, most: int | None) -> Node:
    """A `Loop` hides the surrounding text from assertions, so the last round is taken out of it to see that text."""
    if most is not None and least > most:
        raise GrammarError(f"a quantifier asks for at least {least} repeats and at most {most}")
    if most == 0:
        return Choice([()])
    if not has_assertion(body):
        return Loop(body, least, most)
    branches: list[tuple[Node, ...]] = [()] if least == 0 else []
    if most == 1:
        return Choice([*branches, (body,)])
    branches.append((Loop(body, max(least - 1, 0), None if most is None else most - 1), body))
    match body:
        case Choice([(Look(banned, False, True), *rest)]):  # `((?!ab).)*` is the usual way to ban a text.
            nowhere = Look(Choice([(ANY_TEXT, banned)]), is_negative=True)
            branches.append((nowhere, _repeated(Choice([tuple(rest)]), least, most)))
    return Choice(branches)


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._position = 0

    def group(self, flags: set[str], is_outermost: bool = False) -> Choice:
        """Reads up to the group's closing parenthesis, or to the end of the pattern."""
        branches: list[list[Node]] = [[]]
        while (token := self._next_token(flags)) and token[0] != ")":
            nodes = branches[-1]
            if token[0] == "|":
                branches.append([])
            elif token["unsupported"] or token["manner"] == "+":
                raise GrammarError(f"{token[0]} is not supported")
            elif token["quantifier"]:
                if not nodes:
                    raise GrammarError(f"{token[0]} has nothing to repeat")
                nodes[-1] = _repeated(nodes[-1], *self._counts(token))
            elif token["scope"]:
                changed = (flags | set(token["on"])) - set(token["off"] or "")
                if token["scope"] == ":":
                    nodes.append(self.group(changed))
                else:
                    flags = changed
            elif token["look"]:
                nodes.append(Look(self.group(flags), "<" in token[0], "!" in token[0]))
            else:
                nodes.append(self.group(flags) if token["group"] else self._atom(token, flags))
        if is_outermost == bool(token):
            raise GrammarError("it has an unopened group" if token else "it has an unclosed group")
        return Choice([tuple(branch) for branch in branches])

    def _next_token(self, flags: set[str]) -> re.Match[str] | None:
        if "x" in flags and (skipped := _SPACE_OR_COMMENT.match(self._pattern, self._position)):
            self._position = skipped.end()
        if token := _TOKEN.match(self._pattern, self._position):
            self._position = token.end()
        return token

    @staticmethod
    def _counts(token: re.Match[str]) -> tuple[int, int | None]:
        if token["least"] is None:
            return _COUNTS[token["quantifier"]]
        most = token["most"] if token["comma"] else token["least"]
        if max(len(token["least"]), len(most)) > 9:
            raise GrammarError("a quantifier's count is too large")
        return int(token["least"]), int(most) if most else None

    def _atom(self, token: re.Match[str], flags: set[str]) -> Node:
        text = token[0]
        if "m" in flags and text in _MULTILINE_ASSERTIONS:
            return _MULTILINE_ASSERTIONS[text]
        if text in _ASSERTIONS:
            return _ASSERTIONS[text]
        if text == ".":
            return ANY_CHARACTER if "s" in flags else Character(".")
        if text != "[":
            return Character(without_set_operators(f"[{text}]"), "i" in flags)
        start = token.start()
        if self._pattern.startswith("[^]", start) and "]" not in self._pattern[start + 3 :]:
            self._position = start + 3  # JavaScript's "any character". With a later bracket, Python reads one class.
            return ANY_CHARACTER
        self._position = class_end(self._pattern, start, nested=False)
        return Character(without_set_operators(self._pattern[start : self._position]), "i" in flags)


def parse_pattern(pattern: str) -> Node:
    return _Parser(pattern).group(set(), is_outermost=True)
