"""Strings that remember which of their characters a chat template wrote, and which came from the caller.

A rendered chat is one string, in which a special token that the template wrote looks the same as one that a user typed
into a message. Only the first may become a special token (see `markers.py`), or a user could forge a system turn. So an
`Authored` string carries a second string of the same length, its template text, in which each of the caller's
characters is a NUL. Slicing, joining and the other operations are applied to both.

A template sees ordinary strings with their true values, so it renders as it does in transformers. An operation that is
not tracked here returns a plain `str`, which counts as the caller's. So a missing operation can lose a marker, but it
can never forge one.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, SupportsIndex

from markupsafe import Markup, escape

_BLANK = "\0"


def template_text(text: str) -> str:
    """Returns the text with each of the caller's characters replaced by a NUL."""
    return getattr(text, "_template_text", None) or _BLANK * len(text)


def _authored(text: str, from_template: str) -> "Authored":
    authored = Authored(text)
    authored._template_text = from_template
    return authored


def by_template(text: str) -> "Authored":
    """Marks the whole text as written by the template."""
    return _authored(text, str.__str__(text))


def concatenate(parts: Iterable[str]) -> "Authored":
    listed = list(parts)
    return _authored("".join(listed), "".join(map(template_text, listed)))


def _added(first: str, second: str) -> "Authored":
    """`concatenate` for two strings. Templates do little else, so it is worth being quicker."""
    return _authored(str.__add__(first, second), template_text(first) + template_text(second))


def _template_text_of_argument(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_template_text_of_argument, value))
    return value if isinstance(value, int | float) else template_text(str(value))


def apply_tracked(operation: Callable[..., str], *arguments: Any, **keywords: Any) -> str:
    """Applies an operation to its arguments, and again to their template texts, to find who wrote the result.

    This suits an operation whose layout depends only on the lengths of its strings, such as formatting.
    """
    text = operation(*arguments, **keywords)
    with suppress(Exception):  # If the operation fails on NULs, the whole result counts as the caller's.
        template_arguments = map(_template_text_of_argument, arguments)
        template_keywords = {name: _template_text_of_argument(value) for name, value in keywords.items()}
        template_result = operation(*template_arguments, **template_keywords)
        if len(template_result) == len(text):
            return _authored(text, template_result)
    return text


class Authored(str):
    """A string whose operations keep track of which characters the template wrote."""

    __slots__ = ("_template_text",)
    _template_text: str

    def __str__(self) -> str:
        return self

    def __getitem__(self, key: SupportsIndex | slice) -> "Authored":
        return _authored(super().__getitem__(key), template_text(self)[key])

    def __add__(self, other: str) -> str:
        if not isinstance(other, str) or isinstance(other, Markup):
            return NotImplemented
        return _added(self, other)

    def __radd__(self, other: str) -> str:
        return _added(other, self) if isinstance(other, str) else NotImplemented

    def __mul__(self, count: SupportsIndex) -> str:
        return apply_tracked(str.__mul__, self, count)

    def __mod__(self, values: Any) -> str:
        return apply_tracked(str.__mod__, self, values)

    def upper(self) -> str:
        return apply_tracked(str.upper, self)

    def lower(self) -> str:
        return apply_tracked(str.lower, self)

    def capitalize(self) -> str:
        return apply_tracked(str.capitalize, self)

    def title(self) -> str:
        return apply_tracked(str.title, self)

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
        return self._as_slices(super().split(sep, maxsplit), len(sep or ""))

    def rsplit(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> Any:
        return self._as_slices(super().rsplit(sep, maxsplit), len(sep or ""))

    def splitlines(self, keepends: bool = False) -> Any:
        return self._as_slices(super().splitlines(keepends))

    def partition(self, sep: str) -> Any:
        return tuple(self._as_slices(super().partition(sep)))

    def rpartition(self, sep: str) -> Any:
        return tuple(self._as_slices(super().rpartition(sep)))

    def join(self, parts: Iterable[str]) -> "Authored":
        return concatenate([item for part in parts for item in (self, part)][1:])

    def replace(self, old: str, new: str, count: SupportsIndex = -1) -> str:
        if not old:
            return super().replace(old, new, count)
        if old not in self:
            return self
        return concatenate([item for part in self.split(old, count) for item in (new, part)][1:])

    def _as_slices(self, parts: Sequence[str], gap: int = 0) -> list[str]:
        """Returns these substrings as slices of this string. They must be in order, and at least `gap` apart."""
        slices: list[str] = []
        start = 0
        for part in parts:
            start = self.index(part, start)
            slices.append(self[start : start + len(part)])
            start += len(part) + gap
        return slices


class _Safe(Markup):
    """The result of the `safe` filter. A string that is added to it is escaped as HTML, as in transformers."""

    _template_text: str

    def __str__(self) -> str:
        return _authored(str.__str__(self), template_text(self))

    def __add__(self, other: Any) -> Any:
        return safe(concatenate((self, _escaped(other)))) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return safe(concatenate((_escaped(other), self))) if isinstance(other, str) else NotImplemented


def safe(value: object) -> Markup:
    """Jinja's `safe` filter, changed to keep the template text."""
    text = str(value)
    marked = _Safe(text)
    marked._template_text = template_text(text)
    return marked


def _escaped(text: str) -> str:
    if not isinstance(text, Markup):
        for character in "&<>'\"":
            text = text.replace(character, str(escape(character)))
    return text
