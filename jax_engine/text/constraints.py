"""Compiles a request's structured output and bad words into constraints, for the validator.

Requests with the same owner share what is compiled. It lives as long as any of them, and each tenant's most recently
used entries live longer.
"""

import sys
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.limits import Limits
from jax_engine.core.request.structure import Structure
from jax_engine.core.request.types import Constraint, ConstraintFactory
from jax_engine.text.bad_words import BadWords, BadWordsConstraint
from jax_engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from jax_engine.text.grammar.sets import QuoteTokens

KEPT_BYTES = 16 * 2**20  # How much of a tenant's recently used entries is kept after their requests end.
_ENTRY_BYTES = 4096  # for the objects around an entry's text and arrays
T = TypeVar("T")


@dataclass(frozen=True)
class _Factory:
    """A `ConstraintFactory`. Calling it makes the constraint for one sequence."""

    make: Callable[[], Constraint]
    bytes: int

    def __call__(self) -> Constraint:
        return self.make()


class _RecentlyUsed:
    """Keeps recently used entries alive. Each tenant has its own budget, so it cannot evict or detect another's."""

    def __init__(self) -> None:
        self._sizes: dict[Hashable, OrderedDict[object, int]] = defaultdict(OrderedDict)  # The oldest is first.
        self._totals: Counter[Hashable] = Counter()
        self._lock = threading.Lock()

    def use(self, tenant: Hashable, compiled: object, size: int) -> None:
        if size > KEPT_BYTES:
            return
        with self._lock:
            sizes = self._sizes[tenant]
            self._totals[tenant] += size - sizes.pop(compiled, 0)
            sizes[compiled] = size
            while self._totals[tenant] > KEPT_BYTES:
                self._totals[tenant] -= sizes.popitem(last=False)[1]


class TextCompiler:
    """A `ConstraintCompiler` that any thread may call. It loads llguidance only when the first grammar arrives."""

    def __init__(self, tokenizer: Tokenizer, limits: Limits, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._limits = limits
        self._eos_token_ids = eos_token_ids
        self._live: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._recent = _RecentlyUsed()
        self._vocabulary: tuple[LLTokenizer, QuoteTokens] | None = None
        self._vocabulary_lock = threading.Lock()

    def grammar(
        self, structure: Structure, owner: Hashable, prompt_length: int, end_token_ids: frozenset[int]
    ) -> ConstraintFactory:
        from jax_engine.text.grammar.lexers import Grammar
        from jax_engine.text.grammar.matching import GrammarConstraint
        from jax_engine.text.grammar.trial import try_structure

        def make() -> Grammar:
            source = try_structure(structure)
            tokenizer, quotes = self._grammar_vocabulary()
            try:
                return Grammar(tokenizer, quotes, source, self._limits.token_bits)
            except ValueError as error:  # The trial used a vocabulary of single bytes, not this model's tokens.
                field = f"structured_outputs.{structure.kind}"
                raise InvalidRequestError(field, f"{field} is refused: {error}") from None

        grammar = self._get_or_make((owner, Grammar, structure), make)
        size = sys.getsizeof(structure.text) + sys.getsizeof(grammar.source)
        self._keep_alive(owner, grammar, size)
        return _Factory(partial(GrammarConstraint, grammar, prompt_length, end_token_ids), size)

    def bad_words(self, words: tuple[str, ...], owner: Hashable, prompt_length: int) -> ConstraintFactory:
        bans = self._get_or_make((owner, BadWords, words), partial(BadWords, self._tokenizer, words, self._limits))
        self._keep_alive(owner, bans, bans.size)
        return _Factory(partial(BadWordsConstraint, bans, prompt_length), bans.size)

    def _get_or_make(self, key: Hashable, make: Callable[[], T]) -> T:
        """Threads that race may each compile the entry, which is better than making one wait for another."""
        compiled: T = self._live.get(key) or self._live.setdefault(key, make())
        return compiled

    def _keep_alive(self, owner: Hashable, compiled: object, size: int) -> None:
        """Charges the entry to the owner's tenant.

        An owner is a tenant, or a tuple that begins with one. The caller chooses the rest of the tuple, such as the
        salt, so a budget for each owner would have no bound.
        """
        tenant = owner[0] if isinstance(owner, tuple) else owner
        self._recent.use(tenant, compiled, size + _ENTRY_BYTES)

    def _grammar_vocabulary(self) -> "tuple[LLTokenizer, QuoteTokens]":
        from jax_engine.text.grammar.sets import QuoteTokens
        from jax_engine.text.grammar.vocabulary import grammar_tokenizer

        with self._vocabulary_lock:
            if self._vocabulary is None:
                tokenizer = grammar_tokenizer(self._tokenizer, self._limits.vocab_size, self._eos_token_ids)
                self._vocabulary = tokenizer, QuoteTokens(tokenizer)
            return self._vocabulary
