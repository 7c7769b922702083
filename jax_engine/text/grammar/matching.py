"""Follows one sequence through a grammar, and computes the mask of the allowed tokens at each position.

The engine asks for masks after draft tokens too, and may then reject those drafts. So a constraint keeps the path of
tokens that it has followed, caches the masks along it, and rolls llguidance's matcher back when the path changes.

The matcher can be lost at any time, when the engine frees its memory or its shared lexer is exhausted. The path is then
replayed on a new one. A lexer gets more fuel only when it computes a mask, so a replay computes one now and then.
"""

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
from jax_engine.text.grammar.sets import RepeatFilter

# A parser's memory grows with its work, which we can measure only as CPU time. A typical answer takes milliseconds.
MAX_PARSING_SECONDS = 60
_BYTES_PER_PARSING_SECOND = 8 * 2**20

_MAX_FORCED_TOKENS = 16
_GIL_SECONDS = 0.005  # Python's default switch interval. Longer work must release the GIL.
_MAX_TOKENS_AT_ONCE = 64  # for one `consume_tokens`
_TOKENS_PER_REFUEL = 256
_SHARED_FUEL_SECONDS = 0.002  # A replay refuels a shared lexer this often. Its fuel lasts several times as long.

_local = threading.local()


class _State(NamedTuple):
    """What may come next at one position."""

    mask: np.ndarray
    forced: int | None = None  # the only token allowed, if there is just one and it does not end the answer
    fault: str | None = None  # why the mask could not be computed


def _allows(mask: np.ndarray, token: int) -> bool:
    return bool(mask[token >> 5] >> (token & 31) & 1)


def _consume_without_gil(matcher: LLMatcher, token: int, grammar: Grammar) -> None:
    """llguidance releases the GIL only to feed several matchers at once, so this adds one that has already failed."""
    if not hasattr(_local, "executor"):
        _local.executor = LLExecutor(1)
    _local.executor.consume_token_par([(matcher, token), (LLMatcher(grammar.tokenizer, "{", log_level=0), token)])


class GrammarConstraint:
    """The `SlowConstraint` for one sequence. It costs nothing until its sequence runs.

    In its methods, `count` is a position in the answer: the number of the path's tokens that come before it.
    """

    def __init__(self, grammar: Grammar, prompt_length: int, end_token_ids: frozenset[int]) -> None:
        self.shared = grammar
        self._prompt_length = prompt_length
        self._end_token_ids = end_token_ids
        self._path: list[int] = []  # legal tokens: the answer's, and then drafts or forced tokens
        self._verified = 0  # how many of the path's tokens are known to match the sequence's
        self._states: dict[int, _State] = {}  # by count
        # The time of the mask before each token. That mask tried the token, so consuming it takes no longer.
        self._mask_seconds = array("f")
        self._refuels: list[int] = []  # the counts at which a replay computes a mask to refuel the lexer
        self._lexer: Lexer | None = None  # the shared lexer, which holds this sequence's matcher
        self._furthest = -1  # the highest count that `_parsing_seconds` includes
        self._parsing_seconds = 0.0
        self._repeats = RepeatFilter(grammar.quotes) if grammar.quotes else None

    def memory(self) -> tuple[int, int]:
        return int(self._parsing_seconds * _BYTES_PER_PARSING_SECOND), self.shared.lexer_bytes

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
        while count - start < _MAX_FORCED_TOKENS and (token := self._state(count).forced) is not None:
            self._extend(count, token)
            count += 1
        return self._path[start:count]

    def rewind(self, length: int) -> None:
        self._verified = min(self._verified, length - self._prompt_length)
        # The later states stay, so that accepting drafts computes nothing again.
        self._states = {count: state for count, state in self._states.items() if count >= self._verified}

    def _follow(self, tokens: "array[int]", count: int) -> bool:
        """Makes the path begin with the answer's first `count` tokens. Returns False if one of them is not legal."""
        while self._verified < count:
            token = tokens[self._prompt_length + self._verified]
            if token in self._end_token_ids or not _allows(self._state(self._verified).mask, token):
                return False
            self._extend(self._verified, token)
            self._verified += 1
        return True

    def _extend(self, count: int, token: int) -> None:
        """Puts a token at this position of the path. If it is a new one, all that came after it is dropped."""
        if self._path[count : count + 1] != [token]:
            self._roll_back(count)
            for later in range(count + 1, len(self._path) + 1):
                self._states.pop(later, None)
            self._path[count:] = [token]
            del self._mask_seconds[count + 1 :]
            if self._repeats:
                self._repeats.forget_after(count)
            del self._refuels[bisect_right(self._refuels, count) :]

    def _roll_back(self, count: int) -> None:
        if self._lexer and (cursor := self._lexer.cursors.get(self)) and cursor.consumed > count:
            cursor.matcher.rollback(cursor.consumed - count)
            self._lexer.cursors[self] = Cursor(cursor.matcher, count)

    def _state(self, count: int) -> _State:
        if count not in self._states:
            if self._parsing_seconds > MAX_PARSING_SECONDS:
                return self._failed("its parser takes too much memory for so long an answer")
            self._states[count] = self._compute(count)
        return self._states[count]

    def _compute(self, count: int) -> _State:
        """Tries the shared lexer, and then a private one. Only a failure on the private one is this request's fault."""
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
        # These messages are logged, so they leave out llguidance's own, which could quote the grammar.
        if lexer.is_exhausted():
            return self._failed("one mask takes its lexer too much work")
        if error.startswith(DEAD_END):
            return _State(np.zeros_like(state.mask))
        return self._failed("one mask takes its parser too much work")

    def _attempt(self, lexer: Lexer, count: int) -> tuple[_State, str | None]:
        """Returns the state at `count` on this lexer, and llguidance's error. With an error, the state is useless."""
        matcher, consumed = lexer.cursor(self)
        # A stored cursor has already computed the mask at its own position, so it skips a refuel there.
        find = bisect_right if self in lexer.cursors else bisect_left
        first_refuel = find(self._refuels, consumed)
        for refuel in self._refuels[first_refuel : bisect_left(self._refuels, count)]:
            self._consume(lexer, matcher, consumed, refuel)
            matcher.compute_bitmask()
            consumed = refuel
        last_token_seconds = self._consume(lexer, matcher, consumed, count)
        began = time.thread_time()
        state = self._read_mask(matcher)
        seconds = time.thread_time() - began
        if self._repeats and state.forced is None:  # The end of a set's string is never forced.
            self._repeats.apply(state.mask, matcher, self._path, count)
        # An exhausted lexer can wrongly report a byte as forced, with no error.
        if matcher.is_error() or (state.forced is not None and lexer.is_exhausted()):
            lexer.cursors.pop(self, None)  # A matcher never recovers from an error.
            return state, matcher.get_error()
        lexer.cursors[self] = Cursor(matcher, count)
        lexer.masks += 1
        if count == len(self._mask_seconds):
            self._mask_seconds.append(seconds)
            if state.forced is None and (not self._refuels or count >= self._refuels[-1] + _TOKENS_PER_REFUEL):
                self._refuels.append(count)
        if count > self._furthest:  # Each position counts once, however often it is drafted or replayed.
            self._furthest = count
            # Unless a mask is forced, its time is mostly a walk of the vocabulary, which is not parsing.
            self._parsing_seconds += last_token_seconds + (0 if state.forced is None else seconds)
        return state, None

    def _consume(self, lexer: Lexer, matcher: LLMatcher, start: int, end: int) -> float:
        """Feeds path[start:end] to the matcher, holding the GIL only briefly. Returns the last token's seconds."""
        seconds = since_refuel = 0.0
        while start < end and not matcher.is_error():
            # A private lexer can fail the request, so only a shared one may refuel by the clock.
            if lexer is self._lexer and since_refuel > _SHARED_FUEL_SECONDS:
                matcher.compute_bitmask()
                since_refuel = 0
            # Cheap tokens go in together. The last token goes in alone, so that it can be timed.
            stop = start + 1
            latest_stop = min(end - 1, start + _MAX_TOKENS_AT_ONCE)
            cost = self._mask_seconds[start]
            while stop < latest_stop and (cost := cost + self._mask_seconds[stop]) < _GIL_SECONDS:
                stop += 1
            if self._mask_seconds[start] < _GIL_SECONDS:
                began = time.thread_time()
                matcher.consume_tokens(self._path[start:stop])
                seconds = time.thread_time() - began
            else:
                began = time.perf_counter()
                _consume_without_gil(matcher, self._path[start], self.shared)
                seconds = min(time.perf_counter() - began, self._mask_seconds[start])
            start = stop
            since_refuel += seconds
        return seconds

    def _read_mask(self, matcher: LLMatcher) -> _State:
        """Computes the matcher's mask. Where the grammar may end, the request's own end tokens are allowed."""
        bits = self.shared.token_bits
        words = np.frombuffer(matcher.compute_bitmask(), "<u4")
        mask = words[: len(bits)] & bits
        if _allows(words, self.shared.tokenizer.eos_token) and matcher.is_accepting():
            for token in self._end_token_ids:
                mask[token >> 5] |= bits[token >> 5] & np.uint32(1 << (token & 31))
        elif np.count_nonzero(mask) == 1 and (word := int(mask.max())).bit_count() == 1:
            token = 32 * int(mask.argmax()) + word.bit_length() - 1
            return _State(mask, None if token in self._end_token_ids else token)
        return _State(mask)

    def _failed(self, fault: str) -> _State:
        return _State(np.zeros_like(self.shared.token_bits), fault=fault)
