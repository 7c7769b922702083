"""Translates a JSON schema into a Lark grammar for the JSON texts that satisfy it.

llguidance has its own compiler for schemas, but it rounds constants, lets exclusive bounds through, and cannot close an
object whose keys are listed by several schemas. So we use it only for some multiples.

`schema.py` resolves the schema into shapes, each a flat set of demands on one value. This module writes a rule for each
shape, and leaves numbers to `numbers.py` and strings to `strings.py`.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

from jax_engine.text.grammar.exclusion import OneOfChecker, admits, written_member_schemas
from jax_engine.text.grammar.numbers import NumberWriter
from jax_engine.text.grammar.punctuation import Punctuation
from jax_engine.text.grammar.rules import MAX_DISTINCT, NEVER, SET_ITEM, GrammarError, Production, Repeat, Rules
from jax_engine.text.grammar.scalars import constant_texts, few_values
from jax_engine.text.grammar.schema import SchemaDocument
from jax_engine.text.grammar.shapes import Scalar, Schema, Shape
from jax_engine.text.grammar.strings import StringWriter, quoted

_EMPTY_BECAUSE = {
    "number": "no number that can be written meets its minimum, maximum and multipleOf",
    "string": "no string meets its minLength, maxLength, pattern and format",
    "array": "no array meets its minItems and maxItems",
}


@contextmanager
def blaming(shape: Shape) -> Iterator[None]:
    """Points an error that names no part of the schema at this shape."""
    try:
        yield
    except GrammarError as error:
        error.schema = error.schema or shape.part_with(*str(error).split()[:2])
        raise


def _key_groups(shape: Shape, ordered: Iterable[str]) -> list[list[str]]:
    """Groups the listed keys, in order. Consecutive required keys make one group, and each optional key is alone."""
    groups = []
    for is_required, run in groupby(ordered, shape.required.__contains__):
        names = list(run)
        groups += [names] if is_required else [[name] for name in names]
    return groups


class JsonWriter:
    """Writes the Lark for one schema.

    An array or an object gets its rule's name at once, and its body later, from a queue. So a schema may refer to
    itself, and a long chain of references needs no deep recursion. `arguments.py` derives other notations.
    """

    def __init__(self, root: Schema, compact: bool, whitespace: str | None) -> None:
        self._root = root
        self._document = SchemaDocument(root)
        self._one_of = OneOfChecker(self._document)
        self._rules = Rules()
        self._punctuation = Punctuation(self._rules, compact, whitespace)
        self._numbers = NumberWriter(self._rules)
        self._strings = StringWriter(self._rules)
        self._symbols: dict[Hashable, str] = {}
        self._kept: list[Shape] = []  # The ids of their parts are keys, so they must not be used again.
        self._waiting: list[tuple[str, str, Shape]] = []
        self._causes: list[GrammarError] = []  # why parts of the schema match nothing, for the error message
        self._narrowed: list[tuple[str, Shape]] = []  # branches of a oneOf that had to give way to their rivals

    def lark(self) -> str:
        try:
            start = self._start()
            for name, kind, shape in self._waiting:
                with blaming(shape):
                    self._rules.define(name, self._array(shape) if kind == "array" else self._object(shape))
            self._check_no_branch_is_lost()
        except GrammarError as error:
            raise GrammarError(self._document.located(error)) from None
        if (lark := self._rules.lark(start)) is None:
            causes = dict.fromkeys(map(self._document.located, self._causes + self._document.lost))
            raise GrammarError("; ".join(["no text satisfies it", *causes]))
        return lark

    def _start(self) -> str:
        return self._value([self._root])

    def _constants(self, scalars: Sequence[Scalar], is_integer: bool) -> str:
        """Returns a terminal or another leaf for one or more values."""
        return self._rules.terminal(" | ".join(text for each in scalars for text in constant_texts(each, is_integer)))

    def _string(self, shape: Shape) -> str:
        return self._strings.symbol(shape)

    def _string_of_set(self, shape: Shape) -> str | None:
        return self._strings.spelt_one_way(shape)

    def _key(self, name: str) -> str:
        return self._rules.terminal(quoted(name))

    def _names(self, shape: Shape) -> Iterable[str]:
        """The listed keys, in the order in which they are written."""
        return shape.names

    def _check_no_branch_is_lost(self) -> None:
        """It is better to refuse a schema than to leave a model without a branch that the caller offered."""
        productive = self._rules.productive() if self._narrowed else set()
        for symbol, shape in self._narrowed:
            if symbol not in productive:
                schema, taken = shape.one_of_branches[0]
                raise GrammarError(
                    f"oneOf cannot be enforced, since the values of its branch {taken} might match another branch. "
                    "Use anyOf, or give each branch a required constant",
                    schema,
                )

    def _value(self, schemas: Sequence[Schema]) -> str:
        """Returns the symbol for a value that satisfies all of these schemas."""
        symbols = []
        for shape in self._document.shapes(schemas):
            with blaming(shape):
                parts = self._one_of.exclusive(shape)
                options = [symbol for part in parts for symbol in self._symbols_of(part)]
            if parts != [shape]:
                self._narrowed.append((self._rules.either(options), shape))
            symbols += options
        return self._rules.either(symbols)

    def _exclusive_shapes(self, schemas: Sequence[Schema]) -> list[Shape]:
        return [part for shape in self._document.shapes(schemas) for part in self._one_of.exclusive(shape)]

    def _symbols_of(self, shape: Shape) -> list[str]:
        if shape.scalars is None:
            return [self._typed(kind, shape) for kind in shape.types]
        if shape not in self._symbols:
            scalars = [scalar for scalar in shape.scalars if admits(shape, scalar)]
            self._symbols[shape] = self._constants(scalars, shape.numbers.integer) if scalars else NEVER
            if not scalars:
                self._causes.append(GrammarError("no value of its const or enum is valid", shape.part_with()))
        return [self._symbols[shape]]

    def _typed(self, kind: str, shape: Shape) -> str:
        key = (kind, *map(id, shape.parts))
        self._kept.append(shape)
        if key in self._symbols:
            return self._symbols[key]
        if kind in ("array", "object"):
            symbol = self._rules.rule()
            self._waiting.append((symbol, kind, shape))
        elif kind == "number":
            symbol = self._numbers.symbol(shape.numbers)
        elif kind == "string":
            symbol = self._string(shape)
        else:
            symbol = self._constants([(kind, None)] if kind == "null" else [(kind, True), (kind, False)], False)
        if symbol == NEVER:
            self._causes.append(GrammarError(_EMPTY_BECAUSE[kind], shape.part_with()))
        self._symbols[key] = symbol
        return symbol

    def _enclosed(self, brackets: str, contents: str, may_be_empty: bool) -> list[Production]:
        opening = self._punctuation.opening[brackets[0]]
        productions: list[Production] = [[opening, contents, self._punctuation.closing[brackets[1]]]]
        if may_be_empty:
            productions.append([opening, self._punctuation.closing_if_empty[brackets[1]]])
        return productions

    def _separated(self, item: str, comma: str, least: int, most: int | None) -> str:
        """Returns the rule for `least` to `most` items with commas between them. It always needs at least one."""
        if item == NEVER or (most is not None and most < 1):
            return NEVER
        further = self._rules.rule([comma, item])
        return self._rules.rule([item, Repeat(further, max(least - 1, 0), None if most is None else most - 1)])

    def _array(self, shape: Shape) -> list[Production]:
        least, most = shape.sizes("Items")
        if most is not None and least > most:
            self._causes.append(GrammarError(_EMPTY_BECAUSE["array"], shape.part_with("minItems")))
            return []
        if any(shape.values("uniqueItems", bool, "a boolean")) and (most is None or most > 1):
            return self._enclosed("[]", self._distinct_items(shape, least, most), least == 0)
        prefix = shape.prefix_length if most is None else min(shape.prefix_length, most)
        rest = self._separated(
            self._value(shape.item(prefix)),
            self._punctuation.comma,
            least - prefix,
            None if most is None else most - prefix,
        )
        for index in reversed(range(prefix)):
            item = self._value(shape.item(index))
            rest = self._rules.rule([item, self._punctuation.comma, rest], [item if index + 1 >= least else NEVER])
        return self._enclosed("[]", rest, least == 0)

    def _distinct_items(self, shape: Shape, least: int, most: int | None) -> str:
        """A grammar keeps items distinct only if it can list their values. `sets.py` does it for plain strings."""
        items = self._exclusive_shapes(shape.item(0))
        if len(items) == 1 and not shape.prefix_length and (string := self._string_of_set(items[0])):
            item = self._rules.rule([string], [string, self._rules.leaf(SET_ITEM)])
            return self._separated(item, self._punctuation.comma, least, most)
        found = [(item, few_values(item)) for item in items]
        options = {value: item.numbers.integer for item, values in found for value in values or ()}
        if shape.prefix_length or len(options) > MAX_DISTINCT or any(values is None for _, values in found):
            raise GrammarError(
                f"uniqueItems can be enforced only if the items have at most {MAX_DISTINCT} possible values, or are "
                "JSON strings with no pattern, format or maxLength. Use a list in place of a set"
            )
        if max(least, 1) > len(options):
            self._causes.append(GrammarError("uniqueItems leaves too few items", shape.part_with("uniqueItems")))
            return NEVER
        terminals = [self._constants([value], is_integer) for value, is_integer in options.items()]
        return self._rules.distinct(terminals, self._punctuation.comma, least, min(most or len(options), len(options)))

    def _with_property_names(self, shape: Shape) -> tuple[Shape, list[Shape]]:
        """Applies propertyNames to the listed keys, and returns the shapes of the others.

        The keys that it names one by one become listed keys, so that none of them repeats.
        """
        keys = [key for key in self._exclusive_shapes(shape.values("propertyNames")) if "string" in key.types]
        if not shape.values("propertyNames"):
            return shape, keys
        named = [value for key in keys for kind, value in key.scalars or () if kind == "string"]
        names = [name for name in (*shape.names, *named) if written_member_schemas(shape, name) != [False]]
        is_allowed = {name: any(admits(key, ("string", name)) for key in keys) for name in names}
        return shape.narrowed(properties=is_allowed), [key for key in keys if key.scalars is None]

    def _object(self, shape: Shape) -> list[Production]:
        return self._enclosed("{}", *self._members(shape, self._punctuation.comma, self._member, self._unlisted_member))

    def _members(
        self,
        shape: Shape,
        comma: str,
        member: Callable[[Shape, str], list[str]],
        unlisted_rule: Callable[[Shape, Sequence[Shape]], str],
    ) -> tuple[str, bool]:
        """Returns the rule for one or more of an object's members, and whether the object may also have none.

        Listed keys come in the schema's order, and unlisted keys come after them.

        The rules are built from the last key to the first. Commas, minProperties and maxProperties depend on how many
        members have been written, so each place in the object has a rule for each such count.
        """
        shape, key_shapes = self._with_property_names(shape)
        unlisted_member = unlisted_rule(shape, key_shapes)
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
                unlisted = self._separated(unlisted_member, comma, 1, None if most is None else most - count)
                more = [comma, unlisted] if count else [unlisted]
                # Unlisted keys could repeat, so together they count as only one towards minProperties.
                rests[count] = self._rules.rule(
                    more if count + 1 >= least else [NEVER], [] if count >= max(least, 1) else [NEVER]
                )
        required_before = len(shape.required)
        listed_before = len(shape.names)
        for names in reversed(_key_groups(shape, self._names(shape))):
            is_required = names[0] in shape.required
            required_before -= len(names) * is_required
            listed_before -= len(names)
            members = [symbol for name in names for symbol in (comma, *member(shape, name))]
            rests = {
                count: self._rules.rule(
                    [*(members if count else members[1:]), rests.get(capped(count + len(names)), NEVER)],
                    [NEVER if is_required else rests.get(count, NEVER)],
                )
                for count in range(capped(required_before), capped(listed_before) + 1)
                if most is None or count <= most
            }
        return rests[0], least == 0 and not shape.required

    def _member(self, shape: Shape, name: str) -> list[str]:
        schemas = written_member_schemas(shape, name)
        if name in shape.required and False in schemas:
            self._note_forbidden(shape, name)
        return [self._key(name), self._punctuation.colon, self._value(schemas)]

    def _note_forbidden(self, shape: Shape, name: str) -> None:
        """The usual cause is an allOf of closed objects, as zod 4.3 writes for an intersection."""
        for part in shape.own_parts:
            if part.get("additionalProperties") is False and name not in part.get("properties", {}):
                self._causes.append(GrammarError(f"additionalProperties forbids the required key {name[:50]!r}", part))
                return
        cause = f"required names the key {name[:50]!r}, which can have no value"
        self._causes.append(GrammarError(cause, shape.part_with("required")))

    def _unlisted_member(self, shape: Shape, key_shapes: Sequence[Shape]) -> str:
        options = [
            [keys, self._punctuation.colon, value]
            for keys, matched in self._strings.unlisted_keys(shape, key_shapes)
            if (value := self._value(shape.member(None, matched, matched))) != NEVER
        ]
        return self._rules.rule(*options) if options else NEVER


def json_grammar(schema: Schema, compact: bool, whitespace: str | None) -> str:
    return JsonWriter(schema, compact, whitespace).lark()
