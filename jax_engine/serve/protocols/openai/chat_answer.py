"""The format of a chat's answer: the grammar that it must follow, and how its reasoning and tool calls are parsed."""

import json
from dataclasses import replace
from typing import NamedTuple

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.request.structure import StructuredOutputsParams, check_structure
from jax_engine.serve.protocols.openai.chat_bodies import ChatBody
from jax_engine.text.tokenizer import Tokenizer
from jax_engine.text.tools.formats import ReasoningFormat, ToolFormat
from jax_engine.text.tools.grammar import AnswerGrammar


class AnswerFormat(NamedTuple):
    """Each part is None if the answer does not have it."""

    structure: StructuredOutputsParams | None
    reasoning: ReasoningFormat | None
    tool_calls: ToolFormat | None
    prefill: str = ""  # the start of the answer, which goes in the prompt


def reconcile(requested: AnswerFormat, body: ChatBody, tokenizer: Tokenizer) -> AnswerFormat:
    """Combines the parts. A grammar governs the whole text, so it must also allow the reasoning and tool calls."""
    structure, reasoning, tool_calls, _ = requested
    grammar = AnswerGrammar(tokenizer)
    tools = body.callable_tools()
    if body.must_call_tool:
        if body.structured_outputs:
            raise InvalidRequestError(
                "structured_outputs", "structured_outputs cannot be used with a tool_choice that forces a call"
            )
        tool_calls = ToolFormat(tool_calls.openers if tool_calls else (), bare=True)
        grammar.allow_tool_calls(tools, body.parallel_tool_calls and body.tool_choice == "required", tool_calls)
        return AnswerFormat(StructuredOutputsParams(grammar=grammar.text(reasoning)), reasoning, tool_calls)
    if not (structure and (reasoning or tool_calls)):
        return requested
    if (checked := check_structure(structure)).kind not in ("json", "json_object"):
        # Only a schema can be nested in an `AnswerGrammar`. Any other structure is the whole answer.
        prefill = f"{reasoning.closer}\n\n" if reasoning and reasoning.assumed else ""
        return AnswerFormat(structure, None, None, prefill)
    try:
        schema = json.loads(checked.text)
    except (ValueError, RecursionError) as error:
        field = "structured_outputs.json"
        raise InvalidRequestError(field, f"{field} is not valid JSON: {error}") from None
    grammar.allow_json(schema)
    if tool_calls:
        grammar.allow_tool_calls(tools, body.parallel_tool_calls, replace(tool_calls, bare=False))
    return requested._replace(
        structure=replace(structure, json=None, json_object=None, grammar=grammar.text(reasoning))
    )
