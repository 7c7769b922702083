"""The first kernel. If a row has no filter and wants no logprobs, no other kernel reads its logits."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_engine.kernels.gpu.launch import Ref
from jax_engine.kernels.gpu.sampler import edit
from jax_engine.kernels.gpu.sampler.filters import BINS
from jax_engine.kernels.gpu.sampler.reductions import best
from jax_engine.kernels.gpu.sampler.rows import DRAWN, GREEDY, LARGEST, PADDING, SEARCHED, RowOptions
from jax_engine.kernels.gpu.sampler.splits import SplitSoftmaxes, VocabularySplits, Winners
from jax_engine.kernels.interface import LogitEdits


def scan_kernel(
    splits: VocabularySplits,
    processed_logprobs: bool,
    table: Ref,
    raw_logits: Ref,
    edits: LogitEdits,
    edited_logits: Ref,
    touched: Ref,
    softmaxes: SplitSoftmaxes,
    raw_softmaxes: SplitSoftmaxes,
    winners: Winners,
    histogram: Ref,
    counts: Ref,
) -> None:
    """Edits one split and finds its peak, which is +inf if a raw logit is not finite.

    It finds the split's winner and total weight only if the row needs them. The row's peak is not yet known, so those
    are relative to the split's peak.
    """
    row = lax.axis_index("row")
    split = lax.axis_index("split")
    options = RowOptions.read(table, row)

    @pl.when(options.kind > PADDING)
    def scan() -> None:
        loaded = splits.tokens.load(raw_logits.at[row], splits.start(split))
        is_touched = edit.is_touched(splits, edits, row, options, split)
        all_finite = jnp.abs(loaded).max() < jnp.inf
        raw = jnp.where(splits.owned(split), loaded, -jnp.inf)
        touched[row, split] = is_touched.astype(jnp.int32)
        wants_logprobs = options.wants_logprobs > 0

        if not processed_logprobs:

            @pl.when(wants_logprobs)
            def weigh_raw() -> None:
                raw_softmaxes.peaks[row, split] = raw_peak = raw.max()
                raw_softmaxes.totals[row, split] = jnp.exp(raw - raw_peak).sum()

        def edit_and_store() -> Array:
            edited = edit.apply_edits(splits, edits, row, options, split, raw, counts)
            edited_logits[row, split] = edited
            return edited

        logits = lax.cond(is_touched, edit_and_store, lambda: raw)
        peak = logits.max()
        softmaxes.peaks[row, split] = jnp.where(all_finite, peak, jnp.inf)
        depths = options.depths(logits, jnp.maximum(peak, -LARGEST))  # The whole split may be masked.

        @pl.when((options.kind == GREEDY) | (options.kind == DRAWN))
        def choose() -> None:
            ids = splits.ids(split)
            scores = lax.cond(options.kind == DRAWN, lambda: options.noise(ids) - depths, lambda: -depths)
            winners.scores[row, split], winners.ids[row, split] = best(scores, ids)

        @pl.when((options.kind == SEARCHED) | (wants_logprobs & processed_logprobs))
        def weigh() -> None:
            softmaxes.totals[row, split] = jnp.exp(-depths).sum()

        @pl.when((options.kind == SEARCHED) & (split == 0))
        def clear_histogram() -> None:
            histogram[row] = BINS.full(0)
