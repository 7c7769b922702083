"""What one answer may call, and the tool calls that a parser returns from it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jax_engine.core.events import ToolCall
from jax_engine.core.pacing import pause
from jax_engine.text.conversation import Tool
from jax_engine.text.grammar.parameter_types import ParameterTypes
from jax_engine.text.tools.reader import Reader, Reading
from jax_engine.text.tools.values import parse_value

MAX_ARGUMENT_DEPTH = 128


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_ARGUMENT_DEPTH):
        items = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return False
    return True


@dataclass(frozen=True, kw_only=True)
class Offer:
    """The tools that an answer may call, and how. A tool is `strict` here if the grammar holds it to its schema."""

    tools: Mapping[str, Tool] = field(default_factory=dict)
    many: bool = True  # whether it may make several calls
    must_call: bool = False
    schema: Mapping[str, Any] | None = None  # of the content, which is then the whole answer or else absent
    is_constrained: bool = False  # whether a grammar governs the answer

    @property
    def has_free_text(self) -> bool:
        return not self.must_call and self.schema is None

    @cached_property
    def parameter_types(self) -> dict[str, ParameterTypes]:
        """By tool. Finding them reads every schema, so it is done before a parser runs on the engine's thread."""
        types = {}
        for name, tool in self.tools.items():
            pause()
            types[name] = ParameterTypes(tool.parameters)
        return types

    def types_of(self, name: str) -> ParameterTypes:
        return self.parameter_types.get(name) or ParameterTypes(None)

    def call(self, name: object, arguments: object) -> ToolCall:
        """Raises a ValueError unless this is a tool call. A tool that is not on offer is for the caller to refuse."""
        if isinstance(arguments, str):  # Models also write the arguments as OpenAI's protocol does.
            arguments = parse_value(arguments.strip() or "{}")
        if not (isinstance(name, str) and name and name.isprintable() and (" " not in name or name in self.tools)):
            raise ValueError("a tool call needs a name")
        if not isinstance(arguments, dict) or _is_too_deep(arguments):
            raise ValueError("a tool call needs an object as its arguments")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        return ToolCall(name, text.encode(errors="backslashreplace").decode())  # A lone surrogate stays escaped.

    def has_finished(self, reader: Reader) -> Reading[bool]:
        """Whether the model chose to end its answer here, so that a call with no closer may yet be whole."""
        return (yield from reader.at_end()) and not (reader.is_cut_off or self.is_constrained)
