"""The kernels that choose a token: one pass for every row, two more for rows with filters, and a verdict.

Top-k and top-p each keep the scaled logits from some floor up. A coarse histogram puts that floor between two edges.
Tokens above both are surely kept, and are drawn from where they lie. The band between is copied to a list, which is
short enough for one block to search for the exact floor.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jax_engine.kernels.gpu.launch import Ref, load, store
from jax_engine.kernels.gpu.sampler.rows import (
    DRAWN,
    FLOORED,
    GIVEN,
    LOWEST,
    SEARCHED,
    Logits,
    Rows,
    Splits,
    best,
    each_row,
)
from jax_engine.kernels.interface import SamplingOptions

_EDGE_REACH = 50  # No token so far below the peak has any weight, and few models put their best hundred there.


class Winners(NamedTuple):
    """Each split's best token. The score is measured from the split's own peak, or the row's if it has filters."""

    scores: Ref  # [rows, splits]
    ids: Ref  # [rows, splits]


class Histogram(NamedTuple):
    """The number and the weight of a split's tokens at or above each edge."""

    counts: Ref  # [rows, splits, edges]
    weights: Ref  # [rows, splits, edges]


class Band(NamedTuple):
    """The tokens whose scaled logits are below `upper` and at least `lower`, in order of id."""

    scaled: Ref  # [rows, vocabulary]
    ids: Ref  # [rows, vocabulary]
    size: Ref  # [rows], like the rest
    upper: Ref
    lower: Ref
    missing: Ref  # the weight that top-p needs from the band, in a row with no top-k


def falling_edges(options: SamplingOptions, rows: Rows, count: int) -> Float[Array, "rows count"]:
    """The last is min-p's floor. They decide only how long the band is, never what is kept."""
    distances = _EDGE_REACH * (jnp.arange(1, count + 1) / count) ** 2
    # The k-th token lies where it does whatever the temperature, so for top-k the distances are in logits.
    edges = -distances * jnp.where(options.top_k > 0, rows.sharpness, 1)[:, None]
    floors = jnp.maximum(jnp.log(options.min_p), LOWEST)[:, None]
    return jnp.where(jnp.arange(count) < count - 1, jnp.maximum(edges, floors), floors)


def _store_winner(winners: Winners, row: Array, split: Array, scores: Array, ids: Array) -> None:
    for ref, value in zip(winners, best(scores, ids), strict=True):
        store(ref, (row, split), value)


def scan_kernel(splits: Splits, rows: Rows, logits: Logits, peaks: Ref, winners: Winners) -> None:
    """Finds a split's peak, which is +inf if a raw logit is not finite, and its winner if the row has no filters."""
    row, split = pl.program_id(0), pl.program_id(1)
    kind = load(rows.kind, (row,))

    @pl.when(kind >= GIVEN)
    def _() -> None:
        ids = splits.ids(split)
        raw, edited = logits.read(row, split, ids)
        peak = jnp.where((jnp.abs(raw) < jnp.inf) | (ids >= splits.vocabulary), edited, jnp.inf).max()
        store(peaks, (row, split), peak)
        scaled = (edited - jnp.maximum(peak, LOWEST)) * load(rows.sharpness, (row,))
        scores = lax.cond(kind == DRAWN, lambda: scaled + rows.noise(row, ids), lambda: scaled)
        _store_winner(winners, row, split, scores, ids)


def _scaled(splits: Splits, rows: Rows, logits: Logits, peaks: Ref, row: Array, split: Array) -> Float[Array, " size"]:
    _, edited = logits.read(row, split, splits.ids(split))
    return (edited - splits.across(peaks, row, -jnp.inf).max()) * load(rows.sharpness, (row,))


def histogram_kernel(splits: Splits, rows: Rows, logits: Logits, peaks: Ref, edges: Ref, histogram: Histogram) -> None:
    split = pl.program_id(1)

    @each_row(rows.kind, SEARCHED)
    def _(row: Array) -> None:
        scaled = _scaled(splits, rows, logits, peaks, row, split)
        weights = jnp.exp(scaled)

        def tally(edge: Array, _: None) -> None:
            above = scaled >= load(edges, (row, edge))
            store(histogram.counts, (row, split, edge), above.astype(jnp.int32).sum())
            store(histogram.weights, (row, split, edge), jnp.where(above, weights, 0).sum())

        lax.fori_loop(0, edges.shape[1], tally, None)


def _pick(values: Array, lane: Int[Array, ""]) -> Array:
    """One lane of the last axis. Lane -1 holds zero."""
    return jnp.where(lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1) == lane, values, 0).sum(-1)


def band_kernel(
    splits: Splits,
    unfiltered: Winners,  # the memory of `winners`, which rows with no filters keep
    rows: Rows,
    logits: Logits,
    peaks: Ref,
    edges: Ref,
    histogram: Histogram,
    winners: Winners,
    band: Band,
) -> None:
    split = pl.program_id(1)

    @each_row(rows.kind, FLOORED)
    def _(row: Array) -> None:
        searched = load(rows.kind, (row,)) == SEARCHED
        lanes, places, last = splits.lanes(), jnp.arange(edges.shape[1]), edges.shape[1] - 1
        tallied = searched & (lanes[:, None] < splits.count)
        counts, weights = (load(ref, (row, lanes[:, None], places[None, :]), tallied) for ref in histogram)
        weights, top_k = weights.sum(0), load(rows.top_k, (row,))
        target = load(rows.top_p, (row,)) * _pick(weights, jnp.int32(last))
        reached = searched & jnp.where(top_k > 0, counts.sum(0) >= top_k, weights >= target)
        bottom = jnp.where(reached, places, last).min()
        # Top-p's target depends on what top-k keeps, so under top-k no token is sure.
        top = jnp.where(searched, jnp.where(top_k > 0, -1, bottom - 1), last)
        heights = load(edges, (row, places))
        upper, lower = jnp.where(top < 0, jnp.inf, _pick(heights, top)), _pick(heights, bottom)
        sizes = _pick(counts, bottom) - _pick(counts, top)

        @pl.when(split == 0)
        def describe_band() -> None:
            for ref, value in zip(band[2:], (sizes.sum(), upper, lower, target - _pick(weights, top)), strict=True):
                store(ref, (row,), value)

        ids, scaled = splits.ids(split), _scaled(splits, rows, logits, peaks, row, split)
        sure = jnp.where(scaled >= upper, scaled, -jnp.inf)
        scores = lax.cond(sure.max() > -jnp.inf, lambda: sure + rows.noise(row, ids), lambda: sure)
        _store_winner(winners, row, split, scores, ids)

        @pl.when(_pick(sizes, split) > 0)
        def copy_band() -> None:
            inside = (scaled < upper) & (scaled >= lower)
            slots = jnp.where(lanes < split, sizes, 0).sum() + jnp.cumsum(inside.astype(jnp.int32)) - 1
            slots = jnp.where(inside, slots, splits.vocabulary)
            store(band.scaled, (row, slots), scaled, slots < splits.vocabulary)
            store(band.ids, (row, slots), ids, slots < splits.vocabulary)
