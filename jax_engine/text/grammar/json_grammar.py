"""Translates a JSON schema into a Lark grammar for the JSON texts that satisfy it.

llguidance has its own compiler for schemas, but it rounds constants, lets exclusive bounds through, and cannot close an
object whose keys are listed by several schemas. So we use it only for patterns, formats and some multiples.

`schema.py` resolves the schema into shapes, each a flat set of demands on one value. This module writes a rule for each
shape, and leaves numbers to `numbers.py` and strings to `strings.py`.
"""

import json
from collections.abc import Hashable, Sequence
from itertools import groupby

from jax_engine.text.grammar.exclusion import OneOfChecker, admits, written_member_schemas
from jax_engine.text.grammar.numbers import NumberWriter, spellings
from jax_engine.text.grammar.patterns import regex_terminal
from jax_engine.text.grammar.rules import NEVER, GrammarError, Production, Repeat, Rules, literal
from jax_engine.text.grammar.schema import SchemaDocument
from jax_engine.text.grammar.shapes import Schema, Shape
from jax_engine.text.grammar.strings import StringWriter, quoted, unlisted_keys

_EMPTY_BECAUSE = {
    "number": "no number that can be written meets its minimum, maximum and multipleOf",
    "string": "no string meets its minLength, maxLength, pattern and format",
    "array": "no array meets its minItems and maxItems",
}


def _key_groups(shape: Shape) -> list[list[str]]:
    """Groups the listed keys, in order. Consecutive required keys make one group, and each optional key is alone."""
    groups = []
    for is_required, run in groupby(shape.names, shape.required.__contains__):
        names = list(run)
        groups += [names] if is_required else [[name] for name in names]
    return groups


class _Punctuation:
    """The terminals for JSON's commas, colons and brackets.

    Whitespace is fixed unless the caller gives a pattern. A model then cannot pad its answer endlessly, and all the
    text between two values is forced, so it can be drafted for free.
    """

    def __init__(self, rules: Rules, compact: bool, whitespace: str | None) -> None:
        gap = ""
        if whitespace:  # The pattern is limited to JSON's own whitespace.
            gap = rules.terminal(rf'({regex_terminal(whitespace)} & /[ \t\n\r]*/) | ""')
        after = gap or ("" if compact else '" "')
        self.comma = rules.terminal(f'{gap} "," {after}')
        self.colon = rules.terminal(f'{gap} ":" {after}')
        self.opening = {bracket: rules.terminal(f'"{bracket}" {gap}') for bracket in "[{"}
        self.closing = {bracket: rules.terminal(f'{gap} "{bracket}"') for bracket in "]}"}
        self.closing_if_empty = {bracket: rules.terminal(f'"{bracket}"') for bracket in "]}"}


class _Writer:
    """Writes the Lark for one schema.

    An array or an object gets its rule's name at once, and its body later, from a queue. So a schema may refer to
    itself, and a long chain of references needs no deep recursion.
    """

    def __init__(self, root: Schema, compact: bool, whitespace: str | None) -> None:
        self._root = root
        self._document = SchemaDocument(root)
        self._one_of = OneOfChecker(self._document)
        self._rules = Rules()
        self._punctuation = _Punctuation(self._rules, compact, whitespace)
        self._numbers = NumberWriter(self._rules)
        self._strings = StringWriter(self._rules)
        self._symbols: dict[Hashable, str] = {}
        self._waiting: list[tuple[str, str, Shape]] = []
        self._causes: dict[str, None] = {}  # why parts of the schema match nothing, for the error message

    def lark(self) -> str:
        start = self._value([self._root])
        for name, kind, shape in self._waiting:
            self._rules.define(name, self._array(shape) if kind == "array" else self._object(shape))
        if (lark := self._rules.lark(start)) is None:
            raise GrammarError("; ".join(["no text satisfies it", *self._causes]))
        return lark

    def _value(self, schemas: Sequence[Schema]) -> str:
        """Returns the symbol for a value that satisfies all of these schemas."""
        symbols = []
        for shape in self._document.shapes(schemas):
            self._one_of.check(shape)
            if shape.scalars is None:
                symbols += [self._typed(kind, shape) for kind in shape.types]
            else:
                symbols.append(self._constants(shape))
        return self._rules.either(symbols)

    def _constants(self, shape: Shape) -> str:
        if shape not in self._symbols:
            options: list[str] = []
            for kind, value in (scalar for scalar in shape.scalars or () if admits(shape, scalar)):
                if kind == "number":
                    options += map(literal, spellings(value, shape.numbers.integer))
                else:
                    options.append(literal(json.dumps(value, ensure_ascii=False)))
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
        opening = self._punctuation.opening[brackets[0]]
        productions: list[Production] = [[opening, contents, self._punctuation.closing[brackets[1]]]]
        if may_be_empty:
            productions.append([opening, self._punctuation.closing_if_empty[brackets[1]]])
        return productions

    def _separated(self, item: str, least: int, most: int | None) -> str:
        """Returns the rule for `least` to `most` items with commas between them. It always needs at least one."""
        if item == NEVER or (most is not None and most < 1):
            return NEVER
        further = self._rules.rule([self._punctuation.comma, item])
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
            rest = self._rules.rule([item, self._punctuation.comma, rest], [item if index + 1 >= least else NEVER])
        return self._enclosed("[]", rest, least == 0)

    def _object(self, shape: Shape) -> list[Production]:
        """Listed keys come in the schema's order, and unlisted keys come after them.

        The rules are built from the last key to the first. Commas, minProperties and maxProperties depend on how many
        members have been written, so each place in the object has a rule for each such count.
        """
        comma = self._punctuation.comma
        unlisted_member = self._unlisted_member(shape)
        least, most = shape.sizes("Properties")
        if unlisted_member != NEVER and least > len(shape.names) + 1:
            raise GrammarError("minProperties cannot be enforced, since keys that are not listed could repeat")
        if unlisted_member == NEVER and most is not None and most >= len(shape.names):
            most = None

        def capped(count: int) -> int:
            """With no maximum, all counts from the minimum up allow the same things, so they can share a rule."""
            return count if most is not None else min(count, max(least, 1))

        # `rests[count]` matches the rest of the object after `count` members have been written.
        rests = {}
        for count in range(capped(len(shape.required)), capped(len(shape.names)) + 1):
            if most is None or count <= most:
                unlisted = self._separated(unlisted_member, 1, None if most is None else most - count)
                more = [comma, unlisted] if count else [unlisted]
                # Unlisted keys could repeat, so together they count as only one towards minProperties.
                rests[count] = self._rules.rule(
                    more if count + 1 >= least else [NEVER], [] if count >= max(least, 1) else [NEVER]
                )
        required_before = len(shape.required)
        listed_before = len(shape.names)
        for names in reversed(_key_groups(shape)):
            is_required = names[0] in shape.required
            required_before -= len(names) * is_required
            listed_before -= len(names)
            members = [symbol for name in names for symbol in (comma, *self._member(shape, name))]
            rests = {
                count: self._rules.rule(
                    [*(members if count else members[1:]), rests.get(capped(count + len(names)), NEVER)],
                    [NEVER if is_required else rests.get(count, NEVER)],
                )
                for count in range(capped(required_before), capped(listed_before) + 1)
                if most is None or count <= most
            }
        return self._enclosed("{}", rests[0], least == 0 and not shape.required)

    def _member(self, shape: Shape, name: str) -> list[str]:
        return [
            self._rules.terminal(quoted(name)),
            self._punctuation.colon,
            self._value(written_member_schemas(shape, name)),
        ]

    def _unlisted_member(self, shape: Shape) -> str:
        options = [
            [self._rules.terminal(keys), self._punctuation.colon, value]
            for keys, matched in unlisted_keys(shape)
            if (value := self._value(shape.member(None, matched, matched))) != NEVER
        ]
        return self._rules.rule(*options) if options else NEVER


def json_grammar(schema: Schema, compact: bool, whitespace: str | None) -> str:
    return _Writer(schema, compact, whitespace).lark()
