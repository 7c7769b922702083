"""The bodies of /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError, shown
from jax_engine.core.request.sampling import MAX_STOP_LENGTH, MAX_STOP_STRINGS
from jax_engine.serve.protocols.anthropic.content import InputMessage, TextBlock
from jax_engine.serve.protocols.blocks_body import BlocksBody, function_tool, log_left_out
from jax_engine.serve.protocols.bodies import Body, Items, Json, Unsupported
from jax_engine.serve.protocols.by_type import ByType
from jax_engine.serve.protocols.transcript import Transcript
from jax_engine.text.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation, NamedTool, ToolChoice

# Claude Code begins its system prompt with a line that may differ in each request, which would spoil the cached prefix.
_BILLING_HEADER = "x-anthropic-billing-header"
# The client runs these built-in tools and waits for their calls, but only Claude knows their schemas.
_CLIENT_RUN_TYPES = ("bash_", "browser_", "computer_", "memory_", "text_editor_")


class ClientTool(Body):
    type: Literal["custom", "function"] = "custom"  # The second is OpenAI's word, which some clients leave in.
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class BuiltInTool(Body):
    """A tool that Anthropic defines, such as web_search. It comes without a schema, so the model is not shown it."""

    type: str
    name: str = ""


class ToolMode(Body):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class ForcedTool(Body):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class Metadata(Body):
    user_id: str | None = None


class CountTokensBody(BlocksBody):
    """The body of /v1/messages, which here needs no max_tokens."""

    unsupported: ClassVar[Unsupported] = {
        **BlocksBody.unsupported,
        "mcp_servers": ([],),
        "container": (),
        "compaction": (),
        # The SDK's tool runner asks for its conversation to be kept. Only a request that relies on that is refused.
        "resumption": ({"type": "disabled"}, {"type": "enabled"}, {"type": "enabled", "token": None}),
        "thread": ({"type": "create"},),
    }
    prompt_field: ClassVar[str] = "messages"
    format_field: ClassVar[str] = "output_config.format"

    messages: Annotated[Items[InputMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: str | Items[Annotated[TextBlock, ByType()]] = ""
    tools: Annotated[Items[Annotated[ClientTool | BuiltInTool, ByType("custom")]], Field(max_length=MAX_TOOLS)] = Field(
        default_factory=list
    )
    tool_choice: Annotated[ToolMode | ForcedTool, ByType()] = ToolMode(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older name of output_config.format
    stop_sequences: Items[str] | None = None
    metadata: Metadata = Metadata()

    def transcript(self) -> Transcript:
        transcript = Transcript()
        for text in [self.system] if isinstance(self.system, str) else (block.text for block in self.system):
            transcript.add_content("system", text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text)
        for message in self.messages:
            message.add_to(transcript)
        return transcript

    def own_conversation(self, messages: list[Json]) -> Conversation:
        """The text of a last message from the assistant is continued."""
        last = messages[-1]
        continues = last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last
        variables: dict[str, Any] = {}
        if self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        return Conversation(
            messages=messages,
            tools=self._tools(),
            tool_choice=self._tool_choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            add_generation_prompt=not continues,
            continue_final_message=continues,
            variables=variables,
        )

    def own_sampling(self) -> Json:
        if self.stop_sequences is None:
            return {}
        stops = checks.items("stop_sequences", self.stop_sequences, MAX_STOP_STRINGS)
        return {"stop": [checks.text("stop_sequences", stop, MAX_STOP_LENGTH, is_item=True) for stop in stops]}

    def answer_structure(self) -> Json | None:
        format = self.output_config.format or self.output_format
        return {"json": format.schema_} if format else None

    def cache_key(self) -> str | None:
        return self.metadata.user_id

    def _tools(self) -> list[Json]:
        """A built-in tool is left out, unless the request depends on it.

        A request that has only built-in tools is made for their sake, and the model would invent their results.
        """
        built_in = [tool.type for tool in self.tools if isinstance(tool, BuiltInTool)]
        has_no_other = len(built_in) == len(self.tools)
        if needed := [kind for kind in built_in if has_no_other or kind.startswith(_CLIENT_RUN_TYPES)]:
            message = f"tools of type {shown(needed[0])} are not supported by this server; give an input_schema"
            raise InvalidRequestError("tools", message)
        log_left_out(built_in)
        return [
            function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
            for tool in self.tools
            if isinstance(tool, ClientTool)
        ]

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, ToolMode):
            return "required" if choice.type == "any" else choice.type
        if any(isinstance(tool, BuiltInTool) and tool.name == choice.name for tool in self.tools):
            message = f"tool_choice names {shown(choice.name)}, which is a built-in tool that this server lacks"
            raise InvalidRequestError("tool_choice", message)
        return NamedTool(choice.name)


class MessagesBody(CountTokensBody):
    """A max_tokens beyond the context is cut to fit."""

    max_tokens: int = Field(ge=1, le=checks.INT64_MAX)
