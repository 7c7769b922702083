"""Builds chat messages from a history that comes in pieces: the items of a response, or the blocks of messages."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.pacing import pause
from jax_engine.serve.images import ImageFields, ImagePart
from jax_engine.serve.protocols.bodies import Json
from jax_engine.text.conversation import MAX_MESSAGES, MAX_TOOLS

MAX_PIECES = 4 * MAX_MESSAGES  # A turn may be several items or blocks.

Part = str | Json  # a text, or an `image_part`


def image_part(url: str) -> Json:
    """An image as chat completions write it."""
    return {"type": "image_url", "image_url": {"url": url}}


@dataclass
class _Turn:
    role: str
    parts: list[Part] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    tool_calls: list[Json] = field(default_factory=list)
    tool_call_id: str = ""

    def message(self) -> Json:
        """Templates test whether a key is present, so empty values are left out."""
        pause()
        reasoning = "\n".join(self.reasoning)
        optional = {"tool_calls": self.tool_calls, "tool_call_id": self.tool_call_id}
        optional |= {"reasoning": reasoning, "reasoning_content": reasoning}
        content = self._content()
        return {"role": self.role, "content": content, **{key: value for key, value in optional.items() if value}}

    def _content(self) -> str | list[Json]:
        texts = [part for part in self.parts if isinstance(part, str)]
        if len(texts) == len(self.parts):
            return ("\n\n" if self.role == "system" else "\n").join(texts)
        return [{"type": "text", "text": part} if isinstance(part, str) else part for part in self.parts]


def _joined_if_text(parts: Sequence[Part]) -> list[Part]:
    texts = [part for part in parts if isinstance(part, str)]
    return ["\n".join(texts)] if len(texts) == len(parts) else list(parts)


class Transcript:
    """Neighbouring pieces from the assistant are one turn, as are the leading instructions."""

    def __init__(self) -> None:
        self.ids: list[str] = []  # those in the history that this server may have issued, oldest first
        self._turns: list[_Turn] = []

    def add_content(self, role: str, *pieces: Part) -> None:
        is_instruction = role in ("system", "developer")
        parts = _joined_if_text(pieces)
        if parts == [""] and role != "user":
            return
        if role == "assistant":
            self._assistant().parts += parts
        elif is_instruction and not self._turns:
            self._turns.append(_Turn("system", parts))
        elif is_instruction and len(self._turns) == 1 and self._turns[0].role == "system":
            self._turns[0].parts += parts
        else:
            self._turns.append(_Turn(role, parts))

    def add_reasoning(self, text: str) -> None:
        if text:
            self._assistant().reasoning.append(text)

    def add_call(self, id: str, name: str, arguments: str | Json) -> None:
        self.ids.append(id)
        function = {"name": name, "arguments": arguments}
        self._assistant().tool_calls.append({"id": id, "type": "function", "function": function})

    def add_result(self, call_id: str, *parts: Part) -> None:
        self._turns.append(_Turn("tool", list(parts), tool_call_id=call_id))

    def images(self, field: str) -> ImageFields:
        """Turns are not the protocol's own items, so an error tells an image by its number in the history, `field`."""
        parts = (part for turn in self._turns for part in turn.parts if not isinstance(part, str))
        return ImageFields([ImagePart(part, f"{field} (image {number})") for number, part in enumerate(parts, 1)])

    def messages(self, field: str) -> list[Json]:
        """`field` is the protocol's name for the history."""
        if not 0 < len(self._turns) <= MAX_MESSAGES:
            raise InvalidRequestError(field, f"{field} must make 1 to {MAX_MESSAGES} messages, not {len(self._turns)}")
        if any(len(turn.tool_calls) > MAX_TOOLS for turn in self._turns):
            raise InvalidRequestError(field, f"{field} may have at most {MAX_TOOLS} tool calls in one turn")
        return [turn.message() for turn in self._turns]

    def _assistant(self) -> _Turn:
        if not self._turns or self._turns[-1].role != "assistant":
            self._turns.append(_Turn("assistant"))
        return self._turns[-1]
