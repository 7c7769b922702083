"""Applies a row's mask, biases and penalties to one split."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Bool, Float, Int

from jax_engine.kernels.gpu.indexed import gather, scatter_add
from jax_engine.kernels.gpu.launch import Ref
from jax_engine.kernels.gpu.registers import Vector
from jax_engine.kernels.gpu.sampler.reductions import for_each_chosen
from jax_engine.kernels.gpu.sampler.rows import GIVEN, RowOptions
from jax_engine.kernels.gpu.sampler.splits import VocabularySplits
from jax_engine.kernels.interface import LogitEdits

_WORD = 32
_HISTORY_STEP = Vector(1024)


def is_touched(
    splits: VocabularySplits, edits: LogitEdits, row: Array, options: RowOptions, split: Array
) -> Bool[Array, ""]:
    """Whether any edit may change the split."""
    vector = Vector.holding(splits.size // _WORD)
    first_ids = split * splits.size + vector.places() * _WORD
    tokens_left = jnp.minimum((split + 1) * splits.size, splits.vocabulary) - first_ids
    words = gather(edits.allowed.at[row], [lax.div(first_ids, _WORD)], tokens_left > 0, vector.layout).astype(jnp.int32)
    # The shift drops the last word's bits that lie past the vocabulary.
    banned = ~words << (_WORD - lax.clamp(1, tokens_left, _WORD))
    is_masked = ((banned != 0) & (tokens_left > 0)).astype(jnp.int32).max() > 0
    return (options.kind > GIVEN) & (is_masked | (options.bias_count > 0) | (options.history_length > 0))


def _add_biases(
    splits: VocabularySplits,
    edits: LogitEdits,
    row: Array,
    options: RowOptions,
    split: Array,
    logits: Float[Array, " size"],
) -> Float[Array, " size"]:
    """Adds the biases one at a time, so that two for the same token are summed in a fixed order."""
    vector = Vector.holding(edits.bias_ids.shape[1])
    places = vector.places()
    known = places < options.bias_count
    offsets = gather(edits.bias_ids.at[row], [places], known, vector.layout) - splits.start(split)

    def add(place: Array, logits: Array) -> Array:
        offset = edits.bias_ids[row, place] - splits.start(split)
        return jnp.where(splits.tokens.places() == offset, logits + edits.bias_values[row, place], logits)

    return for_each_chosen(places, known & (offsets >= 0) & (offsets < splits.size), add, logits)


def _occurrences(
    splits: VocabularySplits, edits: LogitEdits, row: Array, split: Array, first: Array, end: Array, counts: Ref
) -> Int[Array, " size"]:
    """How often each of the split's tokens is in this part of the row's history."""
    page_size = edits.history.shape[1]
    layout = _HISTORY_STEP.layout
    counts[...] = splits.tokens.full(0)

    @pl.loop(0, pl.cdiv(end - first, _HISTORY_STEP.size))
    def count(step: Array) -> None:
        places = first + step * _HISTORY_STEP.size + _HISTORY_STEP.places()
        known = places < end
        pages = gather(edits.history_pages.at[row], [lax.div(places, page_size)], known, layout)
        offsets = gather(edits.history, [pages, lax.rem(places, page_size)], known, layout) - splits.start(split)
        in_split = known & (offsets >= 0) & (offsets < splits.size)
        scatter_add(counts, offsets, in_split.astype(jnp.int32), layout)

    return splits.tokens.load(counts)


def apply_edits(
    splits: VocabularySplits,
    edits: LogitEdits,
    row: Array,
    options: RowOptions,
    split: Array,
    logits: Float[Array, " size"],
    counts: Ref,
) -> Float[Array, " size"]:
    """It runs only where `is_touched`, so a new kind of edit needs a condition there too.

    `counts` is scratch in shared memory, with an integer for each of the split's tokens.
    """
    logits = _add_biases(splits, edits, row, options, split, logits)

    def penalise() -> Array:
        length = options.history_length
        prompt_length = jnp.minimum(options.prompt_length, length)
        repetition = options.repetition_penalty
        seen = _occurrences(splits, edits, row, split, jnp.int32(0), jnp.where(repetition == 1, 0, length), counts)
        scaled = jnp.where(seen > 0, logits * jnp.where(logits > 0, 1 / repetition, repetition), logits)
        generated = _occurrences(splits, edits, row, split, prompt_length, length, counts)
        lowered = scaled - options.frequency_penalty * generated.astype(jnp.float32) - options.presence_penalty
        return jnp.where(generated > 0, lowered, scaled)

    logits = lax.cond(options.history_length > 0, penalise, lambda: logits)
    ids = splits.ids(split)
    # Only a row that is shorter than one split needs a mask here, and a mask costs registers.
    in_row = splits.owned(split) if splits.count == 1 else splits.tokens.full(True)
    words = gather(edits.allowed.at[row], [ids >> 5], in_row, splits.tokens.layout).astype(jnp.int32)
    return jnp.where((words >> (ids & (_WORD - 1))) & 1 == 1, logits, -jnp.inf)
