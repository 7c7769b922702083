"""A row's vocabulary is cut into splits, and a block holds one split in its registers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Bool, Float, Int

from jax_engine.kernels.gpu.launch import LANES, Ref
from jax_engine.kernels.gpu.registers import Vector

_WIDEST_LOAD = 4  # floats


@dataclass(frozen=True)
class Splits:
    """They depend on the vocabulary and the card alone, so no sum's order depends on the tile's size."""

    vocabulary: int
    size: int

    @classmethod
    def of(cls, vocabulary: int, largest: int) -> "Splits":
        multiple = LANES * _WIDEST_LOAD
        return cls(vocabulary, pl.cdiv(min(vocabulary, largest), multiple) * multiple)

    @property
    def count(self) -> int:
        return pl.cdiv(self.vocabulary, self.size)

    @property
    def tokens(self) -> Vector:
        """It holds a split. A load must be aligned, and a row starts at a multiple of the vocabulary."""
        return Vector(self.size, math.gcd(self.vocabulary, _WIDEST_LOAD))

    @property
    def shares(self) -> Vector:
        """It holds one value from each split."""
        return Vector.holding(self.count)

    def start(self, split: Array) -> Array:
        """The last split is moved back to end with the row, so that no load needs a mask."""
        return jnp.minimum(split * self.size, max(self.vocabulary - self.size, 0))

    def ids(self, split: Array) -> Int[Array, " size"]:
        return self.start(split) + self.tokens.places()

    def owned(self, split: Array) -> Bool[Array, " size"]:
        """It leaves out what the last split shares with the one before, and the padding of a row that is too short."""
        places = self.tokens.places()
        return places < self.vocabulary if self.count == 1 else places >= split * self.size - self.start(split)

    def read(self, logits: Ref, split: Array) -> Float[Array, " size"]:
        """A split of one row's logits, with -inf where it does not own the token."""
        return jnp.where(self.owned(split), self.tokens.load(logits, self.start(split)), -jnp.inf)

    def across(self, ref: Ref, row: Array, other: float) -> Array:
        """What each split of a row has stored, and `other` in the spare places."""
        return jnp.where(self.shares.places() < self.count, self.shares.load(ref.at[row]), other)


class Logits(NamedTuple):
    """`edited` is written only in the splits that `touched` marks, so a row with no edits is never copied.

    Without those two, it stands for the raw logits.
    """

    raw: Ref  # [rows, vocabulary], padded with zeros if that is less than a split
    edited: Ref = None  # [rows, splits, size]
    touched: Ref = None  # [rows, splits]

    def read(self, splits: Splits, row: Array, split: Array) -> Float[Array, " size"]:
        def raw() -> Array:
            return splits.read(self.raw.at[row], split)

        if self.touched is None:
            return raw()
        return lax.cond(self.touched[row, split] > 0, lambda: splits.tokens.load(self.edited.at[row, split]), raw)

    def read_one(self, splits: Splits, row: Array, token: Array) -> Float[Array, ""]:
        if self.touched is None:
            return self.raw[row, token]
        split = lax.div(token, splits.size)
        edited = self.edited[row, split, token - splits.start(split)]
        return jnp.where(self.touched[row, split] > 0, edited, self.raw[row, token])


class Masses(NamedTuple):
    """Each split's share of a softmax: its highest logit, and its tokens' total weight if that one weighs 1."""

    peaks: Ref  # [rows, splits], as is the other
    totals: Ref


class Winners(NamedTuple):
    """Each split's best token in a row with no filter."""

    scores: Ref  # [rows, splits], as is the other
    ids: Ref


def merge_masses(
    splits: Splits, masses: Masses, row: Array, sharpness: Array | float
) -> tuple[Float[Array, " splits"], Float[Array, ""], Float[Array, ""]]:
    """Each split's peak, and the row's peak and total."""
    peaks = splits.across(masses.peaks, row, -jnp.inf)
    peak = peaks.max()
    totals = splits.shares.load(masses.totals.at[row]) * jnp.exp((peaks - peak) * sharpness)
    # The select must come last. Fused with the sum, the product would leave lanes with totals that differ in a bit.
    return peaks, peak, jnp.where(peaks > -jnp.inf, totals, 0).sum()
