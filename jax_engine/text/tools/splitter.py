"""Splits one answer into reasoning, content and tool calls, as its text arrives."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from jax_engine.text.tools.formats import ReasoningFormat, ToolFormat
from jax_engine.text.tools.reader import Reader, Reading

_SPACE = re.compile(r"\s+")
_SEPARATOR = re.compile(r"[\s;]+")
_WORD = re.compile(r"[\w.:/-]+")
_OUTSIDE_STRINGS = re.compile(r"[\s\w,:.+-]+")
_INSIDE_STRING = re.compile(r'[^"\\\n]+')


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass
class Parts:
    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)


def _call(value: object, bare_names: Collection[str] | None) -> ToolCall:
    """With no marker, only an offered name and its arguments tell a call from an answer in JSON."""
    if isinstance(value, dict) and isinstance(name := value.get("name"), str) and name and name.isprintable():
        arguments = value.get("arguments", value.get("parameters", {} if bare_names is None else None))
        if isinstance(arguments, dict) and (bare_names is None or name in bare_names):
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            return ToolCall(name, text.encode(errors="backslashreplace").decode())  # A lone surrogate stays escaped.
    raise ValueError("not a tool call")


class Splitter:
    """A call is held until it is whole, so that one that is malformed or cut off can be content, as it was written."""

    def __init__(self, reasoning: ReasoningFormat | None, tools: ToolFormat | None, names: Collection[str]) -> None:
        self._reader, self._parts = Reader(), Parts()
        self._names = names
        self._spaces: list[str] = []  # They are held, since they may only frame a marker.
        self._called = False
        self._parser = self._read(reasoning, tools)

    def push(self, text: str, last: bool) -> Parts:
        """What this piece of text adds."""
        self._reader.add(text, last)
        self._parts = Parts()
        next(self._parser, None)
        return self._parts

    def _read(self, reasoning: ReasoningFormat | None, tools: ToolFormat | None) -> Reading[None]:
        if reasoning:
            yield from self._read_reasoning(reasoning)
        if tools:
            yield from self._read_answer(tools)
        if not self._called:
            self._parts.content += self._spaces
        yield from self._reader.until((), lambda text: self._parts.content.append(text))

    def _emit(self, part: list[str], text: str) -> None:
        if solid := text.rstrip():
            part += [*self._spaces, solid]
            self._spaces.clear()
        self._spaces.append(text[len(solid) :])

    def _emit_content(self, text: str) -> None:
        self._emit(self._parts.content, text)

    def _read_reasoning(self, format: ReasoningFormat) -> Reading[None]:
        reader = self._reader
        self._spaces.append((yield from reader.run(_SPACE)))
        if (yield from reader.marker(format.opener)) or format.assumed:
            self._spaces.clear()
            yield from reader.run(_SPACE)
            yield from reader.until((format.closer,), lambda text: self._emit(self._parts.reasoning, text))
            yield from reader.marker(format.closer)
            yield from reader.run(_SPACE)
            self._spaces.clear()

    def _read_answer(self, format: ToolFormat) -> Reading[None]:
        reader = self._reader
        if format.bare:
            self._spaces.append((yield from reader.run(_SPACE)))
            yield from self._read_calls(format)
        while (yield from reader.until(format.openers, self._emit_content)):
            yield from self._read_calls(format)

    def _read_calls(self, format: ToolFormat) -> Reading[None]:
        reader = self._reader
        reader.taken.clear()
        while calls := (yield from self._try_calls(format)):
            self._parts.calls += calls
            self._called = True
            if format.bare:
                yield from reader.run(_SEPARATOR)
            reader.taken.clear()
        self._emit_content("".join(reader.taken))

    def _try_calls(self, format: ToolFormat) -> Reading[list[ToolCall]]:
        reader = self._reader
        opener = yield from reader.marker(*format.openers)
        if not (opener or format.bare):
            return []
        yield from reader.run(_SPACE)
        name = (yield from reader.run(_WORD)) if format.name_ends else ""
        while name and (yield from reader.marker(*format.name_ends)):
            yield from reader.run(_WORD)
        yield from reader.run(_SPACE)
        try:
            value = json.loads((yield from self._read_json(format)))
            values = [{"name": name, "arguments": value}] if name else value if isinstance(value, list) else [value]
            calls = [_call(value, None if opener else self._names) for value in values]
        except (ValueError, RecursionError):
            return []
        if format.closer:
            yield from reader.run(_SPACE)
            if not ((yield from reader.closes(format.closer)) or (yield from reader.sees(*format.openers))):
                return []
        return calls

    def _read_json(self, format: ToolFormat) -> Reading[str]:
        """Up to where the brackets balance, or to what JSON cannot hold, so that a bad call spares the next."""
        reader, depth = self._reader, 0
        first = len(reader.taken)
        while not (yield from reader.sees(*format.openers)):
            mark = yield from reader.marker("{", "[", *(("}", "]", '"') if depth else ()))
            if mark == '"':
                yield from self._read_string()
            elif not mark or not (depth := depth + (1 if mark in "{[" else -1)):
                break
            yield from reader.run(_OUTSIDE_STRINGS)
        return "".join(reader.taken[first:])

    def _read_string(self) -> Reading[None]:
        while True:
            yield from self._reader.run(_INSIDE_STRING)
            if (yield from self._reader.marker('"', "\\")) != "\\":
                return
            yield from self._reader.marker('"', "\\")
