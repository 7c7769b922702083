"""Paged attention as loops with dynamic bounds, so that its cost follows the live tokens and pages.

The pool is [pages, kv_heads, 2, page_size, head_size]. It holds bfloat16 as uint16, because XLA on a CPU copies a whole
bfloat16 array to scatter into it.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jax_engine.kernels.indices import checked_index
from jax_engine.kernels.interface import Batch
from jax_engine.kernels.xla.layers import contract

_TILE_TOKENS = 16
_SPAN_TOKENS = 128
_NULL_PAGE = 0
# The running maximum starts here. It is finite, so that a fully masked span gives no NaN and changes nothing.
LOWEST = -1e38

# The state of an online softmax: the largest score, the sum of the weights, and the weighted sum of the values.
OnlineSoftmax = tuple[Array, Array, Array]


def value_dtype(stored: jnp.dtype) -> jnp.dtype:
    """The type of the values in a pool that is stored as `stored`."""
    return jnp.dtype(jnp.bfloat16 if stored == jnp.uint16 else jnp.float32)


def slots(batch: Batch, page_size: int) -> tuple[Int[Array, " tokens"], Int[Array, " tokens"]]:
    """Returns each token's page and its offset in that page. Padding tokens get the null page."""
    owner = jnp.searchsorted(batch.starts[1:], jnp.arange(len(batch.positions)), side="right", method="compare_all")
    sequence, live = checked_index(owner, len(batch.page_table))
    page = jnp.where(live, batch.page_table[sequence, batch.positions // page_size], _NULL_PAGE)
    return page, batch.positions % page_size


def write(
    keys: Float[Array, "tokens kv_heads head_size"],
    values: Float[Array, "tokens kv_heads head_size"],
    pool: Array,
    batch: Batch,
) -> Array:
    page, offset = slots(batch, pool.shape[3])
    entries = jnp.stack([keys, values], axis=2).astype(value_dtype(pool.dtype))
    return pool.at[page, :, :, offset].set(lax.bitcast_convert_type(entries, pool.dtype))


def _attend_tile(
    queries: Float[Array, "tile kv_heads group head_size"],
    positions: Int[Array, " tile"],
    pages: Int[Array, " pages"],
    pool: Array,
    window: int,
    soft_cap: float | None,
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "tile kv_heads group head_size"]:
    page_size = pool.shape[3]
    span_pages = max(1, _SPAN_TOKENS // page_size)
    span = span_pages * page_size
    last = positions.max()

    def add_span(index: Array, state: OnlineSoftmax) -> OnlineSoftmax:
        peak, total, weighted = state
        # An entry past the table's end is also past `last`, so it is masked below.
        entry, _ = checked_index(index * span_pages + jnp.arange(span_pages), len(pages))
        stored = jnp.einsum("phkod->khpod", pool[pages[entry]]).reshape(2, pool.shape[1], span, -1)
        columns = index * span + jnp.arange(span)
        written = jnp.where(columns[:, None] <= last, stored, 0)
        keys, values = lax.bitcast_convert_type(written, value_dtype(pool.dtype)).astype(jnp.float32)
        distance = positions[:, None] - columns
        visible = ((distance >= 0) & (distance < window))[:, None, None]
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
    first = jnp.maximum(positions.min() - window + 1, 0)
    if sinks is None:
        peak, total = zeros + LOWEST, zeros
    else:
        peak, total = zeros + sinks.reshape(zeros.shape[1:]), zeros + 1
    start = (peak, total, jnp.zeros_like(queries))
    _, total, weighted = lax.fori_loop(first // span, last // span + 1, add_span, start)
    return weighted / total


def attend(
    queries: Float[Array, "tokens heads head_size"],
    pool: Array,
    batch: Batch,
    window: int,
    *,
    soft_cap: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "tokens heads head_size"]:
    """Attends with queries that are already rotated and scaled, and whose keys are already in the pool.

    A soft cap turns each score into soft_cap * tanh(score / soft_cap). A head's sink is the score of one more key,
    which every token sees. It is not capped, and its value is zero.
    """
    tokens, _, head_size = queries.shape
    grouped = queries.reshape(tokens, pool.shape[1], -1, head_size)
    tile = min(_TILE_TOKENS, tokens)

    def next_tile(state: tuple[Array, Array]) -> tuple[Array, Array]:
        first, outputs = state
        sequence = jnp.argmax(batch.starts[1:] > first)
        end = jnp.minimum(first + tile, batch.starts[1:][sequence])
        # A short tile repeats its last token, whose result is then written more than once.
        rows, _ = checked_index(jnp.minimum(first + jnp.arange(tile), end - 1), tokens)
        pages = batch.page_table[sequence]
        attended = _attend_tile(grouped[rows], batch.positions[rows], pages, pool, window, soft_cap, sinks)
        return end, outputs.at[rows].set(attended)

    start = (jnp.int32(0), jnp.zeros_like(grouped))
    _, outputs = lax.while_loop(lambda state: state[0] < batch.starts[-1], next_tile, start)
    return outputs.reshape(queries.shape)
