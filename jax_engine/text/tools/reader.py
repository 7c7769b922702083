"""Text that arrives in pieces, for a parser that is written as if it had all of it."""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]  # It yields whenever it cannot go on without more text.


@cache
def _marker_or_start(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Matches a marker, or else an end of the text that could grow into one."""
    starts = "|".join(re.escape(marker[:length]) for marker in markers for length in range(len(marker)))
    return re.compile("|".join([*map(re.escape, markers), rf"(?:{starts})\Z"]))


class Reader:
    """No result depends on where the pieces were cut. Only the start of a marker is ever looked at twice."""

    def __init__(self) -> None:
        self.taken: list[str] = []  # what `run` and `marker` have read, for the parser to clear
        self._text, self._at, self._ended = "", 0, False

    def add(self, text: str, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Reads for as long as a pattern of the form [...]+ matches."""
        first = len(self.taken)
        while True:
            if match := characters.match(self._text, self._at):
                self._take(match[0])
            if self._at < len(self._text) or self._ended:
                return "".join(self.taken[first:])
            yield

    def sees(self, *markers: str) -> Reading[str]:
        """The marker that comes next, if one does."""
        while match := _marker_or_start(markers).match(self._text, self._at):
            if match[0] in markers:
                return match[0]
            if self._ended:
                break
            yield
        return ""

    def marker(self, *markers: str) -> Reading[str]:
        return self._take((yield from self.sees(*markers)))

    def closes(self, marker: str) -> Reading[bool]:
        """Reads a marker that the end of the text may cut short."""
        if (yield from self.marker(marker)):
            return True
        if cut_short := marker.startswith(rest := self._text[self._at : self._at + len(marker)]):
            self._take(rest)
        return cut_short

    def until(self, markers: tuple[str, ...], emit: Callable[[str], None]) -> Reading[bool]:
        """Passes on the text before the next marker as it comes, and says whether there was one."""
        while True:
            match = _marker_or_start(markers).search(self._text, self._at)
            assert match
            found = match[0] in markers
            end = len(self._text) if self._ended and not found else match.start()
            emit(self._text[self._at : end])
            self._at = end
            if found or self._ended:
                return found
            yield

    def _take(self, text: str) -> str:
        self.taken.append(text)
        self._at += len(text)
        return text
