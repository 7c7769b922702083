"""The first kernel. If a row has no filter and wants no logprobs, no other kernel reads its logits."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_engine.kernels.gpu.launch import Ref
from jax_engine.kernels.gpu.sampler import edit
from jax_engine.kernels.gpu.sampler.filters import BINS
from jax_engine.kernels.gpu.sampler.reductions import best
from jax_engine.kernels.gpu.sampler.rows import DRAWN, GREEDY, LARGEST, PADDING, SEARCHED, Row
from jax_engine.kernels.gpu.sampler.splits import Masses, Splits, Winners
from jax_engine.kernels.interface import LogitEdits


def scan_kernel(
    splits: Splits,
    processed_logprobs: bool,
    table: Ref,
    raw_logits: Ref,
    edits: LogitEdits,
    edited_logits: Ref,
    touched: Ref,
    masses: Masses,
    raw_masses: Masses,
    winners: Winners,
    histogram: Ref,
    counts: Ref,
) -> None:
    """Edits one split and finds its peak, which is +inf if a raw logit is not finite. The rest is only on demand.

    The row's peak is not yet known, so scores and totals are measured from the split's own.
    """
    row, split = lax.axis_index("row"), lax.axis_index("split")
    options = Row.read(table, row)

    @pl.when(options.kind > PADDING)
    def scan() -> None:
        loaded = splits.tokens.load(raw_logits.at[row], splits.start(split))
        is_touched = edit.is_touched(splits, edits, row, options, split)
        all_sound = jnp.abs(loaded).max() < jnp.inf
        raw = jnp.where(splits.owned(split), loaded, -jnp.inf)
        touched[row, split] = is_touched.astype(jnp.int32)
        wants_logprobs = options.wants_logprobs > 0

        if not processed_logprobs:

            @pl.when(wants_logprobs)
            def weigh_raw() -> None:
                raw_masses.peaks[row, split] = raw_peak = raw.max()
                raw_masses.totals[row, split] = jnp.exp(raw - raw_peak).sum()

        def edit_and_store() -> Array:
            edited = edit.apply_edits(splits, edits, row, options, split, raw, counts)
            edited_logits[row, split] = edited
            return edited

        logits = lax.cond(is_touched, edit_and_store, lambda: raw)
        peak = logits.max()
        masses.peaks[row, split] = jnp.where(all_sound, peak, jnp.inf)
        depths = options.depths(logits, jnp.maximum(peak, -LARGEST))  # The whole split may be masked.

        @pl.when((options.kind == GREEDY) | (options.kind == DRAWN))
        def choose() -> None:
            ids = splits.ids(split)
            scores = lax.cond(options.kind == DRAWN, lambda: options.noise(ids) - depths, lambda: -depths)
            winners.scores[row, split], winners.ids[row, split] = best(scores, ids)

        @pl.when((options.kind == SEARCHED) | (wants_logprobs & processed_logprobs))
        def weigh() -> None:
            masses.totals[row, split] = jnp.exp(-depths).sum()

        @pl.when((options.kind == SEARCHED) & (split == 0))
        def clear_histogram() -> None:
            histogram[row] = BINS.full(0)
