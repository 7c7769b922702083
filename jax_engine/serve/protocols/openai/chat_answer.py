"""The form of a chat's answer: the grammar that it must follow, and the formats that it is read in."""

import json
from dataclasses import replace
from typing import NamedTuple

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.request.structure import StructuredOutputsParams, check_structure
from jax_engine.serve.protocols.openai.chat_bodies import ChatBody
from jax_engine.text.tokenizer import Tokenizer
from jax_engine.text.tools.formats import ReasoningFormat, ToolFormat
from jax_engine.text.tools.grammar import AnswerGrammar


class AnswerForm(NamedTuple):
    structure: StructuredOutputsParams | None
    reasoning: ReasoningFormat | None
    calls: ToolFormat | None
    prefill: str = ""  # the start of the answer, which goes in the prompt


def reconciled(asked: AnswerForm, body: ChatBody, tokenizer: Tokenizer) -> AnswerForm:
    """A grammar governs the whole text, so it must have room for the reasoning and the calls."""
    structure, reasoning, calls, _ = asked
    grammar, tools = AnswerGrammar(tokenizer), body.callable_tools()
    if body.must_call:
        if body.structured_outputs:
            raise InvalidRequestError(
                "structured_outputs", "structured_outputs cannot be used with a tool_choice that forces a call"
            )
        calls = ToolFormat(calls.openers if calls else (), bare=True)
        grammar.allow_calls(tools, body.parallel_tool_calls and body.tool_choice == "required", calls)
        return AnswerForm(StructuredOutputsParams(grammar=grammar.text(reasoning)), reasoning, calls)
    if not (structure and (reasoning or calls)):
        return asked
    if (checked := check_structure(structure)).kind not in ("json", "json_object"):
        # Only a schema can be nested in our grammar. Any other structure is the whole answer.
        return AnswerForm(structure, None, None, f"{reasoning.closer}\n\n" if reasoning and reasoning.assumed else "")
    try:
        schema = json.loads(checked.text)
    except (ValueError, RecursionError) as error:
        field = "structured_outputs.json"
        raise InvalidRequestError(field, f"{field} is not valid JSON: {error}") from None
    grammar.allow_json(schema)
    if calls:
        grammar.allow_calls(tools, body.parallel_tool_calls, replace(calls, bare=False))
    return asked._replace(structure=replace(structure, json=None, json_object=None, grammar=grammar.text(reasoning)))
