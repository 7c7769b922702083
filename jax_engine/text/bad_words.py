"""The `bad_words` option. A word's last token is banned whenever the answer ends with its other tokens."""

import sys
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jax_engine.core.checks import InvalidRequestError, shown
from jax_engine.core.limits import Limits
from jax_engine.core.pacing import pause
from jax_engine.text.tokenizer import Tokenizer, check_unicode

_TOKEN_BYTES = array("i").itemsize


def _without_tokens(mask: np.ndarray, tokens: "array[int]") -> np.ndarray:
    """Returns a copy of a packed token mask with these tokens' bits cleared."""
    cleared = mask.copy()
    ids = np.frombuffer(tokens, np.int32)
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
    """An index from the end of an answer to the tokens that would complete a bad word.

    A word's stem is its tokens before the last, in reverse order. So the answer ends with those tokens exactly when the
    stem is a prefix of the reversed answer. The stems are sorted, and every stem that is a prefix of a text is also a
    prefix of the last stem that sorts at or before that text. One binary search and a walk up `_parents` therefore find
    them all.
    """

    def __init__(self, tokenizer: Tokenizer, words: Sequence[str], limits: Limits) -> None:
        bans = _bans_by_stem(tokenizer, words, limits.vocab_size)
        self._base_mask = _without_tokens(limits.token_bits, bans.pop(b"", array("i")))
        self._stems = sorted(bans)
        self._longest_stem = max(map(len, self._stems), default=0) // _TOKEN_BYTES
        self._banned = array("i")  # the tokens that each stem bans, concatenated; `_starts` has the offsets
        self._starts = array("i", [0])
        self._parents = array("i")  # for each stem, the longest other stem that is a prefix of it, or -1
        for index, stem in enumerate(self._stems):
            self._banned += bans[stem]
            self._starts.append(len(self._banned))
            self._parents.append(self._longest_prefix(stem, index - 1))
        held = [self._base_mask, self._stems, self._banned, self._starts, self._parents, words, *self._stems, *words]
        self.size = sum(map(sys.getsizeof, held))  # The words count too, since they are the cache's key.

    def allowed_after(self, tokens: "array[int]", start: int, end: int) -> np.ndarray:
        """Returns the mask of the tokens that may follow the answer tokens[start:end]."""
        reversed_answer = tokens[max(start, end - self._longest_stem) : end][::-1].tobytes()
        index = self._longest_prefix(reversed_answer, bisect_right(self._stems, reversed_answer) - 1)
        banned = array("i")
        while index >= 0:
            banned += self._banned[self._starts[index] : self._starts[index + 1]]
            index = self._parents[index]
        return _without_tokens(self._base_mask, banned) if banned else self._base_mask

    def _longest_prefix(self, text: bytes, index: int) -> int:
        while index >= 0 and not text.startswith(self._stems[index]):
            index = self._parents[index]
        return index


@dataclass(frozen=True)
class BadWordsConstraint:
    """Applies `BadWords` to one sequence."""

    words: BadWords
    prompt_length: int

    def allowed(self, tokens: "array[int]", position: int) -> np.ndarray:
        return self.words.allowed_after(tokens, self.prompt_length, position)

    def forced(self, tokens: "array[int]") -> list[int]:
        return []

    def rewind(self, length: int) -> None:
        """There is nothing to undo, since this constraint keeps no state."""
