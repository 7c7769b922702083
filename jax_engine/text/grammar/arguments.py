"""Translates a tool's schema into a grammar for its arguments, in the notation of one family of models.

This is the `%arguments` directive, which only the grammars of `text/tools/` need. Every text that it allows is read by
that family's parser as arguments that satisfy the schema. So a bare string may not hold its own closer, or look like a
value of another type that its parameter allows.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from jax_engine.text.grammar.exclusion import admits, written_member_schemas
from jax_engine.text.grammar.json_grammar import JsonWriter, blaming
from jax_engine.text.grammar.notation import BARE_KEY, GEMMA_QUOTE, TAGGED_KEY, Notation, pieces
from jax_engine.text.grammar.parameter_types import BARE_NUMBER, BARE_WORDS, BRACKETS, ParameterTypes, Types
from jax_engine.text.grammar.patterns import in_lark
from jax_engine.text.grammar.rules import NEVER, GrammarError, Production, Repeat, is_terminal, literal
from jax_engine.text.grammar.scalars import constant_texts
from jax_engine.text.grammar.shapes import Scalar, Schema, Shape
from jax_engine.text.grammar.strings import StringWriter

_ANY_TEXT = "/(?s:.*)/"
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""
_UNESCAPED = re.compile(r"[^'\\\x00-\x1f]*")


def _has_demands(shape: Shape) -> bool:
    return any(map(shape.values, ("pattern", "format", "minLength", "maxLength")))


def _without(text: str) -> str:
    return f"~({_ANY_TEXT} {literal(text)} {_ANY_TEXT})"


def _other_values(types: Types) -> str:
    """Returns the regex for the bare texts that the parser would not read as strings, or "" if there are none."""
    options = [word for kind, words in BARE_WORDS.items() if kind in types for word in words]
    options += [rf"\{bracket}(?s:.*)" for kind, bracket in BRACKETS.items() if kind in types]
    return "|".join(options + [BARE_NUMBER] * ("integer" in types))


class _NotationWriter(JsonWriter):
    """What the notations other than JSON share."""

    def __init__(self, root: Schema, compact: bool, special_tokens: Mapping[str, int]) -> None:
        super().__init__(root, compact, None)
        self._special_tokens = special_tokens
        self._raw_strings = StringWriter(self._rules, is_raw=True)

    def _text(self, text: str) -> list[str]:
        rules = self._rules
        parts = pieces(text, self._special_tokens)
        return [rules.terminal(literal(part)) if isinstance(part, str) else rules.leaf(f"<[{part}]>") for part in parts]

    def _closed(self, terminal: str, closer: str) -> list[str]:
        """The closer is part of the terminal where it can be, or the lexer would read on past it."""
        first, *rest = self._text(closer)
        return (
            [self._rules.terminal(f"({terminal}) {first}"), *rest] if is_terminal(first) else [terminal, first, *rest]
        )

    def _bare_key(self, name: str) -> str:
        return self._rules.terminal(literal(name)) if re.fullmatch(BARE_KEY, name) else super()._key(name)

    def _unlisted_bare_member(self, separator: str, shape: Shape, key_shapes: Sequence[Shape]) -> str:
        groups = self._raw_strings.unlisted_keys(shape, key_shapes, in_lark(BARE_KEY))
        options = [[keys, separator, self._value(shape.member(None, found, found))] for keys, found in groups]
        return self._rules.rule(*options) if options else NEVER

    def _root_shapes(self) -> list[Shape]:
        return [shape for shape in self._exclusive_shapes([self._root]) if "object" in shape.types]


class _GemmaWriter(_NotationWriter):
    """Keys are bare and sorted, and strings are raw."""

    def _names(self, shape: Shape) -> Iterable[str]:
        return sorted(shape.names, key=str.lower)

    def _key(self, name: str) -> str:
        return self._bare_key(name)

    def _unlisted_member(self, shape: Shape, key_shapes: Sequence[Shape]) -> str:
        return self._unlisted_bare_member(self._punctuation.colon, shape, key_shapes)

    def _string_of_set(self, shape: Shape) -> None:
        """`sets.py` reads only JSON's strings."""

    def _quoted(self, terminal: str) -> str:
        return self._rules.leaf(" ".join([*self._text(GEMMA_QUOTE), *self._closed(terminal, GEMMA_QUOTE)]))

    def _string(self, shape: Shape) -> str:
        if (texts := self._raw_strings.symbol(shape)) == NEVER:
            return NEVER
        return self._quoted(self._rules.terminal(f"{texts} & {_without(GEMMA_QUOTE)}"))

    def _constants(self, scalars: Sequence[Scalar], is_integer: bool) -> str:
        rules = self._rules
        texts = [value for kind, value in scalars if kind == "string" and GEMMA_QUOTE not in value]
        others = [(kind, value) for kind, value in scalars if kind != "string" or GEMMA_QUOTE in value]
        symbols = [super()._constants(others, is_integer)] if others else []
        symbols += [rules.terminal('"None"')] if ("null", None) in others else []
        symbols += [self._quoted(rules.terminal(" | ".join(map(literal, texts))))] if texts else []
        return rules.leaf(" | ".join(symbols))


class _PythonWriter(_NotationWriter):
    """The keyword arguments between a call's parentheses. Values are JSON, but for Python's three constants.

    Some models prefer single quotes. Those may enclose a constant that needs no escape, or a string that may be any.
    """

    def _start(self) -> str:
        rules = self._rules
        equals = rules.terminal('"="')

        def member(shape: Shape, name: str) -> list[str]:
            return [self._bare_key(name), equals, self._member(shape, name)[-1]]

        options: list[Production] = []
        for shape in self._root_shapes():
            with blaming(shape):
                unlisted = partial(self._unlisted_bare_member, equals)
                members, may_be_empty = self._members(shape, self._punctuation.comma, member, unlisted)
            options += [[members], [] if may_be_empty else [NEVER]]
        return rules.rule(*options)

    def _string(self, shape: Shape) -> str:
        single_quoted = NEVER if _has_demands(shape) else self._rules.terminal(_SINGLE_QUOTED)
        return self._rules.either([super()._string(shape), single_quoted])

    def _constants(self, scalars: Sequence[Scalar], is_integer: bool) -> str:
        words = [literal(str(value)) for kind, value in scalars if kind in BARE_WORDS]
        words += [literal(f"'{value}'") for kind, value in scalars if kind == "string" and _UNESCAPED.fullmatch(value)]
        others = [text for each in scalars if each[0] not in BARE_WORDS for text in constant_texts(each, is_integer)]
        return self._rules.terminal(" | ".join(words + others))


class _TagsWriter(_NotationWriter):
    """Each argument stands between tags. A string is bare there, and any other value is JSON."""

    def __init__(self, root: Schema | None, special_tokens: Mapping[str, int], notation: Notation) -> None:
        super().__init__(root or {}, False, special_tokens)
        self._is_loose = root is None
        self._notation = notation
        self._types = ParameterTypes(root)
        self._gap = self._rules.rule([self._rules.terminal(r'"\n"')], [])
        self._any_text = self._rules.terminal(f"{_ANY_TEXT} & {_without(notation.value_closer)}")

    def _start(self) -> str:
        rules = self._rules
        if self._is_loose:
            value = rules.rule(self._closed(self._any_text, self._notation.value_closer))
            member = rules.rule([*self._tagged(rules.terminal(in_lark(TAGGED_KEY)), value, value), self._gap])
            return rules.rule([Repeat(member)])
        options: list[Production] = []
        for shape in self._root_shapes():
            with blaming(shape):
                members, may_be_empty = self._members(shape, self._gap, self._argument, self._unlisted_argument)
            options += [[members, self._gap], [] if may_be_empty else [NEVER]]
        return rules.rule(*options)

    def _tagged(self, key: str, string: str, other: str) -> list[str]:
        """`string` and `other` are the rules for the values of either kind, with their closers."""
        notation = self._notation
        opener = [self._gap, *self._text(notation.value_opener)] if notation.value_opener else []
        opener += self._text(notation.padding)
        before_string = self._text(notation.key_closer) + opener
        before_other = self._text(notation.json_key_closer or notation.key_closer) + opener
        rest = self._rules.rule([*before_string, string], [*before_other, other])
        return [*self._text(notation.key_opener), key, rest]

    def _argument(self, shape: Shape, name: str) -> list[str]:
        schemas = written_member_schemas(shape, name)
        if name in shape.required and False in schemas:
            self._note_forbidden(shape, name)
        if not re.fullmatch(TAGGED_KEY, name):
            self._causes.append(GrammarError(f"the key {name[:50]!r} cannot stand in a tag", shape.part_with()))
            return [NEVER]
        return self._tagged(self._rules.terminal(literal(name)), *self._bare_value(schemas, self._types.of(name)))

    def _unlisted_argument(self, shape: Shape, key_shapes: Sequence[Shape]) -> str:
        allowed = in_lark(TAGGED_KEY)
        if self._types.listed:  # The parser would give a key that another branch lists the types that it has there.
            allowed += f" & ~({' | '.join(map(literal, self._types.listed))})"
        options = [
            self._tagged(keys, *self._bare_value(shape.member(None, found, found), self._types.of(None)))
            for keys, found in self._raw_strings.unlisted_keys(shape, key_shapes, allowed)
        ]
        return self._rules.rule(*options) if options else NEVER

    def _bare_value(self, schemas: Sequence[Schema], types: Types) -> tuple[str, str]:
        """Returns the rules for the strings and for the other values. `types` are those that the parser expects."""
        rules = self._rules
        closer = self._notation.value_closer
        is_flagged = bool(self._notation.json_key_closer)
        strings: list[str] = []
        others: list[str] = []
        for shape in self._exclusive_shapes(schemas):
            kinds = {kind for kind in shape.types if is_flagged or kind in types}
            if "number" in shape.types and "integer" in types and shape.numbers.integer:
                kinds.add("number")
            with blaming(shape):
                if "string" in kinds:
                    strings.append(self._bare_string(shape, "" if is_flagged else _other_values(types)))
                others += self._other_symbols(shape, [kind for kind in shape.types if kind in kinds - {"string"}])
        padding = self._notation.padding
        # A scalar's terminal includes the closer too, since the lexer follows it and a string at the same time.
        padded = [self._padded(symbol) for symbol in others if is_terminal(symbol)]
        bracketed = [[symbol, *self._text(padding + closer)] for symbol in others if not is_terminal(symbol)]
        string = rules.either(strings)
        scalar = rules.either(padded)
        return (
            NEVER if string == NEVER else rules.rule(self._closed(string, closer)),
            rules.rule([NEVER] if scalar == NEVER else self._closed(scalar, closer), *bracketed),
        )

    def _padded(self, terminal: str) -> str:
        return self._rules.terminal(" ".join([terminal, *self._text(self._notation.padding)]))

    def _other_symbols(self, shape: Shape, kinds: Sequence[str]) -> list[str]:
        if shape.scalars is None:
            symbols = [self._typed(kind, shape) for kind in kinds]
            scalars = [(kind, value) for kind in kinds for value in BARE_WORDS.get(kind, {}).values()]
        else:
            scalars = [scalar for scalar in shape.scalars if scalar[0] in kinds and admits(shape, scalar)]
            symbols = [self._constants(scalars, shape.numbers.integer)] if scalars else []
        if self._notation.has_python_words:
            symbols += [self._rules.terminal(literal(str(value))) for kind, value in scalars if kind in BARE_WORDS]
        return symbols

    def _bare_string(self, shape: Shape, other_values: str) -> str:
        """Returns the terminal for a string and its padding."""
        rules = self._rules
        if shape.scalars is not None:
            texts = [value for kind, value in shape.scalars if kind == "string" and admits(shape, (kind, value))]
            texts = [text for text in texts if self._notation.value_closer not in text]
            texts = [text for text in texts if not (other_values and re.fullmatch(other_values, text))]
            return self._padded(rules.terminal(" | ".join(map(literal, texts)))) if texts else NEVER
        if not (other_values or _has_demands(shape)):
            return self._any_text  # Its padding is optional, so a model that forgets it is not trapped in the string.
        if (strings := self._raw_strings.symbol(shape)) == NEVER:
            return NEVER
        exclusion = f" & ~{in_lark(other_values)}" if other_values else ""
        return self._padded(rules.terminal(f"{strings} & {self._any_text}{exclusion}"))


def _writer(request: Mapping[str, Any], compact: bool, whitespace: str | None) -> JsonWriter:
    try:
        notation = Notation(**request["notation"])
        special_tokens = {text: int(id) for text, id in request["special_tokens"].items()}
        if not all(map(isinstance, notation, map(type, Notation("json")))):
            raise TypeError
    except (AttributeError, KeyError, TypeError, ValueError):
        raise GrammarError("%arguments is only for the grammars of tool calls") from None
    schema = request.get("schema")  # A loose tool has none.
    if notation.style == "tags" and notation.value_closer:
        return _TagsWriter(schema, special_tokens, notation)
    schema = schema or {"type": "object"}
    if notation.style == "gemma":
        return _GemmaWriter(schema, True, special_tokens)
    if notation.style == "python":
        return _PythonWriter(schema, False, special_tokens)
    return JsonWriter(schema, compact, whitespace)


def arguments_grammar(request: Mapping[str, Any], compact: bool, whitespace: str | None) -> str:
    """`request` has a `notation` and `special_tokens`, and for a strict tool its name as `tool` and its `schema`."""
    try:
        return _writer(request, compact, whitespace).lark()
    except GrammarError as error:
        if not isinstance(request, Mapping) or "tool" not in request:
            raise
        raise GrammarError(f"in the tool {json.dumps(str(request['tool'])[:64])}, {error}") from None
