"""Calls with tags around each argument: Qwen3-Coder and later, GLM, MiniMax M2, and DeepSeek V3.2 and later.

A string is bare, with no quotes or escapes, so its type comes from the tool's schema.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from jax_engine.core.events import ToolCall
from jax_engine.text.authored import by_template, concatenate
from jax_engine.text.grammar.notation import Notation
from jax_engine.text.grammar.parameter_types import ALL_TYPES, BRACKETS, Types
from jax_engine.text.tools.grammar import LINE_BREAKS, AnswerGrammar
from jax_engine.text.tools.offer import Offer
from jax_engine.text.tools.reader import Reader, Reading
from jax_engine.text.tools.syntaxes.framed import FramedSyntax, argument_object
from jax_engine.text.tools.values import parse_value, read_bracketed, typed_value

_KEY = re.compile(r'[^\n<>"]+')
_STRING = frozenset({"string"})


class _ArgumentReader:
    """Reads the arguments of one call."""

    def __init__(self, syntax: "Tagged", reader: Reader, offer: Offer, name: str) -> None:
        self._notation = syntax.notation
        self._closers = (syntax.closer, syntax.section_closer)
        self._reader = reader
        self._offer = offer
        self._tool = offer.tools.get(name)
        self._types = offer.types_of(name)
        self._key_opener = self._notation.key_opener.removesuffix('"')  # Models vary the quotes.
        self._arguments: dict[str, object] = {}
        self._next_key = ""  # It is set if a value with no closer ended only after this key had been read.

    def read(self) -> Reading[dict[str, object]]:
        reader = self._reader
        while key := self._next_key or (yield from self._read_key()):
            self._next_key = ""
            self._arguments[key] = None
            self._arguments[key] = yield from self._read_value((yield from self._read_types(key)))
        if (yield from reader.peek(*self._closers)):
            return self._arguments
        has_all = self._tool and self._types.required <= self._arguments.keys()
        if has_all and (yield from self._offer.has_finished(reader)):
            return self._arguments
        raise ValueError("the call has no end")

    def _read_key(self) -> Reading[str]:
        """Returns "" if no argument comes next."""
        reader = self._reader
        yield from reader.read_spaces()
        if not (yield from reader.read_marker(self._key_opener)):
            return ""
        yield from reader.read_marker('"')
        if key := (yield from reader.read_while(_KEY)).strip(" '"):
            return key
        raise ValueError("an argument has no key")

    def _read_types(self, key: str) -> Reading[Types]:
        """Reads from a key to its value, and returns the types that the value may have."""
        notation = self._notation
        closer = yield from self._reader.read_marker(notation.key_closer, notation.json_key_closer, '">', ">")
        if notation.value_opener:
            yield from self._reader.read_spaces()
            closer = yield from self._reader.read_marker(notation.value_opener)
        if not closer:
            raise ValueError("an argument has no value")
        if notation.json_key_closer and closer in (notation.key_closer, notation.json_key_closer):
            return _STRING if closer == notation.key_closer else ALL_TYPES - _STRING
        return self._types.of(key)

    def _read_value(self, types: Types) -> Reading[object]:
        reader = self._reader
        notation = self._notation
        yield from reader.read_marker(notation.padding)
        if not self._offer.is_constrained:
            text = yield from self._read_loose_text()
        else:
            brackets = [bracket for kind, bracket in BRACKETS.items() if kind in types]
            text = ""
            if self._tool and self._tool.strict and (yield from reader.peek(*brackets)):
                text, _ = yield from read_bracketed(reader)  # The grammar lets a string in there hold the closer.
            text += yield from reader.read_until(notation.value_closer)
            if not (yield from reader.read_marker(notation.value_closer)):
                raise ValueError("the value has no end")
        text = text.removesuffix(notation.padding)
        if notation.json_key_closer and "string" not in types and text.startswith('"'):
            with suppress(ValueError):
                return parse_value(text)
        return typed_value(text, types)

    def _read_loose_text(self) -> Reading[str]:
        """A value may hold any tag, and its closer may be missing. So a tag ends it only if what follows fits."""
        reader = self._reader
        value_closer = self._notation.value_closer
        ends = (value_closer, self._key_opener, self._closers[0])
        parts = []
        while True:
            parts.append((yield from reader.read_until(*ends)))
            found = yield from reader.peek(*ends)
            if not found:
                raise ValueError("the value has no end")
            begins_line = parts[-1].endswith("\n")
            if found == self._key_opener:
                parts.append(written := (yield from self._read_key_as_written()))
                key = written.removeprefix(found).strip(" '\"")
                if begins_line and key in self._types.listed and key not in self._arguments:
                    self._next_key = key
                    return "".join(parts[:-1]).removesuffix("" if self._notation.padding else "\n")
                continue
            if found != value_closer and begins_line and (yield from self._is_last_line(found)):
                return "".join(parts).removesuffix("" if self._notation.padding else "\n")
            parts.append((yield from reader.read_marker(found)) + (yield from reader.read_spaces()))
            followers = (self._key_opener, *(self._closers if begins_line else self._closers[:1]))
            if found == value_closer and ((yield from reader.peek(*followers)) or (yield from reader.at_end())):
                return "".join(parts[:-1])

    def _read_key_as_written(self) -> Reading[str]:
        reader = self._reader
        opener = (yield from reader.read_marker(self._key_opener)) + (yield from reader.read_marker('"'))
        return opener + (yield from reader.read_while(_KEY))

    def _is_last_line(self, closer: str) -> Reading[bool]:
        """Whether the call's closer, which comes next, is followed by the section's."""
        return bool(self._closers[1] and (yield from self._reader.peek(f"{closer}\n{self._closers[1]}")))


@dataclass(frozen=True, kw_only=True)
class Tagged(FramedSyntax):
    """The notation has the tags of the arguments."""

    notation: Notation
    gap: str = "\n"

    @property
    def markers(self) -> tuple[str, ...]:
        notation = self.notation
        tags = (notation.key_opener, notation.key_closer, notation.value_opener, notation.value_closer)
        return (*super().markers, *(tag for tag in tags if "<" in tag))

    def _read_arguments(self, reader: Reader, offer: Offer, name: str) -> Reading[object]:
        return _ArgumentReader(self, reader, offer, name).read()

    def _arguments_text(self, call: ToolCall) -> str:
        arguments = argument_object(call)
        lines = [call.arguments] if arguments is None else [self._argument_text(*item) for item in arguments.items()]
        return by_template(self.gap).join(["", *lines, ""])

    def _argument_text(self, key: str, value: object) -> str:
        notation = self.notation
        is_string = isinstance(value, str)
        between = notation.key_closer if is_string else notation.json_key_closer or notation.key_closer
        if notation.value_opener:
            between += self.gap + notation.value_opener
        text = str(value) if is_string else json.dumps(value, ensure_ascii=False)
        closer = by_template(notation.padding + notation.value_closer)
        return concatenate(
            [by_template(notation.key_opener), key, by_template(between + notation.padding), text, closer]
        )

    def _after_name_rule(self, grammar: AnswerGrammar) -> str:
        # DeepSeek V4 writes an empty line where there are no arguments.
        return f"{grammar.literal(self.after_name)} {LINE_BREAKS}"


def _invoke(prefix: str, section: str, key_closer: str, json_key_closer: str = "") -> Tagged:
    return Tagged(
        section_opener=f"<{section}>",
        opener=f"<{prefix}invoke name=",
        before_name='"',
        after_name='">',
        notation=Notation(
            "tags",
            key_opener=f'<{prefix}parameter name="',
            key_closer=key_closer,
            json_key_closer=json_key_closer,
            value_closer=f"</{prefix}parameter>",
        ),
        closer=f"</{prefix}invoke>",
        section_closer=f"</{section}>",
    )


def _glm(gap: str) -> Tagged:
    notation = Notation(
        "tags", key_opener="<arg_key>", key_closer="</arg_key>", value_opener="<arg_value>", value_closer="</arg_value>"
    )
    return Tagged(
        opener="<tool_call>", closer="</tool_call>", notation=notation, gap=gap, turn_ends=("<|observation|>",)
    )


QWEN_XML = Tagged(
    section_opener="<tool_call>",
    section_holds_all=False,
    opener="<function=",
    after_name=">",
    notation=Notation(
        "tags",
        key_opener="<parameter=",
        key_closer=">",
        value_closer="</parameter>",
        padding="\n",
        has_python_words=True,
    ),
    closer="</function>",
    section_closer="</tool_call>",
)
GLM_45 = _glm("\n")
GLM_47 = _glm("")
MINIMAX = _invoke("", "minimax:tool_call", '">')
DEEPSEEK_V32 = _invoke("｜DSML｜", "｜DSML｜function_calls", '" string="true">', '" string="false">')
DEEPSEEK_V4 = _invoke("｜DSML｜", "｜DSML｜tool_calls", '" string="true">', '" string="false">')
