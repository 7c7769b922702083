"""Harmony, the format of gpt-oss. An answer is several messages, and each one's header says what it is.

The `analysis` channel is reasoning, a message with a recipient is a tool call, and any other is content.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from jax_engine.core.events import ToolCall
from jax_engine.text.authored import by_template, concatenate
from jax_engine.text.event_writer import EventWriter
from jax_engine.text.grammar.notation import Notation
from jax_engine.text.tools.grammar import ANY_TEXT, AnswerGrammar, either
from jax_engine.text.tools.model_format import GrammarFormat
from jax_engine.text.tools.offer import Offer
from jax_engine.text.tools.reader import Reader, Reading
from jax_engine.text.tools.syntaxes.syntax import FENCES, is_plain_name
from jax_engine.text.tools.values import parse_value, read_bracketed

_START = "<|start|>"
_CHANNEL = "<|channel|>"
_CONSTRAIN = "<|constrain|>"
_MESSAGE = "<|message|>"
_END = "<|end|>"
_TURN_ENDS = ("<|call|>", "<|return|>")
_ENDS = (_END, *_TURN_ENDS)
_NEXT = f"{_START}assistant"
_RECIPIENT = " to=functions."

_TO = re.compile(r"to=([^\s<]+)")
_PART_OF_HEADER = re.compile(r"(?:<\|\w{1,10}\|>| ?\w{1,10}+){0,8}")


class _AnswerReader:
    """Reads the messages of one answer."""

    def __init__(self, reader: Reader, offer: Offer, writer: EventWriter) -> None:
        self._reader = reader
        self._offer = offer
        self._writer = writer
        # Under a grammar, no other marker in a text is held to mean anything.
        self._ends = (_END,) if offer.is_constrained else (*_ENDS, _START, _CHANNEL)
        self._used: set[Callable[[str], None]] = set()

    def read(self, has_begun: bool) -> Reading[None]:
        reader = self._reader
        if has_begun:
            yield from self._read_final()
        while not (yield from reader.at_end()):
            yield from reader.read_spaces()
            if (yield from reader.peek(_START, _CHANNEL, _CONSTRAIN, "to=")):
                yield from self._read_message()
            else:
                self._writer.content(reader.take())
                yield from self._read_final()

    def _read_message(self) -> Reading[None]:
        reader = self._reader
        writer = self._writer
        header = yield from reader.read_until(_MESSAGE)
        if not (yield from reader.read_marker(_MESSAGE)):
            written = reader.take()
            writer.content("" if _PART_OF_HEADER.fullmatch(header) else written)
        elif (recipient := _TO.search(header)) and recipient[1] != "assistant":
            yield from self._read_call(recipient[1])
        elif f"{_CHANNEL}analysis" in header:
            writer.is_reasoning = True
            yield from self._read_body(writer.reasoning, self._ends)
            writer.is_reasoning = False
        elif f"{_CHANNEL}final" in header:
            yield from self._read_final()
        else:
            yield from self._read_body(writer.content, self._ends)

    def _read_final(self) -> Reading[None]:
        is_last = self._offer.is_constrained and not self._offer.must_call
        return self._read_body(self._writer.content, () if is_last else self._ends)

    def _read_body(self, emit: Callable[[str], None], ends: tuple[str, ...]) -> Reading[None]:
        if emit in self._used:
            emit("\n")
        self._used.add(emit)
        yield from self._reader.pass_until(ends, emit)
        yield from self._reader.read_marker(*_ENDS)
        self._reader.take()

    def _read_call(self, recipient: str) -> Reading[None]:
        reader = self._reader
        offer = self._offer
        with suppress(ValueError):
            if offer.tools and (recipient.startswith("functions.") or recipient in offer.tools):
                call = offer.call(recipient.removeprefix("functions."), (yield from self._read_arguments()))
                self._writer.tool_call(call)
                yield from reader.skip("}", "```", *_ENDS)
                reader.take()
                return
        self._writer.content(reader.take())
        yield from reader.pass_until(() if offer.is_constrained else self._ends, self._writer.content)
        yield from reader.read_marker(*_ENDS)
        reader.take()

    def _read_arguments(self) -> Reading[object]:
        reader = self._reader
        yield from reader.skip(*FENCES)
        if (yield from reader.peek(*_ENDS)) or (yield from self._offer.has_finished(reader)):
            return {}
        text, missing = yield from read_bracketed(reader, _ENDS)
        if missing:
            raise ValueError("the arguments are not whole")
        return parse_value(text)


@dataclass(frozen=True)
class Harmony(GrammarFormat):
    """The prompt ends where the first header goes on, after the role."""

    has_begun: bool = False  # The prompt ends inside the final message instead.

    notation = Notation("json")
    turn_ends = _TURN_ENDS

    @property
    def tool_calls(self) -> "Harmony":
        return self

    def write(self, calls: Sequence[ToolCall]) -> str:
        opener = by_template(f"{_CHANNEL}commentary{_RECIPIENT}")
        between = by_template(f" {_CONSTRAIN}json{_MESSAGE}")
        texts = [concatenate([opener, call.name, between, call.arguments, by_template("<|call|>")]) for call in calls]
        return by_template(_NEXT).join(texts)

    def after(self, prompt: str, begun: str) -> "Harmony":
        return replace(self, has_begun=bool(begun))

    def markers(self, offer: Offer) -> tuple[str, ...]:
        return _START, _CHANNEL, _CONSTRAIN, _MESSAGE, *_ENDS

    def content_opener(self) -> str:
        return "" if self.has_begun else f"{_CHANNEL}final{_MESSAGE}"

    def for_grammar(self, offer: Offer) -> "Harmony | None":
        return self if all(map(is_plain_name, offer.tools)) else None

    def read(self, reader: Reader, offer: Offer, writer: EventWriter) -> Reading[None]:
        return _AnswerReader(reader, offer, writer).read(self.has_begun)

    def answer_rule(self, grammar: AnswerGrammar) -> str:
        """A call ends the turn, so there is at most one."""
        offer = grammar.offer
        literal = grammar.literal
        content = ANY_TEXT if offer.schema is None else grammar.content()
        if self.has_begun and not offer.must_call:
            return content
        content_type = f"""({literal(f" {_CONSTRAIN}json")} | " json")? {literal(_MESSAGE)}"""
        last = [] if offer.must_call else [f'{literal(_CHANNEL)} "final" {content_type} {content}']
        if offer.tools:
            channel = f'{literal(_CHANNEL)} ("commentary" | "analysis")'
            last.append(f'{channel} "{_RECIPIENT}" {grammar.named_arguments(content_type)}')
            last.append(f'"{_RECIPIENT}" {grammar.named_arguments(f"{channel} {content_type}")}')
        body = f"{literal(_MESSAGE)} {grammar.until(_END)} {literal(_NEXT)}"
        if offer.has_free_text:
            return f'({literal(_CHANNEL)} ("analysis" | "commentary") {body})* {either(*last)}'
        ending = literal(_END + _NEXT) if self.has_begun else ""
        return f'{ending} ({literal(_CHANNEL)} "analysis" {body})? {either(*last)}'


HARMONY = Harmony()
