"""Parses GBNF, llama.cpp's grammar notation, into a tree of expressions. `lexemes.py` turns the tree into Lark."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn

from jax_engine.text.grammar.rules import GrammarError

_SPACE = r"(?:\s|#[^\r\n]*+)*+"
_HEAD = re.compile(rf"{_SPACE}([\w-]+){_SPACE}::=")
_TOKEN = re.compile(rf'{_SPACE}("(?:\\.|[^"\\])*+"|\[(?:\\.|[^\]\\])*+\]|\{{[^}}]*\}}|[\w-]+|.|\Z)', re.DOTALL)
_CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_COUNTS = re.compile(r"\{\s*([0-9]{0,9})\s*(?:(,)\s*([0-9]{0,9})\s*)?\}")
_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_UNICODE = ((0, 0xD7FF), (0xE000, sys.maxunicode))  # Text holds no surrogates.


@dataclass(frozen=True, eq=False)
class Characters:
    """Any one character from these ranges of code points."""

    ranges: tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class Text:
    """A literal text, which is never empty."""

    text: str


@dataclass(frozen=True, eq=False)
class Concatenation:
    items: tuple["Expression", ...]


@dataclass(frozen=True, eq=False)
class Choice:
    items: tuple["Expression", ...]


@dataclass(frozen=True, eq=False)
class Repetition:
    """`item`, from `least` to `most` times. `most` is None for no limit."""

    item: "Expression"
    least: int
    most: int | None


@dataclass(frozen=True, eq=False)
class Reference:
    """A use of the rule with this name."""

    name: str


Expression = Characters | Text | Concatenation | Choice | Repetition | Reference
EMPTY = Concatenation(())  # matches the empty text
NOTHING = Choice(())  # matches no text. The functions below never leave it inside another expression.


def concatenation(items: Iterable[Expression]) -> Expression:
    kept = tuple(item for item in items if item is not EMPTY)
    if NOTHING in kept:
        return NOTHING
    if not kept:
        return EMPTY
    return kept[0] if len(kept) == 1 else Concatenation(kept)


def choice(items: Iterable[Expression]) -> Expression:
    kept = tuple(item for item in items if item is not NOTHING)
    if not kept:
        return NOTHING
    return kept[0] if len(kept) == 1 else Choice(kept)


def repetition(item: Expression, least: int, most: int | None) -> Expression:
    if item is EMPTY or most == 0 or (item is NOTHING and least == 0):
        return EMPTY
    return item if item is NOTHING or least == most == 1 else Repetition(item, least, most)


def _characters(ranges: list[tuple[int, int]], negated: bool) -> Expression:
    if negated:
        gaps = []
        start = 0
        for first, last in sorted(ranges):
            gaps.append((start, first - 1))
            start = max(start, last + 1)
        ranges = [*gaps, (start, sys.maxunicode)]
    clipped = [(max(first, low), min(last, high)) for first, last in ranges for low, high in _UNICODE]
    kept = tuple((first, last) for first, last in clipped if first <= last)
    return Characters(kept) if kept else NOTHING


class _Parser:
    """A recursive-descent parser. A rule continues until the next `name ::=`, so it may span lines."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._used: dict[str, None] = {}

    def rules(self) -> dict[str, Expression]:
        rules = {}
        while head := _HEAD.match(self._text, self._position):
            self._position = head.end()
            rules[head[1]] = self._choice()
        if token := self._take():
            self._fail(f"unexpected {token[:20]!r}")
        for name in ["root", *self._used]:
            if name not in rules:
                raise GrammarError(f"rule {name[:100]!r} not found")
        return rules

    def _fail(self, fault: str) -> NoReturn:
        line = self._text.count("\n", 0, self._position) + 1
        raise GrammarError(f"{fault} in line {line} of the GBNF")

    def _peek(self) -> re.Match[str]:
        match = _TOKEN.match(self._text, self._position)
        assert match
        return match

    def _take(self) -> str:
        match = self._peek()
        self._position = match.end()
        return match[1]

    def _choice(self) -> Expression:
        options = [self._concatenation()]
        while self._peek()[1] == "|":
            self._take()
            options.append(self._concatenation())
        return choice(options)

    def _concatenation(self) -> Expression:
        items: list[Expression] = []
        while self._peek()[1] not in ("", "|", ")") and not _HEAD.match(self._text, self._position):
            token = self._take()
            if items and (token in _OPERATORS or token[0] == "{"):
                least, most = _OPERATORS.get(token) or self._counts(token)
                items.append(repetition(items.pop(), least, most))
            else:
                items.append(self._atom(token))
        return concatenation(items)

    def _counts(self, token: str) -> tuple[int, int | None]:
        match = _COUNTS.fullmatch(token)
        if not match or not (match[1] or match[2]):
            self._fail(f"bad repetition {token[:20]!r}")
        least = int(match[1] or 0)
        most: int | None = least
        if match[2]:  # There is a comma.
            most = int(match[3]) if match[3] else None
        if most is not None and least > most:
            self._fail(f"backwards repetition {token}")
        return least, most

    def _atom(self, token: str) -> Expression:
        if token == "(":
            group = self._choice()
            if self._take() != ")":
                self._fail("unclosed parenthesis")
            return group
        if token == ".":
            return Characters(_UNICODE)
        if token[0] == '"' and token[1:]:
            text = "".join(chr(self._code_point(character)) for character in _CHARACTER.findall(token[1:-1]))
            return Text(text) if text else EMPTY
        if token[0] == "[" and token[1:]:
            return self._character_class(token[1:-1])
        if not re.match(r"[\w-]", token):
            self._fail(f"unexpected {token[:20]!r}")
        self._used[token] = None
        return Reference(token)

    def _character_class(self, body: str) -> Expression:
        items = _CHARACTER.findall(body.removeprefix("^"))
        ranges = []
        position = 0
        while position < len(items):
            last = position + 2 if position + 2 < len(items) and items[position + 1] == "-" else position
            ranges.append((self._code_point(items[position]), self._code_point(items[last])))
            if ranges[-1][0] > ranges[-1][1]:
                self._fail(f"backwards range {items[position]}-{items[last]}")
            position = last + 1
        return _characters(ranges, body.startswith("^"))

    def _code_point(self, character: str) -> int:
        if len(character) == 1 or not character[1].isalnum():
            return ord(character[-1])
        if character[1] in "nrt":
            return ord({"n": "\n", "r": "\r", "t": "\t"}[character[1]])
        if not character[2:] or int(character[2:], 16) > sys.maxunicode:
            self._fail(f"bad escape {character}")
        return int(character[2:], 16)


def is_gbnf(text: str) -> bool:
    return _HEAD.match(text) is not None


def read_gbnf(text: str) -> dict[str, Expression]:
    """Returns the rules by name. `root` is always one of them."""
    return _Parser(text).rules()
