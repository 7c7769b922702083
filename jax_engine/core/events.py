"""The events that a chat's answer is parsed into. Every protocol, and the Python API, reads these."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Reasoning:
    """More of the model's reasoning. The text is never empty."""

    text: str


@dataclass(frozen=True, slots=True)
class Content:
    """More of the text that is meant for the user. It is never empty."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """One whole tool call."""

    name: str
    arguments: str  # a JSON object

    def as_json(self, id: str) -> dict[str, Any]:
        """The call as an item of `tool_calls` in an assistant's message."""
        return {"id": id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


Event = Reasoning | Content | ToolCall


class EventJoiner:
    """Collects events in order, and joins neighbouring pieces of reasoning or of content."""

    __slots__ = ("_events", "_kind", "_text")

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._kind: type[Reasoning | Content] = Content
        self._text = bytearray()  # of the run that is still growing

    def add(self, events: Iterable[Event]) -> int:
        """Returns roughly how many bytes the events added."""
        size = 0
        for event in events:
            if self._text and not isinstance(event, self._kind):
                self._events.append(self._kind(self._text.decode()))
                self._text.clear()
            if isinstance(event, ToolCall):
                self._events.append(event)
                size += len(event.name) + len(event.arguments)
            else:
                self._kind = type(event)
                self._text += event.text.encode()
                size += len(event.text)
        return size

    def joined(self) -> list[Event]:
        return [*self._events, self._kind(self._text.decode())] if self._text else list(self._events)


def reasoning_of(events: Iterable[Event]) -> str:
    return "".join([event.text for event in events if isinstance(event, Reasoning)])


def content_of(events: Iterable[Event]) -> str:
    return "".join([event.text for event in events if isinstance(event, Content)])


def tool_calls_of(events: Iterable[Event]) -> list[ToolCall]:
    return [event for event in events if isinstance(event, ToolCall)]
