"""Tokenises a long text in pieces, which gives the tokens of the whole in flat memory and lets the caller stop early.

A text is cut after a short word, where the tokenizer shows that a token ends. A piece is then tokenised behind a little
of the text before it, so that nothing treats it as the start of a text.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from jax_engine.core.pacing import pause

T = TypeVar("T")
Encode = Callable[[str], list[int]]

# A stretch with no cut, such as one endless word, is tokenised whole. That takes about 100 bytes for each of its own.
MAX_UNBROKEN_BYTES = 2**20
_ALWAYS_WHOLE = MAX_UNBROKEN_BYTES // 4  # characters, of any kind
_PIECE = 2**14
_CONTEXT = 128  # It holds a whole short word, and any added token.
_TRIES = 8
_SHORT_WORD = re.compile(r"(?<![^\W_])[^\W_]{1,64}+(?=[\W_])|(?<=\s)\S{1,64}+(?=\s)")


class UnbrokenTextError(ValueError):
    """A text runs on for more than `MAX_UNBROKEN_BYTES` with nowhere to cut it."""


def _cut_after(encode: Encode, text: str, start: int) -> int | None:
    """A place within one piece of `start` that no token spans."""
    pause()
    for word in islice(_SHORT_WORD.finditer(text, start, min(start + _PIECE, len(text) - _CONTEXT)), _TRIES):
        cut = word.end()
        lead = lead_of(cut)
        before = encode(text[lead:cut])
        if encode(text[lead : cut + _CONTEXT])[: len(before)] == before:
            return cut
    return None


def _first_cut(encode: Encode, text: str, starts: range) -> int | None:
    return next(filter(None, (_cut_after(encode, text, start) for start in starts)), None)


def _is_too_long(text: str, start: int, end: int) -> bool:
    return end - start > MAX_UNBROKEN_BYTES or len(text[start:end].encode()) > MAX_UNBROKEN_BYTES


def spans(encode: Encode, text: str) -> Iterator[tuple[int, int]]:
    """The start and end of each piece."""
    start = 0
    while start < len(text):
        reach = min(start + MAX_UNBROKEN_BYTES, len(text))
        end = _first_cut(encode, text, range(start + _PIECE, reach, _PIECE)) or len(text)
        if _is_too_long(text, start, end):
            raise UnbrokenTextError
        yield start, end
        start = end


def lead_of(start: int) -> int:
    """Where the text that is tokenised with a piece begins."""
    return max(start - _CONTEXT, 0)


def read_span(read: Callable[[str], list[T]], text: str, start: int, end: int) -> list[T]:
    """`read` gives an item for each token of a text. Returns the items of one piece."""
    lead = lead_of(start)
    skipped = len(read(text[lead:start])) if start else 0
    return read(text[lead:end])[skipped:]


def encode_start(encode: Encode, text: str, most: int) -> tuple[list[int], bool]:
    """The tokens up to the piece that takes them past `most`, and whether they are all that the text has."""
    ids: list[int] = []
    for start, end in spans(encode, text):
        ids += read_span(encode, text, start, end)
        if len(ids) > most:
            return ids, end == len(text)
    return ids, True


def _unbroken_end(encode: Encode, text: str, least: int) -> list[int]:
    for length in (_PIECE, 4 * _PIECE, len(text)):
        ids = encode(text[-length:])[_CONTEXT:]  # The first tokens may come from part of a word or of a marker.
        if len(ids) >= least:
            return ids
    raise UnbrokenTextError


def encode_end(encode: Encode, text: str, least: int, reach: int) -> tuple[list[int], bool]:
    """At least so many of the last tokens, if the last `reach` characters have them, and whether they are all."""
    pieces: list[list[int]] = []
    end, count = len(text), 0
    while end and count < least and len(text) - end < reach:
        starts = range(end - 2 * _PIECE, max(end - MAX_UNBROKEN_BYTES, 0), -_PIECE)
        start = _first_cut(encode, text, starts) or 0
        if _is_too_long(text, start, end):
            pieces.append(_unbroken_end(encode, text[end - _ALWAYS_WHOLE : end], least - count))
            break
        pieces.append(read_span(encode, text, start, end))
        count += len(pieces[-1])
        end = start
    return [id for piece in reversed(pieces) for id in piece], not end


def encode_blocks(encode: Encode, blocks: Iterable[str]) -> Iterator[int]:
    """The tokens of a text that is read a block at a time. An unbroken stretch that grows too long is cut anywhere."""
    text, start = "", 0
    for block in blocks:
        searched = max(len(text), start + _PIECE)
        text += block
        if cut := _first_cut(encode, text, range(searched, len(text), _PIECE)):
            yield from read_span(encode, text, start, cut)
            text, start = text[cut - _CONTEXT :], _CONTEXT
        elif len(text) > _ALWAYS_WHOLE:
            yield from read_span(encode, text, start, len(text))
            text, start = "", 0
    yield from read_span(encode, text, start, len(text))
