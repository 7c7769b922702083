"""An encoder's attention, as loops with dynamic bounds, so that its cost follows the live tokens.

Queries and keys are cut into tiles from the start of their own sequence, so neither its neighbours nor its place in the
step changes the order of a sum. Only a few tiles' scores exist at a time.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jax_engine.kernels.dispatch import pad_to_tiles
from jax_engine.kernels.indices import checked_index
from jax_engine.kernels.interface import Dispatch, PartialAttention
from jax_engine.kernels.xla.attention import LOWEST, OnlineSoftmax
from jax_engine.kernels.xla.layers import contract

_TILE_TOKENS = 64
_TILES_AT_ONCE = 32
_BLOCK_TILE_KEYS = 512


def _with_span(state: OnlineSoftmax, scores: Array, values: Array, subscripts: str) -> OnlineSoftmax:
    peak, total, weighted = state
    new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
    rescale = jnp.exp(peak - new_peak)
    weights = jnp.exp(scores - new_peak)
    total = total * rescale + weights.sum(-1, keepdims=True)
    return new_peak, total, weighted * rescale + contract(subscripts, weights, values)


def _attend_tiles(
    queries: Float[Array, "tiles height heads head_size"],
    keys: Float[Array, "tokens heads head_size"],
    values: Float[Array, "tokens heads head_size"],
    firsts: Int[Array, " tiles"],
    lengths: Int[Array, " tiles"],
    scale: float,
) -> Float[Array, "tiles height heads head_size"]:
    """Each tile's sequence starts at the token in `firsts`."""
    height = queries.shape[1]

    def add_span(index: Array, state: OnlineSoftmax) -> OnlineSoftmax:
        columns = index * height + jnp.arange(height)
        visible = columns < lengths[:, None]
        tokens, _ = checked_index(firsts[:, None] + columns, len(keys))
        # Another sequence's values may hold any bits, and a weight of zero would not cancel a NaN.
        span_values = jnp.where(visible[..., None, None], values[tokens], 0)
        scores = contract("nthd,nchd->nthc", queries, keys[tokens]) * scale
        scores = jnp.where(visible[:, None, None], scores, -jnp.inf)
        return _with_span(state, scores, span_values, "nthc,nchd->nthd")

    weighted = jnp.zeros_like(queries, jnp.float32)
    total = weighted[..., :1]
    _, total, weighted = lax.fori_loop(0, -(-lengths.max() // height), add_span, (total + LOWEST, total, weighted))
    return weighted / total


def attend_bidirectional(
    queries: Float[Array, "tokens heads head_size"],
    keys: Float[Array, "tokens heads head_size"],
    values: Float[Array, "tokens heads head_size"],
    starts: Int[Array, " bounds"],
    scale: float,
) -> Float[Array, "tokens heads head_size"]:
    count = len(queries)
    lengths = jnp.diff(starts)
    height = min(_TILE_TOKENS, count)
    # A sequence takes the place of an expert, and its tokens are already sorted.
    tiles = pad_to_tiles(Dispatch(jnp.arange(count), lengths), height)
    at_once = min(_TILES_AT_ONCE, -(-count // height))

    def add_group(group: Array, outputs: Array) -> Array:
        members, exists = checked_index(group * at_once + jnp.arange(at_once), len(tiles.rows))
        rows = tiles.rows[members]
        valid = tiles.valid[members] & exists[:, None]
        sequences = tiles.experts[members]
        live_lengths = jnp.where(valid[:, 0], lengths[sequences], 0)
        attended = _attend_tiles(queries[rows], keys, values, starts[sequences], live_lengths, scale)
        return outputs.at[rows].add(jnp.where(valid[..., None, None], attended, 0))

    outputs = lax.fori_loop(0, -(-tiles.live // at_once), add_group, jnp.zeros_like(queries, jnp.float32))
    return outputs.astype(queries.dtype)


def attend_block(
    queries: Float[Array, "rows heads head_size"],
    keys: Float[Array, "rows heads head_size"],
    values: Float[Array, "rows heads head_size"],
    live_keys: Int[Array, ""],
    scale: float,
    dtype: DTypeLike,
) -> PartialAttention:
    height = min(_BLOCK_TILE_KEYS, len(keys))

    def add_span(index: Array, state: OnlineSoftmax) -> OnlineSoftmax:
        columns = index * height + jnp.arange(height)
        visible = columns < live_keys
        rows, _ = checked_index(columns, len(keys))
        span_values = jnp.where(visible[:, None, None], values[rows], 0).astype(dtype)
        scores = contract("thd,chd->htc", queries, keys[rows].astype(dtype)) * scale
        return _with_span(state, jnp.where(visible, scores, -jnp.inf), span_values, "htc,chd->htd")

    weighted = jnp.zeros_like(queries, jnp.float32).swapaxes(0, 1)
    total = weighted[..., :1]
    peak, total, weighted = lax.fori_loop(0, -(-live_keys // height), add_span, (total + LOWEST, total, weighted))
    return PartialAttention((weighted / total).swapaxes(0, 1), (peak + jnp.log(total))[..., 0].T)
