"""The interface of a source of drafts."""

from typing import NamedTuple, Protocol

from jax_engine.core.sequence import Sequence


class DraftEstimate(NamedTuple):
    """How many drafts a drafter could add to one sequence, how likely they are to be accepted, and their cost."""

    length: int
    chance: float  # that a draft is accepted; the sequence's own history soon outweighs it
    kind: str | int  # A sequence has a separate history of acceptance for each kind.
    seconds_once: float = 0  # paid if the sequence gets any draft
    seconds_per_token: float = 0
    seconds_per_round: float = 0  # A round makes the next draft of all the sequences at once.


class Drafter(Protocol):
    """A source of drafts."""

    def estimate(self, sequence: Sequence) -> DraftEstimate | None:
        """Returns None if it has no draft for the sequence. It is called at every step, so it must be cheap."""

    def draft(self, lengths: dict[Sequence, int]) -> None:
        """Adds up to this many drafts to each sequence. Each has just had an estimate, and has pages for the drafts."""
