"""Writes the terminals for JSON strings and for an object's keys.

A plain string is a repeated character. One with patterns or formats is the intersection of their terminals. llguidance
answers our questions about those, such as whether any text satisfies several at once.
"""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from llguidance import LLMatcher

from jax_engine.text.grammar import formats
from jax_engine.text.grammar.compiled import byte_matcher
from jax_engine.text.grammar.pattern_terminals import PatternWriter, spelt_class
from jax_engine.text.grammar.rules import NEVER, GrammarError, Repeat, Rules, literal
from jax_engine.text.grammar.shapes import Shape

# A surrogate comes only in a pair, which counts as one character.
_UNICODE_ESCAPE = r"\\u(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2}|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2})"
_CHARACTER = rf'/[^"\\\x00-\x1f]|\\["\\\x2fbfnrt]|{_UNICODE_ESCAPE}/'
_QUOTE = r'"\""'


class _Texts(NamedTuple):
    """A set of strings."""

    patterns: tuple[str, ...] = ()
    least: int = 0
    most: int | None = None
    banned_patterns: tuple[str, ...] = ()
    wide: bool = False  # whether it includes the texts that only some dialects would match

    def terminal(self, rules: Rules, writer: PatternWriter) -> str:
        """Returns the terminal for these strings with their quotes. Each has only one spelling."""
        parts = [writer.terminal(pattern, self.wide) for pattern in self.patterns]
        if self.least or self.most is not None or not parts:
            parts.append(writer.characters(self.least, self.most))
        parts += [f"~{rules.terminal(writer.terminal(pattern, not self.wide))}" for pattern in self.banned_patterns]
        quote = "" if writer.is_raw else _QUOTE
        return rules.terminal(f"{quote} ({' & '.join(parts)}) {quote}")


def quoted(text: str) -> str:
    """Returns the Lark for a JSON string that holds this text."""
    return literal(json.dumps(text, ensure_ascii=False))


@cache
def _matcher(texts: _Texts) -> LLMatcher:
    rules = Rules()
    return byte_matcher(rules.lark(texts.terminal(rules, PatternWriter(rules))) or "")


def forget_patterns() -> None:
    """Empties the caches, so that the time that a schema takes says nothing about another caller's."""
    _matcher.cache_clear()
    spelt_class.cache_clear()


def _can_begin(texts: _Texts, written: str) -> bool:
    matcher = _matcher(texts)
    tokens = list(written.encode())
    is_allowed = matcher.validate_tokens(tokens) == len(tokens)
    if matcher.is_error():
        raise GrammarError("its pattern is too complex")
    return is_allowed


def _is_empty(texts: _Texts) -> bool:
    if texts.most is not None and texts.least > texts.most:
        return True
    return bool(texts.patterns or texts.banned_patterns) and not _can_begin(texts, '"')


def _holds(texts: _Texts, text: str) -> bool:
    if len(text) < texts.least or (texts.most is not None and len(text) > texts.most):
        return False
    patterns_alone = _Texts(texts.patterns, wide=texts.wide)
    return not texts.patterns or _can_begin(patterns_alone, json.dumps(text, ensure_ascii=False))


def _texts(shape: Shape, wide: bool) -> _Texts:
    """With `wide`, formats are left out: a validator need not check them, so they cannot rule a text out."""
    patterns = tuple(shape.values("pattern", str, "a string"))
    own = _Texts(patterns, *shape.sizes("Length"), wide=wide)
    names = [name for name in shape.values("format", str, "a string") if name in formats.PATTERNS]
    if wide or not names:
        return own
    limits = [limit for limit in (own.most, *map(formats.MAX_LENGTHS.get, names)) if limit is not None]
    both = _Texts((*patterns, *(formats.PATTERNS[name] for name in names)), own.least, min(limits, default=None))
    # zod names the nearest format beside a pattern that may contradict it, as for a time with no seconds.
    return own if patterns and _is_empty(both) else both


def admits_text(shape: Shape, text: str, wide: bool) -> bool:
    return _holds(_texts(shape, wide), text)


def may_have_text(shape: Shape) -> bool:
    return not _is_empty(_texts(shape, wide=True))


def patterns_matching(shape: Shape, name: str, wide: bool) -> list[str]:
    return [pattern for pattern in shape.key_patterns if _holds(_Texts((pattern,), wide=wide), name)]


class StringWriter:
    """Adds the terminals for strings to a grammar."""

    def __init__(self, rules: Rules, is_raw: bool = False) -> None:
        """Raw strings have no quotes and no escapes."""
        self._rules = rules
        self._patterns = PatternWriter(rules, is_raw)
        self._terminal = cache(lambda texts: texts.terminal(rules, self._patterns))

    def symbol(self, shape: Shape) -> str:
        texts = _texts(shape, wide=False)
        if _is_empty(texts):
            return NEVER
        if texts.patterns or self._patterns.is_raw:
            return self._terminal(texts)
        characters = Repeat(self._rules.terminal(_CHARACTER), texts.least, texts.most)
        return self._rules.terminal(f"{_QUOTE} {characters} {_QUOTE}")

    def spelt_one_way(self, shape: Shape) -> str | None:
        """Returns the terminal for a set's strings, or None unless each of them may go on with any character."""
        texts = _texts(shape, wide=False)
        is_open_ended = shape.scalars is None and not texts.patterns and texts.most is None
        return self._terminal(texts) if shape.types == ("string",) and is_open_ended else None

    def unlisted_keys(
        self, shape: Shape, key_shapes: Sequence[Shape], within: str = ""
    ) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Splits the keys that a shape does not list by the patterns that they match. Yields (terminal, patterns).

        A key has one of `key_shapes`. It has one spelling, or it could repeat a listed key and replace its value.
        `within` is a terminal that it must match too.
        """
        groups = [(_texts(key, wide=False), tuple[str, ...]()) for key in key_shapes]
        for pattern in shape.key_patterns:
            inside = [(keys._replace(patterns=(*keys.patterns, pattern)), (*found, pattern)) for keys, found in groups]
            outside = [
                (keys._replace(banned_patterns=(*keys.banned_patterns, pattern)), found) for keys, found in groups
            ]
            groups = [group for group in inside + outside if not _is_empty(group[0])]
        spelt = literal if self._patterns.is_raw else quoted
        unlisted = f" & ~({' | '.join(map(spelt, shape.names))})" if shape.names else ""
        unlisted += f" & {within}" if within else ""
        for keys, found in groups:
            if (found or not shape.is_closed) and not _is_empty(keys):
                terminal = self._rules.terminal(self._terminal(keys) + unlisted)
                if not (unlisted and (keys.patterns or keys.most is not None)) or self._has_key(terminal):
                    yield terminal, found

    def _has_key(self, terminal: str) -> bool:
        """A pattern may match nothing but listed keys."""
        return any(byte_matcher(self._rules.lark_of_terminal(terminal)).compute_logit_bias()[:256])
