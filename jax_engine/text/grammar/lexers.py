"""The lexers of a grammar. llguidance builds one as its matchers run, and it is of no use once it passes a limit.

Sequences share a lexer for speed, so what it can do depends on all of them. Its failure therefore decides nothing: that
mask is computed again on a new lexer that has seen only the one answer, and that has far more fuel.
"""

import time
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from jax_engine.text.grammar.compiled import MOST_LEXER_STATES, Compiled, limits

FIRST_STATES = 2048  # of a shared lexer. The limit rises only with need, so it tells how much memory the lexer takes.
PRIVATE_MASK_FUEL = 3_200_000
_MASKS_TO_REPAY = 64  # A shared lexer that gave each matcher fewer than this was too small.

# llguidance does not say how much memory it uses. These were measured.
_BYTES_A_STATE = 512
_BYTES_A_COMPILING_SECOND = 100 * 2**20


class Cursor(NamedTuple):
    """A matcher, and how many tokens it has consumed."""

    matcher: LLMatcher
    consumed: int


class Lexer:
    """A compiled grammar, with the matchers that run on it."""

    def __init__(self, start: LLMatcher, first_token: int) -> None:
        self.cursors: WeakKeyDictionary[Any, Cursor] = WeakKeyDictionary()  # by the constraint that it serves
        self.masks = 0
        self._start: LLMatcher | None = start
        self._first_token = first_token

    def cursor(self, user: object) -> Cursor:
        assert self._start
        return self.cursors.get(user) or Cursor(self._start.deep_copy(), 0)

    @property
    def is_discarded(self) -> bool:
        return self._start is None

    def is_exhausted(self) -> bool:
        """llguidance tells that only when a token is consumed."""
        assert self._start
        return not self._start.deep_copy().consume_token(self._first_token)

    def discard(self) -> None:
        """Frees its memory now, although the sequences that used it will let go of it only at their next masks."""
        self._start = None
        self.cursors.clear()


class Grammar:
    """What the requests with one structure share. It has a lexer only while one of their sequences runs.

    After it is made, one thread at a time may use it.
    """

    def __init__(self, tokenizer: LLTokenizer, source: str, token_bits: np.ndarray) -> None:
        """Raises a ValueError if the grammar cannot begin in this vocabulary."""
        began = time.thread_time()
        self._first_token = Compiled(tokenizer, source).first_token
        self._compiled_bytes = int((time.thread_time() - began) * _BYTES_A_COMPILING_SECOND)
        self.tokenizer = tokenizer
        self.source = source
        self.token_bits = token_bits
        self._states = FIRST_STATES
        self._shared: ref[Lexer] | None = None

    @property
    def lexer_bytes(self) -> int:
        return self._compiled_bytes + self._states * _BYTES_A_STATE

    def shared_lexer(self) -> Lexer:
        lexer = self._shared() if self._shared else None
        if lexer is None or lexer.is_discarded:
            lexer = self._lexer(states=self._states)
            self._shared = ref(lexer)
        return lexer

    def private_lexer(self) -> Lexer:
        return self._lexer(states=MOST_LEXER_STATES, mask_fuel=PRIVATE_MASK_FUEL)

    def retire(self, lexer: Lexer) -> None:
        """For a shared lexer that is exhausted."""
        if lexer.masks < _MASKS_TO_REPAY * (len(lexer.cursors) + 1):
            self._states = min(2 * self._states, MOST_LEXER_STATES)
        lexer.discard()

    def _lexer(self, **allowed: int) -> Lexer:
        start = LLMatcher(self.tokenizer, self.source, log_level=0, limits=limits(**allowed))
        return Lexer(start, self._first_token)
