"""The interface of a source of drafts."""

from typing import NamedTuple, Protocol

from jax_engine.core.sequence import Sequence


class DraftEstimate(NamedTuple):
    """What a drafter could add to one sequence."""

    length: int
    chance: float  # that a token is accepted, until the sequence has a record with offers of this kind
    kind: str | int
    seconds_once: float = 0
    seconds_a_token: float = 0
    seconds_a_round: float = 0  # All the sequences' first drafts are one round, their second another.


class Drafter(Protocol):
    def offer(self, sequence: Sequence) -> DraftEstimate | None:
        """It is asked at every step, so it must be cheap."""

    def draft(self, lengths: dict[Sequence, int]) -> None:
        """Adds up to so many drafts to each sequence that it has just made an offer for. Their pages are there."""
