"""Writes the grammar of the JSON texts that satisfy a schema.

llguidance has such a compiler, but it rounds constants, lets excluded bounds through and cannot close an object whose
keys several schemas list. It is left with patterns, formats and whole multiples.
"""

import json
from collections.abc import Hashable, Sequence
from itertools import groupby

from jax_engine.text.grammar.exclusion import Exclusion, admits, written_member
from jax_engine.text.grammar.numbers import NumberWriter, spellings
from jax_engine.text.grammar.patterns import regex_terminal
from jax_engine.text.grammar.rules import NEVER, GrammarError, Production, Repeat, Rules, literal
from jax_engine.text.grammar.schema import Document
from jax_engine.text.grammar.shapes import Schema, Shape
from jax_engine.text.grammar.strings import StringWriter, quoted, unlisted_keys

_EMPTY_BECAUSE = {
    "number": "no number that can be written meets its minimum, maximum and multipleOf",
    "string": "no string meets its minLength, maxLength, pattern and format",
    "array": "no array meets its minItems and maxItems",
}


def _steps(shape: Shape) -> list[list[str]]:
    """The listed keys in order. Each optional one is alone, and required ones that follow each other are together."""
    steps = []
    for is_required, run in groupby(shape.names, shape.required.__contains__):
        names = list(run)
        steps += [names] if is_required else [[name] for name in names]
    return steps


class _Punctuation:
    """Fixed separators leave a model no room to pad, and make all the text from a value to the next a free draft."""

    def __init__(self, rules: Rules, compact: bool, whitespace: str | None) -> None:
        gap = ""
        if whitespace:  # Whatever else the pattern matches would not be JSON.
            gap = rules.terminal(rf'({regex_terminal(whitespace)} & /[ \t\n\r]*/) | ""')
        after = gap or ("" if compact else '" "')
        self.comma = rules.terminal(f'{gap} "," {after}')
        self.colon = rules.terminal(f'{gap} ":" {after}')
        self.opening = {bracket: rules.terminal(f'"{bracket}" {gap}') for bracket in "[{"}
        self.closing = {bracket: rules.terminal(f'{gap} "{bracket}"') for bracket in "]}"}
        self.closing_at_once = {bracket: rules.terminal(f'"{bracket}"') for bracket in "]}"}


class _Writer:
    """Arrays and objects wait in a queue, so that a schema may refer to itself, and a long chain needs no stack."""

    def __init__(self, root: Schema, compact: bool, whitespace: str | None) -> None:
        self._root = root
        self._document = Document(root)
        self._exclusion = Exclusion(self._document)
        self._rules = Rules()
        self._marks = _Punctuation(self._rules, compact, whitespace)
        self._numbers = NumberWriter(self._rules)
        self._strings = StringWriter(self._rules)
        self._symbols: dict[Hashable, str] = {}
        self._waiting: list[tuple[str, str, Shape]] = []
        self._causes: dict[str, None] = {}  # why parts of the schema are empty

    def lark(self) -> str:
        start = self._value([self._root])
        for name, kind, shape in self._waiting:
            self._rules.define(name, self._array(shape) if kind == "array" else self._object(shape))
        if (lark := self._rules.lark(start)) is None:
            raise GrammarError("; ".join(["no text satisfies it", *self._causes]))
        return lark

    def _value(self, schemas: Sequence[Schema]) -> str:
        symbols = []
        for shape in self._document.shapes(schemas):
            self._exclusion.check(shape)
            symbols += (
                [self._typed(kind, shape) for kind in shape.types]
                if shape.scalars is None
                else [self._constants(shape)]
            )
        return self._rules.either(symbols)

    def _constants(self, shape: Shape) -> str:
        if shape not in self._symbols:
            options: list[str] = []
            for kind, value in (scalar for scalar in shape.scalars or () if admits(shape, scalar)):
                texts = (
                    spellings(value, shape.numbers.integer)
                    if kind == "number"
                    else [json.dumps(value, ensure_ascii=False)]
                )
                options += map(literal, texts)
            self._symbols[shape] = self._rules.terminal(" | ".join(options)) if options else NEVER
        return self._symbols[shape]

    def _typed(self, kind: str, shape: Shape) -> str:
        key = (kind, *map(id, shape.parts))
        if key in self._symbols:
            return self._symbols[key]
        if kind in ("array", "object"):
            symbol = self._rules.rule()
            self._waiting.append((symbol, kind, shape))
        elif kind == "number":
            symbol = self._numbers.symbol(shape.numbers)
        elif kind == "string":
            symbol = self._strings.symbol(shape)
        else:
            symbol = self._rules.terminal('"null"' if kind == "null" else '"true" | "false"')
        if symbol == NEVER:
            self._causes[_EMPTY_BECAUSE[kind]] = None
        self._symbols[key] = symbol
        return symbol

    def _enclosed(self, brackets: str, contents: str, may_be_empty: bool) -> list[Production]:
        opening = self._marks.opening[brackets[0]]
        full = [opening, contents, self._marks.closing[brackets[1]]]
        return [full, [opening, self._marks.closing_at_once[brackets[1]]]] if may_be_empty else [full]

    def _separated(self, item: str, least: int, most: int | None) -> str:
        """One or more."""
        if item == NEVER or (most is not None and most < 1):
            return NEVER
        further = self._rules.rule([self._marks.comma, item])
        return self._rules.rule([item, Repeat(further, max(least - 1, 0), None if most is None else most - 1)])

    def _array(self, shape: Shape) -> list[Production]:
        least, most = shape.sizes("Items")
        if most is not None and least > most:
            self._causes[_EMPTY_BECAUSE["array"]] = None
            return []
        prefix = shape.prefix_length if most is None else min(shape.prefix_length, most)
        rest = self._separated(self._value(shape.item(prefix)), least - prefix, None if most is None else most - prefix)
        for index in reversed(range(prefix)):
            item = self._value(shape.item(index))
            rest = self._rules.rule([item, self._marks.comma, rest], [item if index + 1 >= least else NEVER])
        return self._enclosed("[]", rest, least == 0)

    def _object(self, shape: Shape) -> list[Production]:
        """Listed keys come in their order, and then any others."""
        comma = self._marks.comma
        other = self._unlisted_member(shape)
        least, most = shape.sizes("Properties")
        if other != NEVER and least > len(shape.names) + 1:
            raise GrammarError("minProperties cannot be enforced, since keys that are not listed could repeat")
        if other == NEVER and most is not None and most >= len(shape.names):
            most = None

        def counted(count: int) -> int:
            """With no most, all counts from the least up lead to the same."""
            return count if most is not None else min(count, max(least, 1))

        # `rests[count]` matches what is left of the object after so many members.
        rests = {}
        for count in range(counted(len(shape.required)), counted(len(shape.names)) + 1):
            if most is None or count <= most:
                unlisted = self._separated(other, 1, None if most is None else most - count)
                more = [comma, unlisted] if count else [unlisted]
                # Unlisted keys could repeat, so together they count as one towards the least.
                rests[count] = self._rules.rule(
                    more if count + 1 >= least else [NEVER], [] if count >= max(least, 1) else [NEVER]
                )
        required_before = len(shape.required)
        listed_before = len(shape.names)
        for names in reversed(_steps(shape)):
            is_required = names[0] in shape.required
            required_before -= len(names) * is_required
            listed_before -= len(names)
            members = [symbol for name in names for symbol in (comma, *self._member(shape, name))]
            rests = {
                count: self._rules.rule(
                    [*(members if count else members[1:]), rests.get(counted(count + len(names)), NEVER)],
                    [NEVER if is_required else rests.get(count, NEVER)],
                )
                for count in range(counted(required_before), counted(listed_before) + 1)
                if most is None or count <= most
            }
        return self._enclosed("{}", rests[0], least == 0 and not shape.required)

    def _member(self, shape: Shape, name: str) -> list[str]:
        return [self._rules.terminal(quoted(name)), self._marks.colon, self._value(written_member(shape, name))]

    def _unlisted_member(self, shape: Shape) -> str:
        options = [
            [self._rules.terminal(keys), self._marks.colon, value]
            for keys, matched in unlisted_keys(shape)
            if (value := self._value(shape.member(None, matched, matched))) != NEVER
        ]
        return self._rules.rule(*options) if options else NEVER


def json_grammar(schema: Schema, compact: bool, whitespace: str | None) -> str:
    return _Writer(schema, compact, whitespace).lark()
