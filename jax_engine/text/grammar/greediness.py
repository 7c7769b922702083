"""Finds the lexemes with which llguidance's greedy lexer might reject a valid text.

A lexeme is a part of the grammar that the lexer matches as one unit. The lexer reads on for as long as any lexeme can
continue, and never goes back. So in `[a-z]+ "s"`, the first lexeme swallows the last letter of "cats", and the parse
fails. That can happen only if a byte that may continue one lexeme may also begin whatever follows that lexeme, or
follows a rival: a lexeme that the lexer tries at the same time.

The analysis compares sets of bytes, and is conservative: it may report a safe lexeme, but never misses an unsafe one.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import cache, reduce
from operator import or_
from typing import NamedTuple

from jax_engine.text.grammar.gbnf import Expression


class ByteSummary(NamedTuple):
    """Which bytes a lexeme may read, and where. Each set may be too large, but is never too small.

    A set is a bit mask of the first bytes of characters' UTF-8, since the lexer reads bytes.
    """

    nullable: bool  # whether it matches the empty text
    first: int = 0  # bytes that it may read first
    later: int = 0  # bytes that it may read anywhere else
    after_match: int = 0  # bytes with which it may continue after a complete match that is not empty

    @property
    def after_any_match(self) -> int:
        """The bytes with which it may continue after any complete match, the empty one included."""
        return self.after_match | (self.first if self.nullable else 0)

    def then(self, other: "ByteSummary") -> "ByteSummary":
        """Summarises the concatenation of two expressions."""
        later = self.later | other.first | other.later
        after_match = other.after_any_match | (self.after_match if other.nullable else 0)
        first = self.first | (other.first if self.nullable else 0)
        if self.after_any_match & other.first:  # The boundary between the two is ambiguous, so assume the worst.
            after_match = later
        return ByteSummary(self.nullable and other.nullable, first, later, after_match)

    def either(self, other: "ByteSummary") -> "ByteSummary":
        """Summarises a choice between two expressions."""
        later = self.later | other.later
        after_match = later if self.first & other.first else self.after_match | other.after_match
        return ByteSummary(self.nullable or other.nullable, self.first | other.first, later, after_match)

    def repeated(self, least: int, most: int | None) -> "ByteSummary":
        if most == 1:
            return self._replace(nullable=self.nullable or not least)
        later = self.first | self.later
        after_match = self.after_match | (self.first if least != most or self.nullable else 0)
        if self.after_match & self.first:  # The boundary between repeats is ambiguous, so assume the worst.
            after_match = later
        return ByteSummary(self.nullable or not least, self.first, later, after_match)


def lead_bytes(first: int, last: int) -> int:
    """Returns the mask of the bytes that begin the UTF-8 of the code points from `first` to `last`."""
    low, high = (chr(code).encode(errors="surrogatepass")[0] for code in (first, last))
    return (2 << high) - (1 << low)


def union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


def _propagate(masks: dict[Hashable, int], edges: dict[Hashable, list[Hashable]]) -> None:
    """Merges each mask into every mask that its edges lead to, until nothing changes."""
    changed = dict.fromkeys(masks)
    while changed:
        sources = changed
        changed = {}
        for source in sources:
            for target in edges.get(source, ()):
                if masks[source] & ~masks[target]:
                    masks[target] |= masks[source]
                    changed[target] = None


class Lexeme(NamedTuple):
    """One place in the grammar where the lexer matches an expression."""

    expression: Expression
    terminal: str
    summary: ByteSummary


class Item(NamedTuple):
    """A nonterminal or the index of a lexeme, repeated from `least` to `most` times."""

    symbol: Expression | int
    least: int = 1
    most: int | None = 1


Productions = dict[Expression, list[list[Item]]]


def _nullable(productions: Productions, lexemes: list[Lexeme]) -> set[Hashable]:
    nullable: set[Hashable] = {index for index, lexeme in enumerate(lexemes) if lexeme.summary.nullable}
    known = -1
    while known < len(nullable):
        known = len(nullable)
        for name, options in reversed(productions.items()):
            if any(all(not item.least or item.symbol in nullable for item in option) for option in options):
                nullable.add(name)
    return nullable


def _first_and_follow(productions: Productions, lexemes: list[Lexeme], root: Expression) -> tuple[int, list[int]]:
    """Returns the textbook's FIRST of the root, and FOLLOW of each lexeme, as bit masks of lexeme indices."""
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


def _rival_groups(candidates: int, lexemes: list[Lexeme]) -> list[int]:
    """Groups lexemes that the lexer tries together, so that those in different groups never begin with one byte."""
    groups: dict[int, int] = {}  # a mask of each group's lexemes, by the mask of their first bytes
    for index in _bits(candidates):
        first = lexemes[index].summary.first
        joined = [other for other in groups if other & first]
        members = union(groups.pop(other) for other in joined)
        groups[first | union(joined)] = members | 1 << index
    return list(groups.values())


def greedy_lexemes(productions: Productions, lexemes: list[Lexeme], root: Expression) -> set[Expression]:
    """Returns the lexemes that might read on at a place where they, or a rival, should have ended."""
    start, follow = _first_and_follow(productions, lexemes, root)
    first_bytes = cache(lambda candidates: union(lexemes[index].summary.first for index in _bits(candidates)))
    greedy = set()
    candidate_sets = [start]  # Each is a mask of lexemes that the lexer may try together. The loop appends to it.
    seen: set[int] = set()
    # The candidates after each lexeme. These masks only grow, which keeps the number of candidate sets small.
    candidates_after = [0] * len(lexemes)
    for candidates in candidate_sets:
        for group in set(_rival_groups(candidates, lexemes)) - seen:
            seen.add(group)
            members = list(_bits(group))
            next_bytes: dict[str, int] = defaultdict(int)
            for index in members:
                next_bytes[lexemes[index].terminal] |= first_bytes(follow[index])
            once = twice = 0  # the bytes that may follow at least one of the group's terminals, and at least two
            for mask in next_bytes.values():
                twice |= once & mask
                once |= mask
            for expression, terminal, summary in (lexemes[index] for index in members):
                after_rivals = twice | (once & ~next_bytes[terminal])
                if summary.after_match & next_bytes[terminal] or summary.later & after_rivals:
                    greedy.add(expression)
            following = union(follow[index] | candidates_after[index] for index in members)
            if any(candidates_after[index] != following for index in members):
                candidate_sets.append(following)
            for index in members:
                candidates_after[index] = following
    return greedy
