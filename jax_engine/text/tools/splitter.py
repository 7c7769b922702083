"""Splits one answer into reasoning, content and tool calls, as its text arrives."""

import json
import re
from collections.abc import Collection

from jax_engine.core.events import ToolCall
from jax_engine.text.event_writer import EventWriter
from jax_engine.text.tools.formats import ReasoningFormat, ToolFormat
from jax_engine.text.tools.reader import Reader, Reading

_SPACE = re.compile(r"\s+")
_SEPARATOR = re.compile(r"[\s;]+")
_WORD = re.compile(r"[\w.:/-]+")
_OUTSIDE_STRINGS = re.compile(r"[\s\w,:.+-]+")
_INSIDE_STRING = re.compile(r'[^"\\\n]+')


def _tool_call(value: object, bare_names: Collection[str] | None) -> ToolCall:
    """Converts parsed JSON to a tool call, or raises a ValueError.

    `bare_names` is None if an opener came first. Without an opener the JSON could be an ordinary answer, so it must
    have arguments and name one of those tools.
    """
    if isinstance(value, dict) and isinstance(name := value.get("name"), str) and name and name.isprintable():
        default_arguments: object = {} if bare_names is None else None
        arguments = value.get("arguments", value.get("parameters", default_arguments))
        if isinstance(arguments, dict) and (bare_names is None or name in bare_names):
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            return ToolCall(name, text.encode(errors="backslashreplace").decode())  # A lone surrogate stays escaped.
    raise ValueError("not a tool call")


class Splitter:
    """Parses one answer as it streams.

    A tool call is held back until it is whole. If it turns out to be malformed or cut off, it becomes content, exactly
    as it was written.
    """

    def __init__(
        self, reasoning: ReasoningFormat | None, tools: ToolFormat | None, names: Collection[str], writer: EventWriter
    ) -> None:
        self._reader = Reader()
        self._writer = writer
        self._names = names
        self._parser = self._read(reasoning, tools)

    def push(self, text: str, last: bool) -> None:
        """Takes the next delta of text, and passes what it adds to the writer."""
        self._reader.add(text, last)
        next(self._parser, None)

    def _read(self, reasoning: ReasoningFormat | None, tools: ToolFormat | None) -> Reading[None]:
        if reasoning:
            yield from self._read_reasoning(reasoning)
        if tools:
            yield from self._read_answer(tools)
        yield from self._reader.read_until((), self._writer.content)

    def _read_reasoning(self, format: ReasoningFormat) -> Reading[None]:
        reader = self._reader
        self._writer.is_reasoning = format.assumed
        spaces = yield from reader.read_while(_SPACE)
        if (yield from reader.read_marker(format.opener)) or format.assumed:
            self._writer.is_reasoning = True
            yield from reader.read_while(_SPACE)
            yield from reader.read_until((format.closer,), self._writer.reasoning)
            yield from reader.read_marker(format.closer)
            self._writer.is_reasoning = False
            yield from reader.read_while(_SPACE)
        else:
            self._writer.content(spaces)

    def _read_answer(self, format: ToolFormat) -> Reading[None]:
        reader = self._reader
        if format.bare:
            self._writer.content((yield from reader.read_while(_SPACE)))
            yield from self._read_tool_calls(format)
        while (yield from reader.read_until(format.openers, self._writer.content)):
            yield from self._read_tool_calls(format)

    def _read_tool_calls(self, format: ToolFormat) -> Reading[None]:
        reader = self._reader
        reader.taken.clear()
        while tool_calls := (yield from self._try_tool_calls(format)):
            for tool_call in tool_calls:
                self._writer.tool_call(tool_call)
            if format.bare:
                yield from reader.read_while(_SEPARATOR)
            reader.taken.clear()
        self._writer.content("".join(reader.taken))

    def _try_tool_calls(self, format: ToolFormat) -> Reading[list[ToolCall]]:
        reader = self._reader
        opener = yield from reader.read_marker(*format.openers)
        if not (opener or format.bare):
            return []
        yield from reader.read_while(_SPACE)
        name = (yield from reader.read_while(_WORD)) if format.name_separators else ""
        while name and (yield from reader.read_marker(*format.name_separators)):
            yield from reader.read_while(_WORD)
        yield from reader.read_while(_SPACE)
        try:
            value = json.loads((yield from self._read_json(format)))
            if name:
                value = {"name": name, "arguments": value}
            values = value if isinstance(value, list) else [value]
            tool_calls = [_tool_call(value, None if opener else self._names) for value in values]
        except (ValueError, RecursionError):
            return []
        if format.closer:
            yield from reader.read_while(_SPACE)
            if not ((yield from reader.read_closer(format.closer)) or (yield from reader.peek(*format.openers))):
                return []
        return tool_calls

    def _read_json(self, format: ToolFormat) -> Reading[str]:
        """Reads until the brackets balance.

        It also stops at anything that JSON cannot hold, so that a malformed tool call does not swallow the next one.
        """
        reader = self._reader
        depth = 0
        first = len(reader.taken)
        while not (yield from reader.peek(*format.openers)):
            expected = ("{", "[", "}", "]", '"') if depth else ("{", "[")
            delimiter = yield from reader.read_marker(*expected)
            if delimiter == '"':
                yield from self._read_string()
            elif not delimiter:
                break
            else:
                depth += 1 if delimiter in "{[" else -1
                if depth == 0:
                    break
            yield from reader.read_while(_OUTSIDE_STRINGS)
        return "".join(reader.taken[first:])

    def _read_string(self) -> Reading[None]:
        while True:
            yield from self._reader.read_while(_INSIDE_STRING)
            if (yield from self._reader.read_marker('"', "\\")) != "\\":
                return
            yield from self._reader.read_marker('"', "\\")
