"""Writes the Lark grammar for an answer that may begin with reasoning, and is then JSON or tool calls."""

import json
from collections.abc import Mapping
from typing import Any

from jax_engine.core.checks import InvalidRequestError, shown
from jax_engine.text.tokenizer import Tokenizer
from jax_engine.text.tools.formats import ReasoningFormat, ToolFormat

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class AnswerGrammar:
    """Collects the kinds of answer that are allowed, and writes them as one grammar.

    Each schema is a separate `%json`, so that its `$ref`s see only its own `$defs`.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._answers: list[str] = []
        self._rules: list[str] = []

    def allow_json(self, schema: object) -> None:
        self._answers.append("answer")
        self._rules.append(f"answer: %json {json.dumps(schema)}")

    def allow_tool_calls(self, tools: Mapping[str, Mapping[str, Any] | None], many: bool, format: ToolFormat) -> None:
        """Allows tool calls, as a JSON list after one of the format's openers. `tools` maps names to parameters."""
        more = ' (", " call)*' if many else ""
        openers = [self._marker(opener) for opener in format.openers]
        if format.bare:
            openers.append("")
        for opener in openers:
            self._answers.append(f'{opener} "[" call{more} "]"')
        self._rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(tools))))
        for index, (name, parameters) in enumerate(tools.items()):
            head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
            schema = {"type": "object", **(parameters or _NO_ARGUMENTS)}
            if schema["type"] != "object":
                raise InvalidRequestError(
                    "tools", f"tools must take an object as parameters, and {shown(name)} does not"
                )
            self._rules.append(f'call_{index}: {json.dumps(head)} %json {json.dumps(schema)} "}}"')

    def text(self, reasoning: ReasoningFormat | None) -> str:
        before = ""
        rules = self._rules
        if reasoning:
            closer = self._marker(reasoning.closer)
            # The reasoning must end at the first closer. A regex stops at a special token anyway, but not at text.
            lazy = "[lazy]" if closer.startswith('"') else ""
            rules = [*rules, f"thought{lazy}: /(?s:.*)/ {closer}"]
            thought = r'thought "\n\n"?'
            before = thought if reasoning.assumed else f"({self._marker(reasoning.opener)} {thought})?"
        return "\n".join([f"start: {before} ({' | '.join(self._answers)})", *rules])

    def _marker(self, marker: str) -> str:
        """Returns a marker in Lark: its token id if it is a special token, and otherwise its text."""
        token = self._tokenizer.encode(marker, add_special_tokens=False)[-1]
        is_special = not self._tokenizer.token_bytes(token, skip_special_tokens=True)
        return f"<[{token}]>" if is_special else json.dumps(marker)
