"""The TPU back end."""

from contextlib import nullcontext
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_engine.kernels.interface import Batch, Dispatch, Packed
from jax_engine.kernels.quantized_pool import Pool, PoolShape, QuantizedPool, is_quantized
from jax_engine.kernels.tpu import attention, linear
from jax_engine.kernels.tpu.interpreters import plain_interpreter, simulated_tpu
from jax_engine.kernels.xla import attention as xla_attention
from jax_engine.kernels.xla.backend import XlaBackend
from jax_engine.kernels.xla.layers import rotate


@dataclass(frozen=True)
class TpuBackend(XlaBackend):
    """With `interpret`, the kernels run on any device, in Pallas's interpreters."""

    interpret: bool = False

    name = "tpu"

    def describe(self) -> str:
        return (
            f"tpu{' (interpreted)' if self.interpret else ''}: JAX's kernels for attention with heads of up to "
            f"{attention.HEAD_SIZE} and for unquantised experts; XLA for larger heads, sinks, an 8-bit cache, "
            "tokens that see later ones, quantised experts and the rest"
        )

    def embed(self, tokens: Array, table: Packed) -> Array:
        return linear.embed(tokens, table)

    def linear(self, inputs: Array, packed: Packed, live: Array) -> tuple[Array, ...]:
        return linear.multiply(inputs, packed)

    def grouped_linear(self, inputs: Array, experts: Packed, dispatch: Dispatch) -> Array:
        with simulated_tpu() if self.interpret else nullcontext():
            return linear.multiply_grouped(inputs, experts, dispatch)

    def pool_shape(self, pages: int, kv_heads: int, page_size: int, head_size: int, dtype: DTypeLike) -> PoolShape:
        if head_size > attention.HEAD_SIZE or is_quantized(dtype):
            return super().pool_shape(pages, kv_heads, page_size, head_size, dtype)
        return attention.pool_shape(pages, kv_heads, page_size, dtype)

    def attend(
        self,
        queries: Array,
        keys: Array | None,
        values: Array | None,
        rotation: Array,
        pool: Pool,
        batch: Batch,
        scale: float,
        window: int,
        sinks: Array | None = None,
    ) -> tuple[Array, Pool]:
        queries = rotate(queries, rotation)
        tokens, heads, head_size = queries.shape
        entries = None if keys is None or values is None else jnp.stack([rotate(keys, rotation), values], axis=2)
        if head_size > attention.HEAD_SIZE or isinstance(pool, QuantizedPool):
            pool = pool if entries is None else attention.write_in_xla_layout(entries, pool, batch)
            return xla_attention.attend(queries * scale, pool, batch, window, sinks=sinks), pool
        pool = pool if entries is None else attention.write(entries, pool, batch)
        kv_heads = attention.count_kv_heads(pool, heads) if keys is None else keys.shape[1]
        view = attention.view(pool, kv_heads, head_size)
        if sinks is not None:
            return xla_attention.attend(queries * scale, view, batch, window, sinks=sinks), pool
        by_kv_head = queries.reshape(tokens, kv_heads, -1, head_size)
        with plain_interpreter() if self.interpret else nullcontext():
            causal = attention.attend(by_kv_head, pool, batch, scale, window).reshape(queries.shape)
        if batch.horizons is None:
            return causal, pool
        # The kernel is causal, so XLA computes again the tokens that see later ones. Most steps have none.
        sees_ahead = batch.horizons > batch.positions
        ahead = xla_attention.attend(queries * scale, view, batch, window, wanted=sees_ahead)
        return jnp.where(sees_ahead[:, None, None], ahead, causal), pool
