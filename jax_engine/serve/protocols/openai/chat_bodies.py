"""The body of a chat completion, and how its conversation becomes a prompt."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.serve.protocols.bodies import Body, Items, Json, OpenAIFields, Unsupported
from jax_engine.serve.service import Service
from jax_engine.text.chat_template import ChatInput, RenderedChat
from jax_engine.text.prompt import PromptEncoder

MAX_MESSAGES = 16384
MAX_TOOLS = 1024  # offered in a request, or called in a message
MAX_TOOL_NAME_LENGTH = 256
# Fields of the request, and names that other servers read as arguments of `apply_chat_template`.
_NOT_VARIABLES = {
    *("messages", "tools", "add_generation_prompt", "continue_final_message"),
    *("self", "conversation", "chat_template", "tokenize"),
}


class FunctionCall(Body):
    name: str
    arguments: str | Json = ""


class MessageCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    unsupported: ClassVar[Unsupported] = {"function_call": (), "audio": ()}

    role: str
    content: str | Items[Json] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: Annotated[Items[MessageCall], Field(max_length=MAX_TOOLS)] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    def for_template(self) -> Json:
        """Templates test whether a key is present, so empty values are left out."""
        reasoning = self.reasoning or self.reasoning_content
        tool_calls = [{**vars(tool_call), "function": vars(tool_call.function)} for tool_call in self.tool_calls or ()]
        optional = {"name": self.name, "tool_calls": tool_calls, "tool_call_id": self.tool_call_id}
        optional |= {"reasoning": reasoning, "reasoning_content": reasoning}
        content = (self.content or self.refusal or "") if self.role == "assistant" else self.content
        return {"role": self.role, "content": content, **{key: value for key, value in optional.items() if value}}


class Function(Body):
    name: str = Field(min_length=1, max_length=MAX_TOOL_NAME_LENGTH)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> Json:
        function = {key: value for key, value in vars(self.function).items() if value is not None and key != "strict"}
        return {"type": self.type, "function": function}


class Conversation(Body):
    """What the chat template reads. /tokenize takes it too."""

    # A template is a program, and a few lines of one can run for minutes.
    unsupported: ClassVar[Unsupported] = {"chat_template": (), "functions": ([],), "mm_processor_kwargs": ({},)}

    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    documents: Items[Json] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # The template writes its own.
    chat_template_kwargs: Json = Field(default_factory=dict)

    @property
    def must_call_tool(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    def callable_tools(self) -> dict[str, Json | None]:
        """The parameters of each tool that the answer may call."""
        tools = {tool.function.name: tool.function.parameters for tool in self.tools}
        if len(tools) < len(self.tools) or not all(map(str.isprintable, tools)):
            raise InvalidRequestError("tools", "tools must each have a printable name of their own")
        if isinstance(self.tool_choice, Tool):
            if (name := self.tool_choice.function.name) not in tools:
                raise InvalidRequestError(
                    "tool_choice", f"tool_choice names {checks.shown(name)}, which is not among the tools"
                )
            return {name: tools[name]}
        if self.tool_choice == "required" and not tools:
            raise InvalidRequestError("tool_choice", "tool_choice is 'required', but there are no tools")
        return {} if self.tool_choice == "none" else tools

    def template(self, service: Service) -> str:
        tokenizer = service.instance.tokenizer
        if source := service.config.chat_template or tokenizer.template_for(bool(self.callable_tools())):
            return source
        raise InvalidRequestError(
            "messages", "messages need a chat template, and the model has none; start the server with --chat-template"
        )

    def render(self, service: Service, encoder: PromptEncoder, truncates: bool = False) -> RenderedChat:
        """Applies the chat template. It may be slow, so it must not run on the event loop."""
        if reserved := self.chat_template_kwargs.keys() & {*_NOT_VARIABLES, *service.instance.tokenizer.named_tokens}:
            raise InvalidRequestError("chat_template_kwargs", f"chat_template_kwargs cannot set {min(reserved)}")
        variables: Json = {"documents": self.documents}
        if self.reasoning_effort:
            variables |= {"reasoning_effort": self.reasoning_effort, "enable_thinking": self.reasoning_effort != "none"}
        chat = ChatInput(
            messages=[message.for_template() for message in self.messages],
            tools=[tool.for_template() for tool in self.tools] if self.callable_tools() else None,
            template_may_omit_tools=self.must_call_tool,
            template=self.template(service),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            variables=variables | self.chat_template_kwargs,
        )
        return encoder.render(chat, truncates)


class ChatBody(OpenAIFields, Conversation):
    unsupported: ClassVar[Unsupported] = {
        **OpenAIFields.unsupported,
        **Conversation.unsupported,
        "function_call": ("none",),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        "return_prompt_text": (False,),
    }

    max_completion_tokens: int | None = Field(None, ge=1, le=checks.INT64_MAX)
    logprobs: bool = False
    top_logprobs: int = 0
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    echo: bool = False
