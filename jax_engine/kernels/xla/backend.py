"""The XLA back end."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_engine.kernels.dispatch import sort_by_expert
from jax_engine.kernels.indices import checked_index
from jax_engine.kernels.interface import (
    Addends,
    Backend,
    Batch,
    ConvolutionActivation,
    Dispatch,
    Fusion,
    LogitEdits,
    Matrices,
    Normalization,
    Packed,
    PartialAttention,
    Recurrence,
    RecurrenceWeights,
    Samples,
    SamplingOptions,
    SigmoidRouter,
    StateBatch,
)
from jax_engine.kernels.quantized_pool import Pool, PoolShape
from jax_engine.kernels.xla import attention, convolution, linear, recurrent, routing
from jax_engine.kernels.xla.bidirectional import attend_bidirectional, attend_block
from jax_engine.kernels.xla.layers import fuse, gated_norm, normalize, rotate
from jax_engine.kernels.xla.quantize import quantize
from jax_engine.kernels.xla.sample import sample


@dataclass(frozen=True)
class XlaBackend(Backend):
    """Runs every operation in plain JAX. The accelerators' back ends inherit what they do not replace."""

    name = "xla"
    padding_is_free = False

    def describe(self) -> str:
        return "xla"

    def quantize(self, weights: Array, importance: Array, peak_codes: Array, bits: int) -> tuple[Array, Array]:
        return quantize(weights, importance, peak_codes, bits)

    def pack(self, matrices: Matrices) -> Packed:
        return linear.pack(matrices)

    def unpack(self, packed: Packed) -> Matrices:
        return linear.unpack(packed)

    def embed(self, tokens: Array, table: Packed) -> Array:
        return linear.embed(tokens, table)

    def linear(self, inputs: Array, packed: Packed, live: Array) -> tuple[Array, ...]:
        return tuple(part.astype(inputs.dtype) for part in linear.multiply(inputs, packed))

    def spans(self, packed: Packed) -> list[slice]:
        """Where each of a pack's matrices lies among its joined outputs."""
        return linear.spans(packed)

    def adapted_linear(
        self, inputs: Array, packed: Packed, rows: Dispatch | Array, addends: Addends
    ) -> tuple[Array, ...]:
        spans = self.spans(packed)
        joined = replace(packed, outputs=(spans[-1].stop,), fusion=Fusion())
        if isinstance(rows, Dispatch):
            products = self.grouped_linear(inputs, joined, rows)
        else:
            (products,) = self.linear(inputs, joined, rows)
        _, has_addend = checked_index(addends.choices[:, None], len(addends.dispatch.counts))
        sums = []
        for index, (span, stack) in enumerate(zip(spans, addends.stacks, strict=True), addends.first):
            narrow = addends.narrow[:, index * stack.inputs : (index + 1) * stack.inputs]
            product = products[:, span].astype(jnp.float32)
            sums.append(jnp.where(has_addend, product + self.grouped_linear(narrow, stack, addends.dispatch), product))
        return tuple(output.astype(inputs.dtype) for output in fuse(sums, packed.fusion))

    def grouped_linear(self, inputs: Array, experts: Packed, dispatch: Dispatch) -> Array:
        return linear.multiply_grouped(inputs.astype(jnp.float32), experts, dispatch).astype(inputs.dtype)

    def route(
        self, logits: Array, top: int, renormalized: bool, live: Array, sigmoid: SigmoidRouter | None = None
    ) -> tuple[Array, Array]:
        return routing.route(logits, top, renormalized, sigmoid)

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

    def gated_norm(
        self, inputs: Array, gates: Array, weight: Array, epsilon: float, gate_first: bool, live: Array
    ) -> Array:
        return gated_norm(inputs, gates, weight, epsilon, gate_first)

    def pool_shape(self, pages: int, kv_heads: int, page_size: int, head_size: int, dtype: DTypeLike) -> PoolShape:
        return attention.pool_shape((pages, kv_heads, 2, page_size, head_size), dtype)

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
        if keys is not None and values is not None:
            pool = attention.write(rotate(keys, rotation), values, pool, batch)
        outputs = attention.attend(rotate(queries, rotation) * scale, pool, batch, window, sinks=sinks)
        return outputs.astype(queries.dtype), pool

    def attend_bidirectional(self, queries: Array, keys: Array, values: Array, starts: Array, scale: float) -> Array:
        return attend_bidirectional(queries, keys, values, starts, scale)

    def attend_block(
        self, queries: Array, keys: Array, values: Array, live: Array, live_keys: Array, scale: float, dtype: DTypeLike
    ) -> PartialAttention:
        return attend_block(queries, keys, values, live_keys, scale, dtype)

    def latent_pool_shape(self, pages: int, page_size: int, key_size: int, dtype: DTypeLike) -> PoolShape:
        return attention.pool_shape((pages, page_size, key_size), dtype)

    def attend_latent(
        self, queries: Array, keys: Array, rotation: Array, pool: Pool, batch: Batch, scale: float
    ) -> tuple[Array, Pool]:
        pool = attention.write_latents(rotate(keys[:, None], rotation)[:, 0], pool, batch)
        latent_size = keys.shape[1] - 2 * rotation.shape[2]
        outputs = attention.attend_latents(rotate(queries, rotation) * scale, pool, batch, latent_size)
        return outputs.astype(queries.dtype), pool

    def convolution_pool_shape(self, slots: int, channels: int, taps: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((slots, taps - 1, channels), jnp.float32)

    def convolve(
        self,
        inputs: tuple[Array, ...],
        weights: tuple[Array, ...],
        biases: tuple[Array, ...],
        activation: ConvolutionActivation,
        pool: Array,
        batch: StateBatch,
    ) -> tuple[tuple[Array, ...], Array]:
        return convolution.convolve(inputs, weights, biases, activation, pool, batch)

    def recurrence_pool_shape(self, slots: int, heads: int, key_size: int, value_size: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((slots, heads, key_size, value_size), jnp.float32)

    def recur(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        steps: Array,
        strengths: Array | None,
        weights: RecurrenceWeights,
        kind: Recurrence,
        pool: Array,
        batch: StateBatch,
    ) -> tuple[Array, Array]:
        return recurrent.recur(queries, keys, values, steps, strengths, weights, kind, pool, batch)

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
