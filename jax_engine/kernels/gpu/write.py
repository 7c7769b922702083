"""Writes keys and values to their slots of the pool, in place."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float

from jax_engine.kernels.gpu.launch import Ref, launch, load, padded, store
from jax_engine.kernels.interface import Batch
from jax_engine.kernels.xla import attention

_HEADS = 4  # in one block


def _write_token(live: Ref, pages: Ref, slots: Ref, entries: Ref, _aliased: Ref, pool: Ref) -> None:
    token = pl.program_id(0)
    heads = pl.program_id(1) * _HEADS + jnp.arange(_HEADS)[:, None, None]
    kv_heads, head_size = entries.shape[1], entries.shape[3]

    @pl.when(token < live[0])
    def _() -> None:
        kinds, lanes = jnp.arange(2)[:, None], jnp.arange(padded(head_size))
        real = (heads < kv_heads) & (lanes < head_size)
        entry = load(entries, (token, heads, kinds, lanes), real)
        store(pool, (pages[token], heads, kinds, slots[token], lanes), entry, real)


def write(
    keys: Float[Array, "tokens kv_heads head_size"],
    values: Float[Array, "tokens kv_heads head_size"],
    pool: Array,
    batch: Batch,
    interpret: bool,
) -> Array:
    tokens, kv_heads, _ = keys.shape
    entries = jnp.stack([keys, values], axis=2).astype(attention.value_dtype(pool.dtype)).view(pool.dtype)
    return launch(
        _write_token,
        name="write_kv",
        grid=(tokens, pl.cdiv(kv_heads, _HEADS)),
        out_shape=jax.ShapeDtypeStruct(pool.shape, pool.dtype),
        warps=4,
        stages=1,
        interpret=interpret,
        aliases={4: 0},
    )(batch.starts[-1:], *attention.slots(batch, pool.shape[3]), entries, pool)
