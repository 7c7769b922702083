"""The format of one answer: the grammar that it must follow, and how its reasoning and tool calls are parsed."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.request.structure import StructuredOutputsParams, check_structure
from jax_engine.text.conversation import MAX_TOOLS, Conversation, NamedTool, Tool
from jax_engine.text.event_writer import EventWriter
from jax_engine.text.tokenizer import Tokenizer
from jax_engine.text.tools.formats import ModelFormat, ReasoningFormat, ToolFormat
from jax_engine.text.tools.grammar import AnswerGrammar
from jax_engine.text.tools.splitter import Splitter


@dataclass(frozen=True, kw_only=True)
class AnswerFormat:
    """What an answer may hold."""

    structure: StructuredOutputsParams | None
    reasoning: ReasoningFormat | None
    tool_calls: ToolFormat | None
    tools: Mapping[str, Tool]
    max_tool_calls: int
    markers: tuple[str, ...]
    special_markers: Mapping[int, str]  # the markers that are special tokens, by id
    prefill: str  # the start of the answer, which goes in the prompt

    def parser(self, writer: EventWriter) -> Splitter:
        return Splitter(self.reasoning, self.tool_calls, self.tools, writer)


def answer_format(
    format: ModelFormat,
    conversation: Conversation,
    structure: StructuredOutputsParams | None,
    prompt: str,
    begun: str,
    tokenizer: Tokenizer,
) -> AnswerFormat:
    """A grammar governs the whole text, so it must also allow the reasoning and tool calls.

    `begun` is the part of the answer that the prompt already holds.
    """
    tools = conversation.callable_tools
    schemas = {name: tool.parameters for name, tool in tools.items()}
    many = conversation.parallel_tool_calls and not isinstance(conversation.tool_choice, NamedTool)
    reasoning = format.reasoning and format.reasoning.after(prompt, begun)
    tool_calls = format.tool_calls if tools else None
    grammar = AnswerGrammar(tokenizer)
    prefill = ""
    if conversation.must_call_tool:
        tool_calls = ToolFormat(format.tool_calls.openers, bare=True)
        grammar.allow_tool_calls(schemas, many, tool_calls)
        structure = StructuredOutputsParams(grammar=grammar.text(reasoning))
    elif structure and (reasoning or tool_calls):
        if (checked := check_structure(structure)).kind in ("json", "json_object"):
            try:
                schema = json.loads(checked.text)
            except (ValueError, RecursionError) as error:
                field = "structured_outputs.json"
                raise InvalidRequestError(field, f"{field} is not valid JSON: {error}") from None
            grammar.allow_json(schema)
            if tool_calls:
                grammar.allow_tool_calls(schemas, many, replace(tool_calls, bare=False))
            structure = replace(structure, json=None, json_object=None, grammar=grammar.text(reasoning))
        else:
            # Only a schema can be nested in an `AnswerGrammar`. Any other structure is the whole answer.
            prefill = f"{reasoning.closer}\n\n" if reasoning and reasoning.assumed else ""
            reasoning = tool_calls = None
    elif tool_calls and any(tool.strict for tool in tools.values()):
        raise InvalidRequestError(
            "tools", "tools cannot be strict under tool_choice 'auto'; drop strict, or require or name a tool"
        )
    markers = tuple(marker for part in (reasoning, tool_calls) if part for marker in part.markers)
    ids = {token for marker in markers for token in tokenizer.encode(marker, add_special_tokens=False)}
    return AnswerFormat(
        structure=structure,
        reasoning=reasoning,
        tool_calls=tool_calls,
        tools=tools,
        max_tool_calls=(MAX_TOOLS if many else 1) if tool_calls else 0,
        markers=markers,
        special_markers={id: tokenizer.token_text(id) for id in ids if not tokenizer.token_bytes(id, True)},
        prefill=prefill,
    )
