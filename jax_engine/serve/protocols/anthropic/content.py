"""The messages of /v1/messages and their content blocks."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from jax_engine.serve.protocols.bodies import Body, Items, Json, Unsupported
from jax_engine.serve.protocols.by_type import ByType
from jax_engine.serve.protocols.transcript import MAX_PIECES, Part, Transcript, image_part


class TextBlock(Body):
    type: Literal["text"]
    text: str


class TextSource(Body):
    type: Literal["text"]
    data: str


class DocumentBlock(Body):
    """A document of plain text."""

    unsupported: ClassVar[Unsupported] = {"citations": ({}, {"enabled": False})}

    type: Literal["document"]
    source: Annotated[TextSource, ByType()]
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.title, self.context, self.source.data)))


class Base64Source(Body):
    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        """The image's own bytes tell its format, so `media_type` is not read."""
        return f"data:;base64,{self.data}"


class UrlSource(Body):
    type: Literal["url"]
    url: str


class ImageBlock(Body):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, ByType()]


class ToolReferenceBlock(Body):
    """A tool that the client's own search found. The model is shown every tool, so its name is enough."""

    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


def _part(block: TextBlock | ImageBlock | DocumentBlock | ToolReferenceBlock) -> Part:
    return image_part(block.source.url) if isinstance(block, ImageBlock) else block.text


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""  # It is never checked. One that this server wrote is an id, which carries the cache's salt.


class ToolUseBlock(Body):
    """A call of the client's tool, or of one that another server ran itself."""

    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[TextBlock | ImageBlock | DocumentBlock | ToolReferenceBlock, ByType()]] = ""
    is_error: bool = False

    def result(self) -> list[Part]:
        """No template has a place for `is_error`, so the text says it."""
        parts: list[Part] = [self.content] if isinstance(self.content, str) else list(map(_part, self.content))
        if not self.is_error:
            return parts
        return [f"Error: {parts[0]}", *parts[1:]] if parts and isinstance(parts[0], str) else ["Error: ", *parts]


class ServerResultBlock(Body):
    """What a tool that another server ran gave. Each kind has its own fields, so the model gets their JSON."""

    type: Literal[
        "web_search_tool_result",
        "web_fetch_tool_result",
        "code_execution_tool_result",
        "bash_code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "mcp_tool_result",
    ]
    tool_use_id: str
    content: Any = None

    def result(self) -> list[Part]:
        """A search result's encrypted page is long, and only the server that wrote it can read it."""
        items = self.content if isinstance(self.content, list) else [self.content]
        readable = [
            {key: value for key, value in item.items() if key != "encrypted_content"}
            if isinstance(item, dict)
            else item
            for item in items
        ]
        return [json.dumps(readable, ensure_ascii=False)]


ContentBlock = Annotated[
    TextBlock | ImageBlock | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | ServerResultBlock,
    ByType(),
]


class InputMessage(Body):
    unsupported: ClassVar[Unsupported] = {"tool_calls": ([],)}  # Here a call is a block.

    role: Literal["user", "assistant", "system"]
    content: str | Annotated[Items[ContentBlock], Field(max_length=MAX_PIECES)]

    def add_to(self, transcript: Transcript) -> None:
        """A user's text goes after the results that come with it, since those must follow their calls."""
        if isinstance(self.content, str):
            transcript.add_content(self.role, self.content)
            return
        parts = []
        for block in self.content:
            if isinstance(block, ThinkingBlock):
                transcript.ids.append(block.signature)
                transcript.add_reasoning(block.thinking)
            elif isinstance(block, ToolUseBlock):
                transcript.add_call(block.id, block.name, block.input)
            elif isinstance(block, ToolResultBlock | ServerResultBlock):
                transcript.add_result(block.tool_use_id, *block.result())
            else:
                parts.append(_part(block))
        if parts:
            transcript.add_content(self.role, *parts)
