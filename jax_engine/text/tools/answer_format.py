"""The format of one answer: the grammar that it must follow, and how its reasoning and tool calls are parsed."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.request.structure import StructuredOutputsParams, check_structure
from jax_engine.text.conversation import MAX_TOOLS, Conversation, NamedTool
from jax_engine.text.event_writer import EventWriter
from jax_engine.text.tokenizer import Tokenizer
from jax_engine.text.tools.grammar import AnswerGrammar
from jax_engine.text.tools.inline import InlineFormat
from jax_engine.text.tools.model_format import AnswerParser, GrammarFormat, ModelFormat
from jax_engine.text.tools.offer import Offer
from jax_engine.text.tools.syntaxes.json_objects import HERMES

_PLAIN = InlineFormat(HERMES, None)


@dataclass(frozen=True, kw_only=True)
class AnswerFormat:
    """What an answer may hold."""

    format: ModelFormat
    offer: Offer
    structure: StructuredOutputsParams | None
    special_tokens: Mapping[str, int]  # those in the markers
    turn_end_ids: tuple[int, ...] = ()  # They end the answer, whether or not the model's files list them.
    prefill: str = ""  # the start of the answer, which goes in the prompt

    def __post_init__(self) -> None:
        if self.format.has_bare_values:
            _ = self.offer.parameter_types  # They are cached, so the engine's thread will not have to find them.

    @property
    def markers(self) -> tuple[str, ...]:
        return self.format.markers(self.offer)

    @property
    def max_tool_calls(self) -> int:
        return (MAX_TOOLS if self.offer.many else 1) if self.offer.tools else 0

    def parser(self, writer: EventWriter) -> AnswerParser:
        return AnswerParser(self.format, self.offer, writer)


def _special_tokens(markers: Iterable[str], tokenizer: Tokenizer) -> dict[str, int]:
    text = "\n".join(markers)
    ids = tokenizer.encode(text, add_special_tokens=False) if text else []
    special = {tokenizer.token_text(id).strip(): id for id in ids if not tokenizer.token_bytes(id, True)}
    return {spelling: id for spelling, id in special.items() if spelling and spelling in text}


def _turn_end_ids(format: ModelFormat, tokenizer: Tokenizer) -> tuple[int, ...]:
    ends = format.tool_calls.turn_ends
    ids = tokenizer.encode("\n".join(ends), add_special_tokens=False) if ends else []
    return tuple(id for id in ids if tokenizer.token_text(id).strip() in ends)


def _content_schema(structure: StructuredOutputsParams) -> Mapping[str, Any] | None:
    """Returns None for a structure that is not a schema."""
    if (checked := check_structure(structure)).kind not in ("json", "json_object"):
        return None
    field = "structured_outputs.json"
    try:
        schema = json.loads(checked.text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(field, f"{field} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InvalidRequestError(field, f"{field} is refused: a schema must be a JSON object")
    return schema


def _format_for_grammar(format: ModelFormat, offer: Offer) -> GrammarFormat:
    """Where the model's own syntax has no grammar, a call that is forced can still be written in another."""
    if own := format.for_grammar(offer):
        return own
    if not offer.has_free_text:
        return replace(format, syntax=HERMES) if isinstance(format, InlineFormat) else _PLAIN
    raise InvalidRequestError(
        "tools",
        "tools cannot be strict here, since no grammar can write their calls in this model's syntax. Either a name "
        "has spaces, quotes or brackets, or only the checkpoint's response_template describes the syntax. Drop strict, "
        "or require or name a tool",
    )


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
    format = format.after(prompt, begun)
    turn_end_ids = _turn_end_ids(format, tokenizer)
    offer = Offer(
        tools=conversation.callable_tools,
        many=conversation.parallel_tool_calls and not isinstance(conversation.tool_choice, NamedTool),
        must_call=conversation.must_call_tool,
    )
    if offer.must_call:
        structure = None
    elif structure:
        schema = _content_schema(structure) if format.markers(offer) else None
        if schema is None or not (offer.tools or format.for_grammar(offer)):
            # Only a schema can be nested in an `AnswerGrammar`. Any other structure is the whole answer.
            return AnswerFormat(
                format=_PLAIN,
                offer=Offer(),
                structure=structure,
                special_tokens={},
                turn_end_ids=turn_end_ids,
                prefill=format.content_opener(),
            )
        offer = replace(offer, schema=schema)
    if not offer.has_free_text:
        offer = replace(offer, tools={name: tool._replace(strict=True) for name, tool in offer.tools.items()})
    if offer.schema is None and not any(tool.strict for tool in offer.tools.values()):
        special_tokens = _special_tokens(format.markers(offer), tokenizer)
    else:
        offer = replace(offer, is_constrained=True)
        format = _format_for_grammar(format, offer)
        special_tokens = _special_tokens(format.markers(offer), tokenizer)
        grammar = AnswerGrammar(offer, format.tool_calls.notation, special_tokens)
        lark = grammar.lark(format.answer_rule(grammar))
        structure = replace(structure or StructuredOutputsParams(), json=None, json_object=None, grammar=lark)
    return AnswerFormat(
        format=format, offer=offer, structure=structure, special_tokens=special_tokens, turn_end_ids=turn_end_ids
    )
