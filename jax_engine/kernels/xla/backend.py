"""The XLA back end."""

from dataclasses import dataclass
from itertools import accumulate

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_engine.kernels.interface import Backend, Batch, LogitEdits, Matrices, Packed, Samples, SamplingOptions
from jax_engine.kernels.xla import attention
from jax_engine.kernels.xla.layers import contract, fuse, rms_norm, rotate
from jax_engine.kernels.xla.sample import sample


def _split(joined: Array, packed: Packed, axis: int) -> tuple[Array, ...]:
    return tuple(jnp.split(joined, list(accumulate(packed.outputs[:-1])), axis))


@dataclass(frozen=True)
class XlaBackend(Backend):
    name = "xla"
    padding_is_free = False

    def describe(self) -> str:
        return "xla"

    def pack(self, matrices: Matrices) -> Packed:
        weights = matrices.weights
        bias = jnp.concatenate(matrices.biases).astype(jnp.float32) if matrices.biases else None
        return Packed(jnp.concatenate(weights), bias, weights[0].shape[1], tuple(map(len, weights)), matrices.fusion)

    def unpack(self, packed: Packed) -> Matrices:
        biases = () if packed.bias is None else _split(packed.bias.astype(packed.values.dtype), packed, 0)
        return Matrices(_split(packed.values, packed, 0), biases, packed.fusion)

    def embed(self, tokens: Array, table: Packed) -> Array:
        # On a CPU, a gather from bfloat16 would first convert the whole table.
        bits = lax.bitcast_convert_type(table.values, jnp.dtype(f"uint{table.values.dtype.itemsize * 8}"))
        return lax.bitcast_convert_type(bits[tokens], table.values.dtype).astype(jnp.float32)

    def linear(self, inputs: Array, packed: Packed, live: Array) -> tuple[Array, ...]:
        product = contract("ri,oi->ro", inputs, packed.values)
        return fuse(_split(product if packed.bias is None else product + packed.bias, packed, 1), packed.fusion)

    def norm(
        self, inputs: Array, update: Array | None, weight: Array, epsilon: float, live: Array
    ) -> tuple[Array, Array]:
        return rms_norm(inputs, update, weight, epsilon)

    def pool_shape(
        self, pages: int, kv_heads: int, page_size: int, head_size: int, dtype: DTypeLike
    ) -> jax.ShapeDtypeStruct:
        stored = jnp.uint16 if dtype == jnp.bfloat16 else jnp.float32
        return jax.ShapeDtypeStruct((pages, kv_heads, 2, page_size, head_size), stored)

    def attend(
        self, queries: Array, keys: Array, values: Array, rotation: Array, pool: Array, batch: Batch, scale: float
    ) -> tuple[Array, Array]:
        pool = attention.write(rotate(keys, rotation), values, pool, batch)
        return attention.attend(rotate(queries, rotation) * scale, pool, batch), pool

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
