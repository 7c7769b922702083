"""A validated request, and the interfaces through which it reaches the tokenizer and its grammar."""

from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from jax_engine.core.events import Event
from jax_engine.core.request.crops import NO_CROPS, PromptCrops
from jax_engine.core.request.pooling import Pooling
from jax_engine.core.request.sampling import Sampling
from jax_engine.core.request.structure import Structure


class Detokenizer(Protocol):
    """Turns one sequence's tokens into text, a token at a time. A chat's also parses that text."""

    events: Sequence[Event]  # those of the latest `push` or `flush`
    reasoning_tokens: int  # the total so far

    def push(self, token: int, may_stop: bool) -> tuple[str, str | None]:
        """Returns the text that is now safe to send, and the stop string that ended it, if one did."""

    def flush(self) -> str:
        """Returns whatever was held back."""


DetokenizerFactory = Callable[[tuple[int, ...], Sampling], Detokenizer]


class Constraint(Protocol):
    """Restricts one sequence's next token, as a grammar does. `tokens` are its prompt, answer and drafts."""

    def allowed(self, tokens: "array[int]", position: int) -> np.ndarray:
        """The mask of the tokens that may follow tokens[:position], empty after a forbidden draft. It may raise."""

    def forced(self, tokens: "array[int]") -> list[int]:
        """The first few of the tokens that must come next. It never raises."""

    def rewind(self, length: int) -> None:
        """The tokens from this position on were drafts, and may be replaced. It never raises."""


class ConstraintFactory(Protocol):
    """A compiled grammar or list of bad words. Calling it cheaply makes the constraint for one sequence."""

    @property
    def bytes(self) -> int:
        """The memory that it holds."""

    def __call__(self) -> Constraint: ...


class ConstraintCompiler(Protocol):
    """Compiles constraints from text, or refuses the text. Only requests with the same owner may share a result."""

    def grammar(
        self, structure: Structure, owner: Hashable, prompt_length: int, end_token_ids: frozenset[int]
    ) -> ConstraintFactory:
        """`end_token_ids` are the tokens that end the answer. They are allowed wherever the structure is complete."""

    def bad_words(self, words: tuple[str, ...], owner: Hashable, prompt_length: int) -> ConstraintFactory: ...


class Adapter(Protocol):
    """A LoRA adapter that fits the engine's slots."""

    @property
    def digest(self) -> bytes:
        """A hash of its content, by which slots and cached pages know it."""


@dataclass(frozen=True, eq=False)
class Request:
    """A request as the engine accepts it. Only `RequestValidator` makes one."""

    prompt: tuple[int, ...]
    sampling: Sampling
    priority: int  # Within a tenant, the lowest runs first.
    tenant: str
    cache_root: bytes | None  # The root of its pages' keys. With None, it neither reads nor writes the prefix cache.
    cache_owner: str  # Whose flush drops its cached pages: the tenant's, unless they are private to this request.
    detokenizer: DetokenizerFactory | None
    constraints: tuple[ConstraintFactory, ...] = ()
    adapter: Adapter | None = None
    pooling: Pooling | None = None  # If set, the request generates nothing, and ends with its pooled hidden states.
    crops: PromptCrops = NO_CROPS
    encodes_only: bool = False  # The decoder computes nothing, and the request ends with its crops' features.
