"""Strings that remember which of their characters a chat template wrote, and which its caller did.

A template sees ordinary strings with their true values, so it renders as it does in transformers. An operation that is
not followed here gives a plain `str`, which counts as the caller's. So a gap can lose a marker but never forge one.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, SupportsIndex

from markupsafe import Markup, escape

_BLANK = "\0"


def own_part(text: str) -> str:
    """The text with each of the caller's characters blanked out."""
    return getattr(text, "_own", None) or _BLANK * len(text)


def _authored(text: str, own: str) -> "Authored":
    authored = Authored(text)
    authored._own = own
    return authored


def by_template(text: str) -> "Authored":
    return _authored(text, str.__str__(text))


def concatenate(parts: Iterable[str]) -> "Authored":
    listed = list(parts)
    return _authored("".join(listed), "".join(map(own_part, listed)))


def _blanked(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_blanked, value))
    return value if isinstance(value, int | float) else own_part(str(value))


def mirrored(operation: Callable[..., str], *arguments: Any, **keywords: Any) -> str:
    """For an operation that lays out its result by the lengths of its strings, such as formatting."""
    text = operation(*arguments, **keywords)
    with suppress(Exception):  # Blanks may not suit it, and then the result is the caller's.
        own = operation(*map(_blanked, arguments), **{name: _blanked(value) for name, value in keywords.items()})
        if len(own) == len(text):
            return _authored(text, own)
    return text


class Authored(str):
    __slots__ = ("_own",)
    _own: str

    def __str__(self) -> str:
        return self

    def __getitem__(self, key: SupportsIndex | slice) -> "Authored":
        return _authored(super().__getitem__(key), own_part(self)[key])

    def __add__(self, other: str) -> str:
        if not isinstance(other, str) or isinstance(other, Markup):
            return NotImplemented
        return concatenate((self, other))

    def __radd__(self, other: str) -> str:
        return concatenate((other, self)) if isinstance(other, str) else NotImplemented

    def __mul__(self, count: SupportsIndex) -> str:
        return mirrored(str.__mul__, self, count)

    def __mod__(self, values: Any) -> str:
        return mirrored(str.__mod__, self, values)

    def upper(self) -> str:
        return mirrored(str.upper, self)

    def lower(self) -> str:
        return mirrored(str.lower, self)

    def capitalize(self) -> str:
        return mirrored(str.capitalize, self)

    def title(self) -> str:
        return mirrored(str.title, self)

    def lstrip(self, chars: str | None = None) -> "Authored":
        return self[len(self) - len(super().lstrip(chars)) :]

    def rstrip(self, chars: str | None = None) -> "Authored":
        return self[: len(super().rstrip(chars))]

    def strip(self, chars: str | None = None) -> "Authored":
        return self.lstrip(chars).rstrip(chars)

    def removeprefix(self, prefix: str) -> "Authored":
        return self[len(self) - len(super().removeprefix(prefix)) :]

    def removesuffix(self, suffix: str) -> "Authored":
        return self[: len(super().removesuffix(suffix))]

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> Any:
        return self._located(super().split(sep, maxsplit), len(sep or ""))

    def rsplit(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> Any:
        return self._located(super().rsplit(sep, maxsplit), len(sep or ""))

    def splitlines(self, keepends: bool = False) -> Any:
        return self._located(super().splitlines(keepends))

    def partition(self, sep: str) -> Any:
        return tuple(self._located(super().partition(sep)))

    def rpartition(self, sep: str) -> Any:
        return tuple(self._located(super().rpartition(sep)))

    def join(self, parts: Iterable[str]) -> "Authored":
        return concatenate([each for part in parts for each in (self, part)][1:])

    def replace(self, old: str, new: str, count: SupportsIndex = -1) -> str:
        if not old or old not in self:
            return self if old else super().replace(old, new, count)
        return concatenate([each for part in self.split(old, count) for each in (new, part)][1:])

    def _located(self, pieces: Sequence[str], gap: int = 0) -> list[str]:
        """Pieces of this string, in order and at least `gap` apart, as slices of it."""
        slices: list[str] = []
        start = 0
        for piece in pieces:
            start = self.index(piece, start)
            slices.append(self[start : start + len(piece)])
            start += len(piece) + gap
        return slices


class _Safe(Markup):
    """What the `safe` filter gives. A string that is added to it is escaped as HTML, as in transformers."""

    _own: str

    def __str__(self) -> str:
        return _authored(str.__str__(self), own_part(self))

    def __add__(self, other: Any) -> Any:
        return safe(concatenate((self, _escaped(other)))) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return safe(concatenate((_escaped(other), self))) if isinstance(other, str) else NotImplemented


def safe(value: object) -> Markup:
    text = str(value)
    marked = _Safe(text)
    marked._own = own_part(text)
    return marked


def _escaped(text: str) -> str:
    if not isinstance(text, Markup):
        for character in "&<>'\"":
            text = text.replace(character, str(escape(character)))
    return text
