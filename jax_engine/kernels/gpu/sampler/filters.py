"""The two kernels for rows with filters, which spread top-k, top-p and min-p over many blocks.

A histogram of the tokens' depths (see `RowOptions`) finds the bin in which the filter cuts. Tokens above that bin are
sure to be kept, so they are drawn from in place. Tokens in the bin are called the band. They are copied to a list,
which is short enough for one block to search.

The grid is (row, part), and a row's splits go round-robin to its parts. No result depends on the number of parts.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_engine.kernels.gpu.indexed import append, scatter_add
from jax_engine.kernels.gpu.launch import Ref
from jax_engine.kernels.gpu.registers import Vector
from jax_engine.kernels.gpu.sampler.reductions import best, for_each_chosen
from jax_engine.kernels.gpu.sampler.rows import MIN_P, SEARCHED, RowOptions, bits_of
from jax_engine.kernels.gpu.sampler.search import WHOLE_WEIGHT, Integer, WeightedKeys, fixed_weights, top_p_target
from jax_engine.kernels.gpu.sampler.splits import LogitRefs, SplitSoftmaxes, VocabularySplits, merge_softmaxes

BINS = Vector(1024, run=4)
_BIN_BITS = 17  # A bin ignores this many of a depth's 23 mantissa bits, which gives 16 octaves of 64 bins.


class Band(NamedTuple):
    """A list of the tokens whose depths' bits are from `low` to `high`. Its length is in a separate array."""

    depths: Ref  # [rows, room for the vocabulary]
    ids: Ref  # the same shape
    low: Ref  # [rows], as are the rest
    high: Ref
    target: Ref  # what the first filter needs from the band: top-k's count, or else top-p's weight


class SureTokens(NamedTuple):
    """For each split with tokens above the band: their best noisy score, its token, and their total weight.

    Scores and weights are relative to the row's peak.
    """

    scores: Ref  # [rows, splits], as are the rest
    ids: Ref
    totals: Ref


def histogram_kernel(
    splits: VocabularySplits,
    table: Ref,
    logits: LogitRefs,
    softmaxes: SplitSoftmaxes,
    histogram: Ref,
    band_lengths: Ref,
    block_histogram: Ref,
) -> None:
    """Builds the histogram: of token counts in a row with top-k, and otherwise of the tokens' weights."""
    row = lax.axis_index("row")
    part = lax.axis_index("part")
    options = RowOptions.read(table, row)

    @pl.when(options.kind == SEARCHED)
    def tally() -> None:
        _, peak, total = merge_softmaxes(splits, softmaxes, row, options.inverse_temperature)
        block_histogram[...] = BINS.full(0)

        @pl.loop(part, splits.count, step=lax.axis_size("part"))
        def tally_split(split: Array) -> None:
            depths = options.depths(logits.read(splits, row, split), peak)
            amounts = lax.cond(
                options.top_k > 0, lambda: splits.tokens.full(1), lambda: fixed_weights(depths, WHOLE_WEIGHT / total)
            )
            amounts = jnp.where(bits_of(depths) <= options.min_p_limit, amounts, 0)
            bins = lax.clamp(0, (bits_of(depths) - options.histogram_origin) >> _BIN_BITS, BINS.size - 1)
            scatter_add(block_histogram, bins, amounts, splits.tokens.layout)

        scatter_add(histogram.at[row], BINS.places(), BINS.load(block_histogram), BINS.layout)

        @pl.when(part == 0)
        def clear_band() -> None:
            band_lengths[row, 0] = jnp.int32(0)


def _find_band(histogram: Ref, options: RowOptions) -> tuple[Integer, Integer, Integer]:
    """Returns the `low`, `high` and `target` of the row's `Band`."""
    amounts = BINS.load(histogram)
    bins = WeightedKeys(BINS, 1, lambda _: (BINS.places(), amounts))
    has_top_k = options.top_k > 0
    target = jnp.where(has_top_k, options.top_k, top_p_target(options.top_p, amounts.sum()))
    cut_bin = bins.cut(jnp.int32(0), jnp.int32(BINS.size - 1), target)
    start = options.histogram_origin + (cut_bin << _BIN_BITS)
    end = jnp.where(cut_bin < BINS.size - 1, start + (1 << _BIN_BITS) - 1, options.min_p_limit)
    # Top-p's target depends on all that top-k keeps, so under top-k no token is sure.
    sure_bins = jnp.where(has_top_k, 0, cut_bin)
    low = jnp.where(sure_bins > 0, start, 0)
    return low, jnp.minimum(end, options.min_p_limit), target - bins.weight_up_to(sure_bins - 1)


def band_kernel(
    splits: VocabularySplits,
    table: Ref,
    logits: LogitRefs,
    softmaxes: SplitSoftmaxes,
    histogram: Ref,
    band_lengths: Ref,
    sure: SureTokens,
    band: Band,
) -> None:
    """Lists the band, and draws from the tokens above it. It reads no split whose peak lies below the band."""
    row = lax.axis_index("row")
    part = lax.axis_index("part")
    options = RowOptions.read(table, row)

    @pl.when(options.kind >= MIN_P)
    def separate() -> None:
        peaks = splits.load_per_split(softmaxes.peaks, row, -jnp.inf)
        peak = peaks.max()
        no_band = options.min_p_limit + 1, options.min_p_limit, jnp.int32(0)
        low, high, target = lax.cond(
            options.kind == SEARCHED, lambda: _find_band(histogram.at[row], options), lambda: no_band
        )

        @pl.when(part == 0)
        def describe_band() -> None:
            band.low[row] = low
            band.high[row] = high
            band.target[row] = target

        def separate_split(split: Array, _: None) -> None:
            ids = splits.ids(split)
            depths = options.depths(logits.read(splits, row, split), peak)
            in_band = (bits_of(depths) >= low) & (bits_of(depths) <= high)
            lists = band.depths.at[row], band.ids.at[row]
            append(lists, band_lengths.at[row], (depths, ids), in_band, splits.tokens.layout)

            @pl.when(bits_of(options.depths(softmaxes.peaks[row, split], peak)) < low)
            def draw() -> None:
                sure_depths = jnp.where(bits_of(depths) < low, depths, jnp.inf)
                sure.scores[row, split], sure.ids[row, split] = best(options.noise(ids) - sure_depths, ids)
                sure.totals[row, split] = jnp.exp(-sure_depths).sum()

        places = splits.per_split.places()
        in_part = lax.rem(places, lax.axis_size("part")) == part
        for_each_chosen(places, in_part & (bits_of(options.depths(peaks, peak)) <= high), separate_split, None)
