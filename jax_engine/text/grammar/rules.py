"""Collects the rules and terminals of a grammar that we generate, and prints them in llguidance's Lark.

A symbol is the generated name of a rule (r1), a terminal (T1), an embedded schema (j1), a list without repeats (d1) or
any other leaf (s1). Before printing, rules that can never finish are removed, so that a model is never led into a dead
end.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

MAX_REPEATS = 2**31 - 2  # llguidance counts in int32.
MAX_DISTINCT = 64  # A rule's parameter has this many bits.
SET_ITEM = "<set-item>"  # a token that may follow each string of a set; see `sets.py`
NEVER = "never"  # a rule with no alternatives, which matches nothing
_SHALLOW_RULES = 100  # llguidance's stack holds a chain of this many rules with room to spare.


class GrammarError(Exception):
    """The caller's structure cannot be enforced. The message is the cause."""

    def __init__(self, cause: str, schema: object = None) -> None:
        super().__init__(cause)
        self.schema = schema  # the part of a JSON schema that is at fault, if that is known


class Repeat(NamedTuple):
    """A symbol, repeated from `least` to `most` times. `most` is None for no limit."""

    symbol: str
    least: int = 0
    most: int | None = None

    def __str__(self) -> str:
        if self.most == 0:  # llguidance refuses this count.
            return '""'
        if (self.least, self.most) == (1, 1):
            return self.symbol
        if self.least > MAX_REPEATS:
            raise GrammarError(f"it asks for more than {MAX_REPEATS} repeats")
        most = "" if self.most is None else min(self.most, MAX_REPEATS)
        return f"{self.symbol}{{{self.least},{most}}}"


Production = Sequence[str | Repeat]


def literal(text: str) -> str:
    return json.dumps(text)


def with_unmerged_unions(lark: str) -> str:
    """Rewrites a grammar on which llguidance panics, as it can when it merges two spellings of the same text.

    llguidance does not merge a branch that is an intersection, so the branches are intersected with "any text". The
    language is the same, but it is slower to match.
    """
    return re.sub(r"(?m)^T\d+: T\d+( \| T\d+)+$", lambda union: union[0].replace(" |", " & /(?s:.*)/ |"), lark)


def is_terminal(symbol: str) -> bool:
    return symbol.startswith("T")


def _symbol(item: str | Repeat) -> str:
    return item if isinstance(item, str) else item.symbol


def _printed(production: Production) -> str:
    return " ".join(map(str, production)) or '""'


def _required_symbols(production: Production) -> set[str]:
    return {_symbol(item) for item in production if isinstance(item, str) or item.least}


def _innermost_first(rules: Mapping[str, Sequence[Production]], start: str) -> list[str]:
    """Returns the rules that are reachable from the start, in postorder."""
    order = []
    seen = set()
    stack = [(start, False)]
    while stack:
        name, is_done = stack.pop()
        if is_done:
            order.append(name)
        elif name in rules and name not in seen:
            seen.add(name)
            stack.append((name, True))
            stack += [(_symbol(item), False) for production in rules[name] for item in production]
    return order


class Rules:
    """A grammar under construction. The fast, greedy lexer matches its terminals, and the parser matches its rules."""

    def __init__(self) -> None:
        self._productions: dict[str, list[Production]] = {NEVER: []}
        self._leaves: dict[str, str] = {}  # the name of each terminal and embedded schema, by its definition
        self._definitions: dict[str, str] = {}  # of each terminal, by its name
        self._parametric: list[str] = []  # the Lark of the rules that `distinct` needs

    def terminal(self, definition: str) -> str:
        name = self._leaves.setdefault(definition, f"T{len(self._leaves)}")
        self._definitions[name] = definition
        return name

    def embedded(self, schema: object) -> str:
        """Adds a rule that llguidance's own compiler of schemas defines."""
        layout = {"whitespace_flexible": False}
        definition = "%json " + json.dumps({"allOf": [schema], "x-guidance": layout})
        return self._leaves.setdefault(definition, f"j{len(self._leaves)}")

    def leaf(self, lark: str) -> str:
        """Adds a rule that is given in Lark, as one with a special token must be. It may use only other leaves."""
        return self._leaves.setdefault(lark, f"s{len(self._leaves)}")

    def distinct(self, terminals: Sequence[str], separator: str, least: int, most: int) -> str:
        """Adds a rule for `least` to `most` of these terminals, in any order and none twice. It needs at least one.

        It uses one of llguidance's parametric rules, whose parameter has a bit for each terminal that has been written.
        """
        number = len(self._parametric)
        item = f"item{number}"
        more = f"more{number}"
        items = [f"{terminal} {more}::set_bit({bit}) %if bit_clear({bit})" for bit, terminal in enumerate(terminals)]
        # llguidance takes no count above 63.
        ending = f'"" %if bit_count_gt(_, {max(least - 1, 0)}) | {separator} {item}::_ %if bit_count_le(_, {most - 1})'
        self._parametric.append(f"{item}::_ : {' | '.join(items)}\n{more}::_ : {ending}")
        return self._leaves.setdefault(f"{item}::0x0", f"d{len(self._leaves)}")

    def rule(self, *productions: Production) -> str:
        name = f"r{len(self._productions)}"
        self.define(name, productions)
        return name

    def define(self, name: str, productions: Iterable[Production]) -> None:
        """Replaces the productions of a rule, which may have been made empty so that others could refer to it."""
        self._productions[name] = [production for production in productions if NEVER not in production]

    def either(self, symbols: Iterable[str]) -> str:
        """Returns a symbol for any of these. Terminals merge into one, since a rule's alternatives slow every mask."""
        distinct = [symbol for symbol in dict.fromkeys(symbols) if symbol != NEVER]
        options = [symbol for symbol in distinct if not is_terminal(symbol)]
        if terminals := [symbol for symbol in distinct if is_terminal(symbol)]:
            options.append(self.terminal(" | ".join(terminals)) if terminals[1:] else terminals[0])
        if len(options) > 1:
            return self.rule(*([option] for option in options))
        return options[0] if options else NEVER

    def lark(self, start: str) -> str | None:
        """Prints the grammar without the rules that can never finish. Returns None if no text satisfies it."""
        productive = self.productive()
        if start not in productive:
            return None
        rules = {
            name: [
                [item for item in production if _symbol(item) in productive]
                for production in productions
                if _required_symbols(production) <= productive
            ]
            for name, productions in self._productions.items()
        }
        names = _innermost_first(rules, start)
        lines = [f"{name}: " + " | ".join(map(_printed, rules[name])) for name in names]
        if len(names) > _SHALLOW_RULES:
            # llguidance compiles a rule recursively, where it is first named, so a long chain would overflow its stack.
            # An alternative that can never match therefore names every rule first, each after the rules that it uses.
            start = " ".join([NEVER, *names, "|", start])
            lines.append(f"{NEVER}: {NEVER} {NEVER}")
        lines += [f"{name}: {definition}" for definition, name in self._leaves.items()]
        return "\n".join([f"start: {start}", *lines, *self._parametric])

    def lark_of_terminal(self, terminal: str) -> str:
        """Prints a grammar with only this terminal and those that it is made of."""
        names = [terminal]
        seen = {terminal}
        for name in names:
            used = (set(re.findall(r"T\d+", self._definitions[name])) & self._definitions.keys()) - seen
            seen |= used
            names += used
        return "\n".join([f"start: {terminal}", *(f"{name}: {self._definitions[name]}" for name in names)])

    def productive(self) -> set[str]:
        """Returns the symbols that match at least one text."""
        waiting = defaultdict(list)
        found = list(self._leaves.values())
        for name, productions in self._productions.items():
            for production in productions:
                needed = _required_symbols(production)
                for symbol in needed:
                    waiting[symbol].append((name, needed))
                if not needed:
                    found.append(name)
        for symbol in found:
            for name, needed in waiting.pop(symbol, []):
                needed.remove(symbol)
                if not needed:
                    found.append(name)
        return set(found)
