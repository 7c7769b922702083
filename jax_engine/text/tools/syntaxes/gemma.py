"""Gemma 4's calls. Keys are bare and sorted, and a string stands between two special tokens with no escapes."""

import json
import re
from contextlib import suppress

from jax_engine.core.events import ToolCall
from jax_engine.text.authored import by_template, concatenate
from jax_engine.text.grammar.notation import BARE_KEY, GEMMA_QUOTE, Notation
from jax_engine.text.tools.syntaxes.framed import argument_object
from jax_engine.text.tools.syntaxes.named_json import NamedJson


def _value_text(value: object) -> str:
    comma = by_template(",")
    if isinstance(value, str) and GEMMA_QUOTE not in value:
        return concatenate([by_template(GEMMA_QUOTE), value, by_template(GEMMA_QUOTE)])
    if isinstance(value, list):
        return concatenate(["[", comma.join(map(_value_text, value)), "]"])
    if isinstance(value, dict):
        members = [concatenate([_key_text(key), ":", _value_text(value[key])]) for key in sorted(value, key=str.lower)]
        return concatenate(["{", comma.join(members), "}"])
    return json.dumps(value, ensure_ascii=False)


def _key_text(key: str) -> str:
    return key if re.fullmatch(BARE_KEY, key) else _value_text(key)


class Gemma(NamedJson):
    """`parse_value` reads its notation as it reads JSON."""

    notation = Notation("gemma")

    @property
    def markers(self) -> tuple[str, ...]:
        return (*super().markers, GEMMA_QUOTE)

    def _arguments_text(self, call: ToolCall) -> str:
        with suppress(RecursionError):
            if (arguments := argument_object(call)) is not None:
                return _value_text(arguments)
        return call.arguments


GEMMA = Gemma(opener="<|tool_call>", before_name="call:", closer="<tool_call|>", turn_ends=("<|tool_response>",))
