"""Matches modules' names against the regular expressions of an adapter's config, which must not be able to hang us."""

import re
import time
from collections.abc import Iterator, Mapping
from itertools import islice
from math import prod
from typing import Generic, TypeVar

import regex

from jax_engine.core import checks

MAX_SECONDS = 5.0  # of the thread's own time, for all of one adapter's patterns
# Compiling has no timeout, and writes a repeated group out as often as it must match.
_MAX_COMPILED_SIZE = 200_000
_COUNT = re.compile(r"\{(\d{0,3})(?:,\d*)?\}")
_PLAIN = re.compile(r"(?:\w|\\?\.)+")
T = TypeVar("T")


def endings(name: str) -> Iterator[str]:
    """The name, and what follows each of its dots."""
    yield name
    while "." in name:
        name = name.partition(".")[2]
        yield name


class Matcher:
    """Runs one config's patterns, within one budget of time."""

    def __init__(self) -> None:
        self._seconds_left = MAX_SECONDS
        self._compiled: dict[str, regex.Pattern[str]] = {}

    def match(self, field: str, pattern: str, name: str, template: str = "{}") -> regex.Match[str] | None:
        """Matches the start of the name against the template, in which the field's pattern stands for the braces."""
        started = time.thread_time()
        whole = template.format(pattern)
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            if whole not in self._compiled:
                self._compiled[whole] = _compile(whole)
            return self._compiled[whole].match(name, timeout=self._seconds_left, concurrent=True)
        except TimeoutError:
            raise ValueError(
                f"{field} takes more than {MAX_SECONDS:g} s to match, at {checks.shown(pattern)}"
            ) from None
        except (re.error, regex.error, RecursionError, OverflowError) as error:
            raise ValueError(
                f"{checks.shown(pattern)} in {field} is not a usable regular expression: {error}"
            ) from None
        finally:
            self._seconds_left -= time.thread_time() - started


def _compile(pattern: str) -> regex.Pattern[str]:
    if re.search(r"[\s{]", _COUNT.sub("", pattern)):
        raise re.error("it may hold no white space, and braces only around a count below 1000")
    counts = [int(count or 0) + 1 for count in _COUNT.findall(pattern)] + [2] * pattern.count(")+")
    if len(pattern) * prod(islice((count for count in counts if count > 1), 20)) > _MAX_COMPILED_SIZE:
        raise re.error("it is too long, or repeats too much")
    re.compile(pattern)  # PEFT uses this library's syntax, which the other extends.
    return regex.compile(pattern, cache_pattern=False)


class PatternTable(Generic[T]):
    """A rank_pattern or an alpha_pattern. A key matches a name's last dotted parts, and the first such key wins.

    A table may list every module of a large mixture, so keys that are plain names are looked up and not searched.
    """

    def __init__(self, field: str, table: Mapping[str, T], matcher: Matcher) -> None:
        self._field = field
        self._matcher = matcher
        self._values = list(table.values())
        self._names: dict[str, int] = {}  # each plain key's position
        self._patterns: list[tuple[int, str]] = []
        for position, key in enumerate(table):
            if _PLAIN.fullmatch(key.removeprefix("^")):
                self._names.setdefault(key.replace("\\", ""), position)
            else:
                self._patterns.append((position, key))

    def get(self, name: str, default: T) -> T:
        end = len(self._values)
        first = min(self._names.get(key, end) for key in (f"^{name}", *endings(name)))
        for position, key in self._patterns:
            if position < first and self._matcher.match(self._field, key, name, r"(.*\.)?({})$"):
                return self._values[position]
        return self._values[first] if first < end else default
