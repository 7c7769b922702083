"""Tokenises a long text piece by piece, with the same result as tokenising it whole.

Tokenising takes about 100 bytes of memory for each byte of text, and cannot be interrupted. Working in pieces keeps the
memory flat, and lets the caller stop as soon as a prompt is known to be too long.

A piece ends after a short word, at a place where a test shows that no token spans the cut. Each piece is tokenised
together with a little of the text before it, its context, whose tokens are then dropped. Without the context, a
tokenizer could treat the piece as the start of a text, and add a space to it for example.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from jax_engine.core.pacing import pause

T = TypeVar("T")
Encode = Callable[[str], list[int]]

# A stretch with no place to cut, such as one endless word, must be tokenised whole, so its size is limited.
MAX_UNBROKEN_BYTES = 2**20
_SAFE_UNBROKEN_CHARACTERS = MAX_UNBROKEN_BYTES // 4  # Even four-byte characters then fit the limit.
_PIECE_CHARACTERS = 2**14
_CONTEXT_CHARACTERS = 128  # enough for a whole short word, and for any added token
_WORDS_TRIED = 8
_SHORT_WORD = re.compile(r"(?<![^\W_])[^\W_]{1,64}+(?=[\W_])|(?<=\s)\S{1,64}+(?=\s)")


class UnbrokenTextError(ValueError):
    """A text runs on for more than `MAX_UNBROKEN_BYTES` with nowhere to cut it."""


def _cut_after(encode: Encode, text: str, start: int) -> int | None:
    """Finds a position that no token spans, at most one piece after `start`. Returns None if it finds none."""
    pause()
    end = min(start + _PIECE_CHARACTERS, len(text) - _CONTEXT_CHARACTERS)
    for word in islice(_SHORT_WORD.finditer(text, start, end), _WORDS_TRIED):
        cut = word.end()
        context = context_start(cut)
        before = encode(text[context:cut])
        if encode(text[context : cut + _CONTEXT_CHARACTERS])[: len(before)] == before:
            return cut
    return None


def _first_cut(encode: Encode, text: str, starts: range) -> int | None:
    return next(filter(None, (_cut_after(encode, text, start) for start in starts)), None)


def _is_too_long(text: str, start: int, end: int) -> bool:
    return end - start > MAX_UNBROKEN_BYTES or len(text[start:end].encode()) > MAX_UNBROKEN_BYTES


def spans(encode: Encode, text: str) -> Iterator[tuple[int, int]]:
    """Yields the start and end of each piece."""
    start = 0
    while start < len(text):
        limit = min(start + MAX_UNBROKEN_BYTES, len(text))
        end = _first_cut(encode, text, range(start + _PIECE_CHARACTERS, limit, _PIECE_CHARACTERS)) or len(text)
        if _is_too_long(text, start, end):
            raise UnbrokenTextError
        yield start, end
        start = end


def context_start(start: int) -> int:
    """Returns where the context of the piece at `start` begins."""
    return max(start - _CONTEXT_CHARACTERS, 0)


def read_span(read: Callable[[str], list[T]], text: str, start: int, end: int) -> list[T]:
    """Returns the items for the tokens of one piece. `read` maps a text to one item for each of its tokens."""
    context = context_start(start)
    skipped = len(read(text[context:start])) if start else 0
    return read(text[context:end])[skipped:]


def encode_start(encode: Encode, text: str, max_tokens: int) -> tuple[list[int], bool]:
    """Tokenises from the start until there are more than `max_tokens`. Also returns whether the text ended."""
    ids: list[int] = []
    for start, end in spans(encode, text):
        ids += read_span(encode, text, start, end)
        if len(ids) > max_tokens:
            return ids, end == len(text)
    return ids, True


def _encode_unbroken_end(encode: Encode, text: str, min_tokens: int) -> list[int]:
    """Returns at least `min_tokens` from the end of a text that has no place to cut."""
    for length in (_PIECE_CHARACTERS, 4 * _PIECE_CHARACTERS, len(text)):
        # The first tokens are dropped, since they may come from part of a word or of a marker.
        ids = encode(text[-length:])[_CONTEXT_CHARACTERS:]
        if len(ids) >= min_tokens:
            return ids
    raise UnbrokenTextError


def encode_end(encode: Encode, text: str, min_tokens: int, max_characters: int) -> tuple[list[int], bool]:
    """Tokenises from the end until there are `min_tokens`, or until `max_characters` have been read.

    Also returns whether the tokens cover the whole text.
    """
    pieces: list[list[int]] = []
    end = len(text)
    count = 0
    while end and count < min_tokens and len(text) - end < max_characters:
        starts = range(end - 2 * _PIECE_CHARACTERS, max(end - MAX_UNBROKEN_BYTES, 0), -_PIECE_CHARACTERS)
        start = _first_cut(encode, text, starts) or 0
        if _is_too_long(text, start, end):
            pieces.append(_encode_unbroken_end(encode, text[end - _SAFE_UNBROKEN_CHARACTERS : end], min_tokens - count))
            break
        pieces.append(read_span(encode, text, start, end))
        count += len(pieces[-1])
        end = start
    return [id for piece in reversed(pieces) for id in piece], not end


def encode_blocks(encode: Encode, blocks: Iterable[str]) -> Iterator[int]:
    """Tokenises a text that is read a block at a time. An unbroken stretch that grows too long is cut anywhere."""
    text = ""
    start = 0
    for block in blocks:
        searched = max(len(text), start + _PIECE_CHARACTERS)
        text += block
        if cut := _first_cut(encode, text, range(searched, len(text), _PIECE_CHARACTERS)):
            yield from read_span(encode, text, start, cut)
            text = text[cut - _CONTEXT_CHARACTERS :]
            start = _CONTEXT_CHARACTERS
        elif len(text) > _SAFE_UNBROKEN_CHARACTERS:
            yield from read_span(encode, text, start, len(text))
            text = ""
            start = 0
    yield from read_span(encode, text, start, len(text))
