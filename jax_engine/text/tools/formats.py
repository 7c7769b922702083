"""How models write tool calls and reasoning, listed under the names of vLLM's parsers."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jax_engine.core.events import ToolCall
from jax_engine.text.authored import by_template, concatenate


@dataclass(frozen=True)
class ToolFormat:
    """A syntax for tool calls. After an opener comes one tool call as a JSON object, or a list of them."""

    openers: tuple[str, ...] = ()
    closer: str = ""
    bare: bool = False  # Tool calls that begin the answer need no opener, and semicolons may separate them.
    # If there are any, a tool call may also be its name, its id and its arguments, with these between them.
    name_separators: tuple[str, ...] = ()
    template_hints: tuple[str, ...] = ()  # A chat template that contains all of these uses this format.

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.openers, self.closer, *self.name_separators)))

    def write(self, calls: Sequence[ToolCall]) -> str:
        """Returns the calls as the model writes them. Only the markers count as the template's text."""
        objects = [f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}' for call in calls]
        opener = by_template("" if self.bare else self.openers[0])
        if self.closer:
            closer = by_template(self.closer)
            return by_template("\n").join(concatenate([opener, f"\n{each}\n", closer]) for each in objects)
        return concatenate([opener, "; ".join(objects) if self.bare else f"[{', '.join(objects)}]"])


@dataclass(frozen=True)
class ReasoningFormat:
    """The tags around a model's reasoning."""

    opener: str = "<think>"
    closer: str = "</think>"
    assumed: bool = False  # The model always reasons, and may leave out the opener.

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer

    def after(self, prompt: str, answer_start: str) -> "ReasoningFormat | None":
        """Returns the format to expect after this prompt, or None if no reasoning can follow.

        The prompt may already have opened or closed the reasoning. `answer_start` is the part of the answer that the
        prompt already holds. Nothing earlier in the prompt counts, since a user may write these markers too.
        """
        if answer_start:
            is_open = answer_start.lstrip().startswith(self.opener) and self.closer not in answer_start
            return replace(self, assumed=True) if is_open else None
        if prompt.rstrip().endswith(self.opener):
            return replace(self, assumed=True)
        return None if prompt.rstrip().endswith(self.closer) else self


_HERMES = ToolFormat(("<tool_call>",), "</tool_call>", template_hints=("</tool_call>", '"name'))
_LLAMA = ToolFormat(("<|python_tag|>",), bare=True, template_hints=("<|start_header_id|>", '"parameters"'))

TOOL_PARSERS = {
    "hermes": _HERMES,
    "qwen3_json": _HERMES,
    "llama3_json": _LLAMA,
    "llama4_json": _LLAMA,
    "mistral": ToolFormat(("[TOOL_CALLS]",), name_separators=("[CALL_ID]", "[ARGS]"), template_hints=("[TOOL_CALLS]",)),
    "granite": ToolFormat(("<|tool_call|>", "<tool_call>"), template_hints=("<|start_of_role|>", "tools")),
}
REASONING_PARSERS = {"deepseek_r1": ReasoningFormat(assumed=True), "qwen3": ReasoningFormat()}


@dataclass(frozen=True)
class ModelFormat:
    """How one model writes its answers."""

    tool_calls: ToolFormat
    reasoning: ReasoningFormat | None


def model_format(template: str, tool_call_parser: str | None, reasoning_parser: str | None) -> ModelFormat:
    return ModelFormat(
        TOOL_PARSERS[tool_call_parser] if tool_call_parser else tool_format_of(template) or _HERMES,
        REASONING_PARSERS[reasoning_parser]
        if reasoning_parser
        else ReasoningFormat()
        if "</think>" in template
        else None,
    )


def tool_format_of(template: str) -> ToolFormat | None:
    """Returns the first format whose hints are all in the template.

    The order matters: Granite 4 has the role markers of earlier Granite models, but writes tool calls as Hermes does.
    """
    return next(
        (format for format in TOOL_PARSERS.values() if all(hint in template for hint in format.template_hints)), None
    )
