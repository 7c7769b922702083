"""Finds stop strings in a growing text, at a cost a character that hardly depends on their number."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from weakref import WeakValueDictionary


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._sorted = sorted(stops)
        self._longest = max(map(len, stops))
        self._last_characters = {stop[-1] for stop in stops}
        # None of these begins with another, so only the one that sorts just before a text can begin that text.
        self._reversed: list[str] = []
        for backwards in sorted(stop[::-1] for stop in stops):
            if not (self._reversed and backwards.startswith(self._reversed[-1])):
                self._reversed.append(backwards)

    def find(self, text: str, searched: int) -> tuple[int, str] | None:
        """The end of the first stop string to be complete after `searched`, and the longest that ends there."""
        for end in range(searched + 1, len(text) + 1):
            if text[end - 1] in self._last_characters:
                backwards = text[max(end - self._longest, 0) : end][::-1]
                index = bisect_right(self._reversed, backwards)
                if index and backwards.startswith(self._reversed[index - 1]):
                    return end, max((stop for stop in self._sorted if text.endswith(stop, 0, end)), key=len)
        return None

    def first_possible_start(self, text: str) -> int:
        """Where the longest end of the text that could grow into a stop string begins."""
        for start in range(len(text)):
            rest = text[start:]
            index = bisect_left(self._sorted, rest)
            if index < len(self._sorted) and self._sorted[index].startswith(rest):
                return start
        return len(text)


_live: WeakValueDictionary[tuple[int, ...], StopStrings] = WeakValueDictionary()


def shared_stop_strings(stops: Sequence[str]) -> StopStrings:
    """A call's prompts and choices hold the very same strings, and so get one search. No other call's can be found."""
    key = tuple(map(id, stops))  # The search keeps the strings alive, so their ids are not reused.
    if (found := _live.get(key)) is None:
        found = _live[key] = StopStrings(stops)
    return found
