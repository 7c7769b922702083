"""The conversation that every protocol, and the Python API, translates a chat request into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from jax_engine.core.checks import InvalidRequestError, shown
from jax_engine.text.messages import Message, as_dict

MAX_MESSAGES = 16384
MAX_TOOLS = 1024  # offered in a request, or called in a message
MAX_TOOL_NAME_LENGTH = 256


class NamedTool(NamedTuple):
    """A tool choice that forces one call of this tool."""

    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


class Tool(NamedTuple):
    """A function that the model may call."""

    name: str
    parameters: Mapping[str, Any] | None  # a JSON schema; None if it takes no arguments
    strict: bool


def _read_tool(tool: object) -> Tool:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping):
        raise InvalidRequestError("tools", f"tools must each be a dict that describes a function, not {shown(tool)}")
    name = function.get("name")
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_TOOL_NAME_LENGTH):
        message = f"tools must each have a printable name of 1 to {MAX_TOOL_NAME_LENGTH} characters, not {shown(name)}"
        raise InvalidRequestError("tools", message)
    if not isinstance(parameters := function.get("parameters"), Mapping | None):
        raise InvalidRequestError("tools", f"tools must have a JSON schema as parameters, and {shown(name)} does not")
    return Tool(name, parameters, bool(function.get("strict")))


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """A chat request, apart from its sampling parameters. It holds the caller's text, which has not been validated.

    Messages and tools are dicts in the shape of OpenAI's chat completions, since that is what chat templates read.
    """

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template, such as `enable_thinking`

    def __post_init__(self) -> None:
        if isinstance(self.messages, list | tuple):
            object.__setattr__(self, "messages", list(map(as_dict, self.messages)))

    @property
    def must_call_tool(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @cached_property
    def callable_tools(self) -> dict[str, Tool]:
        """The tools that the answer may call, by name."""
        if not isinstance(self.tools, list | tuple | None):
            raise InvalidRequestError("tools", f"tools must be a list, not {shown(self.tools)}")
        if len(listed := self.tools or ()) > MAX_TOOLS:
            raise InvalidRequestError("tools", f"tools may have at most {MAX_TOOLS} items, not {len(listed)}")
        tools: dict[str, Tool] = {}
        for tool in map(_read_tool, listed):
            if tools.setdefault(tool.name, tool) is not tool:
                raise InvalidRequestError("tools", f"tools must have distinct names, and two are {shown(tool.name)}")
        if isinstance(self.tool_choice, NamedTool):
            if (name := self.tool_choice.name) not in tools:
                message = f"tool_choice names {shown(name)}, which is not among the tools"
                raise InvalidRequestError("tool_choice", message)
            return {name: tools[name]}
        if self.tool_choice == "required" and not tools:
            raise InvalidRequestError("tool_choice", "tool_choice requires a call, but there are no tools")
        return {} if self.tool_choice == "none" else tools


def effort_variables(effort: str | None) -> dict[str, Any]:
    """The template variables that ask for this much reasoning. Each family reads one or the other."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
