"""Bans the last token of each bad word wherever the answer ends with its other tokens."""

import sys
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jax_engine.core.checks import InvalidRequestError, shown
from jax_engine.core.config import Limits
from jax_engine.core.pacing import pause
from jax_engine.text.tokenizer import Tokenizer, check_unicode

_TOKEN_BYTES = array("i").itemsize


def _cleared(mask: np.ndarray, tokens: "array[int]") -> np.ndarray:
    cleared, ids = mask.copy(), np.frombuffer(tokens, np.int32)
    np.bitwise_and.at(cleared, ids >> 5, ~(np.uint32(1) << (ids & 31).astype(np.uint32)))
    return cleared


def _bans_by_stem(tokenizer: Tokenizer, words: Sequence[str], vocab_size: int) -> "dict[bytes, array[int]]":
    bans: dict[bytes, array[int]] = defaultdict(lambda: array("i"))
    for word in words:
        pause()
        check_unicode("bad_words", word)
        for space in ("", " "):
            if not (ids := tokenizer.encode(space + word.lstrip(), add_special_tokens=False)):
                rule = "each item of bad_words must have a token beside its leading spaces"
                raise InvalidRequestError("bad_words", f"{rule}, unlike {shown(word)}")
            if ids[-1] < vocab_size:
                bans[array("i", ids[-2::-1]).tobytes()].append(ids[-1])
    return bans


class BadWords:
    """A word's stem is its tokens before the last, backwards. So an answer ends with the stems that begin its reverse.

    The stems are sorted. Those that begin a text all begin the last stem that sorts at or before that text.
    """

    def __init__(self, tokenizer: Tokenizer, words: Sequence[str], limits: Limits) -> None:
        bans = _bans_by_stem(tokenizer, words, limits.vocab_size)
        self._always = _cleared(limits.token_bits, bans.pop(b"", array("i")))
        self._stems = sorted(bans)
        self._longest = max(map(len, self._stems), default=0) // _TOKEN_BYTES
        self._banned = array("i")  # each stem's last tokens, end to end
        self._starts = array("i", [0])
        self._shorter = array("i")  # for each stem, the longest other that begins it, or -1
        for index, stem in enumerate(self._stems):
            self._banned += bans[stem]
            self._starts.append(len(self._banned))
            self._shorter.append(self._longest_beginning(stem, index - 1))
        held = [self._always, self._stems, self._banned, self._starts, self._shorter, words, *self._stems, *words]
        self.size = sum(map(sys.getsizeof, held))  # The words stay too, as the key that it is found by.

    def allowed_after(self, tokens: "array[int]", start: int, end: int) -> np.ndarray:
        """For the answer that is tokens[start:end]."""
        reverse = tokens[max(start, end - self._longest) : end][::-1].tobytes()
        index = self._longest_beginning(reverse, bisect_right(self._stems, reverse) - 1)
        banned = array("i")
        while index >= 0:
            banned += self._banned[self._starts[index] : self._starts[index + 1]]
            index = self._shorter[index]
        return _cleared(self._always, banned) if banned else self._always

    def _longest_beginning(self, text: bytes, index: int) -> int:
        while index >= 0 and not text.startswith(self._stems[index]):
            index = self._shorter[index]
        return index


@dataclass(frozen=True)
class BadWordsConstraint:
    words: BadWords
    prompt_length: int

    def allowed(self, tokens: "array[int]", position: int) -> np.ndarray:
        return self.words.allowed_after(tokens, self.prompt_length, position)

    def forced(self, tokens: "array[int]") -> list[int]:
        return []

    def rewind(self, length: int) -> None:
        """It keeps nothing of the sequence."""
