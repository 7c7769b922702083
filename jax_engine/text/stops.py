"""Finds stop strings in a growing text. The cost per character hardly depends on how many there are."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from weakref import WeakValueDictionary


class StopStrings:
    """A set of stop strings, sorted forwards and backwards for binary search."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._sorted = sorted(stops)
        self._longest = max(map(len, stops))
        self._last_characters = {stop[-1] for stop in stops}
        # The reversed stop strings, without any that has another as a prefix. So the only one that can be a prefix of a
        # text is the one that sorts just before it.
        self._reversed: list[str] = []
        for backwards in sorted(stop[::-1] for stop in stops):
            if not (self._reversed and backwards.startswith(self._reversed[-1])):
                self._reversed.append(backwards)

    def find(self, text: str, searched: int) -> tuple[int, str] | None:
        """Returns the first position after `searched` where a stop string ends, and the longest that ends there."""
        for end in range(searched + 1, len(text) + 1):
            if text[end - 1] in self._last_characters:
                backwards = text[max(end - self._longest, 0) : end][::-1]
                index = bisect_right(self._reversed, backwards)
                if index and backwards.startswith(self._reversed[index - 1]):
                    return end, max((stop for stop in self._sorted if text.endswith(stop, 0, end)), key=len)
        return None

    def first_possible_start(self, text: str) -> int:
        """Returns the start of the longest suffix of the text that could still grow into a stop string."""
        for start in range(len(text)):
            rest = text[start:]
            index = bisect_left(self._sorted, rest)
            if index < len(self._sorted) and self._sorted[index].startswith(rest):
                return start
        return len(text)


_live: WeakValueDictionary[tuple[int, ...], StopStrings] = WeakValueDictionary()


def _shared_stop_strings(stops: Sequence[str]) -> StopStrings:
    """Returns one `StopStrings` for all the sequences of a call, which hold the very same string objects.

    The key is the strings' identity and not their value, so a call cannot find or detect another call's entry.
    """
    key = tuple(map(id, stops))  # The entry keeps the strings alive, so their ids are not reused.
    if (found := _live.get(key)) is None:
        found = _live[key] = StopStrings(stops)
    return found


class StopFilter:
    """Passes a growing text on, up to the first stop string. It holds back any end that could be the start of one."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = _shared_stop_strings(stops)
        self._include_stop = include_stop
        self._held = ""

    @classmethod
    def of(cls, stops: Sequence[str], include_stop: bool) -> "StopFilter | None":
        return cls(stops, include_stop) if stops else None

    def push(self, added: str, may_stop: bool) -> tuple[str, str | None]:
        """Returns the text that can be sent now, and the stop string if this text completed one."""
        text = self._held + added
        if may_stop and (found := self._stops.find(text, len(self._held))):
            end, stop = found
            self._held = ""
            return text[: end if self._include_stop else end - len(stop)], stop
        cut = self._stops.first_possible_start(text)
        self._held = text[cut:]
        return text[:cut], None

    def cut(self, added: str, stop: str) -> str:
        """Returns the last of the text, given that it ends at this stop string."""
        before, found, _ = (self.release() + added).partition(stop)
        return before + found if self._include_stop else before

    def release(self) -> str:
        """Returns the text that was held back."""
        held = self._held
        self._held = ""
        return held
