"""The TPU back end."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_engine.kernels.interface import Batch, Dispatch, Packed
from jax_engine.kernels.quantized import Quantized
from jax_engine.kernels.tpu import attention, grouped
from jax_engine.kernels.tpu.interpreters import plain_interpreter, simulated_tpu
from jax_engine.kernels.xla.backend import XlaBackend
from jax_engine.kernels.xla.layers import rotate


def _precision(dtype: DTypeLike) -> AbstractContextManager[None]:
    """JAX's kernels take it from their context. By default, a TPU rounds float32 operands."""
    return jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default")


@dataclass(frozen=True)
class TpuBackend(XlaBackend):
    """With `interpret`, the kernels run on any device, in Pallas's interpreters."""

    interpret: bool = False

    name = "tpu"

    def describe(self) -> str:
        kernels = "JAX's kernels for attention and unquantised experts, XLA for quantised experts and the rest"
        return f"tpu ({'interpreted; ' if self.interpret else ''}{kernels})"

    def grouped_linear(self, inputs: Array, experts: Packed, dispatch: Dispatch) -> Array:
        if isinstance(experts.weights, Quantized):
            return super().grouped_linear(inputs, experts, dispatch)
        with _precision(experts.weights.dtype), simulated_tpu() if self.interpret else nullcontext():
            return grouped.multiply_grouped(inputs, experts.weights, experts, dispatch)

    def pool_shape(
        self, pages: int, kv_heads: int, page_size: int, head_size: int, dtype: DTypeLike
    ) -> jax.ShapeDtypeStruct:
        return attention.pool_shape(pages, kv_heads, page_size, head_size, dtype)

    def attend(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        rotation: Array,
        pool: Array,
        batch: Batch,
        scale: float,
        window: int,
    ) -> tuple[Array, Array]:
        pool = attention.write(rotate(keys, rotation), values, pool, batch)
        by_kv_head = rotate(queries, rotation).reshape(*keys.shape[:2], -1, keys.shape[2])
        with _precision(pool.dtype), plain_interpreter() if self.interpret else nullcontext():
            return attention.attend(by_kv_head, pool, batch, scale, window).reshape(queries.shape), pool
