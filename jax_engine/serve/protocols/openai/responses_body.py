"""The body of /v1/responses."""

from functools import cached_property
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.serve.protocols.blocks_body import BlocksBody
from jax_engine.serve.protocols.bodies import Body, Items, Json, Unsupported
from jax_engine.serve.protocols.by_type import ByType
from jax_engine.serve.protocols.openai.responses_input import AdditionalToolsItem, InputItem
from jax_engine.serve.protocols.openai.responses_tools import ResponseToolChoice, ResponseTools, Toolbox
from jax_engine.serve.protocols.transcript import MAX_PIECES, Transcript
from jax_engine.text.conversation import Conversation, effort_variables

_LOGPROBS = "message.output_text.logprobs"


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    name: str = "response"
    schema_: Json = Field(alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    format: Annotated[PlainFormat | SchemaFormat, ByType()] = PlainFormat(type="text")


class ReasoningOptions(Body):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ResponsesBody(BlocksBody):
    """The server stores nothing, so `input` is the whole conversation."""

    unsupported: ClassVar[Unsupported] = {
        **BlocksBody.unsupported,
        "previous_response_id": ("",),
        "previous_input_messages": ([],),
        "conversation": (),
        "background": (False,),
        "prompt": (),
        "context_management": ([],),
        "moderation": (),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
    }
    prompt_field: ClassVar[str] = "input"
    format_field: ClassVar[str] = "text.format"

    input: str | Annotated[Items[InputItem], Field(max_length=MAX_PIECES)]
    instructions: str | None = None
    tools: ResponseTools = Field(default_factory=list)
    tool_choice: ResponseToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(None, ge=1, le=checks.INT64_MAX)
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    include: Items[str] = Field(default_factory=list)
    prompt_cache_key: str | None = None
    metadata: Json = Field(default_factory=dict)

    @cached_property
    def toolbox(self) -> Toolbox:
        items = () if isinstance(self.input, str) else self.input
        more = [tool for item in items if isinstance(item, AdditionalToolsItem) for tool in item.tools]
        return Toolbox(self.tools + more)

    def transcript(self) -> Transcript:
        transcript = Transcript()
        transcript.add_content("system", self.instructions or "")
        if isinstance(self.input, str):
            transcript.add_content("user", self.input)
            return transcript
        for item in self.input:
            transcript.ids.append(item.id)
            item.add_to(transcript)
        return transcript

    def own_conversation(self, messages: list[Json]) -> Conversation:
        tools, tool_choice = self.toolbox.for_conversation(self.tool_choice)
        return Conversation(
            messages=messages,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            variables=effort_variables(self.reasoning.effort),
        )

    def own_sampling(self) -> Json:
        if _LOGPROBS in self.include:
            message = f"include cannot have {_LOGPROBS} on this server; /v1/chat/completions has logprobs"
            raise InvalidRequestError("include", message)
        return {"max_tokens": self.max_output_tokens}

    def answer_structure(self) -> Json | None:
        format = self.text.format
        if isinstance(format, SchemaFormat):
            return {"json": format.schema_}
        return {"json_object": True} if format.type == "json_object" else None

    def cache_key(self) -> str | None:
        return self.prompt_cache_key
