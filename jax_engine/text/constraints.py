"""Compiles structures and bad words for the door, once for all the requests of an owner that have the same."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from jax_engine.core.config import Limits
from jax_engine.core.request import ConstraintFactory
from jax_engine.core.structure import Structure
from jax_engine.text.bad_words import BadWords, BadWordsConstraint
from jax_engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

RECENT_USES = 32  # What was compiled for one of the last so many outlives its requests.
T = TypeVar("T")


class TextCompiler:
    """Any thread may call it. llguidance is imported and given the vocabulary only when the first grammar comes."""

    def __init__(self, tokenizer: Tokenizer, limits: Limits, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer, self._limits, self._eos_token_ids = tokenizer, limits, eos_token_ids
        self._live: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._recent: deque[object] = deque(maxlen=RECENT_USES)
        self._vocabulary: LLTokenizer | None = None
        self._vocabulary_lock = threading.Lock()

    def grammar(
        self, structure: Structure, owner: Hashable, prompt_length: int, enders: frozenset[int]
    ) -> ConstraintFactory:
        from jax_engine.text.grammar.matching import Grammar, GrammarConstraint
        from jax_engine.text.grammar.trial import tried

        def make() -> Grammar:
            try:
                source = tried(structure)
                return Grammar(self._grammar_tokenizer(), source, self._limits.token_bits)
            except ValueError as error:
                raise ValueError(f"structured_outputs.{structure.kind} is refused: {error}") from None

        return partial(GrammarConstraint, self._shared((owner, Grammar, structure), make), prompt_length, enders)

    def bad_words(self, words: tuple[str, ...], owner: Hashable, prompt_length: int) -> ConstraintFactory:
        make = partial(BadWords, self._tokenizer, words, self._limits)
        return partial(BadWordsConstraint, self._shared((owner, BadWords, words), make), prompt_length)

    def _shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Threads that race may each make one, which is better than making one wait for another's."""
        made: T = self._live.get(key) or self._live.setdefault(key, make())
        self._recent.append(made)
        return made

    def _grammar_tokenizer(self) -> "LLTokenizer":
        from jax_engine.text.grammar.vocabulary import grammar_tokenizer

        with self._vocabulary_lock:
            if self._vocabulary is None:
                self._vocabulary = grammar_tokenizer(self._tokenizer, self._limits.vocab_size, self._eos_token_ids)
            return self._vocabulary
