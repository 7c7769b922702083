"""The TPU back end."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from jax_engine.kernels.interface import Batch, Dispatch, Packed
from jax_engine.kernels.quantized import Quantized
from jax_engine.kernels.tpu import attention, grouped
from jax_engine.kernels.xla.backend import XlaBackend
from jax_engine.kernels.xla.layers import rotate


@dataclass(frozen=True)
class TpuBackend(XlaBackend):
    """With `interpret`, the kernels run on any device, in Pallas's interpreters."""

    interpret: bool = False

    name = "tpu"

    def describe(self) -> str:
        kernels = "JAX's kernels for attention and unquantised experts, XLA for quantised experts and the rest"
        return f"tpu ({'interpreted; ' if self.interpret else ''}{kernels})"

    @contextmanager
    def _tracing(self, dtype: DTypeLike, interpreter: Any) -> Iterator[None]:
        """JAX's kernels take these two settings from their context. By default, a TPU rounds float32 operands."""
        with (
            jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default"),
            pltpu.force_tpu_interpret_mode(interpreter) if self.interpret else nullcontext(),
        ):
            yield

    def grouped_linear(self, inputs: Array, experts: Packed, dispatch: Dispatch) -> Array:
        if isinstance(experts.weights, Quantized):
            return super().grouped_linear(inputs, experts, dispatch)
        with self._tracing(experts.weights.dtype, pltpu.InterpretParams()):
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
        # This kernel reshapes a reference, which Pallas's plain interpreter can follow and its simulated TPU cannot.
        with self._tracing(pool.dtype, interpreter=True):
            return attention.attend(by_kv_head, pool, batch, scale, window).reshape(queries.shape), pool
