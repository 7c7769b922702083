"""Lets a parser of streamed text be written as if it had the whole text.

The parser is a generator that calls the reader's methods with `yield from`. When a method needs text that has not
arrived yet, it yields, and the parser resumes there after the next delta.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]  # a generator that yields whenever it needs more text, and then returns a T

SPACES = " \t\r\n"  # A grammar and a parser must agree on these, and their regexes' `\s` do not.
_SPACE = re.compile(f"[{SPACES}]+")
_CONTEXT = 16  # A pattern can look back at this many characters.
_MAX_MATCH = 512  # The start of a pattern's match is held back for this many characters.


@cache
def _pattern(markers: tuple[str, ...], has_ended: bool) -> re.Pattern[str]:
    """Its group matches the longest marker. Otherwise it matches an end of the text that might grow into a marker."""
    whole = "|".join(map(re.escape, sorted(filter(None, markers), key=len, reverse=True))) or "(?!)"
    starts = {marker[:length] for marker in markers for length in range(len(marker)) if not has_ended}
    return re.compile(rf"(?:{'|'.join(map(re.escape, starts))})\Z|({whole})")


class Reader:
    """A position in a text that arrives in deltas.

    No result depends on where the deltas were cut. Only a possible prefix of a marker is ever scanned twice. An empty
    marker never matches.
    """

    def __init__(self) -> None:
        self.has_ended = False
        self.is_cut_off = False  # whether the limit on tokens ended the text, rather than the model
        self._taken: list[str] = []
        self._text = ""
        self._position = 0

    def add(self, text: str, last: bool, is_cut_off: bool = False) -> None:
        dropped = self._position - _CONTEXT
        if dropped > 0:
            self._text = self._text[dropped:]
            self._position = _CONTEXT
        self._text += text
        self.has_ended = last
        self.is_cut_off = is_cut_off

    def take(self) -> str:
        """Returns what has been read since the last `take`, apart from the text that `pass_until` passed on."""
        text = "".join(self._taken)
        self._taken.clear()
        return text

    def at_end(self) -> Reading[bool]:
        while self._position == len(self._text) and not self.has_ended:
            yield
        return self._position == len(self._text)

    def read_while(self, characters: re.Pattern[str]) -> Reading[str]:
        """Reads for as long as a pattern of the form [...]+ matches."""
        first = len(self._taken)
        while True:
            if match := characters.match(self._text, self._position):
                self._read(match[0])
            if self._position < len(self._text) or self.has_ended:
                return "".join(self._taken[first:])
            yield

    def read_spaces(self) -> Reading[str]:
        return self.read_while(_SPACE)

    def peek(self, *markers: str) -> Reading[str]:
        """Returns the marker that comes next, or "" if none does, without reading it."""
        while match := _pattern(markers, self.has_ended).match(self._text, self._position):
            if match[1] or self.has_ended:
                return match[1] or ""
            yield
        return ""

    def read_marker(self, *markers: str) -> Reading[str]:
        """Reads the marker that comes next, or returns "" if none does."""
        return self._read((yield from self.peek(*markers)))

    def skip(self, *markers: str) -> Reading[None]:
        """Reads any run of whitespace and these markers."""
        yield from self.read_spaces()
        while (yield from self.read_marker(*markers)):
            yield from self.read_spaces()

    def read_closer(self, marker: str) -> Reading[bool]:
        """Reads a marker, or the start of one that ends the text. Returns whether it found either."""
        if (yield from self.read_marker(marker)):
            return True
        rest = self._text[self._position : self._position + len(marker)]
        return marker.startswith(rest) and bool(self._read(rest))

    def read_until(self, *markers: str) -> Reading[str]:
        """Reads the text before the next marker, or else all the rest."""
        first = len(self._taken)
        yield from self.pass_until(markers, self._taken.append)
        return "".join(self._taken[first:])

    def pass_until(self, markers: tuple[str, ...], emit: Callable[[str], None]) -> Reading[bool]:
        """Passes the text before the next marker to `emit` as it arrives. Returns whether a marker was found."""
        while True:
            match = _pattern(markers, self.has_ended).search(self._text, self._position)
            assert match
            emit(self._text[self._position : match.start()])
            self._position = match.start()
            if match[1] or self.has_ended:
                return bool(match[1])
            yield

    def pass_until_match(self, patterns: Sequence[Any], emit: Callable[[str], None]) -> Reading[Any]:
        """As `pass_until`, for patterns of the `regex` library. It reads the first match and returns it, or None."""
        while True:
            text = self._text
            found = [pattern.search(text, self._position, partial=not self.has_ended) for pattern in patterns]
            match = min(filter(None, found), key=lambda match: (match.start(), -match.end()), default=None)
            is_settled = match and (self.has_ended or match.end() < len(text))
            end = match.start() if match else len(text)
            if not is_settled:
                end = max(end, len(text) - _MAX_MATCH)
            emit(text[self._position : end])
            self._position = end
            if is_settled or self.has_ended:
                self._read(match[0] if match else "")
                return match
            yield

    def _read(self, text: str) -> str:
        if text:
            self._taken.append(text)
            self._position += len(text)
        return text
