"""Writes a grammar over characters in Lark, with exactly the same language.

llguidance's lexer is far faster than its parser, so each part that has no recursion should be one lexeme. But the lexer
is greedy and never goes back: it reads on while any lexeme can, and the parses that needed it to stop are lost. So a
lexeme that might read past the end of another, or of itself, is split into its parts, down to single characters.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import cache, reduce
from itertools import groupby
from operator import or_
from typing import NamedTuple

from jax_engine.text.grammar.gbnf import (
    EMPTY,
    NOTHING,
    Characters,
    Choice,
    Concatenation,
    Expression,
    Reference,
    Repetition,
    Text,
    choice,
    concatenation,
    repetition,
)
from jax_engine.text.grammar.rules import GrammarError, Repeat, Rules, literal

_MAX_ROUNDS = 10  # of splitting. After them every lexeme is one character, which is always safe.


def _loop_and_rest(body: Expression, name: str, end: int) -> tuple[Expression, Expression]:
    """Reads a rule as `loop name | rest` if `end` is -1, and as `name loop | rest` if it is 0."""
    if isinstance(body, Reference) and body.name == name:
        return EMPTY, NOTHING
    if isinstance(body, Repetition) and (body.least, body.most) == (0, 1):
        loop, rest = _loop_and_rest(body.item, name, end)
        parts = loop, choice([rest, EMPTY])
    elif isinstance(body, Choice):
        pairs = [_loop_and_rest(item, name, end) for item in body.items]
        parts = choice(loop for loop, _ in pairs), choice(rest for _, rest in pairs)
    elif isinstance(body, Concatenation) and body.items:
        loop, rest = _loop_and_rest(body.items[end], name, end)
        before, after = (body.items[:-1], ()) if end else ((), body.items[1:])
        parts = concatenation([*before, loop, *after]), concatenation([*before, rest, *after])
    else:
        return NOTHING, body
    return (NOTHING, body) if parts[0] is NOTHING else parts


def _with_loops(body: Expression, name: str) -> Expression:
    """A rule that calls itself only first or last is a loop, which the lexer can match."""
    right, body = _loop_and_rest(body, name, -1)
    left, body = _loop_and_rest(body, name, 0)
    return concatenation([repetition(right, 0, None), body, repetition(left, 0, None)])


class _Outline(NamedTuple):
    """What a lexeme can read, or more. Each set is a mask of characters' first bytes, since the lexer reads bytes."""

    nullable: bool
    first: int = 0
    later: int = 0  # in any place but the first
    beyond: int = 0  # straight after a whole match that is not empty

    @property
    def onward(self) -> int:
        """Straight after any whole match."""
        return self.beyond | (self.first if self.nullable else 0)

    def then(self, other: "_Outline") -> "_Outline":
        later = self.later | other.first | other.later
        beyond = other.onward | (self.beyond if other.nullable else 0)
        first = self.first | (other.first if self.nullable else 0)
        return _Outline(self.nullable and other.nullable, first, later, later if self.onward & other.first else beyond)

    def otherwise(self, other: "_Outline") -> "_Outline":
        later = self.later | other.later
        beyond = later if self.first & other.first else self.beyond | other.beyond
        return _Outline(self.nullable or other.nullable, self.first | other.first, later, beyond)

    def repeated(self, least: int, most: int | None) -> "_Outline":
        if most == 1:
            return self._replace(nullable=self.nullable or not least)
        later = self.first | self.later
        beyond = self.beyond | (self.first if least != most or self.nullable else 0)
        return _Outline(self.nullable or not least, self.first, later, later if self.beyond & self.first else beyond)


def _lead_bytes(first: int, last: int) -> int:
    low, high = (chr(code).encode(errors="surrogatepass")[0] for code in (first, last))
    return (2 << high) - (1 << low)


def _union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


def _propagate(masks: dict[Hashable, int], edges: dict[Hashable, list[Hashable]]) -> None:
    """Adds each mask to all those that its edges lead to."""
    changed = dict.fromkeys(masks)
    while changed:
        sources, changed = changed, {}
        for source in sources:
            for target in edges.get(source, ()):
                if masks[source] & ~masks[target]:
                    masks[target] |= masks[source]
                    changed[target] = None


class _Lexeme(NamedTuple):
    """One place in the grammar where the lexer matches an expression."""

    expression: Expression
    terminal: str
    outline: _Outline


class _Item(NamedTuple):
    """A nonterminal, or the number of a lexeme, so many times."""

    symbol: Expression | int
    least: int = 1
    most: int | None = 1


_Productions = dict[Expression, list[list[_Item]]]


def _nullable(productions: _Productions, lexemes: list[_Lexeme]) -> set[Hashable]:
    nullable: set[Hashable] = {index for index, lexeme in enumerate(lexemes) if lexeme.outline.nullable}
    known = -1
    while known < len(nullable):
        known = len(nullable)
        for name, options in reversed(productions.items()):
            if any(all(not item.least or item.symbol in nullable for item in option) for option in options):
                nullable.add(name)
    return nullable


def _successors(productions: _Productions, lexemes: list[_Lexeme], root: Expression) -> tuple[int, list[int]]:
    """The lexemes that can come first, and those that can follow each lexeme: the textbook's FIRST and FOLLOW."""
    nullable = _nullable(productions, lexemes)
    first: dict[Hashable, int] = defaultdict(int, {index: 1 << index for index in range(len(lexemes))})
    begins = defaultdict[Hashable, list[Hashable]](list)
    for name, options in productions.items():
        for option in options:
            for item in option:
                begins[item.symbol].append(name)
                if item.least and item.symbol not in nullable:
                    break
    _propagate(first, begins)

    follow: dict[Hashable, int] = defaultdict(int)
    ends = defaultdict[Hashable, list[Hashable]](list)
    for name, options in productions.items():
        for option in options:
            after = 0
            is_last = True
            for item in reversed(option):
                follow[item.symbol] |= after | (0 if item.most == 1 else first[item.symbol])
                if is_last:
                    ends[name].append(item.symbol)
                is_optional = not item.least or item.symbol in nullable
                after = first[item.symbol] | (after if is_optional else 0)
                is_last &= is_optional
    _propagate(follow, ends)
    return first[root], [follow[index] for index in range(len(lexemes))]


def _rivals(row: int, lexemes: list[_Lexeme]) -> list[int]:
    """Groups the lexemes that the lexer starts together, so that those in different groups begin differently."""
    groups: dict[int, int] = {}  # the members, by their first bytes
    for index in _bits(row):
        first = lexemes[index].outline.first
        joined = [other for other in groups if other & first]
        members = _union(groups.pop(other) for other in joined)
        groups[first | _union(joined)] = members | 1 << index
    return list(groups.values())


def _greedy_lexemes(productions: _Productions, lexemes: list[_Lexeme], root: Expression) -> set[Expression]:
    """Those that might read on where they or a rival should have ended."""
    start, follow = _successors(productions, lexemes, root)
    first_bytes = cache(lambda row: _union(lexemes[index].outline.first for index in _bits(row)))
    greedy = set()
    rows = [start]
    seen: set[int] = set()
    row_after = [0] * len(lexemes)  # It only grows, which keeps the rows few.
    for row in rows:
        for group in set(_rivals(row, lexemes)) - seen:
            seen.add(group)
            members = list(_bits(group))
            next_bytes: dict[str, int] = defaultdict(int)
            for index in members:
                next_bytes[lexemes[index].terminal] |= first_bytes(follow[index])
            once = twice = 0
            for mask in next_bytes.values():
                twice |= once & mask
                once |= mask
            for expression, terminal, outline in (lexemes[index] for index in members):
                after_rivals = twice | (once & ~next_bytes[terminal])
                if outline.beyond & next_bytes[terminal] or outline.later & after_rivals:
                    greedy.add(expression)
            following = _union(follow[index] | row_after[index] for index in members)
            if any(row_after[index] != following for index in members):
                rows.append(following)
            for index in members:
                row_after[index] = following
    return greedy


class _Writer:
    def __init__(self, bodies: dict[str, Expression]) -> None:
        self._bodies = bodies
        self._rules = Rules()
        self._inlined: dict[str, Expression] = {}
        self._recursive: dict[str, Expression] = {}  # the bodies of the rules that are left
        self._is_regular = cache(self._has_no_reference)
        self._outline = cache(self._outline_of)
        self._terminal = cache(self._write_terminal)
        self._run = cache(concatenation)
        self._letter = cache(Text)

    def lark(self) -> str:
        root = Choice((self._inline(Reference("root")),))
        split: set[Expression] = set()
        for _ in range(_MAX_ROUNDS):
            productions, lexemes = self._productions(root, split)
            if not (greedy := _greedy_lexemes(productions, lexemes, root)):
                break
            split |= greedy
        else:
            productions, lexemes = self._productions(root, None)
        names: dict[Expression | int, str] = {name: self._rules.rule() for name in productions}
        names |= {index: lexeme.terminal for index, lexeme in enumerate(lexemes)}
        for name, options in productions.items():
            written = [[Repeat(names[symbol], least, most) for symbol, least, most in option] for option in options]
            self._rules.define(names[name], written)
        if (lark := self._rules.lark(names[root])) is None:
            raise GrammarError("no text satisfies it")
        return lark

    def _inline(self, expression: Expression) -> Expression:
        """Replaces each reference to a rule that has no recursion by that rule."""
        match expression:
            case Reference(name):
                if name not in self._inlined:
                    self._inlined[name] = expression
                    body = self._inline(_with_loops(self._bodies[name], name))
                    (self._inlined if self._is_regular(body) else self._recursive)[name] = body
                return self._inlined[name]
            case Concatenation(items):
                return concatenation([self._inline(item) for item in items])
            case Choice(items):
                return choice([self._inline(item) for item in items])
            case Repetition(item, least, most):
                return repetition(self._inline(item), least, most)
        return expression

    def _has_no_reference(self, expression: Expression) -> bool:
        match expression:
            case Concatenation(items) | Choice(items):
                return all(map(self._is_regular, items))
            case Repetition(item):
                return self._is_regular(item)
        return not isinstance(expression, Reference)

    def _outline_of(self, expression: Expression) -> _Outline:
        match expression:
            case Characters(ranges):
                return _Outline(False, _union(_lead_bytes(*each) for each in ranges))
            case Text(text):
                later = _union(_lead_bytes(ord(letter), ord(letter)) for letter in set(text[1:]))
                return _Outline(False, _lead_bytes(ord(text[0]), ord(text[0])), later)
            case Concatenation(items) if items:
                return reduce(_Outline.then, [self._outline(item) for item in items])
            case Choice(items):
                return reduce(_Outline.otherwise, [self._outline(item) for item in items])
            case Repetition(item, least, most):
                return self._outline(item).repeated(least, most)
        return _Outline(True)

    def _write_terminal(self, expression: Expression) -> str:
        match expression:
            case Characters(ranges):
                definition = "/[" + "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in ranges) + "]/"
            case Text(text):
                definition = literal(text)
            case Concatenation(items):
                definition = " ".join([self._terminal(item) for item in items]) or '""'
            case Choice(items):
                definition = " | ".join([self._terminal(item) for item in items])
            case Repetition(item, least, most):
                definition = str(Repeat(self._terminal(item), least, most))
        return self._rules.terminal(definition)

    def _options(self, expression: Expression) -> list[list[_Item]]:
        """The productions of an expression that the parser matches."""
        if isinstance(expression, Choice):
            return [[_Item(item)] if self._is_regular(item) else self._sequence(item) for item in expression.items]
        return [self._sequence(expression)]

    def _sequence(self, expression: Expression) -> list[_Item]:
        """Neighbours with no recursion stay together, unless the whole has none and is being split."""
        match expression:
            case Text(text):
                return [_Item(self._letter(letter)) for letter in text]
            case Repetition(item, least, most):
                return [_Item(item, least, most)]
            case Concatenation(items) if self._is_regular(expression):
                return [_Item(item) for item in items]
            case Concatenation(items):
                sequence = []
                for is_regular, run in groupby(items, self._is_regular):
                    if is_regular:
                        sequence.append(_Item(self._run(tuple(run))))
                    else:
                        sequence += [part for item in run for part in self._sequence(item)]
                return sequence
        return [_Item(expression)]

    def _productions(self, root: Expression, split: set[Expression] | None) -> tuple[_Productions, list[_Lexeme]]:
        """With None, all that can be split is."""
        productions: _Productions = {}
        lexemes: list[_Lexeme] = []
        waiting = [root]

        def placed(item: _Item) -> _Item:
            expression = item.symbol
            assert not isinstance(expression, int)
            if isinstance(expression, Reference):
                expression = self._recursive[expression.name]
            if expression not in (EMPTY, NOTHING) and self._is_regular(expression):
                outline = self._outline(expression)
                if not (outline.later if split is None else expression in split):
                    lexemes.append(_Lexeme(expression, self._terminal(expression), outline))
                    return item._replace(symbol=len(lexemes) - 1)
            waiting.append(expression)
            return item._replace(symbol=expression)

        for expression in waiting:
            if expression not in productions:
                productions[expression] = [[placed(item) for item in option] for option in self._options(expression)]
        return productions, lexemes


def exact_lark(rules: dict[str, Expression]) -> str:
    return _Writer(rules).lark()
