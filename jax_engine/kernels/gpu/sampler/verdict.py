"""One block for each row: it searches the band for the filters' exact floor, and picks the best of all winners."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jax_engine.kernels.gpu.launch import Ref, load, store
from jax_engine.kernels.gpu.sampler.draw import Band, Winners
from jax_engine.kernels.gpu.sampler.rows import DRAWN, FLOORED, GIVEN, Rows, Splits, best
from jax_engine.kernels.indices import checked_index

Scalar = Float[Array, ""]


class Verdict(NamedTuple):
    """One value for each row. Its processed logits are (edited - origin) * sharpness, where that is `floor` or more."""

    tokens: Ref
    valid: Ref
    origin: Ref
    floor: Ref


@dataclass(frozen=True)
class _Search:
    """One row's band, read `step` tokens at a time."""

    band: Band
    row: Array
    size: Array
    step: int
    candidates: int

    def _read(self, ref: Ref, index: Array, other: float) -> Array:
        slots = index * self.step + jnp.arange(self.step)
        return load(ref, (self.row, slots), slots < self.size, other)

    def weight_from(self, floors: Float[Array, " floors"], weigh: Callable[[Array], Array]) -> Float[Array, " floors"]:
        def add(index: Array, sums: Array) -> Array:
            scaled = self._read(self.band.scaled, index, -jnp.inf)
            return sums + jnp.where(scaled[None, :] >= floors[:, None], weigh(scaled)[None, :], 0)

        zeros = jnp.zeros((len(floors), self.step), jnp.float32)
        return lax.fori_loop(0, pl.cdiv(self.size, self.step), add, zeros).sum(1)

    def raise_floor(self, lowest: Scalar, highest: Scalar, target: Scalar, weigh: Callable[[Array], Array]) -> Scalar:
        """The highest floor in the range whose tokens weigh `target`, or else `lowest`.

        No floor is above zero, so this narrows the bits of their magnitude, by a factor of `candidates` in each pass.
        """

        def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            stride = lax.div(high - low, jnp.int32(self.candidates)) + 1
            tried = jnp.minimum(low + (jnp.arange(self.candidates) + 1) * stride - 1, high)
            enough = self.weight_from(-lax.bitcast_convert_type(tried, jnp.float32), weigh) >= target
            high = jnp.where(enough, tried, high).min()
            return jnp.maximum(low, high - stride + 1), high

        low, high = (lax.bitcast_convert_type(jnp.abs(bound), jnp.int32) for bound in (highest, lowest))
        _, high = lax.while_loop(lambda bounds: bounds[0] < bounds[1], narrow, (low, high))
        return -lax.bitcast_convert_type(high, jnp.float32)

    def floor(self, rows: Rows) -> Scalar:
        band, top_k, top_p = self.band, load(rows.top_k, (self.row,)), load(rows.top_p, (self.row,))
        upper, floor, missing = (load(ref, (self.row,)) for ref in (band.upper, band.lower, band.missing))
        upper = jnp.minimum(upper, 0)
        floor = self.raise_floor(floor, jnp.where(top_k > 0, upper, floor), top_k.astype(jnp.float32), jnp.ones_like)
        missing = jnp.where(top_k > 0, top_p * self.weight_from(jnp.full(1, floor), jnp.exp).sum(), missing)
        return self.raise_floor(floor, jnp.where(top_p < 1, upper, floor), missing, jnp.exp)

    def winner(self, rows: Rows, floor: Scalar) -> tuple[Scalar, Int[Array, ""]]:
        def improve(index: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
            scaled, ids = self._read(self.band.scaled, index, -jnp.inf), self._read(self.band.ids, index, 0)
            scores = jnp.where(scaled >= floor, scaled + rows.noise(self.row, ids), -jnp.inf)
            return jnp.maximum(scores, so_far[0]), jnp.where(scores > so_far[0], ids, so_far[1])

        nothing = jnp.full(self.step, -jnp.inf, jnp.float32), jnp.zeros(self.step, jnp.int32)
        return best(*lax.fori_loop(0, pl.cdiv(self.size, self.step), improve, nothing))


def verdict_kernel(
    splits: Splits, step: int, candidates: int, rows: Rows, peaks: Ref, winners: Winners, band: Band, verdict: Verdict
) -> None:
    """In a padding row it reads memory that nothing has written, and still gives a token in range."""
    row = pl.program_id(0)
    kind, split_peaks = load(rows.kind, (row,)), splits.across(peaks, row, -jnp.inf)
    peak, scores = split_peaks.max(), splits.across(winners.scores, row, -jnp.inf)
    scores += jnp.where(kind >= FLOORED, 0, (split_peaks - peak) * load(rows.sharpness, (row,)))
    score, token = best(scores, splits.across(winners.ids, row, splits.vocabulary))

    def with_band() -> tuple[Array, Array]:
        search = _Search(band, row, load(band.size, (row,)), step, candidates)
        floor = search.floor(rows)
        rival_score, rival = search.winner(rows, floor)
        wins = (rival_score > score) | ((rival_score == score) & (rival < token))
        return jnp.where(wins, rival, token), floor

    no_floor = jnp.minimum(peak, -jnp.inf)  # A branch of a Triton condition cannot return a constant.
    token, floor = lax.cond(kind >= FLOORED, with_band, lambda: (token, no_floor))
    token, in_range = checked_index(jnp.where(kind == GIVEN, load(rows.given_token, (row,)), token), splits.vocabulary)
    valid = (kind >= GIVEN) & in_range & (jnp.abs(peak) < jnp.inf)
    results = jnp.where(valid, token, 0), valid, jnp.where(kind >= DRAWN, peak, 0), floor
    for ref, value in zip(verdict, results, strict=True):
        store(ref, (row,), value)
