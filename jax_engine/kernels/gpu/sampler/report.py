"""Logprobs, ranks and the best alternatives: each split reports on its own tokens, and one block merges a row's."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_engine.kernels.gpu.launch import Ref, load, store
from jax_engine.kernels.gpu.sampler.rows import LOWEST, Logits, Rows, Splits, best, each_row
from jax_engine.kernels.gpu.sampler.verdict import Verdict
from jax_engine.kernels.indices import checked_index


class Shares(NamedTuple):
    """Each split's part of a report."""

    chosen: Ref  # [rows, splits], the logit of the row's token
    peaks: Ref  # [rows, splits]
    totals: Ref  # [rows, splits], of exp(logit - the split's peak)
    ahead: Ref  # [rows, splits], how many tokens rank before the row's
    top_logits: Ref  # [rows, splits, depth], falling
    top_ids: Ref  # [rows, splits, depth]


class Report(NamedTuple):
    """The last fields of `Samples`."""

    logprobs: Ref
    ranks: Ref
    top_ids: Ref
    top_logprobs: Ref


def share_kernel(splits: Splits, processed: bool, rows: Rows, logits: Logits, verdict: Verdict, shares: Shares) -> None:
    split = pl.program_id(1)

    def reported(row: Array, split: Array, ids: Array) -> Array:
        if not processed:
            return load(logits.raw, (row, ids), ids < splits.vocabulary, -jnp.inf)
        scaled = (logits.read(row, split, ids)[1] - load(verdict.origin, (row,))) * load(rows.sharpness, (row,))
        return jnp.where(scaled >= load(verdict.floor, (row,)), scaled, -jnp.inf)

    @each_row(rows.wants_logprobs, 1)
    def _(row: Array) -> None:
        ids, token = splits.ids(split), load(verdict.tokens, (row,))
        values, chosen = reported(row, split, ids), reported(row, lax.div(token, jnp.int32(splits.size)), token)
        peak = jnp.maximum(values.max(), LOWEST)
        ahead = (values > chosen) | ((values == chosen) & (ids < token))
        sums = chosen, peak, jnp.exp(values - peak).sum(), ahead.astype(jnp.int32).sum()
        for ref, value in zip(shares[:4], sums, strict=True):
            store(ref, (row, split), value)

        def take_best(place: Array, left: Array) -> Array:
            value, id = best(left, ids)
            store(shares.top_logits, (row, split, place), value)
            store(shares.top_ids, (row, split, place), id)
            return jnp.where(ids == id, -jnp.inf, left)

        lax.fori_loop(0, shares.top_ids.shape[2], take_best, values)


def merge_kernel(splits: Splits, rows: Rows, shares: Shares, report: Report) -> None:
    row = pl.program_id(0)

    @pl.when(load(rows.wants_logprobs, (row,)) > 0)
    def _() -> None:
        peaks, lanes = splits.across(shares.peaks, row, -jnp.inf), splits.lanes()
        peak = peaks.max()
        log_total = jnp.log((splits.across(shares.totals, row, 0) * jnp.exp(peaks - peak)).sum())
        store(report.logprobs, (row,), splits.across(shares.chosen, row, -jnp.inf).max() - peak - log_total)
        store(report.ranks, (row,), 1 + splits.across(shares.ahead, row, 0).sum())

        def take_best(place: Array, taken: Array) -> Array:
            left = (lanes < splits.count) & (taken < shares.top_ids.shape[2])
            ids = load(shares.top_ids, (row, lanes, taken), left, splits.vocabulary)
            value, id = best(load(shares.top_logits, (row, lanes, taken), left, -jnp.inf), ids)
            store(report.top_logprobs, (row, place), value - peak - log_total)
            store(report.top_ids, (row, place), checked_index(id, splits.vocabulary)[0])
            return taken + (ids == id).astype(jnp.int32)

        lax.fori_loop(0, report.top_ids.shape[1], take_best, jnp.zeros_like(lanes))
