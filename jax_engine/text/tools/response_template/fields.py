"""Reads and checks a response template."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import regex

from jax_engine.text.tools.response_template.contents import CONTENT_PARSERS

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

_MAX_SPELLINGS = 32
_CHOICE = re.compile(r"\(\?:((?:[^()\\]|\\.)*)\)\??")
_BRANCH = re.compile(r"(?:[^|\\]|\\.)+")
_NAMED_GROUP = re.compile(r"\(\?P?<(\w+)>(?:[^()\\]|\\.)*\)")
_NO_TEXT = re.compile(r"\\[sn][*?]|\\Z|^\^|\$$")
_ESCAPE = re.compile(r"\\(.)\+?", re.DOTALL)


def spellings(pattern: str) -> list[str]:
    """Guesses the texts that a pattern is meant for. A named group is left as its name between NULs."""
    pending = [_NAMED_GROUP.sub("\0\\1\0", pattern)]
    texts: list[str] = []
    while pending and len(texts) < _MAX_SPELLINGS:
        text = pending.pop()
        if choice := _CHOICE.search(text):
            branches = reversed(_BRANCH.findall(choice[1]))
            pending += [text[: choice.start()] + branch + text[choice.end() :] for branch in branches]
        else:
            texts += [_ESCAPE.sub(_unescaped, _NO_TEXT.sub("", branch)) for branch in _BRANCH.findall(text)]
    return [text for text in texts if text]


def _unescaped(escape: re.Match[str]) -> str:
    return {"n": "\n", "s": " "}.get(escape[1], escape[1])


@dataclass(frozen=True)
class Delimiter:
    """A field's opener or closer, or the start of an answer."""

    pattern: Any
    texts: tuple[str, ...]  # as far as they can be guessed


def _delimiter(settings: Mapping[str, Any], key: str) -> Delimiter | None:
    if key in settings:
        texts = [settings[key]] if isinstance(settings[key], str) else list(settings[key])
        if not (texts and all(texts)):
            raise ValueError(f"{key} is empty")
        return Delimiter(regex.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True)))), tuple(texts))
    if (pattern := settings.get(f"{key}_pattern")) is not None:
        return Delimiter(regex.compile(pattern, regex.DOTALL), tuple(spellings(pattern)))
    return None


@dataclass(frozen=True, eq=False)
class Field:
    """One part of an answer. A field with no opener takes the text that is outside the others."""

    name: str
    opener: Delimiter | None
    closer: Delimiter | None
    settings: Mapping[str, Any]

    @classmethod
    def of(cls, name: str, settings: Mapping[str, Any]) -> "Field":
        if (parser := settings.get("content", "text")) not in CONTENT_PARSERS:
            raise ValueError(f"the content parser {parser} is unknown")
        if not (isinstance(settings.get("content_args", {}), dict) and isinstance(settings.get("join"), str | None)):
            raise ValueError(f"the field {name} needs an object as content_args, and a string as join")
        return cls(name, _delimiter(settings, "open"), _delimiter(settings, "close"), settings)


@dataclass(frozen=True)
class ResponseTemplate:
    """The fields of an answer, which begins after the prompt's last anchor."""

    anchor: Delimiter
    fields: tuple[Field, ...]

    @classmethod
    def of(cls, source: str) -> "ResponseTemplate":
        """Raises a ValueError if this JSON is not a response template that we can follow."""
        try:
            settings = json.loads(source)
            if settings.get("version", 1) != 1:
                raise ValueError(f"its version is {settings['version']}")
            if not (anchor := _delimiter(settings, "start_anchor")):
                raise ValueError("it has no start_anchor")
            return cls(anchor, tuple(Field.of(name, field) for name, field in settings["fields"].items()))
        except (AttributeError, KeyError, TypeError, regex.error) as error:
            raise ValueError(f"{type(error).__name__}: {error}") from None

    def field(self, *names: str) -> Field | None:
        return next((field for field in self.fields if field.name in names), None)
