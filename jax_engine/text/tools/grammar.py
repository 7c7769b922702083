"""Lark grammars for an answer that may reason first, and is then JSON or tool calls."""

import json
from collections.abc import Mapping
from typing import Any

from jax_engine.core.checks import InvalidRequestError, shown
from jax_engine.text.tokenizer import Tokenizer
from jax_engine.text.tools.formats import ReasoningFormat, ToolFormat

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class AnswerGrammar:
    """Each schema is a `%json` of its own, so that its `$ref`s see only its own `$defs`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._answers: list[str] = []
        self._rules: list[str] = []

    def allow_json(self, schema: object) -> None:
        self._answers.append("answer")
        self._rules.append(f"answer: %json {json.dumps(schema)}")

    def allow_calls(self, tools: Mapping[str, Mapping[str, Any] | None], many: bool, format: ToolFormat) -> None:
        """As a JSON list in every format, after an opener that the model knows. `tools` has each name's parameters."""
        more = ' (", " call)*' if many else ""
        for opener in [*map(self._marker, format.openers), *[""] * format.bare]:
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
        before, rules = "", self._rules
        if reasoning:
            closer = self._marker(reasoning.closer)
            lazy = "[lazy]" if closer.startswith('"') else ""  # No regular expression reads past a special token.
            rules = [*rules, f"thought{lazy}: /(?s:.*)/ {closer}"]
            thought = r'thought "\n\n"?'
            before = thought if reasoning.assumed else f"({self._marker(reasoning.opener)} {thought})?"
        return "\n".join([f"start: {before} ({' | '.join(self._answers)})", *rules])

    def _marker(self, marker: str) -> str:
        token = self._tokenizer.encode(marker, add_special_tokens=False)[-1]
        is_special = not self._tokenizer.token_bytes(token, skip_special_tokens=True)
        return f"<[{token}]>" if is_special else json.dumps(marker)
