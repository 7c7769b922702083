"""Compiles structures and bad words for the validator, once for all the requests of an owner that have the same."""

import sys
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.config import Limits
from jax_engine.core.request.structure import Structure
from jax_engine.core.request.types import Constraint, ConstraintFactory
from jax_engine.text.bad_words import BadWords, BadWordsConstraint
from jax_engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

KEPT_BYTES = 16 * 2**20  # of what each tenant has compiled most recently, which outlives its requests
_ENTRY_BYTES = 4096  # for the objects around an entry's text and arrays
T = TypeVar("T")


@dataclass(frozen=True)
class _Factory:
    make: Callable[[], Constraint]
    bytes: int

    def __call__(self) -> Constraint:
        return self.make()


class _Recent:
    """Keeps things alive. Each tenant has its own allowance, so it cannot push out another's, or notice them."""

    def __init__(self) -> None:
        self._sizes: dict[Hashable, OrderedDict[object, int]] = defaultdict(OrderedDict)  # The oldest is first.
        self._totals: Counter[Hashable] = Counter()
        self._lock = threading.Lock()

    def use(self, tenant: Hashable, made: object, size: int) -> None:
        if size > KEPT_BYTES:
            return
        with self._lock:
            sizes = self._sizes[tenant]
            self._totals[tenant] += size - sizes.pop(made, 0)
            sizes[made] = size
            while self._totals[tenant] > KEPT_BYTES:
                self._totals[tenant] -= sizes.popitem(last=False)[1]


class TextCompiler:
    """Any thread may call it. llguidance is imported and given the vocabulary only when the first grammar comes."""

    def __init__(self, tokenizer: Tokenizer, limits: Limits, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer, self._limits, self._eos_token_ids = tokenizer, limits, eos_token_ids
        self._live: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._recent = _Recent()
        self._vocabulary: LLTokenizer | None = None
        self._vocabulary_lock = threading.Lock()

    def grammar(
        self, structure: Structure, owner: Hashable, prompt_length: int, enders: frozenset[int]
    ) -> ConstraintFactory:
        from jax_engine.text.grammar.lexers import Grammar
        from jax_engine.text.grammar.matching import GrammarConstraint
        from jax_engine.text.grammar.trial import tried

        def make() -> Grammar:
            source = tried(structure)
            vocabulary = self._grammar_tokenizer()
            try:
                return Grammar(vocabulary, source, self._limits.token_bits)
            except ValueError as error:  # The trial knows only bytes, and not this model's tokens.
                field = f"structured_outputs.{structure.kind}"
                raise InvalidRequestError(field, f"{field} is refused: {error}") from None

        grammar = self._shared((owner, Grammar, structure), make)
        size = sys.getsizeof(structure.text) + sys.getsizeof(grammar.source)
        self._keep(owner, grammar, size)
        return _Factory(partial(GrammarConstraint, grammar, prompt_length, enders), size)

    def bad_words(self, words: tuple[str, ...], owner: Hashable, prompt_length: int) -> ConstraintFactory:
        bans = self._shared((owner, BadWords, words), partial(BadWords, self._tokenizer, words, self._limits))
        self._keep(owner, bans, bans.size)
        return _Factory(partial(BadWordsConstraint, bans, prompt_length), bans.size)

    def _shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Threads that race may each make one, which is better than making one wait for another's."""
        made: T = self._live.get(key) or self._live.setdefault(key, make())
        return made

    def _keep(self, owner: Hashable, made: object, size: int) -> None:
        """An owner is a tenant, or a tuple that begins with one. Callers choose the rest, so it earns no allowance."""
        self._recent.use(owner[0] if isinstance(owner, tuple) else owner, made, size + _ENTRY_BYTES)

    def _grammar_tokenizer(self) -> "LLTokenizer":
        from jax_engine.text.grammar.vocabulary import grammar_tokenizer

        with self._vocabulary_lock:
            if self._vocabulary is None:
                self._vocabulary = grammar_tokenizer(self._tokenizer, self._limits.vocab_size, self._eos_token_ids)
            return self._vocabulary
