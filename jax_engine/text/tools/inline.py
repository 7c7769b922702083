"""The usual format of an answer: reasoning between tags, and then content with tool calls in it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from jax_engine.core.events import ToolCall
from jax_engine.text.event_writer import EventWriter
from jax_engine.text.tools.grammar import ANY_TEXT, LINE_BREAK, LINE_BREAKS, AnswerGrammar, either
from jax_engine.text.tools.model_format import GrammarFormat
from jax_engine.text.tools.offer import Offer
from jax_engine.text.tools.reader import Reader, Reading
from jax_engine.text.tools.reasoning import ReasoningFormat
from jax_engine.text.tools.syntaxes.syntax import ToolSyntax


@dataclass(frozen=True)
class _CallFinder:
    """Splits a text into tool calls and the text around them."""

    syntax: ToolSyntax
    reader: Reader
    offer: Offer
    on_text: Callable[[str], None]
    on_calls: Callable[[Sequence[ToolCall], str], None]  # It is also given the calls as they were written.

    def read(self, may_be_bare: bool) -> Reading[None]:
        reader = self.reader
        openers = self.syntax.openers + self.syntax.line_openers(self.offer)
        yield from reader.read_spaces()
        self.on_text(reader.take())
        bare_openers = self.syntax.bare_openers(self.offer) if may_be_bare else ()
        goes_on = self.offer.schema is None  # JSON content may hold an opener in a string.
        if (yield from reader.peek(*openers, *bare_openers)):
            goes_on = yield from self._read_calls()
        while goes_on and (yield from reader.pass_until(openers, self.on_text)):
            goes_on = yield from self._read_calls()
        yield from reader.pass_until((), self.on_text)

    def _read_calls(self) -> Reading[bool]:
        """Returns whether to look for more.

        Under a grammar, a call fails only if it is cut off or beyond our limits. The rest may then be inside one of its
        strings, where the grammar would not have constrained another call.
        """
        reader = self.reader
        is_whole = False
        has_called = False

        def accept(calls: Sequence[ToolCall]) -> None:
            nonlocal has_called
            has_called = True
            self.on_calls(calls, reader.take())

        with suppress(ValueError):
            yield from self.syntax.read(reader, self.offer, accept)
            is_whole = True
            if has_called and self.syntax.turn_ends:  # A tokenizer that lacks the token spells it out.
                yield from reader.read_spaces()
                if (yield from reader.read_marker(*self.syntax.turn_ends)):
                    accept(())
        self.on_text(reader.take())
        return is_whole or not self.offer.is_constrained


class _FinalCalls:
    """Finds the tool calls with which a model ends its answer, having forgotten to close its reasoning.

    Any other call in the reasoning is a draft. So calls are held back until more reasoning follows them.
    """

    def __init__(self, syntax: ToolSyntax, offer: Offer, writer: EventWriter) -> None:
        self._offer = offer
        self._writer = writer
        self._calls: list[ToolCall] = []
        self._held: list[str] = []
        self._reader = Reader()
        self._reading = _CallFinder(syntax, self._reader, offer, self._add_text, self._add_calls).read(False)

    def push(self, text: str) -> None:
        self._reader.add(text, last=False)
        next(self._reading)

    def finish(self, ends_answer: bool) -> None:
        self._reader.add("", last=True, is_cut_off=not ends_answer)
        next(self._reading, None)
        if ends_answer and all(call.name in self._offer.tools for call in self._calls):
            for call in self._calls:
                self._writer.tool_call(call)
        else:
            self._writer.reasoning("".join(self._held))

    def _add_calls(self, calls: Sequence[ToolCall], written: str) -> None:
        self._calls += calls
        self._held.append(written)

    def _add_text(self, text: str) -> None:
        self._held.append(text)
        if text.strip() or not self._calls:
            self._writer.reasoning("".join(self._held))
            self._held.clear()
            self._calls.clear()


def _read_tagged_content(reader: Reader, closer: str, writer: EventWriter) -> Reading[None]:
    """Reads from the content's opener. The content may quote its closer, so only one at the very end is dropped."""
    yield from reader.read_spaces()
    reader.take()
    while (yield from reader.pass_until((closer,), writer.content)):
        yield from reader.read_marker(closer)
        yield from reader.read_spaces()
        if not (yield from reader.at_end()):
            writer.content(reader.take())


@dataclass(frozen=True)
class InlineFormat(GrammarFormat):
    """A syntax of tool calls, and the tags of the reasoning if the model has any."""

    syntax: ToolSyntax
    reasoning: ReasoningFormat | None

    @property
    def tool_calls(self) -> ToolSyntax:
        return self.syntax

    def after(self, prompt: str, begun: str) -> "InlineFormat":
        return replace(self, reasoning=self.reasoning and self.reasoning.after(prompt, begun))

    def markers(self, offer: Offer) -> tuple[str, ...]:
        return (self.reasoning.markers if self.reasoning else ()) + (self.syntax.markers if offer.tools else ())

    def content_opener(self) -> str:
        return f"{self.reasoning.closer}\n\n" if self.reasoning and self.reasoning.assumed else ""

    def for_grammar(self, offer: Offer) -> "InlineFormat | None":
        if not all(map(self.syntax.can_name, offer.tools)):
            return None
        return replace(self, reasoning=None) if self.reasoning and self.reasoning.is_over else self

    def read(self, reader: Reader, offer: Offer, writer: EventWriter) -> Reading[None]:
        def write_calls(calls: Sequence[ToolCall], written: str) -> None:
            for call in calls:
                writer.tool_call(call)

        content_tags: tuple[str, ...] = ()
        if self.reasoning and (yield from self._read_reasoning(self.reasoning, reader, offer, writer)):
            content_tags = self.reasoning.content_tags
        if offer.tools:  # Granite's template asks for the content's tags only if there are no tools.
            yield from _CallFinder(self.syntax, reader, offer, writer.content, write_calls).read(may_be_bare=True)
        elif content_tags and (yield from reader.read_marker(content_tags[0])):
            yield from _read_tagged_content(reader, content_tags[1], writer)
        else:
            yield from reader.pass_until((), writer.content)

    def _read_reasoning(
        self, tags: ReasoningFormat, reader: Reader, offer: Offer, writer: EventWriter
    ) -> Reading[bool]:
        """Returns whether the answer has any."""
        writer.is_reasoning = tags.assumed
        yield from reader.read_spaces()
        if not ((yield from reader.read_marker(tags.opener)) or tags.assumed):
            writer.content(reader.take())
            return False
        writer.is_reasoning = True
        yield from reader.read_spaces()
        if offer.tools and not offer.is_constrained:
            final_calls = _FinalCalls(self.syntax, offer, writer)
            is_closed = yield from reader.pass_until((tags.closer,), final_calls.push)
            final_calls.finish(ends_answer=not (is_closed or reader.is_cut_off))
        else:  # A grammar leaves the reasoning free, and does not let the answer end there.
            yield from reader.pass_until((tags.closer,), writer.reasoning)
        yield from reader.read_marker(tags.closer)
        writer.is_reasoning = False
        yield from reader.read_spaces()
        reader.take()
        return True

    def answer_rule(self, grammar: AnswerGrammar) -> str:
        offer = grammar.offer
        answers = []
        if offer.tools:
            answers += self._text_with_calls(grammar) if offer.has_free_text else self._calls_alone(grammar)
            bare = self.syntax.bare_rules(grammar).items()
            if offer.has_free_text and self.syntax.line_openers(offer):
                after_line = [f"{grammar.after_line(opener)} {rest}" for opener, rest in bare]
                answers.append(f"{grammar.line()}+ {either(*answers, *after_line)}")
            answers += [f"{grammar.at_start(opener)} {rest}" for opener, rest in bare]
        if offer.schema is not None:
            answers.append(grammar.content())
        if not self.reasoning:
            return either(*answers)
        thought = f"{grammar.until(self.reasoning.closer)} {'' if offer.has_free_text else LINE_BREAKS}"
        if not self.reasoning.assumed:
            thought = f"({grammar.at_start(self.reasoning.opener)} {thought})?"
        return f"{thought} {either(*answers)}"

    def _text_with_calls(self, grammar: AnswerGrammar) -> list[str]:
        rules = self.syntax.rules(grammar)
        calls = either(*(f"{grammar.until(opener)} {rest}" for opener, rest in rules.items()))
        if grammar.offer.many and not self.syntax.may_be_bare:
            return [f"{calls}* {ANY_TEXT}"]
        return [calls, ANY_TEXT]  # Nothing follows the calls, so no further one can pass as text.

    def _calls_alone(self, grammar: AnswerGrammar) -> list[str]:
        rules = self.syntax.rules(grammar)
        calls = either(*(f"{grammar.literal(opener)} {rules[opener]}" for opener in self.syntax.usual_openers))
        if self.syntax.opens_each_call:
            calls = grammar.repeated(grammar.rule(calls), LINE_BREAK)
        return [f"{LINE_BREAKS} {calls}"]
