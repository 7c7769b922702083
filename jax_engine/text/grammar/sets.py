"""Keeps the strings of a set distinct, which a grammar alone cannot do, since it does not remember what it has read.

The answer's end is read backwards, to find the strings of the list that it may be in. The tokens that would close a
repeat of one are then taken out of the grammar's mask. Only the grammar knows which lists are sets, so it allows the
token `SET_ITEM` after each item of a set. No model can sample that token, but we can ask whether it is allowed.

That question is needed only for the closing quote itself. A token that holds more of the string is taken out whatever
the list is, since the same text can still be written in shorter tokens. A set's strings have one spelling each and may
always grow longer, so the model is never left without a token.
"""

import re
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from jax_engine.core.plan import pack_bits

# These match reversed text, in which an escaped quote comes before its backslash.
_INSIDE = rb'(?:[^"]++|"\\)*+'
_OPEN_STRING = re.compile(rb'(%b)"' % _INSIDE)
_EARLIER_STRING = re.compile(rb'\s*+,\s*+"(%b)"' % _INSIDE)

_AFTER_COMMA = re.compile(rb',\s*".*"', re.DOTALL)
_AT_START = re.compile(rb'\s*".*"', re.DOTALL)


class QuoteTokens:
    """The tokens of one vocabulary that hold a quote."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        size = tokenizer.vocab_size
        texts = ((tokenizer.decode_bytes([id]), id) for id in range(size))
        self._sorted = sorted((text, id) for text, id in texts if b'"' in text and not tokenizer.is_special_token(id))
        self.tokenizer = tokenizer
        self.set_item = size - 1  # where `vocabulary.py` puts it
        # Masks of the tokens that hold a whole string, which could be a repeat.
        self.after_comma = pack_bits([id for text, id in self._sorted if _AFTER_COMMA.search(text)], size)
        self.at_start = pack_bits([id for text, id in self._sorted if _AT_START.match(text)], size)

    def beginning_with(self, start: bytes) -> Iterator[int]:
        """A token that is just this text comes first."""
        index = bisect_left(self._sorted, (start,))
        while index < len(self._sorted) and self._sorted[index][0].startswith(start):
            yield self._sorted[index][1]
            index += 1


class RepeatFilter:
    """Takes the tokens that would repeat a set's string out of one sequence's masks."""

    def __init__(self, quotes: QuoteTokens) -> None:
        self._quotes = quotes
        self._backwards = bytearray()  # the answer
        self._lengths = array("I", [0])  # of the answer, after each number of tokens

    def forget_after(self, count: int) -> None:
        del self._lengths[count + 1 :]
        del self._backwards[: len(self._backwards) - self._lengths[-1]]

    def apply(self, mask: np.ndarray, matcher: LLMatcher, tokens: Sequence[int], count: int) -> None:
        """Changes the mask in place. It is that of the matcher, which has consumed `count` of these tokens."""
        quotes = self._quotes
        self._read(tokens, count)
        mask &= ~quotes.after_comma[: len(mask)]
        if _EARLIER_STRING.match(self._backwards):
            mask &= ~quotes.at_start[: len(mask)]
        for rest in self._rests_of_repeats():
            closers = list(quotes.beginning_with(rest + b'"'))
            if closers and (rest or matcher.validate_tokens([closers[0], quotes.set_item]) == 2):
                for token in closers:
                    mask[token >> 5] &= ~np.uint32(1 << (token & 31))

    def _read(self, tokens: Sequence[int], count: int) -> None:
        self.forget_after(count)
        texts = [self._quotes.tokenizer.decode_bytes([token]) for token in tokens[len(self._lengths) - 1 : count]]
        for text in texts:
            self._lengths.append(self._lengths[-1] + len(text))
        self._backwards[:0] = b"".join(texts)[::-1]

    def _rests_of_repeats(self) -> set[bytes]:
        """If the answer ends inside a list's string, returns each text that would make it equal to an earlier one."""
        if not (match := _OPEN_STRING.match(self._backwards)):
            return set()
        begun = match[1]
        rests = set()
        while match := _EARLIER_STRING.match(self._backwards, match.end()):
            if match[1].endswith(begun):
                rests.add(bytes(match[1].removesuffix(begun)[::-1]))
        return rests
