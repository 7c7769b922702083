"""The frame that many syntaxes share: tags around each call, the name before the arguments, and perhaps a section."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from jax_engine.core.events import ToolCall
from jax_engine.text.authored import by_template, concatenate
from jax_engine.text.tools.grammar import LINE_BREAK, AnswerGrammar
from jax_engine.text.tools.offer import Offer
from jax_engine.text.tools.reader import Reader, Reading
from jax_engine.text.tools.syntaxes.json_objects import read_objects
from jax_engine.text.tools.syntaxes.syntax import NAME, Accept, ToolSyntax


def argument_object(call: ToolCall) -> dict[str, Any] | None:
    """Returns None for arguments that are not a JSON object, as when they were cut off."""
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(call.arguments), dict):
            return arguments
    return None


@dataclass(frozen=True, kw_only=True)
class FramedSyntax(ToolSyntax):
    """A call is its opener, `before_name`, the name, `after_name`, the arguments, `after_arguments` and its closer."""

    opener: str
    closer: str
    before_name: str = ""
    after_name: str = ""
    after_arguments: str = ""
    section_opener: str = ""
    section_closer: str = ""
    section_holds_all: bool = True  # Otherwise each call has a section of its own.
    gap: str = ""  # what the model writes between tags
    turn_ends: tuple[str, ...] = ()

    @property
    def openers(self) -> tuple[str, ...]:
        """Models sometimes leave out the section."""
        return (self.section_opener, self.opener) if self.section_opener else (self.opener,)

    @property
    def usual_openers(self) -> tuple[str, ...]:
        return self.openers[:1]

    @property
    def opens_each_call(self) -> bool:
        return not (self.section_opener and self.section_holds_all)

    @property
    def markers(self) -> tuple[str, ...]:
        tags = (self.before_name, self.after_name, self.closer, self.section_closer)
        return (*self.openers, *(tag for tag in tags if "<" in tag or "[" in tag))

    @abstractmethod
    def _read_arguments(self, reader: Reader, offer: Offer, name: str) -> Reading[object]:
        """Reads up to the call's closer."""

    @abstractmethod
    def _arguments_text(self, call: ToolCall) -> str: ...

    def read(self, reader: Reader, offer: Offer, accept: Accept) -> Reading[None]:
        opener = yield from reader.read_marker(*self.openers)
        yield from reader.read_spaces()
        if not (yield from reader.peek(self.opener)) and (yield from reader.peek("{", "[")):
            # A model may fall back on the JSON of its forerunners.
            accept((yield from read_objects(reader, offer, (self.closer, self.section_closer), self.openers)))
            yield from self._read_closers(reader, accept)
            return
        if opener != self.opener and not (yield from reader.read_marker(self.opener)):
            raise ValueError("the section holds no call")
        while True:
            name = yield from self._read_name(reader)
            accept([offer.call(name, (yield from self._read_arguments(reader, offer, name)))])
            if (yield from self._read_closers(reader, accept)) or not self.section_opener:
                return
            if not (yield from reader.read_marker(self.opener)):
                return

    def _read_name(self, reader: Reader) -> Reading[str]:
        yield from reader.read_spaces()
        yield from reader.read_marker(self.before_name, "'")
        name = yield from reader.read_while(NAME)
        yield from reader.skip(*self.after_name.split(), "'", '"', ">")
        return name.strip()

    def _read_closers(self, reader: Reader, accept: Accept) -> Reading[bool]:
        """Either closer may be missing. Returns whether the section has ended."""
        yield from reader.read_spaces()
        while (yield from reader.read_marker("}", "```")):
            accept(())
            yield from reader.read_spaces()
        if (yield from reader.read_closer(self.closer)):
            accept(())
        yield from reader.read_spaces()
        if has_ended := (yield from reader.read_closer(self.section_closer)):
            accept(())
        return has_ended

    def write(self, calls: Sequence[ToolCall]) -> str:
        gap = by_template(self.gap)
        texts: list[str] = [self._call_text(call, number) for number, call in enumerate(calls)]
        if self.section_opener:
            groups = [texts] if self.section_holds_all else [[text] for text in texts]
            opener = by_template(self.section_opener)
            texts = [gap.join([opener, *group, by_template(self.section_closer)]) for group in groups]
        return gap.join(texts)

    def _call_text(self, call: ToolCall, number: int) -> str:
        head = [
            by_template(self.opener + self.before_name),
            self._name_text(call, number),
            by_template(self.after_name),
        ]
        return concatenate([*head, self._arguments_text(call), by_template(self.after_arguments + self.closer)])

    def _name_text(self, call: ToolCall, number: int) -> str:
        return call.name

    def rules(self, grammar: AnswerGrammar) -> dict[str, str]:
        named_arguments = grammar.named_arguments(self._after_name_rule(grammar))
        end = grammar.literal(self.after_arguments + self.closer)
        rest = grammar.rule(f"{grammar.literal(self.before_name)} {named_arguments} {end}")
        if not self.section_opener:
            return {self.opener: rest}
        calls = grammar.rule(f"{LINE_BREAK} {grammar.literal(self.opener)} {rest}")
        if self.section_holds_all:
            calls = grammar.repeated(calls, "")
        return {self.section_opener: f"{calls} {LINE_BREAK} {grammar.literal(self.section_closer)}", self.opener: rest}

    def _after_name_rule(self, grammar: AnswerGrammar) -> str:
        return grammar.literal(self.after_name)
