"""Paged attention as loops with dynamic bounds, so that its cost follows the live tokens and pages.

The pool is [pages, kv_heads, 2, page_size, head_size]. It holds bfloat16 as uint16, because XLA on a CPU copies a whole
bfloat16 array to scatter into it. Latent attention's pool is [pages, page_size, key_size]. A `PoolView` lets the same
loops read either, or another back end's pool. A `QuantizedPool`'s codes have the same shapes, and its scales lack the
last axis.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jax_engine.kernels.indices import checked_index
from jax_engine.kernels.interface import Batch
from jax_engine.kernels.quantized_pool import Pool, PoolShape, QuantizedPool, decode, encode, is_quantized
from jax_engine.kernels.xla.layers import contract

_TILE_TOKENS = 16
_SPAN_TOKENS = 128
_NULL_PAGE = 0
# The running maximum starts here. It is finite, so that a fully masked span gives no NaN and changes nothing.
LOWEST = -1e38

# The state of an online softmax: the largest score, the sum of the weights, and the weighted sum of the values.
OnlineSoftmax = tuple[Array, Array, Array]


@dataclass(frozen=True)
class PoolView:
    """How to read a pool. `read` turns page ids into float32 keys and values, as [kv_heads, positions, size]."""

    read: Callable[[Array], tuple[Array, Array]]
    page_size: int
    kv_heads: int
    value_size: int


def pool_shape(shape: tuple[int, ...], dtype: DTypeLike) -> PoolShape:
    """A pool that holds values of this shape and type."""
    if is_quantized(dtype):
        return QuantizedPool.of_shapes(shape, shape[:-1], dtype)
    return jax.ShapeDtypeStruct(shape, jnp.uint16 if dtype == jnp.bfloat16 else jnp.float32)


def value_dtype(stored: jnp.dtype) -> jnp.dtype:
    """The type of the values in a pool that is stored as `stored`."""
    return jnp.dtype(jnp.bfloat16 if stored.itemsize == 2 else jnp.float32)


def _read(pool: Pool, pages: Array) -> Array:
    """These pages' values, in float32."""
    stored = jax.tree.map(lambda array: array[pages], pool)
    if isinstance(stored, QuantizedPool):
        return decode(stored.codes, stored.scales, stored.dtype)
    return lax.bitcast_convert_type(stored, value_dtype(stored.dtype)).astype(jnp.float32)


def write_at(pool: Pool, index: tuple[Array | slice, ...], entries: Array) -> Pool:
    """Rounds the entries to the pool's type, and stores them. The index leaves out the last axis."""
    if isinstance(pool, QuantizedPool):
        stored: Pool = QuantizedPool(*encode(entries, pool.dtype), pool.dtype)
    else:
        stored = lax.bitcast_convert_type(entries.astype(value_dtype(pool.dtype)), pool.dtype)
    return jax.tree.map(lambda array, new: array.at[index].set(new), pool, stored)


def _view(pool: Pool, head_size: int) -> PoolView:
    """The pool's last axis may be padded beyond `head_size`."""
    _, kv_heads, _, page_size, width = pool.shape

    def read(pages: Array) -> tuple[Array, Array]:
        entries = jnp.einsum("phkod->khpod", _read(pool, pages)).reshape(2, kv_heads, -1, width)
        keys, values = entries[..., :head_size]
        return keys, values

    return PoolView(read, page_size, kv_heads, head_size)


def slots(batch: Batch, page_size: int) -> tuple[Int[Array, " tokens"], Int[Array, " tokens"]]:
    """Returns each token's page and its offset in that page. Padding tokens get the null page."""
    owner = jnp.searchsorted(batch.starts[1:], jnp.arange(len(batch.positions)), side="right", method="compare_all")
    sequence, live = checked_index(owner, len(batch.page_table))
    page = jnp.where(live, batch.page_table[sequence, batch.positions // page_size], _NULL_PAGE)
    return page, batch.positions % page_size


def write(
    keys: Float[Array, "tokens kv_heads head_size"],
    values: Float[Array, "tokens kv_heads head_size"],
    pool: Pool,
    batch: Batch,
) -> Pool:
    page, offset = slots(batch, pool.shape[3])
    return write_at(pool, (page, slice(None), slice(None), offset), jnp.stack([keys, values], axis=2))


def _attend_tile(
    queries: Float[Array, "tile kv_heads group head_size"],
    positions: Int[Array, " tile"],
    horizons: Int[Array, " tile"] | None,
    pages: Int[Array, " pages"],
    pool: PoolView,
    window: int,
    soft_cap: float | None,
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "tile kv_heads group value_size"]:
    span_pages = max(1, _SPAN_TOKENS // pool.page_size)
    span = span_pages * pool.page_size
    first = jnp.maximum(positions.min() - window + 1, 0)
    last = (positions if horizons is None else horizons).max()

    def add_span(index: Array, state: OnlineSoftmax) -> OnlineSoftmax:
        peak, total, weighted = state
        # An entry past the table's end is also past `last`, so it is masked below.
        entry, _ = checked_index(index * span_pages + jnp.arange(span_pages), len(pages))
        columns = index * span + jnp.arange(span)
        # The positions that no query sees may hold any bits, and a weight of zero would not cancel a NaN.
        seen = ((columns >= first) & (columns <= last))[:, None]
        keys, values = (jnp.where(seen, part, 0) for part in pool.read(pages[entry]))
        distance = positions[:, None] - columns
        reached = distance >= 0 if horizons is None else columns <= horizons[:, None]
        visible = (reached & (distance < window))[:, None, None]
        scores = contract("thgd,hcd->thgc", queries, keys)
        if soft_cap is not None:
            scores = soft_cap * jnp.tanh(scores / soft_cap)
        scores = jnp.where(visible, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        rescale = jnp.exp(peak - new_peak)
        weights = jnp.exp(scores - new_peak)
        total = total * rescale + weights.sum(-1, keepdims=True)
        return new_peak, total, weighted * rescale + contract("thgc,hcd->thgd", weights, values)

    zeros = jnp.zeros_like(queries[..., :1])
    if sinks is None:
        peak, total = zeros + LOWEST, zeros
    else:
        peak, total = zeros + sinks.reshape(zeros.shape[1:]), zeros + 1
    start = (peak, total, jnp.zeros_like(queries[..., : pool.value_size]))
    _, total, weighted = lax.fori_loop(first // span, last // span + 1, add_span, start)
    return weighted / total


def attend(
    queries: Float[Array, "tokens heads head_size"],
    pool: Pool | PoolView,
    batch: Batch,
    window: int,
    *,
    soft_cap: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
    wanted: Bool[Array, " tokens"] | None = None,
) -> Float[Array, "tokens heads value_size"]:
    """Attends with queries that are already rotated and scaled, and whose keys are already in the pool.

    A soft cap turns each score into soft_cap * tanh(score / soft_cap). A head's sink is the score of one more key,
    which every token sees. It is not capped, and its value is zero. Tokens that are not `wanted` may be skipped.
    """
    tokens, heads, head_size = queries.shape
    view = pool if isinstance(pool, PoolView) else _view(pool, head_size)
    grouped = queries.reshape(tokens, view.kv_heads, -1, head_size)
    tile = min(_TILE_TOKENS, tokens)

    def first_wanted(token: Array) -> Array:
        if wanted is None:
            return token
        rows = jnp.arange(tokens, dtype=jnp.int32)
        return jnp.where(wanted & (rows >= token), rows, tokens).min()

    def next_tile(state: tuple[Array, Array]) -> tuple[Array, Array]:
        first, outputs = state
        sequence = jnp.argmax(batch.starts[1:] > first)
        end = jnp.minimum(first + tile, batch.starts[1:][sequence])
        # A short tile repeats its last token, whose result is then written more than once.
        rows, _ = checked_index(jnp.minimum(first + jnp.arange(tile), end - 1), tokens)
        pages = batch.page_table[sequence]
        horizons = None if batch.horizons is None else batch.horizons[rows]
        attended = _attend_tile(grouped[rows], batch.positions[rows], horizons, pages, view, window, soft_cap, sinks)
        return first_wanted(end), outputs.at[rows].set(attended)

    start = (first_wanted(jnp.int32(0)), jnp.zeros_like(grouped[..., : view.value_size]))
    _, outputs = lax.while_loop(lambda state: state[0] < batch.starts[-1], next_tile, start)
    return outputs.reshape(tokens, heads, view.value_size)


def write_latents(keys: Float[Array, "tokens key_size"], pool: Pool, batch: Batch) -> Pool:
    return write_at(pool, slots(batch, pool.shape[1]), keys)


def attend_latents(
    queries: Float[Array, "tokens heads key_size"], pool: Pool, batch: Batch, latent_size: int
) -> Float[Array, "tokens heads latent_size"]:
    """Like `attend`, where a value is the last `latent_size` features of its key."""
    _, page_size, key_size = pool.shape

    def read(pages: Array) -> tuple[Array, Array]:
        keys = _read(pool, pages).reshape(1, -1, key_size)
        return keys, keys[..., key_size - latent_size :]

    return attend(queries, PoolView(read, page_size, 1, latent_size), batch, batch.page_table.shape[1] * page_size)
