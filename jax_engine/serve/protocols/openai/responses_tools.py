"""The tools of /v1/responses. The model sees each as a function, and its calls are translated back."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from jax_engine.core.checks import InvalidRequestError, shown
from jax_engine.core.pacing import pause
from jax_engine.serve.protocols.blocks_body import function_tool, log_left_out
from jax_engine.serve.protocols.bodies import Body, Items, Json
from jax_engine.serve.protocols.by_type import ByType
from jax_engine.text.conversation import MAX_TOOL_NAME_LENGTH, MAX_TOOLS, NamedTool, ToolChoice

CUSTOM_INPUT = "input"  # the one parameter of the function that stands for a custom tool

_Name = Annotated[str, Field(min_length=1, max_length=MAX_TOOL_NAME_LENGTH)]


def shown_name(namespace: str | None, name: str) -> str:
    """The name by which the model knows a tool."""
    return f"{namespace}__{name}" if namespace else name


def custom_input(arguments: str) -> str:
    """The free text in a call of a custom tool."""
    text = json.loads(arguments).get(CUSTOM_INPUT)
    return text if isinstance(text, str) else arguments


class FunctionTool(Body):
    type: Literal["function"]
    name: _Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class TextInput(Body):
    type: Literal["text"]


class GrammarInput(Body):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Body):
    """A tool that takes free text."""

    type: Literal["custom"]
    name: _Name
    description: str | None = None
    format: Annotated[TextInput | GrammarInput, ByType()] | None = None

    @property
    def strict(self) -> bool:
        """Otherwise a call might lack the one string that the client needs."""
        return True

    @property
    def parameters(self) -> Json:
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if isinstance(grammar := self.format, GrammarInput):
            text["description"] += f" It must match this {grammar.syntax} grammar:\n{grammar.definition}"
            if grammar.syntax == "regex":
                text["pattern"] = f"^(?:{grammar.definition})$"
        properties = {CUSTOM_INPUT: text}
        return {"type": "object", "properties": properties, "required": [CUSTOM_INPUT], "additionalProperties": False}


class NamespaceTool(Body):
    """A group of tools, such as those of one MCP server."""

    type: Literal["namespace"]
    name: _Name
    description: str = ""
    tools: Annotated[Items[Annotated[FunctionTool | CustomTool, ByType()]], Field(max_length=MAX_TOOLS)]


class HostedTool(Body):
    """A tool that is built into OpenAI's service, such as web_search. It is left out."""

    type: str


ResponseTool = Annotated[FunctionTool | CustomTool | NamespaceTool | HostedTool, ByType()]
ResponseTools = Annotated[Items[ResponseTool], Field(max_length=MAX_TOOLS)]


class ChosenTool(Body):
    type: Literal["function", "custom", "namespace"]
    name: str
    namespace: str | None = None


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[Annotated[ChosenTool | HostedTool, ByType()]], Field(max_length=MAX_TOOLS)]


ResponseToolChoice = Literal["auto", "none", "required"] | Annotated[ChosenTool | AllowedTools, ByType()]


class OfferedTool(NamedTuple):
    """A function or custom tool, and the namespace that it came in."""

    tool: FunctionTool | CustomTool
    namespace: NamespaceTool | None = None

    @property
    def namespace_name(self) -> str | None:
        return self.namespace.name if self.namespace else None

    @property
    def name(self) -> str:
        return shown_name(self.namespace_name, self.tool.name)

    def as_function(self) -> Json:
        """A namespace's description is shown once, with its first tool."""
        tool = self.tool
        description = tool.description
        if self.namespace and self.namespace.description and tool is self.namespace.tools[0]:
            description = f"{self.namespace.description}\n\n{description or ''}".rstrip()
        return function_tool(self.name, description, tool.parameters, tool.strict)


def _flattened(tools: Iterable[ResponseTool]) -> Iterator[OfferedTool]:
    for tool in tools:
        if isinstance(tool, NamespaceTool):
            yield from (OfferedTool(member, tool) for member in tool.tools)
        elif not isinstance(tool, HostedTool):
            yield OfferedTool(tool)


class Toolbox:
    """A request's tools, by the names that the model knows them by."""

    def __init__(self, tools: list[ResponseTool]) -> None:
        log_left_out(tool.type for tool in tools if isinstance(tool, HostedTool))
        self.offered: dict[str, OfferedTool] = {}
        for offered in _flattened(tools):
            if self.offered.setdefault(offered.name, offered) is not offered:
                raise InvalidRequestError("tools", f"tools must have distinct names, and two are {shown(offered.name)}")
            if len(self.offered) > MAX_TOOLS:
                raise InvalidRequestError(
                    "tools", f"tools may have at most {MAX_TOOLS} items, with those in namespaces"
                )

    def for_conversation(self, choice: ResponseToolChoice) -> tuple[list[Json], ToolChoice]:
        """The tools to show the model, and the choice among them."""
        names: Iterable[str] = self.offered
        mode: ToolChoice
        if isinstance(choice, str):
            mode = choice
        elif isinstance(choice, AllowedTools):
            names = self._chosen(tool for tool in choice.tools if isinstance(tool, ChosenTool))
            mode = choice.mode
        elif len(chosen := self._chosen([choice])) == 1:
            mode = NamedTool(chosen[0])
        else:
            names = chosen
            mode = "required"
        return [self.offered[name].as_function() for name in names], mode

    def _chosen(self, choices: Iterable[ChosenTool]) -> list[str]:
        """The names of the tools that these choices mean, in the order of `tools`."""
        chosen: set[str] = set()
        for choice in choices:
            pause()
            name = shown_name(choice.namespace, choice.name)
            if choice.type == "namespace":
                meant = [key for key, offered in self.offered.items() if offered.namespace_name == name]
            elif name in self.offered:
                meant = [name]
            else:  # A tool in a namespace may be given by its bare name, or as `namespace.name`.
                meant = [
                    key
                    for key, offered in self.offered.items()
                    if name in (offered.tool.name, f"{offered.namespace_name}.{offered.tool.name}")
                ]
            if not meant:
                raise InvalidRequestError(
                    "tool_choice", f"tool_choice names {shown(name)}, which is not among the tools"
                )
            chosen.update(meant)
        return [name for name in self.offered if name in chosen]
