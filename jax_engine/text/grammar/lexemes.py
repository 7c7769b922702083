"""Writes a grammar over characters in Lark, with exactly the same language.

llguidance's lexer is far faster than its parser, so each part that has no recursion should be one lexeme. But the lexer
is greedy and never goes back: it reads on while any lexeme can, and the parses that needed it to stop are lost. So a
lexeme that might read past the end of another, or of itself, is split into its parts, down to single characters.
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
from jax_engine.text.grammar.greediness import Item, Lexeme, Outline, Productions, greedy_lexemes, lead_bytes, union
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

    def _outline_of(self, expression: Expression) -> Outline:
        match expression:
            case Characters(ranges):
                return Outline(False, union(lead_bytes(*each) for each in ranges))
            case Text(text):
                later = union(lead_bytes(ord(letter), ord(letter)) for letter in set(text[1:]))
                return Outline(False, lead_bytes(ord(text[0]), ord(text[0])), later)
            case Concatenation(items) if items:
                return reduce(Outline.then, [self._outline(item) for item in items])
            case Choice(items):
                return reduce(Outline.otherwise, [self._outline(item) for item in items])
            case Repetition(item, least, most):
                return self._outline(item).repeated(least, most)
        return Outline(True)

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
        """The productions of an expression that the parser matches."""
        if isinstance(expression, Choice):
            return [[Item(item)] if self._is_regular(item) else self._sequence(item) for item in expression.items]
        return [self._sequence(expression)]

    def _sequence(self, expression: Expression) -> list[Item]:
        """Neighbours with no recursion stay together, unless the whole has none and is being split."""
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
                        sequence.append(Item(self._run(tuple(run))))
                    else:
                        sequence += [part for item in run for part in self._sequence(item)]
                return sequence
        return [Item(expression)]

    def _productions(self, root: Expression, split: set[Expression] | None) -> tuple[Productions, list[Lexeme]]:
        """With None, all that can be split is."""
        productions: Productions = {}
        lexemes: list[Lexeme] = []
        waiting = [root]

        def placed(item: Item) -> Item:
            expression = item.symbol
            assert not isinstance(expression, int)
            if isinstance(expression, Reference):
                expression = self._recursive[expression.name]
            if expression not in (EMPTY, NOTHING) and self._is_regular(expression):
                outline = self._outline(expression)
                if not (outline.later if split is None else expression in split):
                    lexemes.append(Lexeme(expression, self._terminal(expression), outline))
                    return item._replace(symbol=len(lexemes) - 1)
            waiting.append(expression)
            return item._replace(symbol=expression)

        for expression in waiting:
            if expression not in productions:
                productions[expression] = [[placed(item) for item in option] for option in self._options(expression)]
        return productions, lexemes


def exact_lark(rules: dict[str, Expression]) -> str:
    return _Writer(rules).lark()
