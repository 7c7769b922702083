"""How a prompt's final hidden states become one vector, for an embedding or a score."""

from dataclasses import dataclass

import numpy as np

from jax_engine.core.config import PoolingMode


@dataclass(frozen=True)
class Pooling:
    """Which of a prompt's final hidden states to take, and how to combine them."""

    mode: PoolingMode
    skipped: int = 0  # This many of the first tokens are left out.
    second_segment: int | None = None  # The tokens from this position on have the token type 1.


class PooledStates:
    """Combines a prompt's hidden states as its chunks arrive. How it was cut into chunks changes no bit."""

    def __init__(self, pooling: Pooling, length: int) -> None:
        self._mode = pooling.mode
        self._first = length - 1 if pooling.mode == "last" else pooling.skipped
        self.next_position = self._first  # of the first state that it still needs
        self._value: np.ndarray | None = None

    def add(self, states: np.ndarray) -> None:
        """Takes the states from `next_position` on, a row for each token."""
        if not len(states):
            return
        self.next_position += len(states)
        rows = states if self._value is None else np.vstack([self._value, states])
        if self._mode == "mean":
            self._value = rows.sum(axis=0, dtype=np.float64)  # Along this axis, NumPy adds the rows in order.
        else:
            self._value = rows.max(axis=0) if self._mode == "max" else rows[0].copy()

    def result(self) -> np.ndarray:
        assert self._value is not None
        count = self.next_position - self._first if self._mode == "mean" else 1
        return (self._value / count).astype(np.float32)
