"""Turns what a parser reads in an answer into events. The rules that hold for every syntax are here."""

from jax_engine.core.events import Content, Event, Reasoning, ToolCall
from jax_engine.text.stops import StopFilter


class EventWriter:
    """A parser calls `reasoning`, `content` and `tool_call` as it reads, and sets `is_reasoning`.

    Stop strings are found in the content alone. Whitespace is dropped at the end of the reasoning, and where it only
    separates content from a tool call.
    """

    def __init__(self, stops: StopFilter | None = None, max_tool_calls: int = 0) -> None:
        """Tool calls beyond `max_tool_calls` are dropped."""
        self.is_reasoning = False  # whether the parser is inside the reasoning, so that its tokens can be counted
        self.may_stop = True
        self.stop: str | None = None  # the stop string that ended the content; nothing is written after it
        self._stops = stops
        self._max_tool_calls = max_tool_calls
        self._tool_calls = 0
        self._events: list[Event] = []
        # The whitespace that ends each text so far. It is written only once more text follows.
        self._reasoning_spaces: list[str] = []
        self._content_spaces: list[str] = []

    def reasoning(self, text: str) -> None:
        if self.stop is None:
            self._write_trimmed(Reasoning, text, self._reasoning_spaces)

    def content(self, text: str) -> None:
        if self.stop is not None:
            return
        if self._stops:
            text, self.stop = self._stops.push(text, self.may_stop)
        self._write_content(text)

    def tool_call(self, tool_call: ToolCall) -> None:
        if self.stop is not None:
            return
        self._release_stops()
        self._content_spaces.clear()
        self._tool_calls += 1
        if self._tool_calls <= self._max_tool_calls:
            self._events.append(tool_call)

    def finish(self) -> None:
        """Writes what was held back."""
        self._release_stops()
        if not self._tool_calls and (spaces := "".join(self._content_spaces)):
            self._events.append(Content(spaces))
        self._content_spaces.clear()

    def take_events(self) -> list[Event]:
        events = self._events
        self._events = []
        return events

    def _release_stops(self) -> None:
        if self._stops:
            self._write_content(self._stops.release())

    def _write_content(self, text: str) -> None:
        if self._max_tool_calls:
            self._write_trimmed(Content, text, self._content_spaces)
        elif text:
            self._events.append(Content(text))

    def _write_trimmed(self, kind: type[Reasoning | Content], text: str, spaces: list[str]) -> None:
        if stripped := text.rstrip():
            self._events.append(kind("".join(spaces) + stripped))
            spaces.clear()
        spaces.append(text[len(stripped) :])
