"""Follows one sequence through a grammar, drafts included."""

import threading
import time
from array import array
from bisect import bisect_left, bisect_right
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher

from jax_engine.core.checks import InvalidRequestError
from jax_engine.text.grammar.compiled import DEAD_END
from jax_engine.text.grammar.lexers import Cursor, Grammar, Lexer

# A parser's memory grows with its work, which we can measure only as CPU time. Usual answers take a few milliseconds.
MOST_PARSING_SECONDS = 60
_BYTES_A_PARSING_SECOND = 8 * 2**20

_LONGEST_FORCED = 16
_GIL_SECONDS = 0.005  # as long as Python lets any thread hold it
_LONGEST_RUN = 64  # tokens consumed in one call
_TOKENS_A_REFUEL = 256
_SHARED_FUEL_SECONDS = 0.002  # Its fuel lasts for several times as long.

_local = threading.local()


class _State(NamedTuple):
    """What may follow some tokens."""

    mask: np.ndarray
    forced: int | None = None
    fault: str | None = None


def _holds(mask: np.ndarray, token: int) -> bool:
    return bool(mask[token >> 5] >> (token & 31) & 1)


def _consume_without_gil(matcher: LLMatcher, token: int, grammar: Grammar) -> None:
    """llguidance lets go of the GIL only to feed several matchers, so the second is one that has already failed."""
    if not hasattr(_local, "executor"):
        _local.executor = LLExecutor(1)
    _local.executor.consume_token_par([(matcher, token), (LLMatcher(grammar.tokenizer, "{", log_level=0), token)])


class GrammarConstraint:
    """A `SlowConstraint`. It costs nothing until its sequence runs."""

    def __init__(self, grammar: Grammar, prompt_length: int, enders: frozenset[int]) -> None:
        self.shared = grammar
        self._prompt_length = prompt_length
        self._enders = enders
        self._path: list[int] = []  # legal tokens: the answer's, and then drafts or forced tokens
        self._agreed = 0  # of the path's tokens, those known to be the sequence's
        self._states: dict[int, _State] = {}  # by the number of the path's tokens before them
        self._costs = array("f")  # the seconds of the mask before each token, which has tried that token among others
        self._refuels: list[int] = []  # where a replay computes a mask, since only that gives the lexer more fuel
        self._lexer: Lexer | None = None  # which holds its matcher
        self._longest = -1
        self._parsing_seconds = 0.0

    def memory(self) -> tuple[int, int]:
        return int(self._parsing_seconds * _BYTES_A_PARSING_SECOND), self.shared.lexer_bytes

    def release(self) -> None:
        if self._lexer:
            self._lexer.cursors.pop(self, None)
        self._lexer = None
        self._states.clear()

    def allowed(self, tokens: "array[int]", position: int) -> np.ndarray:
        count = position - self._prompt_length
        if not self._follow(tokens, count):
            return np.zeros_like(self.shared.token_bits)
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
        # The later states stay, so that accepting drafts computes nothing again.
        self._states = {count: state for count, state in self._states.items() if count >= self._agreed}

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
            del self._costs[count + 1 :]
            del self._refuels[bisect_right(self._refuels, count) :]

    def _roll_back(self, count: int) -> None:
        if self._lexer and (cursor := self._lexer.cursors.get(self)) and cursor.consumed > count:
            cursor.matcher.rollback(cursor.consumed - count)
            self._lexer.cursors[self] = Cursor(cursor.matcher, count)

    def _state(self, count: int) -> _State:
        if count not in self._states:
            if self._parsing_seconds > MOST_PARSING_SECONDS:
                return self._failed("its parser takes too much memory for so long an answer")
            self._states[count] = self._compute(count)
        return self._states[count]

    def _compute(self, count: int) -> _State:
        self._roll_back(count)
        lexer = self._lexer = self.shared.shared_lexer()
        state, error = self._attempt(lexer, count)
        if error is None:
            return state
        if lexer.is_exhausted():
            self.shared.retire(lexer)
        lexer = self.shared.private_lexer()
        state, error = self._attempt(lexer, count)
        if error is None:
            return state
        # llguidance's own words could quote the grammar, and ours are logged.
        if lexer.is_exhausted():
            return self._failed("one mask takes its lexer too much work")
        if error.startswith(DEAD_END):
            return _State(np.zeros_like(state.mask))
        return self._failed("one mask takes its parser too much work")

    def _attempt(self, lexer: Lexer, count: int) -> tuple[_State, str | None]:
        """The state after so many of the path's tokens, which is of no use if there is an error."""
        matcher, consumed = lexer.cursor(self)
        find = bisect_right if self in lexer.cursors else bisect_left  # A cursor is left only after a mask.
        for refuel in self._refuels[find(self._refuels, consumed) : bisect_left(self._refuels, count)]:
            self._consume(lexer, matcher, consumed, refuel)
            matcher.compute_bitmask()
            consumed = refuel
        last_token_seconds = self._consume(lexer, matcher, consumed, count)
        began = time.thread_time()
        state = self._read(matcher)
        seconds = time.thread_time() - began
        # An exhausted lexer can take a byte for forced, with no error.
        if matcher.is_error() or (state.forced is not None and lexer.is_exhausted()):
            lexer.cursors.pop(self, None)  # An error is for ever.
            return state, matcher.get_error()
        lexer.cursors[self] = Cursor(matcher, count)
        lexer.masks += 1
        if count == len(self._costs):
            self._costs.append(seconds)
            if state.forced is None and (not self._refuels or count >= self._refuels[-1] + _TOKENS_A_REFUEL):
                self._refuels.append(count)
        if count > self._longest:  # Each position counts once, however often it is drafted or replayed.
            self._longest = count
            # A mask's time is mostly a walk of the vocabulary, unless it is forced.
            self._parsing_seconds += last_token_seconds + (0 if state.forced is None else seconds)
        return state, None

    def _consume(self, lexer: Lexer, matcher: LLMatcher, start: int, end: int) -> float:
        """Feeds it these of the path's tokens, holding the GIL only briefly. Returns the last token's time."""
        seconds = unfuelled = 0.0
        while start < end and not matcher.is_error():
            if lexer is self._lexer and unfuelled > _SHARED_FUEL_SECONDS:  # The clock may affect only a shared lexer.
                matcher.compute_bitmask()
                unfuelled = 0
            stop = start + 1
            cost = self._costs[start]
            while stop < min(end - 1, start + _LONGEST_RUN) and (cost := cost + self._costs[stop]) < _GIL_SECONDS:
                stop += 1
            if self._costs[start] < _GIL_SECONDS:
                began = time.thread_time()
                matcher.consume_tokens(self._path[start:stop])
                seconds = time.thread_time() - began
            else:
                began = time.perf_counter()
                _consume_without_gil(matcher, self._path[start], self.shared)
                seconds = min(time.perf_counter() - began, self._costs[start])
            start = stop
            unfuelled += seconds
        return seconds

    def _read(self, matcher: LLMatcher) -> _State:
        bits, words = self.shared.token_bits, np.frombuffer(matcher.compute_bitmask(), "<u4")
        mask = words[: len(bits)] & bits
        if _holds(words, self.shared.tokenizer.eos_token) and matcher.is_accepting():
            for token in self._enders:
                mask[token >> 5] |= bits[token >> 5] & np.uint32(1 << (token & 31))
        elif np.count_nonzero(mask) == 1 and (word := int(mask.max())).bit_count() == 1:
            token = 32 * int(mask.argmax()) + word.bit_length() - 1
            return _State(mask, None if token in self._enders else token)
        return _State(mask)

    def _failed(self, fault: str) -> _State:
        return _State(np.zeros_like(self.shared.token_bits), fault=fault)
