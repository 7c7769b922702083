"""A validated request, and the interfaces through which it reaches the tokenizer and its grammar."""

from array import array
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from jax_engine.core.request.sampling import Sampling
from jax_engine.core.request.structure import Structure


class Detokenizer(Protocol):
    """One sequence's text, a token at a time."""

    def push(self, token: int, may_stop: bool) -> tuple[str, str | None]:
        """Returns the text that is now safe to send, and the stop string that ended it, if one did."""

    def flush(self) -> str:
        """Returns whatever was held back."""


DetokenizerFactory = Callable[[tuple[int, ...], Sampling], Detokenizer]


class Constraint(Protocol):
    """One sequence's limit on its next token, such as a grammar. `tokens` are its prompt, answer and drafts."""

    def allowed(self, tokens: "array[int]", position: int) -> np.ndarray:
        """The packed set that may follow tokens[:position]; empty after a draft that it forbids. It may raise."""

    def forced(self, tokens: "array[int]") -> list[int]:
        """The first few of the tokens that must come next. It never raises."""

    def rewind(self, length: int) -> None:
        """The tokens from this position on were drafts, and may be replaced. It never raises."""


class ConstraintFactory(Protocol):
    @property
    def bytes(self) -> int:
        """The memory that it holds."""

    def __call__(self) -> Constraint: ...


class ConstraintCompiler(Protocol):
    """Turns text into constraints, or refuses it. Only requests with one owner may share what it makes."""

    def grammar(
        self, structure: Structure, owner: Hashable, prompt_length: int, enders: frozenset[int]
    ) -> ConstraintFactory:
        """`enders` are allowed wherever the structure is complete."""

    def bad_words(self, words: tuple[str, ...], owner: Hashable, prompt_length: int) -> ConstraintFactory: ...


@dataclass(frozen=True, eq=False)
class Request:
    prompt: tuple[int, ...]
    sampling: Sampling
    priority: int  # Within a tenant, the lowest runs first.
    tenant: str
    cache_root: bytes | None  # The key that its pages' keys descend from. With None it leaves the cache alone.
    cache_owner: str  # The name that flushes its cached pages: the tenant, unless they serve this request alone.
    detokenizer: DetokenizerFactory | None
    constraints: tuple[ConstraintFactory, ...] = ()  # Each makes one for a sequence, cheaply.
