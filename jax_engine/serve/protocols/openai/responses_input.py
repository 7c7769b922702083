"""The items in the `input` of /v1/responses. Each adds itself to a transcript."""

import base64
import json
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from jax_engine.core.checks import InvalidRequestError
from jax_engine.serve.protocols.bodies import Body, Items, Json, Unsupported
from jax_engine.serve.protocols.by_type import ByType
from jax_engine.serve.protocols.openai.responses_tools import CUSTOM_INPUT, ResponseTools, shown_name
from jax_engine.serve.protocols.transcript import Part, Transcript, image_part

_PACKED_PREFIX = "jax-engine:"


def packed_reasoning(text: str) -> str:
    """The `encrypted_content` of a reasoning item, for clients that send back nothing else.

    It is only encoded, since the item's `content` shows the same text.
    """
    return _PACKED_PREFIX + base64.b64encode(text.encode()).decode()


def _unpacked_reasoning(encrypted_content: str) -> str:
    """Only the server that wrote it can read it, so another server's gives no text."""
    if encrypted_content.startswith(_PACKED_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(encrypted_content.removeprefix(_PACKED_PREFIX)).decode()
    return ""


class TextPart(Body):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class RefusalPart(Body):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class InputImage(Body):
    """Its `detail` is not read, since the model's processor decides how an image is resized."""

    unsupported: ClassVar[Unsupported] = {"file_id": ("",)}

    type: Literal["input_image"]
    image_url: str


AnyTextPart = Annotated[TextPart | RefusalPart, ByType()]
ContentPart = Annotated[TextPart | RefusalPart | InputImage, ByType()]


def _text(content: str | list[AnyTextPart]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def _parts(content: str | list[ContentPart]) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [image_part(part.image_url) if isinstance(part, InputImage) else part.text for part in content]


class _Item(Body):
    id: str = ""

    def add_to(self, transcript: Transcript) -> None:
        """An item that is not part of the history adds nothing."""


class MessageItem(_Item):
    unsupported: ClassVar[Unsupported] = {"tool_calls": ([],)}  # Here a call is an item.

    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: str | Items[ContentPart]

    @model_validator(mode="before")
    @classmethod
    def _refuse_reference(cls, fields: Any) -> Any:
        """A reference may leave out its type, as a message may."""
        if isinstance(fields, dict) and "id" in fields and not fields.keys() & {"role", "content"}:
            raise InvalidRequestError("id", "id alone is an item_reference, and this server stores no items")
        return fields

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_content(self.role, *_parts(self.content))


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: str | Items[AnyTextPart] = ""
    encrypted_content: str = ""
    summary: str | Items[AnyTextPart] = ""

    def add_to(self, transcript: Transcript) -> None:
        text = _text(self.content) or _unpacked_reasoning(self.encrypted_content) or _text(self.summary)
        transcript.add_reasoning(text)


class FunctionCallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | Json = ""

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_call(self.call_id, shown_name(self.namespace, self.name), self.arguments)


class CustomCallItem(_Item):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_call(self.call_id, shown_name(self.namespace, self.name), {CUSTOM_INPUT: self.input})


class CallOutputItem(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | Items[ContentPart]

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_result(self.call_id, *_parts(self.output))


class WebSearchItem(_Item):
    """A search that another server ran. The item does not hold what was found."""

    type: Literal["web_search_call"]
    action: Json = Field(default_factory=dict)
    status: str = "completed"

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_call(self.id, "web_search", self.action)
        transcript.add_result(self.id, json.dumps({"status": self.status}))


class AdditionalToolsItem(_Item):
    """More tools. They are shown to the model with the request's others."""

    type: Literal["additional_tools"]
    tools: ResponseTools


InputItem = Annotated[
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | CallOutputItem
    | WebSearchItem
    | AdditionalToolsItem,
    ByType("message"),
]
