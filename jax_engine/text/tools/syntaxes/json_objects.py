"""Calls that are JSON objects with a name and arguments: Hermes, Qwen, Granite, Phi-4-mini and Nemotron."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax_engine.core.events import ToolCall
from jax_engine.text.authored import by_template, concatenate
from jax_engine.text.tools.grammar import LINE_BREAK, AnswerGrammar
from jax_engine.text.tools.offer import Offer
from jax_engine.text.tools.reader import Reader, Reading
from jax_engine.text.tools.syntaxes.syntax import FENCES, Accept, ToolSyntax
from jax_engine.text.tools.values import parse_value, read_bracketed

OBJECT_START = '{"name"'
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def call_of_object(value: Any, offer: Offer, is_bare: bool = False) -> ToolCall:
    """With no opener, the JSON could be an ordinary answer, so it must have arguments and name a tool on offer."""
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict):
        raise ValueError("a tool call must be an object")
    name = value.get("name", value.get("function"))
    key = next((key for key in _ARGUMENT_KEYS if key in value), None)
    if is_bare and not (key and isinstance(name, str) and name in offer.tools):
        raise ValueError("the object is not a tool call")
    if key is None:  # Any arguments are beside the name.
        arguments = {key: item for key, item in value.items() if key != "name" and (key, item) != ("type", "function")}
        return offer.call(name, arguments)
    return offer.call(name, {} if value[key] is None else value[key])


def read_objects(
    reader: Reader,
    offer: Offer,
    closers: tuple[str, ...],
    openers: tuple[str, ...],
    opened: str = "",
    bare: bool = False,
) -> Reading[list[ToolCall]]:
    """Reads one call's object, or a list of them. The brackets after the last arguments may be missing."""
    text, missing = yield from read_bracketed(reader, (*closers, *openers), opened)
    if missing:
        is_whole = text.rstrip().endswith("}") and missing in ("]", "}]" if text[0] == "[" else "}")
        if not (is_whole and ((yield from reader.peek(*closers, *openers)) or (yield from offer.has_finished(reader)))):
            raise ValueError("the JSON is not whole")
    value = parse_value(text + missing)
    return [call_of_object(each, offer, bare) for each in (value if isinstance(value, list) and value else [value])]


def object_text(call: ToolCall, key: str = "arguments") -> str:
    return f'{{"name": {json.dumps(call.name, ensure_ascii=False)}, "{key}": {call.arguments}}}'


def list_text(calls: Sequence[ToolCall]) -> str:
    return f"[{', '.join(map(object_text, calls))}]"


def rest_of_object(grammar: AnswerGrammar, key: str, more: str = "") -> str:
    """What follows `OBJECT_START`. `more` is the Lark for any members after the arguments."""
    named_arguments = grammar.named_arguments(json.dumps(f'", "{key}": '))
    return grammar.rule(rf'": \"" {named_arguments} {more} "}}"')


def rest_of_list(grammar: AnswerGrammar, more: str = "") -> str:
    """What follows a list's opening bracket."""
    call = grammar.rule(f"{json.dumps(OBJECT_START)} {rest_of_object(grammar, 'arguments', more)}")
    return grammar.repeated(call, '", "') + ' "]"'


@dataclass(frozen=True)
class JsonObjects(ToolSyntax):
    """After an opener comes one object, or a list of them. An opener may end with the list's bracket."""

    tags: tuple[str, ...]  # the openers, with the usual one first
    closer: str = ""
    is_list: bool = True

    @property
    def openers(self) -> tuple[str, ...]:
        return self.tags

    @property
    def opens_each_call(self) -> bool:
        return not self.is_list

    @property
    def markers(self) -> tuple[str, ...]:
        return (*self.tags, self.closer) if self.closer else self.tags

    def can_name(self, name: str) -> bool:
        return True

    def read(self, reader: Reader, offer: Offer, accept: Accept) -> Reading[None]:
        opened = "[" if (yield from reader.read_marker(*self.tags)).endswith("[") else ""
        if not opened:
            yield from reader.skip(*FENCES)
        while True:
            accept((yield from read_objects(reader, offer, (self.closer,), self.tags, opened)))
            yield from reader.read_spaces()
            # Granite's syntax has no closer, but the model sometimes writes Hermes's.
            while (yield from reader.read_marker("}", "]", "```", "," if self.closer else HERMES.closer)):
                accept(())
                yield from reader.read_spaces()
            if (yield from reader.read_closer(self.closer)):
                accept(())
                return
            # Under a grammar, an object here could only be free text.
            if opened or offer.is_constrained or not (self.closer and (yield from reader.peek("{"))):
                return

    def write(self, calls: Sequence[ToolCall]) -> str:
        opener = self.tags[0]
        if self.is_list:
            closer = "" if opener.endswith("[") else self.closer
            return concatenate([by_template(opener.removesuffix("[")), list_text(calls), by_template(closer)])
        tagged = [[by_template(opener), f"\n{object_text(call)}\n", by_template(self.closer)] for call in calls]
        return by_template("\n").join(map(concatenate, tagged))

    def rules(self, grammar: AnswerGrammar) -> dict[str, str]:
        closer = grammar.literal(self.closer)
        if self.is_list:
            rest = rest_of_list(grammar)
            return {tag: rest if tag.endswith("[") else f'{LINE_BREAK} "[" {rest} {closer}' for tag in self.tags}
        call = f"{json.dumps(OBJECT_START)} {rest_of_object(grammar, 'arguments')}"
        return dict.fromkeys(self.tags, f"{LINE_BREAK} {call} {LINE_BREAK} {closer}")


HERMES = JsonObjects(("<tool_call>",), "</tool_call>", is_list=False)
GRANITE = JsonObjects(("<|tool_call|>", "<tool_call>"))
NEMOTRON = JsonObjects(("<TOOLCALL>",), "</TOOLCALL>")
PHI = JsonObjects(("functools[", "<|tool_call|>"), "<|/tool_call|>")
