"""Puts the tools where a template reads them, in a form that it can show, or describes them in a system message."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax_engine.core.events import ToolCall
from jax_engine.core.pacing import pause
from jax_engine.text.authored import concatenate
from jax_engine.text.history.probes import TemplateSupport
from jax_engine.text.messages import json_text

Tool = Mapping[str, Any]
WriteCalls = Callable[[Sequence[ToolCall]], str]

_EXAMPLE_CALL = ToolCall("tool_name", '{"parameter_name": "value"}')
_PLAIN_TYPES = ("string", "number", "integer", "boolean", "array", "object")


def _function(tool: Tool) -> dict[str, Any]:
    """`strict` is an instruction to the server, so the model is not shown it."""
    return {key: value for key, value in tool.get("function", tool).items() if key != "strict"}


def _wrapped(function: Tool) -> Tool:
    return {"type": "function", "function": function}


def _properties(function: Tool) -> Mapping[str, Any]:
    properties = (function.get("parameters") or {}).get("properties")
    return properties if isinstance(properties, Mapping) else {}


def _with_schema_in_description(function: Tool) -> Tool:
    schema = json_text(function.get("parameters") or {}, "tools")
    description = f"{function.get('description') or ''} The JSON schema of its arguments is: {schema}"
    return {**function, "description": description.lstrip()}


def _shown_tool(tool: Tool, support: TemplateSupport) -> Tool:
    function: Tool = _function(tool)
    schema = function.get("parameters") or {}
    loses_definitions = not support.definitions and ("$defs" in schema or "definitions" in schema)
    if loses_definitions or not support.hidden_parameters.isdisjoint(_properties(function)):
        function = _with_schema_in_description(function)
    if "function" in tool:
        return {**tool, "function": function}
    return function if support.unwrapped_tools else _wrapped(function)


def shown_tools(tools: Sequence[Tool], support: TemplateSupport) -> list[Tool]:
    """The tools for the template's variable. A schema that the template would show only in part is also spelt out."""
    return [_shown_tool(tool, support) for tool in tools]


def _completed(tool: Tool) -> Tool:
    """Gives a bare tool an empty description and an empty schema."""
    function = _function(tool)
    function["description"] = str(function.get("description") or "")
    function["parameters"] = {
        "type": "object",
        **(function.get("parameters") or {}),
        "properties": _properties(function),
    }
    return _wrapped(function)


def _plain_parameter(schema: object) -> dict[str, Any]:
    fields = schema if isinstance(schema, Mapping) else {}
    kind = {"type": fields["type"]} if fields.get("type") in _PLAIN_TYPES else {}
    return {**kind, "description": str(fields.get("description") or "")}


def _simplified(tool: Tool) -> Tool:
    """Leaves each parameter only a type and a description, and moves the whole schema into the tool's description."""
    function = _with_schema_in_description(_function(tool))
    properties = {name: _plain_parameter(schema) for name, schema in _properties(function).items()}
    listed = (function.get("parameters") or {}).get("required")
    required = [name for name in listed if isinstance(name, str)] if isinstance(listed, list) else []
    parameters = {"type": "object", "properties": properties, "required": required}
    return _wrapped({"name": function["name"], "description": function["description"], "parameters": parameters})


def repaired_tools(tools: Sequence[Tool], support: TemplateSupport, renders: Callable[[Tool], bool]) -> list[Tool]:
    """Like `shown_tools`, for a template that failed. Only the tools that it fails on are changed."""

    def repaired(tool: Tool) -> Tool:
        pause()
        shown = _shown_tool(tool, support)
        return next(filter(renders, (shown, _completed(shown))), None) or _simplified(tool)

    return list(map(repaired, tools))


def tools_as_json(tools: Sequence[Tool]) -> str:
    return json_text(list(map(_function, tools)), "tools")


def instructions(tools: Sequence[Tool], write_calls: WriteCalls) -> str:
    """Tells a model how to call tools, and lists these. It is for a template that would not."""
    listing = "".join(f"{json_text(_function(tool), 'tools')}\n" for tool in tools)
    return concatenate(
        [
            f"You can call these tools, whose parameters are given as JSON schemas:\n{listing}\n" if tools else "",
            "To call a tool, reply in exactly this form, and then wait for the result:\n",
            write_calls([_EXAMPLE_CALL]),
            "\n\nIf you need no tool, answer as usual.",
        ]
    )
