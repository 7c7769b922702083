"""Parses an answer as a response template describes it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from jax_engine.text.event_writer import EventWriter
from jax_engine.text.tools.inline import InlineFormat
from jax_engine.text.tools.model_format import CallWriter, ModelFormat
from jax_engine.text.tools.offer import Offer
from jax_engine.text.tools.reader import Reader, Reading
from jax_engine.text.tools.response_template.contents import calls_of_field
from jax_engine.text.tools.response_template.fields import REASONING_FIELDS, Field, ResponseTemplate

_PROMPT_END = 1024  # The answer's start is looked for in this many characters, besides what the caller began.


class _AnswerReader:
    """Reads the fields of one answer. Those that are not reasoning, content or tool calls are dropped."""

    def __init__(self, template: ResponseTemplate, reader: Reader, offer: Offer, writer: EventWriter) -> None:
        self.field: Field | None = None  # the open one
        self._reader = reader
        self._offer = offer
        self._writer = writer
        self._explicit = [field for field in template.fields if field.opener]
        if not offer.tools:
            self._explicit = [field for field in self._explicit if field.name != "tool_calls"]
        default = None if template.field("content") else Field.of("content", {})
        self._implicit = next((field for field in template.fields if not field.opener), default)
        self._begun: set[Field] = set()

    def read(self) -> Reading[None]:
        implicit = self._implicit
        patterns = [field.opener.pattern for field in self._explicit if field.opener]
        patterns += [implicit.closer.pattern] if implicit and implicit.closer else []
        if self.field:
            yield from self._read_field(self.field, {})
        while True:
            self._writer.is_reasoning = bool(implicit and implicit.name in REASONING_FIELDS)
            if not (match := (yield from self._reader.pass_until_match(patterns, self._emitter(implicit)))):
                return
            field = next((field for field in self._explicit if field.opener and field.opener.pattern is match.re), None)
            has_text = field is not None and (yield from self._read_field(field, _captures(match)))
            self._reader.take()
            if not (has_text or match[0]):  # The same empty match would come again for ever.
                patterns.remove(match.re)

    def _read_field(self, field: Field, captures: dict[str, str]) -> Reading[bool]:
        """Returns whether the field held any text."""
        reader = self._reader
        writer = self._writer
        self.field = field
        writer.is_reasoning = field.name in REASONING_FIELDS
        opener = reader.take()
        if field in self._begun and field.settings.get("join"):
            self._emitter(field)(field.settings["join"])
        parts: list[str] = []
        emit = self._emitter(field)

        def add(text: str) -> None:
            parts.append(text)
            emit(text)

        closer = yield from reader.pass_until_match([field.closer.pattern] if field.closer else [], add)
        text = "".join(parts)
        if field.name == "tool_calls":
            try:
                # A parser of tags finds something in any text, so it cannot tell that the call was cut off.
                is_whole = closer or field.settings.get("content") == "json" or not (field.closer or reader.is_cut_off)
                if not is_whole:
                    raise ValueError("the call has no end")
                for call in calls_of_field(field.settings, text, captures | _captures(closer), self._offer):
                    writer.tool_call(call)
            except ValueError:
                writer.content(opener + text + reader.take())
        self.field = None
        return bool(text)

    def _emitter(self, field: Field | None) -> Callable[[str], None]:
        def emit(text: str) -> None:
            if field is None or field.name not in (*REASONING_FIELDS, "content"):
                return
            if field not in self._begun and field.settings.get("content_args", {}).get("strip", True):
                text = text.lstrip()
            if text:
                self._begun.add(field)
                (self._writer.content if field.name == "content" else self._writer.reasoning)(text)

        return emit


def _captures(match: Any) -> dict[str, str]:
    return {name: text for name, text in match.groupdict().items() if text is not None} if match else {}


@dataclass(frozen=True)
class TemplateFormat(ModelFormat):
    """A format that only a response template describes."""

    template: ResponseTemplate
    writer: CallWriter
    equivalent: InlineFormat | None  # It takes this one's place under a grammar.
    writes_own_calls: bool  # whether the equivalent has the template's syntax of calls, and not only its reasoning
    open_field: Field | None = None  # the field that the prompt ends in

    @property
    def tool_calls(self) -> CallWriter:
        return self.writer

    @property
    def has_bare_values(self) -> bool:
        return True

    def after(self, prompt: str, begun: str) -> "TemplateFormat":
        end = prompt[-_PROMPT_END - len(begun) :]
        start = max((anchor.end() for anchor in self.template.anchor.pattern.finditer(end)), default=len(end))
        reader = Reader()
        reader.add(end[start:] + "\0", last=False)  # The NUL settles a match at the end, which might otherwise grow.
        answer = _AnswerReader(self.template, reader, Offer(), EventWriter())
        next(answer.read())
        equivalent = self.equivalent and self.equivalent.after(prompt, begun)
        return replace(self, equivalent=equivalent, open_field=answer.field)

    def markers(self, offer: Offer) -> tuple[str, ...]:
        fields = [field for field in self.template.fields if offer.tools or field.name != "tool_calls"]
        texts = [text for field in fields for each in (field.opener, field.closer) if each for text in each.texts]
        for options in (field.settings.get("content_args", {}) for field in fields):
            texts += [text for pair in options.get("string_delims", ()) for text in pair]
            texts.append(options.get("tag_pattern", "").replace("\\", ""))
        return tuple(part for text in texts for part in text.split("\0")[::2] if len(part.strip()) > 2)

    def content_opener(self) -> str:
        content = self.template.field("content")
        if self.open_field and self.open_field is content:
            return ""
        delimiters = (self.open_field and self.open_field.closer, content and content.opener)
        return "".join(delimiter.texts[0] for delimiter in delimiters if delimiter and delimiter.texts)

    def for_grammar(self, offer: Offer) -> InlineFormat | None:
        if self.equivalent and (self.writes_own_calls or not (offer.tools and offer.has_free_text)):
            return self.equivalent.for_grammar(offer)
        return None

    def read(self, reader: Reader, offer: Offer, writer: EventWriter) -> Reading[None]:
        answer = _AnswerReader(self.template, reader, offer, writer)
        answer.field = self.open_field
        return answer.read()
