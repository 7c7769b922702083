"""Follows one sequence through a grammar, drafts included."""

import time
from array import array
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from jax_engine.core.checks import InvalidRequestError
from jax_engine.text.grammar.compiled import DEAD_END, Compiled

# A sequence earns CPU time with each token of its answer, and can save up only so much. Usual masks take about 1 ms.
SECONDS_A_TOKEN, MOST_SECONDS = 0.05, 2.0
_KEPT_STATES = 64  # more than a step's drafts, so that accepting them computes nothing again
_LONGEST_FORCED = 16


class Grammar:
    """What the requests with one structure share. After it is made, only the engine's thread uses it."""

    def __init__(self, tokenizer: LLTokenizer, source: str, token_bits: np.ndarray) -> None:
        self.token_bits = token_bits
        self.end = tokenizer.eos_token
        self.compiled = Compiled(tokenizer, source)
        self._tokenizer, self._source = tokenizer, source

    def renew(self) -> bool:
        """Compiles it again if its lexer is exhausted, and says whether it did."""
        if exhausted := bool(self.compiled.fault()):
            self.compiled = Compiled(self._tokenizer, self._source)
        return exhausted


class _State(NamedTuple):
    """What may follow some tokens."""

    mask: np.ndarray
    forced: int | None = None
    fault: str | None = None


def _holds(mask: np.ndarray, token: int) -> bool:
    return bool(mask[token >> 5] >> (token & 31) & 1)


class GrammarConstraint:
    """It costs nothing until its sequence runs."""

    def __init__(self, grammar: Grammar, prompt_length: int, enders: frozenset[int]) -> None:
        self._grammar, self._prompt_length, self._enders = grammar, prompt_length, enders
        self._path: list[int] = []  # legal tokens: the answer's, and then drafts or forced tokens
        self._agreed = 0  # of the path's tokens, those known to be the sequence's
        self._states: dict[int, _State] = {}  # by the number of the path's tokens before them
        self._matcher: LLMatcher | None = None
        self._compiled: Compiled | None = None  # which the matcher came from
        self._consumed = 0  # of the path's tokens, those that the matcher has taken
        self._longest = -1
        self._seconds = MOST_SECONDS

    def allowed(self, tokens: "array[int]", position: int) -> np.ndarray:
        count = position - self._prompt_length
        if not self._follow(tokens, count):
            return np.zeros_like(self._grammar.token_bits)
        state = self._state(count)
        if state.fault:
            raise InvalidRequestError("structured_outputs", f"structured_outputs is too complex: {state.fault}")
        return state.mask

    def forced(self, tokens: "array[int]") -> list[int]:
        start = count = len(tokens) - self._prompt_length
        if start < 0 or not self._follow(tokens, start):
            return []
        while count - start < _LONGEST_FORCED and (token := self._state(count).forced) is not None:
            self._extend(count, token)
            count += 1
        return self._path[start:count]

    def rewind(self, length: int) -> None:
        self._agreed = min(self._agreed, length - self._prompt_length)

    def _follow(self, tokens: "array[int]", count: int) -> bool:
        """Makes the path begin with so many of the answer's tokens, if they are legal."""
        while self._agreed < count:
            token = tokens[self._prompt_length + self._agreed]
            if token in self._enders or not _holds(self._state(self._agreed).mask, token):
                return False
            self._extend(self._agreed, token)
            self._agreed += 1
        return True

    def _extend(self, count: int, token: int) -> None:
        if self._path[count : count + 1] != [token]:
            self._roll_back(count)
            for later in range(count + 1, len(self._path) + 1):
                self._states.pop(later, None)
            self._path[count:] = [token]

    def _roll_back(self, count: int) -> None:
        if self._matcher and self._consumed > count:
            self._matcher.rollback(self._consumed - count)
            self._consumed = count

    def _state(self, count: int) -> _State:
        if count not in self._states:
            self._states.pop(count - _KEPT_STATES, None)
            if self._seconds < 0:
                return self._failed(f"its masks take more than {SECONDS_A_TOKEN * 1000:g} ms a token")
            began = time.thread_time()
            self._states[count] = self._compute(count)
            if count > self._longest:  # Each position is charged once, so rejected drafts cannot fail a request.
                self._seconds = min(self._seconds + SECONDS_A_TOKEN, MOST_SECONDS) - (time.thread_time() - began)
                self._longest = count
        return self._states[count]

    def _compute(self, count: int) -> _State:
        """Others may have exhausted the lexer, so that is this sequence's fault only if the lexer was new."""
        while True:
            is_new = False
            if not (self._matcher and self._compiled):
                is_new = self._grammar.renew()
                self._compiled, self._consumed = self._grammar.compiled, 0
                self._matcher = self._compiled.matcher()
            self._roll_back(count)
            self._matcher.consume_tokens(self._path[self._consumed : count])
            self._consumed = count
            state, error = self._read(self._matcher.compute_bitmask()), self._matcher.get_error()
            # An exhausted lexer can take a byte for forced, with no error.
            exhausted = (error or state.forced is not None) and self._compiled.fault()
            if not (error or exhausted):
                return state
            self._matcher = None  # An error is for ever.
            if error.startswith(DEAD_END) and not exhausted:
                return _State(np.zeros_like(state.mask))
            if is_new or not exhausted:  # llguidance's own words could quote the grammar, and these are logged.
                return self._failed(f"one mask takes its {'lexer' if exhausted else 'parser'} too much work")

    def _read(self, bitmask: bytes) -> _State:
        bits, words = self._grammar.token_bits, np.frombuffer(bitmask, "<u4")
        mask = words[: len(bits)] & bits
        if _holds(words, self._grammar.end) and self._matcher and self._matcher.is_accepting():
            for token in self._enders:
                mask[token >> 5] |= bits[token >> 5] & np.uint32(1 << (token & 31))
        elif np.count_nonzero(mask) == 1 and (word := int(mask.max())).bit_count() == 1:
            token = 32 * int(mask.argmax()) + word.bit_length() - 1
            return _State(mask, None if token in self._enders else token)
        return _State(mask)

    def _failed(self, fault: str) -> _State:
        return _State(np.zeros_like(self._grammar.token_bits), fault=fault)
