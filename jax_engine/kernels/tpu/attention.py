"""Paged attention through JAX's ragged kernel.

The pool is [pages, page_size, 2 * kv_heads, head_size], with each head's key beside its value. The kernel takes only
whole tiles of the last two axes, so they are padded with zeros. It masks the slots past a sequence's end with a
select, and stores only that sequence's rows, so a NaN cannot leak from a stale page or from another sequence.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jax_engine.kernels.indices import checked_index
from jax_engine.kernels.interface import Batch
from jax_engine.kernels.quantized_pool import Pool as XlaPool
from jax_engine.kernels.xla.attention import PoolView, slots, write_at

HEAD_SIZE = 128  # Smaller heads are padded to this. With larger ones, the kernel's strided loads do not compile.
_SUBLANES = 8
_BLOCK_QUERIES = 32
_BLOCK_KEYS = 256
_TABLE_ENTRIES = 2**17  # The kernel keeps its page table in scalar memory, and this is half of that memory's 1 MiB.

Pool = Float[Array, "pool_pages page_size padded_kv_heads_twice padded_head_size"]


def _padded_kv_heads(kv_heads: int) -> int:
    tile = min(1 << (kv_heads - 1).bit_length(), _SUBLANES)
    return kv_heads + -kv_heads % tile


def pool_shape(pages: int, kv_heads: int, page_size: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((pages, page_size, 2 * _padded_kv_heads(kv_heads), HEAD_SIZE), dtype)


def count_kv_heads(pool: Pool, heads: int) -> int:
    """The KV heads of a layer that has no keys to show them: the divisor of `heads` that is padded as the pool is."""
    divisors = [count for count in range(1, heads + 1) if heads % count == 0]
    counts = [count for count in divisors if 2 * _padded_kv_heads(count) == pool.shape[2]]
    if len(counts) != 1:
        raise ValueError(
            f"the TPU back end cannot tell which of {counts} KV heads a shared pool has; use kernel_backend='xla'"
        )
    return counts[0]


def view(pool: Pool, kv_heads: int, head_size: int) -> PoolView:
    """Lets XLA's attention read the pool, for what the kernel cannot compute."""

    def read(pages: Array) -> tuple[Array, Array]:
        entries = pool[pages].reshape(-1, pool.shape[2] // 2, 2, HEAD_SIZE)[:, :kv_heads, :, :head_size]
        keys, values = jnp.einsum("chkd->khcd", entries).astype(jnp.float32)
        return keys, values

    return PoolView(read, pool.shape[1], kv_heads, head_size)


def _padded(heads: Float[Array, "tokens kv_heads group head_size"], pool: Pool) -> Float[Array, "tokens _ _"]:
    tokens, kv_heads, _, head_size = heads.shape
    padding = [(0, 0), (0, pool.shape[2] // 2 - kv_heads), (0, 0), (0, HEAD_SIZE - head_size)]
    return jnp.pad(heads.astype(pool.dtype), padding).reshape(tokens, -1, HEAD_SIZE)


def write(entries: Float[Array, "tokens kv_heads 2 head_size"], pool: Pool, batch: Batch) -> Pool:
    return pool.at[slots(batch, pool.shape[1])].set(_padded(entries, pool))


def write_in_xla_layout(entries: Float[Array, "tokens kv_heads 2 head_size"], pool: XlaPool, batch: Batch) -> XlaPool:
    """Writes to a pool in the XLA back end's layout, for 8 bits and for heads that are too large for the kernel.

    The scatter indexes every axis but the last. With larger windows and one KV head, a TPU transposes the whole pool.
    """
    page, offset = (index[:, None, None] for index in slots(batch, pool.shape[3]))
    return write_at(pool, (page, jnp.arange(pool.shape[1])[:, None], jnp.arange(2), offset), entries)


def _visible_pages(
    batch: Batch, page_size: int, window: int
) -> tuple[Int[Array, "sequences pages"], Int[Array, " sequences"]]:
    """Returns the page table and lengths without the pages behind the window, which the kernel would read."""
    tokens = len(batch.positions)
    pages = batch.page_table.shape[1]
    last, _ = checked_index(batch.starts[1:] - 1, tokens)
    lengths = batch.positions[last] + 1
    if window >= pages * page_size:
        return batch.page_table, lengths
    max_visible = min(pages, (window + tokens) // page_size + 2)
    behind = jnp.maximum(lengths - jnp.diff(batch.starts) - window + 1, 0) // page_size
    # An entry past the table's end is also past the sequence's length, so the kernel masks it.
    entries, _ = checked_index(behind[:, None] + jnp.arange(max_visible), pages)
    return jnp.take_along_axis(batch.page_table, entries, axis=1), lengths - behind * page_size


def attend(
    queries: Float[Array, "tokens kv_heads group head_size"], pool: Pool, batch: Batch, scale: float, window: int
) -> Float[Array, "tokens kv_heads group head_size"]:
    """Attends with queries that are already rotated, and whose keys are already in the pool.

    The kernel's page table has a limited size, so each launch takes only as many sequences as fit in it.
    """
    tokens, kv_heads, group, head_size = queries.shape
    page_size = pool.shape[1]
    padded = _padded(queries, pool)
    table, lengths = _visible_pages(batch, page_size, window)
    sequences, pages = table.shape
    at_once = min(sequences, max(1, _TABLE_ENTRIES // pages))

    def add_sequences(launch: Array, outputs: Array) -> Array:
        bounds = jnp.minimum(launch * at_once + jnp.arange(at_once + 1), sequences)
        starts = batch.starts[bounds]
        chosen, _ = checked_index(bounds[:-1], sequences)  # A sequence past the last one has no tokens.
        attended = ragged_paged_attention(
            jnp.roll(padded, -starts[0], axis=0),
            pool,
            lengths[chosen],
            table[chosen],
            starts - starts[0],
            (starts[:-1] < starts[-1]).sum(keepdims=True),
            sm_scale=scale,
            sliding_window=window,
            num_kv_pages_per_block=min(pages, max(1, _BLOCK_KEYS // page_size)),
            num_queries_per_block=min(tokens, _BLOCK_QUERIES),
        )
        written = (jnp.arange(tokens) >= starts[0]) & (jnp.arange(tokens) < starts[-1])
        return jnp.where(written[:, None, None], jnp.roll(attended, starts[0], axis=0), outputs)

    # The kernel is never called with no sequence: it would start a copy that nothing waits for.
    live = (batch.starts[:-1] < batch.starts[-1]).sum()
    with jax.default_matmul_precision("highest" if pool.dtype == jnp.float32 else "default"):
        outputs = lax.fori_loop(0, -(-live // at_once), add_sequences, jnp.zeros_like(padded))
    return outputs.reshape(tokens, -1, group, HEAD_SIZE)[:, :kv_heads, :, :head_size].astype(jnp.float32)
