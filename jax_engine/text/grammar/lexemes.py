"""Translates a parsed GBNF grammar into Lark that accepts exactly the same texts.

llguidance's lexer is far faster than its parser, so each part of the grammar that has no recursion starts as one
lexeme, which the lexer matches whole. But the lexer is greedy and never goes back, so a large lexeme can swallow text
that belongs to the next one. `greediness.py` finds the lexemes that might. Each is split into its parts, which the
parser then joins, and this repeats until all are safe. At worst, every lexeme is a single character.
"""

from functools import cache, reduce
from itertools import groupby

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
from jax_engine.text.grammar.greediness import ByteSummary, Item, Lexeme, Productions, greedy_lexemes, lead_bytes, union
from jax_engine.text.grammar.rules import GrammarError, Repeat, Rules, literal

_MAX_ROUNDS = 10  # After this many rounds of splitting, every lexeme is cut to one character, which is always safe.


def _loop_and_rest(body: Expression, name: str, end: int) -> tuple[Expression, Expression]:
    """Splits a rule's body into (loop, rest), to find where the rule `name` refers to itself.

    The body equals `loop name | rest` if `end` is -1, and `name loop | rest` if `end` is 0.
    """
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
    """Rewrites a rule that refers to itself at its very start or end as a repetition, which the lexer can match."""
    right, body = _loop_and_rest(body, name, -1)
    left, body = _loop_and_rest(body, name, 0)
    return concatenation([repetition(right, 0, None), body, repetition(left, 0, None)])


class _Writer:
    """Writes the Lark for one GBNF grammar. An expression is called regular if it refers to no rule."""

    def __init__(self, bodies: dict[str, Expression]) -> None:
        self._bodies = bodies
        self._rules = Rules()
        self._inlined: dict[str, Expression] = {}
        self._recursive: dict[str, Expression] = {}  # the bodies of the rules that cannot be inlined
        self._is_regular = cache(self._has_no_reference)
        self._summary = cache(self._summarise)
        self._terminal = cache(self._write_terminal)
        # Expressions compare by identity, so each round must get the same objects for `split` to recognise them.
        self._concatenation = cache(concatenation)
        self._letter = cache(Text)

    def lark(self) -> str:
        root = Choice((self._inline(Reference("root")),))
        split: set[Expression] = set()
        for _ in range(_MAX_ROUNDS):
            productions, lexemes = self._productions(root, split)
            if not (greedy := greedy_lexemes(productions, lexemes, root)):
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
        """Replaces each reference to a rule that has no recursion by that rule's body."""
        match expression:
            case Reference(name):
                if name not in self._inlined:
                    self._inlined[name] = expression
                    body = self._inline(_with_loops(self._bodies[name], name))
                    if self._is_regular(body):
                        self._inlined[name] = body
                    else:
                        self._recursive[name] = body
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

    def _summarise(self, expression: Expression) -> ByteSummary:
        match expression:
            case Characters(ranges):
                return ByteSummary(False, union(lead_bytes(*code_points) for code_points in ranges))
            case Text(text):
                later = union(lead_bytes(ord(letter), ord(letter)) for letter in set(text[1:]))
                return ByteSummary(False, lead_bytes(ord(text[0]), ord(text[0])), later)
            case Concatenation(items) if items:
                return reduce(ByteSummary.then, [self._summary(item) for item in items])
            case Choice(items):
                return reduce(ByteSummary.either, [self._summary(item) for item in items])
            case Repetition(item, least, most):
                return self._summary(item).repeated(least, most)
        return ByteSummary(True)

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

    def _options(self, expression: Expression) -> list[list[Item]]:
        """Returns the productions of an expression that the parser is to match."""
        if isinstance(expression, Choice):
            return [[Item(item)] if self._is_regular(item) else self._sequence(item) for item in expression.items]
        return [self._sequence(expression)]

    def _sequence(self, expression: Expression) -> list[Item]:
        """Returns one production. Regular neighbours stay together, unless the whole is regular and is being split."""
        match expression:
            case Text(text):
                return [Item(self._letter(letter)) for letter in text]
            case Repetition(item, least, most):
                return [Item(item, least, most)]
            case Concatenation(items) if self._is_regular(expression):
                return [Item(item) for item in items]
            case Concatenation(items):
                sequence = []
                for is_regular, run in groupby(items, self._is_regular):
                    if is_regular:
                        sequence.append(Item(self._concatenation(tuple(run))))
                    else:
                        sequence += [part for item in run for part in self._sequence(item)]
                return sequence
        return [Item(expression)]

    def _productions(self, root: Expression, split: set[Expression] | None) -> tuple[Productions, list[Lexeme]]:
        """Divides the grammar between the parser and the lexer.

        A regular expression becomes a lexeme unless it is in `split`. If `split` is None, only single characters do.
        """
        productions: Productions = {}
        lexemes: list[Lexeme] = []
        waiting = [root]

        def resolved(item: Item) -> Item:
            expression = item.symbol
            assert not isinstance(expression, int)
            if isinstance(expression, Reference):
                expression = self._recursive[expression.name]
            if expression not in (EMPTY, NOTHING) and self._is_regular(expression):
                summary = self._summary(expression)
                must_split = bool(summary.later) if split is None else expression in split
                if not must_split:
                    lexemes.append(Lexeme(expression, self._terminal(expression), summary))
                    return item._replace(symbol=len(lexemes) - 1)
            waiting.append(expression)
            return item._replace(symbol=expression)

        for expression in waiting:
            if expression not in productions:
                productions[expression] = [[resolved(item) for item in option] for option in self._options(expression)]
        return productions, lexemes


def exact_lark(rules: dict[str, Expression]) -> str:
    return _Writer(rules).lark()
