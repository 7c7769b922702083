"""The XLA back end."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_engine.kernels.dispatch import sort_by_expert
from jax_engine.kernels.interface import (
    Backend,
    Batch,
    Dispatch,
    LogitEdits,
    Matrices,
    Normalization,
    Packed,
    Samples,
    SamplingOptions,
)
from jax_engine.kernels.xla import attention, linear, routing
from jax_engine.kernels.xla.layers import normalize, rotate
from jax_engine.kernels.xla.quantize import quantize
from jax_engine.kernels.xla.sample import sample


@dataclass(frozen=True)
class XlaBackend(Backend):
    """Runs every operation in plain JAX. The accelerators' back ends inherit what they do not replace."""

    name = "xla"
    padding_is_free = False

    def describe(self) -> str:
        return "xla"

    def quantize(self, weights: Array, peak_codes: Array, bits: int) -> tuple[Array, Array]:
        return quantize(weights, peak_codes, bits)

    def pack(self, matrices: Matrices) -> Packed:
        return linear.pack(matrices)

    def unpack(self, packed: Packed) -> Matrices:
        return linear.unpack(packed)

    def embed(self, tokens: Array, table: Packed) -> Array:
        return linear.embed(tokens, table)

    def linear(self, inputs: Array, packed: Packed, live: Array) -> tuple[Array, ...]:
        return tuple(part.astype(inputs.dtype) for part in linear.multiply(inputs, packed))

    def grouped_linear(self, inputs: Array, experts: Packed, dispatch: Dispatch) -> Array:
        return linear.multiply_grouped(inputs.astype(jnp.float32), experts, dispatch).astype(inputs.dtype)

    def route(self, logits: Array, top: int, renormalized: bool, live: Array) -> tuple[Array, Array]:
        return routing.route(logits, top, renormalized)

    def sort_by_expert(self, choices: Array, experts: int, live: Array) -> tuple[Dispatch, Array]:
        return sort_by_expert(choices, experts, live)

    def combine(self, outputs: Array, weights: Array, served: Array, live: Array) -> Array:
        return routing.combine(outputs, weights, served).astype(outputs.dtype)

    def norm(
        self, inputs: Array, update: Array | None, weight: Array, bias: Array | None, kind: Normalization, live: Array
    ) -> tuple[Array, Array]:
        wide_update = None if update is None else update.astype(jnp.float32)
        normed, total = normalize(inputs.astype(jnp.float32), wide_update, weight, bias, kind)
        return normed.astype(inputs.dtype), total.astype(inputs.dtype)

    def pool_shape(
        self, pages: int, kv_heads: int, page_size: int, head_size: int, dtype: DTypeLike
    ) -> jax.ShapeDtypeStruct:
        stored = jnp.uint16 if dtype == jnp.bfloat16 else jnp.float32
        return jax.ShapeDtypeStruct((pages, kv_heads, 2, page_size, head_size), stored)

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
        return attention.attend(rotate(queries, rotation) * scale, pool, batch, window).astype(queries.dtype), pool

    def sample(
        self,
        logits: Array,
        options: SamplingOptions,
        edits: LogitEdits,
        live: Array,
        top_count: int,
        processed_logprobs: bool,
    ) -> Samples:
        return sample(logits, options, edits, top_count, processed_logprobs)
