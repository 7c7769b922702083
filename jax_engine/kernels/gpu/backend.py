"""The GPU back end."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_engine.kernels.gpu import norm
from jax_engine.kernels.gpu.attention import attend, latent
from jax_engine.kernels.gpu.card import Card
from jax_engine.kernels.gpu.matmul import multiply, packing
from jax_engine.kernels.gpu.recurrent import convolution, gated_norm, recurrence
from jax_engine.kernels.gpu.routing import combine, route
from jax_engine.kernels.gpu.sampler import sample
from jax_engine.kernels.interface import (
    Batch,
    ConvolutionActivation,
    Dispatch,
    HeadNorms,
    LogitEdits,
    Matrices,
    Normalization,
    Packed,
    Recurrence,
    RecurrenceWeights,
    Routing,
    Samples,
    SamplingOptions,
    SigmoidRouter,
    StateBatch,
)
from jax_engine.kernels.quantized import Quantized
from jax_engine.kernels.quantized_pool import Pool, PoolShape
from jax_engine.kernels.xla.backend import XlaBackend


@dataclass(frozen=True)
class GpuBackend(XlaBackend):
    """The Mosaic GPU kernels for one card. With `batch_invariant`, no sum's order depends on the bucket."""

    name = "gpu"

    card: Card
    batch_invariant: bool = False

    def describe(self) -> str:
        return f"gpu (Mosaic, {self.card.generation} tiles{', batch invariant' if self.batch_invariant else ''})"

    def activation_dtype(self, model_dtype: DTypeLike) -> jnp.dtype:
        return jnp.dtype(model_dtype)

    def pack(self, matrices: Matrices) -> Packed:
        return packing.pack(matrices)

    def unpack(self, packed: Packed) -> Matrices:
        return packing.unpack(packed)

    def spans(self, packed: Packed) -> list[slice]:
        return packing.spans(packed)

    def embed(self, tokens: Array, table: Packed) -> Array:
        return packing.rows(tokens, table)

    def linear(self, inputs: Array, packed: Packed, live: Array) -> tuple[Array, ...]:
        return multiply.multiply(self.card, self.batch_invariant, inputs, packed, live)

    def grouped_linear(self, inputs: Array, experts: Packed, dispatch: Dispatch) -> Array:
        return multiply.multiply_grouped(self.card, self.batch_invariant, inputs, experts, dispatch)

    def route_and_sort(
        self,
        logits: Array,
        top: int,
        renormalized: bool,
        first: Array | int,
        held: int,
        live: Array,
        sigmoid: SigmoidRouter | None = None,
    ) -> Routing:
        return route.route_and_sort(self.card, logits, top, renormalized, first, held, live, sigmoid)

    def combine(self, outputs: Array, weights: Array, served: Array, live: Array) -> Array:
        return combine.combine(self.card, outputs, weights, served, live)

    def norm(
        self, inputs: Array, update: Array | None, weight: Array, bias: Array | None, kind: Normalization, live: Array
    ) -> tuple[Array, Array]:
        return norm.normalize(self.card, inputs, update, weight, bias, kind, live)

    def norm_and_linear(
        self,
        inputs: Array,
        update: Array | None,
        weight: Array,
        bias: Array | None,
        kind: Normalization,
        packed: Packed,
        live: Array,
    ) -> tuple[tuple[Array, ...], Array]:
        """Where it can, the norm writes its columns in the quantised weights' order, which saves a gather."""
        order = None
        if isinstance(weights := packed.weights, Quantized) and weights.inputs == len(weight):
            order = weights.order
            packed = replace(packed, weights=replace(weights, order=None))
        normed, total = norm.normalize(self.card, inputs, update, weight, bias, kind, live, order)
        return self.linear(normed, packed, live), total

    def gated_norm(
        self, inputs: Array, gates: Array, weight: Array, epsilon: float, gate_first: bool, live: Array
    ) -> Array:
        return gated_norm.gated_norm(self.card, inputs, gates, weight, epsilon, gate_first, live)

    def pool_shape(self, pages: int, kv_heads: int, page_size: int, head_size: int, dtype: DTypeLike) -> PoolShape:
        return attend.pool_shape(self.card, pages, kv_heads, page_size, head_size, dtype)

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
        return self.norm_and_attend(None, queries, keys, values, rotation, pool, batch, scale, window, sinks)

    def norm_and_attend(
        self,
        norms: HeadNorms | None,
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
        operands = norms, queries, keys, values, rotation, pool, batch
        return attend.attend(self.card, self.batch_invariant, *operands, scale, window, sinks=sinks)

    def latent_pool_shape(self, pages: int, page_size: int, key_size: int, dtype: DTypeLike) -> PoolShape:
        return latent.pool_shape(pages, page_size, key_size, dtype)

    def attend_latent(
        self, queries: Array, keys: Array, rotation: Array, pool: Pool, batch: Batch, scale: float
    ) -> tuple[Array, Pool]:
        return latent.attend_latent(self.card, self.batch_invariant, queries, keys, rotation, pool, batch, scale)

    def convolve(
        self,
        inputs: tuple[Array, ...],
        weights: tuple[Array, ...],
        biases: tuple[Array, ...],
        activation: ConvolutionActivation,
        pool: Array,
        batch: StateBatch,
    ) -> tuple[tuple[Array, ...], Array]:
        return convolution.convolve(self.card, inputs, weights, biases, activation, pool, batch)

    def recurrence_pool_shape(self, slots: int, heads: int, key_size: int, value_size: int) -> jax.ShapeDtypeStruct:
        return recurrence.pool_shape(slots, heads, key_size, value_size)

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
        return recurrence.recur(self.card, queries, keys, values, steps, strengths, weights, kind, pool, batch)

    def sample(
        self,
        logits: Array,
        options: SamplingOptions,
        edits: LogitEdits,
        live: Array,
        top_count: int,
        processed_logprobs: bool,
    ) -> Samples:
        return sample.sample(self.card, logits, options, edits, live, top_count, processed_logprobs)
