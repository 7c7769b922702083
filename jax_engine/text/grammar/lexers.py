"""Shares llguidance's lexers between sequences, without letting one sequence make another fail.

llguidance builds a lexer's automaton lazily, as matchers run on it. A lexer that passes its limit of states or of fuel
is exhausted, and can never be used again.

Sequences with the same grammar share a lexer for speed, so any of them may exhaust it for all. A failure on a shared
lexer therefore never fails a request. The mask is computed again on a private lexer, which has seen only that one
answer and has far more fuel.
"""

import time
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from jax_engine.text.grammar.compiled import MAX_LEXER_STATES, check_compiles, limits
from jax_engine.text.grammar.rules import SET_ITEM
from jax_engine.text.grammar.sets import QuoteTokens

# A shared lexer's first limit of states. The limit rises only when it must, so it also estimates the lexer's memory.
INITIAL_LEXER_STATES = 2048
PRIVATE_MASK_FUEL = 3_200_000
_MIN_MASKS_PER_MATCHER = 64  # A shared lexer that was exhausted in fewer masks than this was too small.

# llguidance does not say how much memory it uses. These were measured.
_BYTES_PER_STATE = 512
_BYTES_PER_COMPILING_SECOND = 100 * 2**20


class Cursor(NamedTuple):
    """A matcher, and how many tokens it has consumed."""

    matcher: LLMatcher
    consumed: int


class Lexer:
    """One compilation of a grammar, with the matchers that share its lexer."""

    def __init__(self, start: LLMatcher, first_token: int) -> None:
        self.cursors: WeakKeyDictionary[Any, Cursor] = WeakKeyDictionary()  # by the constraint that each cursor serves
        self.masks = 0
        self._start: LLMatcher | None = start
        self._first_token = first_token

    def cursor(self, constraint: object) -> Cursor:
        """Returns the constraint's cursor, or a new one at the start of the grammar."""
        assert self._start
        return self.cursors.get(constraint) or Cursor(self._start.deep_copy(), 0)

    @property
    def is_discarded(self) -> bool:
        return self._start is None

    def is_exhausted(self) -> bool:
        """Tests by consuming a token, since llguidance reports exhaustion at no other time."""
        assert self._start
        return not self._start.deep_copy().consume_token(self._first_token)

    def discard(self) -> None:
        """Frees the memory now. The sequences that used this lexer will not drop it until their next masks."""
        self._start = None
        self.cursors.clear()


class Grammar:
    """What the requests with one structure share. It has a lexer only while one of their sequences is running.

    Only one thread at a time may use it.
    """

    def __init__(self, tokenizer: LLTokenizer, quotes: QuoteTokens, source: str, token_bits: np.ndarray) -> None:
        """Raises a ValueError if the grammar cannot begin in this vocabulary."""
        began = time.thread_time()
        self._first_token = check_compiles(tokenizer, source)
        self._compiled_bytes = int((time.thread_time() - began) * _BYTES_PER_COMPILING_SECOND)
        self.tokenizer = tokenizer
        self.quotes = quotes if SET_ITEM in source else None  # Only a set of strings needs them.
        self.source = source
        self.token_bits = token_bits
        self._max_states = INITIAL_LEXER_STATES
        self._shared: ref[Lexer] | None = None

    @property
    def lexer_bytes(self) -> int:
        return self._compiled_bytes + self._max_states * _BYTES_PER_STATE

    def shared_lexer(self) -> Lexer:
        lexer = self._shared() if self._shared else None
        if lexer is None or lexer.is_discarded:
            lexer = self._new_lexer(states=self._max_states)
            self._shared = ref(lexer)
        return lexer

    def private_lexer(self) -> Lexer:
        return self._new_lexer(states=MAX_LEXER_STATES, mask_fuel=PRIVATE_MASK_FUEL)

    def retire(self, lexer: Lexer) -> None:
        """Discards an exhausted shared lexer. If it did not last long, the next one gets twice as many states."""
        if lexer.masks < _MIN_MASKS_PER_MATCHER * (len(lexer.cursors) + 1):
            self._max_states = min(2 * self._max_states, MAX_LEXER_STATES)
        lexer.discard()

    def _new_lexer(self, **lexer_limits: int) -> Lexer:
        start = LLMatcher(self.tokenizer, self.source, log_level=0, limits=limits(**lexer_limits))
        return Lexer(start, self._first_token)
