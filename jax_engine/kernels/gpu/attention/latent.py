"""Latent attention, on the kernels of ordinary attention: there is one KV head, whose value is the end of its key.

The pool is [pages, page_size, key_size] of bfloat16. XLA rotates the queries and writes the keys, because a token's
queries are too many for the registers of the kernel that does so elsewhere. Neither step has a sum.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from jax_engine.kernels.gpu.attention.attend import attend_to_pool
from jax_engine.kernels.gpu.attention.plan import SMALLEST_PAGE, SPARE_ROWS, HeadShape, choose_plan
from jax_engine.kernels.gpu.attention.tile import LOG2_E
from jax_engine.kernels.gpu.card import Card
from jax_engine.kernels.interface import Batch
from jax_engine.kernels.quantized_pool import Pool, PoolShape
from jax_engine.kernels.xla.attention import write_latents
from jax_engine.kernels.xla.backend import XlaBackend
from jax_engine.kernels.xla.layers import rotate

_ROTATED = 64  # The values must start at a whole tile of shared memory.
_LATENT_SIZES = (64, 128, 256, 512)


def pool_shape(pages: int, page_size: int, key_size: int, dtype: DTypeLike) -> PoolShape:
    """An unsupported shape gets XLA's pool, which is never typed bfloat16. XLA's attention can read either."""
    if dtype != jnp.bfloat16 or page_size % SMALLEST_PAGE or key_size - _ROTATED not in _LATENT_SIZES:
        return XlaBackend().latent_pool_shape(pages, page_size, key_size, dtype)
    return jax.ShapeDtypeStruct((pages, page_size, key_size), dtype)


@partial(jax.jit, static_argnames=("card", "batch_invariant", "scale"))
def attend_latent(
    card: Card,
    batch_invariant: bool,
    queries: Float[Array, "tokens heads key_size"],
    keys: Float[Array, "tokens key_size"],
    rotation: Float[Array, "tokens 2 half"],
    pool: Pool,
    batch: Batch,
    scale: float,
) -> tuple[Float[Array, "tokens heads latent_size"], Pool]:
    if pool.dtype != jnp.bfloat16 or 2 * rotation.shape[2] != _ROTATED:
        return XlaBackend().attend_latent(queries, keys, rotation, pool, batch, scale)
    tokens, head_count, key_size = queries.shape
    heads = HeadShape(head_count, 1, key_size, value_start=_ROTATED)
    positions = batch.page_table.shape[1] * pool.shape[1]
    plan = choose_plan(card, batch_invariant, heads, tokens, positions, window=positions, soft_cap=None)

    pool = write_latents(rotate(keys[:, None], rotation)[:, 0], pool, batch)
    scaled = (rotate(queries, rotation) * (scale * LOG2_E)).astype(pool.dtype)
    by_group = scaled.reshape(tokens, heads.groups, -1).swapaxes(0, 1).reshape(heads.groups, -1, key_size)
    rows = jnp.pad(by_group, ((0, 0), (0, SPARE_ROWS), (0, 0)))
    return attend_to_pool(plan, rows, pool[:, None, None], batch, sinks=None).astype(queries.dtype), pool
