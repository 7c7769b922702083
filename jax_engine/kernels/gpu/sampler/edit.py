"""Applies a row's mask, biases and penalties to one split, which it sees as a table with a line for each mask word."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jax_engine.kernels.gpu.launch import Ref, dot, load, store
from jax_engine.kernels.gpu.sampler.rows import GREEDY, Rows, Splits, each_row
from jax_engine.kernels.interface import LogitEdits, SamplingOptions

WORD = 32
_STEP = 32  # biases or tokens of history at once

Table = Float[Array, "lines 32"]


def _scatter_sum(ids: Int[Array, " step"], values: Float[Array, " step"], lines: Int[Array, " lines"]) -> Table:
    """Adds values at their ids by a product of one-hot matrices, which needs no atomics and no array to clear.

    The values must be exact in bfloat16.
    """
    in_line = (lines[:, None] == (ids >> 5)[None, :]).astype(jnp.float32)
    in_column = (ids & WORD - 1)[:, None] == jnp.arange(WORD)[None, :]
    return dot(in_line, jnp.where(in_column, values[:, None], 0).astype(jnp.bfloat16))


def _biases(edits: LogitEdits, row: Array, count: Array, lines: Int[Array, " lines"]) -> Table:
    def add(step: Array, sums: Table) -> Table:
        places = step * _STEP + jnp.arange(_STEP)
        ids, values = (load(ref, (row, places), places < count) for ref in (edits.bias_ids, edits.bias_values))
        for _ in range(3):  # A float32 is the exact sum of three bfloat16s.
            part = lax.bitcast_convert_type(lax.bitcast_convert_type(values, jnp.int32) & -(2**16), jnp.float32)
            sums, values = sums + _scatter_sum(ids, part, lines), values - part
        return sums

    return lax.fori_loop(0, pl.cdiv(count, _STEP), add, jnp.zeros((len(lines), WORD), jnp.float32))


def _occurrences(edits: LogitEdits, row: Array, first: Array, end: Array, lines: Int[Array, " lines"]) -> Table:
    page_size = jnp.int32(edits.history.shape[1])

    def add(step: Array, counts: Table) -> Table:
        places = first + step * _STEP + jnp.arange(_STEP)
        known = places < end
        pages = load(edits.history_pages, (row, lax.div(places, page_size)), known)
        ids = load(edits.history, (pages, lax.rem(places, page_size)), known)
        return counts + _scatter_sum(ids, known.astype(jnp.float32), lines)

    return lax.fori_loop(0, pl.cdiv(end - first, _STEP), add, jnp.zeros((len(lines), WORD), jnp.float32))


def touched_splits(
    splits: Splits, rows: Rows, options: SamplingOptions, edits: LogitEdits
) -> Int[Array, "rows splits"]:
    spare_words = splits.count * splits.size // WORD - edits.allowed.shape[1]
    banned = jnp.pad(~edits.allowed, [(0, 0), (0, spare_words)]).reshape(len(edits.allowed), splits.count, -1)
    touched = banned.any(-1) | ((options.bias_count > 0) | (options.history_length > 0))[:, None]
    return (touched & (rows.kind >= GREEDY)[:, None]).astype(jnp.int32)


def edit_kernel(
    splits: Splits, options: SamplingOptions, edits: LogitEdits, raw: Ref, touched: Ref, edited: Ref
) -> None:
    split = pl.program_id(1)

    @each_row(touched, 1, split)
    def _(row: Array) -> None:
        lines = split * (splits.size // WORD) + jnp.arange(splits.size // WORD)
        bias_count, length = load(options.bias_count, (row,)), load(options.history_length, (row,))
        columns = jnp.arange(WORD)[None, :]
        ids = lines[:, None] * WORD + columns
        logits = load(raw, (row, ids), ids < splits.vocabulary) + _biases(edits, row, bias_count, lines)

        repetition, presence, frequency = (
            load(ref, (row,))
            for ref in (options.repetition_penalty, options.presence_penalty, options.frequency_penalty)
        )
        prompt_length = jnp.minimum(load(options.prompt_length, (row,)), length)
        counts = _occurrences(edits, row, prompt_length, length, lines)
        in_prompt = _occurrences(edits, row, jnp.int32(0), jnp.where(repetition == 1, 0, prompt_length), lines)
        repeated = jnp.where(logits > 0, logits / repetition, logits * repetition)
        logits = jnp.where(counts + in_prompt > 0, repeated, logits)
        logits = jnp.where(counts > 0, logits - frequency * counts - presence, logits)

        words = load(edits.allowed, (row, lines), lines < edits.allowed.shape[1])
        logits = jnp.where((words[:, None] >> columns.astype(jnp.uint32)) & 1 == 1, logits, -jnp.inf)
        store(edited, (row, ids), logits, ids < splits.vocabulary)
