"""Drafts the tokens that a sequence's grammar leaves no choice about."""

from jax_engine.core.sequence import Sequence
from jax_engine.core.speculation.drafter import DraftEstimate


def _forced(sequence: Sequence) -> list[int]:
    return max((constraint.forced(sequence.tokens) for constraint in sequence.constraints), key=len)


class ForcedDrafter:
    def estimate(self, sequence: Sequence) -> DraftEstimate | None:
        length = len(_forced(sequence)) if sequence.constraints else 0
        return DraftEstimate(length, chance=1, kind="forced") if length else None

    def draft(self, lengths: dict[Sequence, int]) -> None:
        for sequence, length in lengths.items():
            for token in _forced(sequence)[:length]:
                sequence.add_draft(token)
