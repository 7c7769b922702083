"""Collects the rules and terminals of a grammar that we write, and prints them in llguidance's Lark."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

MAX_REPEATS = 2**31 - 2  # llguidance counts in int32.
NEVER = "never"  # a rule with no alternatives
_SHALLOW_RULES = 100  # llguidance's stack holds a chain of so many rules with room to spare.


class GrammarError(Exception):
    """The caller's structure cannot be enforced. The message is the cause."""


class Repeat(NamedTuple):
    """A rule or terminal, so many times. `most` is None for no limit."""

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
    """The same grammar, for when llguidance panics as it merges branches that spell one text in two ways.

    It leaves alone a branch that is an intersection, which is slower to match.
    """
    return re.sub(r"(?m)^T\d+: T\d+( \| T\d+)+$", lambda union: union[0].replace(" |", " & /(?s:.*)/ |"), lark)


def _is_terminal(symbol: str) -> bool:
    return symbol.startswith("T")


def _symbol(item: str | Repeat) -> str:
    return item if isinstance(item, str) else item.symbol


def _needed(production: Production) -> set[str]:
    return {_symbol(item) for item in production if isinstance(item, str) or item.least}


def _innermost_first(rules: Mapping[str, Sequence[Production]], start: str) -> list[str]:
    """The rules that the start leads to, in postorder."""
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
    """A terminal is matched by the lexer, which is fast and greedy. A rule is matched by the parser."""

    def __init__(self) -> None:
        self._productions: dict[str, list[Production]] = {NEVER: []}
        self._leaves: dict[str, str] = {}  # the name of each terminal and embedded schema, by its definition

    def terminal(self, definition: str) -> str:
        return self._leaves.setdefault(definition, f"T{len(self._leaves)}")

    def embedded(self, schema: object) -> str:
        """A rule that llguidance's own compiler of schemas defines."""
        layout = {"whitespace_flexible": False}
        definition = "%json " + json.dumps({"allOf": [schema], "x-guidance": layout})
        return self._leaves.setdefault(definition, f"j{len(self._leaves)}")

    def rule(self, *productions: Production) -> str:
        name = f"r{len(self._productions)}"
        self.define(name, productions)
        return name

    def define(self, name: str, productions: Iterable[Production]) -> None:
        """Replaces the productions of a rule, which may have been made empty so that others could refer to it."""
        self._productions[name] = [production for production in productions if NEVER not in production]

    def either(self, symbols: Iterable[str]) -> str:
        """Terminals become one, since the parser would weigh each alternative of a rule at every step."""
        distinct = [symbol for symbol in dict.fromkeys(symbols) if symbol != NEVER]
        options = [symbol for symbol in distinct if not _is_terminal(symbol)]
        if terminals := [symbol for symbol in distinct if _is_terminal(symbol)]:
            options.append(self.terminal(" | ".join(terminals)) if terminals[1:] else terminals[0])
        if len(options) > 1:
            return self.rule(*([option] for option in options))
        return options[0] if options else NEVER

    def lark(self, start: str) -> str | None:
        """None if no text satisfies it. What can never end is left out, so that no answer is led into it."""
        ending = self._ending()
        if start not in ending:
            return None
        rules = {
            name: [
                [item for item in production if _symbol(item) in ending]
                for production in productions
                if _needed(production) <= ending
            ]
            for name, productions in self._productions.items()
        }
        names = _innermost_first(rules, start)
        lines = [f"{name}: " + " | ".join(" ".join(map(str, each)) or '""' for each in rules[name]) for name in names]
        if len(names) > _SHALLOW_RULES:
            # llguidance compiles a rule by recursion where it is first named. So that a long chain does not fill its
            # stack, an alternative that matches nothing names each rule after those that it uses.
            start = " ".join([NEVER, *names, "|", start])
            lines.append(f"{NEVER}: {NEVER} {NEVER}")
        lines += [f"{name}: {definition}" for definition, name in self._leaves.items()]
        return "\n".join([f"start: {start}", *lines])

    def _ending(self) -> set[str]:
        """The symbols that match some text."""
        waiting = defaultdict(list)
        found = list(self._leaves.values())
        for name, productions in self._productions.items():
            for production in productions:
                needed = _needed(production)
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
