"""Lets a parser of streamed text be written as if it had the whole text.

The parser is a generator that calls the reader's methods with `yield from`. When a method needs text that has not
arrived yet, it yields, and the parser resumes there after the next delta.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]  # a generator that yields whenever it needs more text, and then returns a T


@cache
def _marker_or_prefix(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Returns a pattern that matches a marker, or else a prefix of one at the very end of the text."""
    starts = "|".join(re.escape(marker[:length]) for marker in markers for length in range(len(marker)))
    return re.compile("|".join([*map(re.escape, markers), rf"(?:{starts})\Z"]))


class Reader:
    """A position in a text that arrives in deltas.

    No result depends on where the deltas were cut. Only a possible prefix of a marker is ever scanned twice.
    """

    def __init__(self) -> None:
        self.taken: list[str] = []  # the text that has been read, except by `read_until`; the parser clears it
        self._text = ""
        self._position = 0
        self._ended = False

    def add(self, text: str, last: bool) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0
        self._ended = last

    def read_while(self, characters: re.Pattern[str]) -> Reading[str]:
        """Reads for as long as a pattern of the form [...]+ matches."""
        first = len(self.taken)
        while True:
            if match := characters.match(self._text, self._position):
                self._take(match[0])
            if self._position < len(self._text) or self._ended:
                return "".join(self.taken[first:])
            yield

    def peek(self, *markers: str) -> Reading[str]:
        """Returns the marker that comes next, or "" if none does, without reading it."""
        while match := _marker_or_prefix(markers).match(self._text, self._position):
            if match[0] in markers:
                return match[0]
            if self._ended:
                break
            yield
        return ""

    def read_marker(self, *markers: str) -> Reading[str]:
        """Reads the marker that comes next, or returns "" if none does."""
        return self._take((yield from self.peek(*markers)))

    def read_closer(self, marker: str) -> Reading[bool]:
        """Reads a marker, or a prefix of it that ends the text. Returns whether it found either."""
        if (yield from self.read_marker(marker)):
            return True
        rest = self._text[self._position : self._position + len(marker)]
        cut_short = marker.startswith(rest)
        if cut_short:
            self._take(rest)
        return cut_short

    def read_until(self, markers: tuple[str, ...], emit: Callable[[str], None]) -> Reading[bool]:
        """Passes the text before the next marker to `emit` as it arrives. Returns whether a marker was found."""
        while True:
            match = _marker_or_prefix(markers).search(self._text, self._position)
            assert match
            found = match[0] in markers
            end = len(self._text) if self._ended and not found else match.start()
            emit(self._text[self._position : end])
            self._position = end
            if found or self._ended:
                return found
            yield

    def _take(self, text: str) -> str:
        self.taken.append(text)
        self._position += len(text)
        return text
