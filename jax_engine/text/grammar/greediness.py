"""Finds the lexemes with which a greedy lexer might lose a parse. It errs only by naming a safe one."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import cache, reduce
from operator import or_
from typing import NamedTuple

from jax_engine.text.grammar.gbnf import (
    Expression,
)


class Outline(NamedTuple):
    """What a lexeme can read, or more. Each set is a mask of characters' first bytes, since the lexer reads bytes."""

    nullable: bool
    first: int = 0
    later: int = 0  # in any place but the first
    beyond: int = 0  # straight after a whole match that is not empty

    @property
    def onward(self) -> int:
        """Straight after any whole match."""
        return self.beyond | (self.first if self.nullable else 0)

    def then(self, other: "Outline") -> "Outline":
        later = self.later | other.first | other.later
        beyond = other.onward | (self.beyond if other.nullable else 0)
        first = self.first | (other.first if self.nullable else 0)
        return Outline(self.nullable and other.nullable, first, later, later if self.onward & other.first else beyond)

    def otherwise(self, other: "Outline") -> "Outline":
        later = self.later | other.later
        beyond = later if self.first & other.first else self.beyond | other.beyond
        return Outline(self.nullable or other.nullable, self.first | other.first, later, beyond)

    def repeated(self, least: int, most: int | None) -> "Outline":
        if most == 1:
            return self._replace(nullable=self.nullable or not least)
        later = self.first | self.later
        beyond = self.beyond | (self.first if least != most or self.nullable else 0)
        return Outline(self.nullable or not least, self.first, later, later if self.beyond & self.first else beyond)


def lead_bytes(first: int, last: int) -> int:
    low, high = (chr(code).encode(errors="surrogatepass")[0] for code in (first, last))
    return (2 << high) - (1 << low)


def union(masks: Iterable[int]) -> int:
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


class Lexeme(NamedTuple):
    """One place in the grammar where the lexer matches an expression."""

    expression: Expression
    terminal: str
    outline: Outline


class Item(NamedTuple):
    """A nonterminal, or the number of a lexeme, so many times."""

    symbol: Expression | int
    least: int = 1
    most: int | None = 1


Productions = dict[Expression, list[list[Item]]]


def _nullable(productions: Productions, lexemes: list[Lexeme]) -> set[Hashable]:
    nullable: set[Hashable] = {index for index, lexeme in enumerate(lexemes) if lexeme.outline.nullable}
    known = -1
    while known < len(nullable):
        known = len(nullable)
        for name, options in reversed(productions.items()):
            if any(all(not item.least or item.symbol in nullable for item in option) for option in options):
                nullable.add(name)
    return nullable


def _successors(productions: Productions, lexemes: list[Lexeme], root: Expression) -> tuple[int, list[int]]:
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


def _rivals(row: int, lexemes: list[Lexeme]) -> list[int]:
    """Groups the lexemes that the lexer starts together, so that those in different groups begin differently."""
    groups: dict[int, int] = {}  # the members, by their first bytes
    for index in _bits(row):
        first = lexemes[index].outline.first
        joined = [other for other in groups if other & first]
        members = union(groups.pop(other) for other in joined)
        groups[first | union(joined)] = members | 1 << index
    return list(groups.values())


def greedy_lexemes(productions: Productions, lexemes: list[Lexeme], root: Expression) -> set[Expression]:
    """Those that might read on where they or a rival should have ended."""
    start, follow = _successors(productions, lexemes, root)
    first_bytes = cache(lambda row: union(lexemes[index].outline.first for index in _bits(row)))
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
            following = union(follow[index] | row_after[index] for index in members)
            if any(row_after[index] != following for index in members):
                rows.append(following)
            for index in members:
                row_after[index] = following
    return greedy
