"""Calls that are a name and then a JSON object: Mistral, DeepSeek V3 and R1, Kimi K2, and Functionary."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from jax_engine.core.events import ToolCall
from jax_engine.text.authored import by_template, concatenate
from jax_engine.text.tools.grammar import AnswerGrammar, either
from jax_engine.text.tools.offer import Offer
from jax_engine.text.tools.reader import Reader, Reading
from jax_engine.text.tools.syntaxes.framed import FramedSyntax
from jax_engine.text.tools.syntaxes.json_objects import list_text, rest_of_list
from jax_engine.text.tools.syntaxes.syntax import FENCES, NAME
from jax_engine.text.tools.values import parse_value, read_bracketed

_CALL_ID = "[CALL_ID]"
_ID = "/[0-9A-Za-z]{9}/"
_CALL_NUMBER = re.compile(r":[0-9]{1,9}\Z")


class NamedJson(FramedSyntax):
    """The arguments are one object in braces."""

    def _read_arguments(self, reader: Reader, offer: Offer, name: str) -> Reading[object]:
        yield from reader.skip(*FENCES)
        if (yield from reader.peek(self.closer)):
            return {}
        text, missing = yield from read_bracketed(reader, (self.closer, *self.openers))
        if missing and not (missing == "}" and (yield from reader.peek(self.closer))):
            raise ValueError("the arguments are not whole")
        return parse_value(text + missing)

    def _arguments_text(self, call: ToolCall) -> str:
        return call.arguments


@dataclass(frozen=True, kw_only=True)
class Mistral(NamedJson):
    """Older models write a list of objects after the opener, and Small 3.2 puts an id after the name.

    Each form is accepted from every model, since a parser's name or a replaced template does not say which it writes.
    """

    opener: str = "[TOOL_CALLS]"
    closer: str = ""
    after_name: str = "[ARGS]"
    writes_list: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        return (*super().markers, _CALL_ID)

    def _read_name(self, reader: Reader) -> Reading[str]:
        name = yield from super()._read_name(reader)
        if (yield from reader.read_marker(_CALL_ID)):
            yield from reader.read_while(NAME)
            yield from reader.read_marker(self.after_name)
        return name

    def write(self, calls: Sequence[ToolCall]) -> str:
        return concatenate([by_template(self.opener), list_text(calls)]) if self.writes_list else super().write(calls)

    def rules(self, grammar: AnswerGrammar) -> dict[str, str]:
        listed = rest_of_list(grammar, rf'(", \"id\": \"" {_ID} "\"")?')
        return {self.opener: either(super().rules(grammar)[self.opener], f'" "? "[" {listed}')}

    def _after_name_rule(self, grammar: AnswerGrammar) -> str:
        return f"({grammar.literal(_CALL_ID)} {_ID})? {grammar.literal(self.after_name)}"


class Kimi(NamedJson):
    """The name is part of an id, which ends with the call's number in the conversation."""

    def _read_name(self, reader: Reader) -> Reading[str]:
        return _CALL_NUMBER.sub("", (yield from super()._read_name(reader)))

    def _name_text(self, call: ToolCall, number: int) -> str:
        return f"{call.name}:{number}"

    def _after_name_rule(self, grammar: AnswerGrammar) -> str:
        return f"/:[0-9]{{1,5}}/ {grammar.literal(self.after_name)}"


def _deepseek(before_name: str, after_name: str, after_arguments: str) -> NamedJson:
    return NamedJson(
        section_opener="<｜tool▁calls▁begin｜>",
        opener="<｜tool▁call▁begin｜>",
        before_name=before_name,
        after_name=after_name,
        after_arguments=after_arguments,
        closer="<｜tool▁call▁end｜>",
        section_closer="<｜tool▁calls▁end｜>",
    )


MISTRAL = Mistral()
MISTRAL_LIST = Mistral(writes_list=True)
FUNCTIONARY = NamedJson(opener="<function=", after_name=">", closer="</function>", turn_ends=("<|eom_id|>",))
DEEPSEEK_V3 = _deepseek("function<｜tool▁sep｜>", "\n```json\n", "\n```")
DEEPSEEK_V31 = _deepseek("", "<｜tool▁sep｜>", "")
KIMI = Kimi(
    section_opener="<|tool_calls_section_begin|>",
    opener="<|tool_call_begin|>",
    before_name="functions.",
    after_name="<|tool_call_argument_begin|>",
    closer="<|tool_call_end|>",
    section_closer="<|tool_calls_section_end|>",
)
