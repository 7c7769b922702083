"""The last kernel, with a block for each row. It cuts the band exactly, picks the token and reports logprobs."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jax_engine.kernels.gpu.launch import Ref
from jax_engine.kernels.gpu.registers import Vector
from jax_engine.kernels.gpu.sampler.filters import Band, SureTokens
from jax_engine.kernels.gpu.sampler.reductions import best
from jax_engine.kernels.gpu.sampler.report import Distribution
from jax_engine.kernels.gpu.sampler.rows import GIVEN, MIN_P, PADDING, SEARCHED, RowOptions, bits_of
from jax_engine.kernels.gpu.sampler.search import WHOLE_WEIGHT, WeightedKeys, fixed_weights, top_p_target
from jax_engine.kernels.gpu.sampler.splits import LogitRefs, SplitSoftmaxes, VocabularySplits, Winners, merge_softmaxes
from jax_engine.kernels.indices import checked_index
from jax_engine.kernels.interface import Samples

BAND_STEP = Vector(1024, run=4)


class Draw(NamedTuple):
    """The best token so far, with the limit and the total weight of the tokens that the filters keep."""

    score: Float[Array, ""]
    token: Int[Array, ""]
    limit: Int[Array, ""]  # on the bits of a depth
    total: Float[Array, ""]

    def improved(self, score: Array, token: Array) -> "Draw":
        wins = (score > self.score) | ((score == self.score) & (token < self.token))
        return self._replace(score=jnp.where(wins, score, self.score), token=jnp.where(wins, token, self.token))


def _draw_from_band(band: Band, row: Array, options: RowOptions, length: Array, row_total: Array, sure: Draw) -> Draw:
    """Cuts the band by top-k and then by top-p, and lets what is left compete with the tokens above it."""
    steps = pl.cdiv(length, BAND_STEP.size)
    has_top_k = options.top_k > 0
    # Without top-k, this scale matches the histogram's. With top-k, every kept token is in the band, so a finer scale
    # fits.
    peak_weight = WHOLE_WEIGHT / jnp.where(has_top_k, jnp.minimum(row_total, length.astype(jnp.float32)), row_total)

    def read_depths(step: Array) -> Array:
        is_listed = step * BAND_STEP.size + BAND_STEP.places() < length
        return jnp.where(is_listed, BAND_STEP.load(band.depths.at[row], step * BAND_STEP.size), jnp.inf)

    def read_counts(step: Array) -> tuple[Array, Array]:
        return bits_of(read_depths(step)), BAND_STEP.full(1)

    def read_weights(step: Array) -> tuple[Array, Array]:
        depths = read_depths(step)
        return bits_of(depths), fixed_weights(depths, peak_weight)

    counts = WeightedKeys(BAND_STEP, steps, read_counts)
    weights = WeightedKeys(BAND_STEP, steps, read_weights)
    low = band.low[row]
    target = band.target[row]

    def apply_top_k() -> tuple[Array, Array]:
        limit = counts.cut(low, sure.limit, target)
        return limit, top_p_target(options.top_p, weights.weight_up_to(limit))

    limit, weight_target = lax.cond(has_top_k, apply_top_k, lambda: (sure.limit, target))
    limit = weights.cut(jnp.where(options.top_p < 1, low, limit), limit, weight_target)

    def improve(step: Array, draw: Draw) -> Draw:
        depths = read_depths(step)
        ids = BAND_STEP.load(band.ids.at[row], step * BAND_STEP.size)
        return draw.improved(*best(jnp.where(bits_of(depths) <= limit, options.noise(ids) - depths, -jnp.inf), ids))

    band_total = weights.weight_up_to(limit).astype(jnp.float32) / peak_weight
    total = jnp.maximum(sure.total + band_total, 1)  # Rounding must not lift the peak's logprob above zero.
    return lax.fori_loop(0, steps, improve, sure._replace(limit=limit, total=total))


def finish_kernel(
    splits: VocabularySplits,
    top_count: int,
    processed_logprobs: bool,
    table: Ref,
    logits: LogitRefs,
    softmaxes: SplitSoftmaxes,
    raw_softmaxes: SplitSoftmaxes,
    winners: Winners,
    sure_tokens: SureTokens,
    band: Band,
    band_lengths: Ref,
    samples: Samples,
) -> None:
    """In a padding row it reads memory that nothing has written, but it still gives a token in range."""
    row = lax.axis_index("row")
    options = RowOptions.read(table, row)
    scores = splits.load_per_split(winners.scores, row, -jnp.inf)
    ids = splits.load_per_split(winners.ids, row, splits.vocabulary)
    peaks, peak, total = merge_softmaxes(splits, softmaxes, row, options.inverse_temperature)

    def draw_unfiltered() -> Draw:
        return Draw(*best(scores - options.depths(peaks, peak), ids), options.min_p_limit, total)

    def draw_filtered() -> Draw:
        has_sure = bits_of(options.depths(peaks, peak)) < band.low[row]
        sure_scores, sure_ids, sure_totals = (splits.per_split.load(ref.at[row]) for ref in sure_tokens)
        winner = best(jnp.where(has_sure, sure_scores, -jnp.inf), sure_ids)
        sure = Draw(*winner, band.high[row], jnp.where(has_sure, sure_totals, 0).sum())
        length = jnp.where(options.kind == SEARCHED, band_lengths[row, 0], 0)
        return lax.cond(length > 0, lambda: _draw_from_band(band, row, options, length, total, sure), lambda: sure)

    draw = lax.cond(options.kind >= MIN_P, draw_filtered, draw_unfiltered)
    token = jnp.where(options.kind == GIVEN, options.given_token, draw.token)
    token, in_range = checked_index(token, splits.vocabulary)
    valid = (options.kind > PADDING) & in_range & (jnp.abs(peak) < jnp.inf)
    samples.tokens[row] = jnp.where(valid, token, 0)
    samples.valid[row] = valid.astype(jnp.int32)

    @pl.when(valid & (options.wants_logprobs > 0))
    def report() -> None:
        if processed_logprobs:
            distribution = Distribution(
                splits, logits, row, peaks, peak, draw.total, options.inverse_temperature, draw.limit
            )
        else:
            distribution = Distribution(
                splits, LogitRefs(logits.raw), row, *merge_softmaxes(splits, raw_softmaxes, row, 1.0)
            )
        logit = distribution.logits.read_one(splits, row, token)
        samples.logprobs[row] = distribution.logprob(logit)
        samples.ranks[row] = distribution.rank(token, logit)
        distribution.list_best(top_count, samples.top_ids.at[row], samples.top_logprobs.at[row])
