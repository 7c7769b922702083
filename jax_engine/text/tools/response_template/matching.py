"""Finds which of our own formats a response template describes, since those forgive slips and have grammars.

A response template says how to read calls and not how to write them. So each candidate writes a sample call, and is the
model's syntax if the template reads that call back.
"""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jax_engine.core.events import ToolCall, content_of, tool_calls_of
from jax_engine.text.conversation import Tool
from jax_engine.text.event_writer import EventWriter
from jax_engine.text.grammar.notation import Notation
from jax_engine.text.tools.inline import InlineFormat
from jax_engine.text.tools.model_format import AnswerParser, ModelFormat
from jax_engine.text.tools.offer import Offer
from jax_engine.text.tools.reasoning import ReasoningFormat
from jax_engine.text.tools.response_template.fields import REASONING_FIELDS, Field, ResponseTemplate, spellings
from jax_engine.text.tools.response_template.parsing import TemplateFormat
from jax_engine.text.tools.syntaxes.json_objects import HERMES, JsonObjects
from jax_engine.text.tools.syntaxes.named_json import NamedJson
from jax_engine.text.tools.syntaxes.pythonic import Pythonic
from jax_engine.text.tools.syntaxes.syntax import ToolSyntax
from jax_engine.text.tools.syntaxes.tagged import Tagged

logger = logging.getLogger(__name__)

_SAMPLE = ToolCall("tide", json.dumps({"at": "Oban", "days": 2}))
_SAMPLE_TOOL = Tool("tide", {"properties": {"at": {"type": "string"}, "days": {"type": "integer"}}}, False)
_SAMPLE_OFFER = Offer(tools={"tide": _SAMPLE_TOOL})
_HERMES_FIELD = Field.of("tool_calls", {"open": "<tool_call>", "close": "</tool_call>", "content": "json"})
_END_OF_TURN = re.compile(r"<[|｜].*|.*\|>|</s>|<eos>|<end_of_turn>")


def _reads_back(format: ModelFormat, syntax: ToolSyntax) -> bool:
    writer = EventWriter(max_tool_calls=2)
    AnswerParser(format, _SAMPLE_OFFER, writer).push(syntax.write([_SAMPLE]), last=True)
    events = writer.take_events()
    return tool_calls_of(events) == [_SAMPLE] and not content_of(events)


def _guessed_syntaxes(calls: Field) -> Iterator[ToolSyntax]:
    """Yields our kinds of syntax, with this field's markers."""
    if not (calls.opener and calls.opener.texts):
        return
    opener, *named = calls.opener.texts[0].split("\0")
    closer = calls.closer.texts[0].strip() if calls.closer and calls.closer.texts else ""
    if not (opener := opener.lstrip()):
        return
    if not named:
        if closer:
            yield JsonObjects((opener.strip(),), closer, is_list=False)
        yield JsonObjects((opener.strip(),), closer)
        yield Pythonic(opener.strip(), closer)
        return
    yield NamedJson(opener=opener, after_name=named[-1], closer=closer)
    tags = [text.split("\0") for text in spellings(calls.settings.get("content_args", {}).get("tag_pattern", ""))]
    if tags and len(tags[0]) == 5 and all(tags[0]) and closer:
        key_opener, _, key_closer, _, value_closer = tags[0]
        notation = Notation("tags", key_opener=key_opener, key_closer=key_closer, value_closer=value_closer)
        yield Tagged(opener=opener, after_name=named[-1], closer=closer, notation=notation)


def _inline_format(template: ResponseTemplate, detected: InlineFormat) -> InlineFormat | None:
    """Returns the detected format with the template's tags for reasoning, unless its content has markers too."""
    content = template.field("content")
    closers = content.closer.texts if content and content.closer else ()
    if (content and content.opener) or not all(_END_OF_TURN.fullmatch(text.strip()) for text in closers):
        return None
    if not (reasoning := template.field(*REASONING_FIELDS)):
        return detected
    delimiters = [each for each in (reasoning.opener, reasoning.closer) if each and len(each.texts) == 1]
    tags = tuple(each.texts[0].strip() for each in delimiters if each.pattern.fullmatch(each.texts[0]))
    if len(tags) < 2 or not all(tags):
        return None
    is_known = detected.reasoning and detected.reasoning.markers[:2] == tags
    return detected if is_known else replace(detected, reasoning=ReasoningFormat(tags[0], tags[1]))


def format_of_response_template(source: str, detected: ModelFormat, known: Sequence[ToolSyntax]) -> ModelFormat:
    """`detected` is the format that the chat template suggests."""
    if not isinstance(detected, InlineFormat):  # Harmony's headers mean the same whatever describes them.
        return detected
    try:
        template = ResponseTemplate.of(source)
        inline = _inline_format(template, detected)
        format = TemplateFormat(template, detected.syntax, inline, False)
        format.markers(_SAMPLE_OFFER)  # It reads options that nothing has checked yet.
        if not (calls := template.field("tool_calls")):
            template = replace(template, fields=(*template.fields, _HERMES_FIELD))
            return inline or TemplateFormat(template, HERMES, None, False)
        candidates = (detected.syntax, *known, *_guessed_syntaxes(calls))
        syntax = next((each for each in candidates if _reads_back(format, each)), None)
    except (ValueError, TypeError, AttributeError) as error:
        logger.warning("Ignoring the checkpoint's response_template, which is malformed: %s", error)
        return detected
    if syntax is None or not _reads_back(InlineFormat(syntax, None), syntax):
        return format
    inline = inline and replace(inline, syntax=syntax)
    return inline if inline and syntax in known else TemplateFormat(template, syntax, inline, True)
