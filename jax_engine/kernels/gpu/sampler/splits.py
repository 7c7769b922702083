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
class VocabularySplits:
    """How a row is cut. It depends only on the vocabulary and the card, so the row count changes no sum's order."""

    vocabulary: int
    size: int

    @classmethod
    def of(cls, vocabulary: int, largest: int) -> "VocabularySplits":
        multiple = LANES * _WIDEST_LOAD
        return cls(vocabulary, pl.cdiv(min(vocabulary, largest), multiple) * multiple)

    @property
    def count(self) -> int:
        return pl.cdiv(self.vocabulary, self.size)

    @property
    def tokens(self) -> Vector:
        """The vector that holds one split. Its loads must stay aligned, and rows are `vocabulary` elements apart."""
        return Vector(self.size, math.gcd(self.vocabulary, _WIDEST_LOAD))

    @property
    def per_split(self) -> Vector:
        """The vector that holds one value for each split."""
        return Vector.holding(self.count)

    def start(self, split: Array) -> Array:
        """The last split is moved back to end with the row, so that no load needs a mask."""
        return jnp.minimum(split * self.size, max(self.vocabulary - self.size, 0))

    def ids(self, split: Array) -> Int[Array, " size"]:
        return self.start(split) + self.tokens.places()

    def owned(self, split: Array) -> Bool[Array, " size"]:
        """Which places count: all but the last split's overlap with the one before, and a short row's padding."""
        places = self.tokens.places()
        return places < self.vocabulary if self.count == 1 else places >= split * self.size - self.start(split)

    def read(self, logits: Ref, split: Array) -> Float[Array, " size"]:
        """A split of one row's logits, with -inf where it does not own the token."""
        return jnp.where(self.owned(split), self.tokens.load(logits, self.start(split)), -jnp.inf)

    def load_per_split(self, ref: Ref, row: Array, fill: float) -> Array:
        """Loads the value that each split of a row has stored, with `fill` in the unused places."""
        return jnp.where(self.per_split.places() < self.count, self.per_split.load(ref.at[row]), fill)


class LogitRefs(NamedTuple):
    """The logits after edits. `edited` is written only for the splits that `touched` marks, so others are not copied.

    If `edited` and `touched` are None, it gives the raw logits.
    """

    raw: Ref  # [rows, vocabulary], padded with zeros if that is less than a split
    edited: Ref = None  # [rows, splits, size]
    touched: Ref = None  # [rows, splits]

    def read(self, splits: VocabularySplits, row: Array, split: Array) -> Float[Array, " size"]:
        def raw() -> Array:
            return splits.read(self.raw.at[row], split)

        if self.touched is None:
            return raw()
        return lax.cond(self.touched[row, split] > 0, lambda: splits.tokens.load(self.edited.at[row, split]), raw)

    def read_one(self, splits: VocabularySplits, row: Array, token: Array) -> Float[Array, ""]:
        if self.touched is None:
            return self.raw[row, token]
        split = lax.div(token, splits.size)
        edited = self.edited[row, split, token - splits.start(split)]
        return jnp.where(self.touched[row, split] > 0, edited, self.raw[row, token])


class SplitSoftmaxes(NamedTuple):
    """Each split's part of a softmax: its highest logit, and the sum of exp(-depth) relative to that logit."""

    peaks: Ref  # [rows, splits], as is the next
    totals: Ref


class Winners(NamedTuple):
    """Each split's best token in a row with no filter."""

    scores: Ref  # [rows, splits], as is the next
    ids: Ref


def merge_softmaxes(
    splits: VocabularySplits, softmaxes: SplitSoftmaxes, row: Array, inverse_temperature: Array | float
) -> tuple[Float[Array, " splits"], Float[Array, ""], Float[Array, ""]]:
    """Each split's peak, and the row's peak and total."""
    peaks = splits.load_per_split(softmaxes.peaks, row, -jnp.inf)
    peak = peaks.max()
    totals = splits.per_split.load(softmaxes.totals.at[row]) * jnp.exp((peaks - peak) * inverse_temperature)
    # The select must follow the product. If the product were fused into the sum, lanes would get totals that differ in
    # the last bit.
    return peaks, peak, jnp.where(peaks > -jnp.inf, totals, 0).sum()
