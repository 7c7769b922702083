"""The body of a chat completion, and the conversation that it holds."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.pacing import pause
from jax_engine.serve.images import ImagePart
from jax_engine.serve.protocols.bodies import Body, Items, Json, OpenAIFields, Unsupported
from jax_engine.text.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation, NamedTool, effort_variables
from jax_engine.text.image_parts import is_image

# Fields of the request, and names that other servers read as arguments of `apply_chat_template`.
_NOT_VARIABLES = {
    *("messages", "tools", "add_generation_prompt", "continue_final_message"),
    *("self", "conversation", "chat_template", "tokenize"),
}


def check_variables(chat_template_kwargs: Json, named_tokens: Collection[str]) -> None:
    if reserved := chat_template_kwargs.keys() & {*_NOT_VARIABLES, *named_tokens}:
        raise InvalidRequestError("chat_template_kwargs", f"chat_template_kwargs cannot set {min(reserved)}")


class FunctionCall(Body):
    name: str
    arguments: Any = ""  # JSON text, though some servers return the value itself


class MessageCall(Body):
    id: str = ""
    function: FunctionCall | None = None
    custom: Json | None = None  # a call of a tool that takes free text

    def for_template(self) -> Json:
        if self.function:
            return {"id": self.id, "type": "function", "function": vars(self.function)}
        return {"id": self.id, "custom": self.custom}


class Message(Body):
    unsupported: ClassVar[Unsupported] = {"function_call": (), "audio": (), "images": ([],)}

    role: str
    content: str | Items[Json | str] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: Annotated[Items[MessageCall], Field(max_length=MAX_TOOLS)] | None = None
    tool_call_id: str | None = None
    # Servers differ in where they return the reasoning.
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    reasoning_details: Items[Json] | None = None

    def for_template(self) -> Json:
        """Templates test whether a key is present, so empty values are left out."""
        reasoning = self.reasoning or self.reasoning_content or self.thinking
        tool_calls = [tool_call.for_template() for tool_call in self.tool_calls or ()]
        optional = {"name": self.name, "tool_calls": tool_calls, "tool_call_id": self.tool_call_id}
        optional |= {
            "reasoning": reasoning,
            "reasoning_content": reasoning,
            "reasoning_details": self.reasoning_details,
        }
        content = (self.content or self.refusal or "") if self.role == "assistant" else self.content
        return {"role": self.role, "content": content, **{key: value for key, value in optional.items() if value}}


class Function(Body):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> Json:
        function = {key: value for key, value in vars(self.function).items() if value is not None}
        return {"type": self.type, "function": function}


class ConversationFields(Body):
    """What the chat template reads. /tokenize takes it too."""

    # A template is a program, and a few lines of one can run for minutes.
    unsupported: ClassVar[Unsupported] = {"chat_template": (), "functions": ([],), "mm_processor_kwargs": ({},)}

    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    documents: Items[Json] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # The template writes its own.
    chat_template_kwargs: Json = Field(default_factory=dict)

    def image_parts(self) -> list[ImagePart]:
        images = []
        for index, message in enumerate(self.messages):
            for number, part in enumerate(message.content if isinstance(message.content, list) else ()):
                pause()
                if isinstance(part, dict) and is_image(part, field := f"messages[{index}].content[{number}]"):
                    images.append(ImagePart(part, field))
        return images

    def conversation(self, named_tokens: Collection[str]) -> Conversation:
        check_variables(self.chat_template_kwargs, named_tokens)
        choice = self.tool_choice
        return Conversation(
            messages=[message.for_template() for message in self.messages],
            tools=[tool.for_template() for tool in self.tools],
            tool_choice=NamedTool(choice.function.name) if isinstance(choice, Tool) else choice,
            parallel_tool_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            variables={
                "documents": self.documents,
                **effort_variables(self.reasoning_effort),
                **self.chat_template_kwargs,
            },
        )


class ChatBody(OpenAIFields, ConversationFields):
    unsupported: ClassVar[Unsupported] = {
        **OpenAIFields.unsupported,
        **ConversationFields.unsupported,
        "function_call": ("none",),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        "return_prompt_text": (False,),
    }

    max_completion_tokens: int | None = Field(None, ge=1, le=checks.INT64_MAX)
    logprobs: bool = False
    top_logprobs: int = 0
    prompt_cache_key: str | None = None
    include_reasoning: bool = True
    echo: bool = False
