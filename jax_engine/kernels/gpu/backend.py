"""The GPU back end."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_engine.kernels.gpu import norm
from jax_engine.kernels.gpu.attention import attend
from jax_engine.kernels.gpu.card import Card
from jax_engine.kernels.gpu.matmul import multiply, packing
from jax_engine.kernels.gpu.routing import combine, route
from jax_engine.kernels.gpu.sampler import sample
from jax_engine.kernels.interface import (
    Batch,
    Dispatch,
    Fusion,
    HeadNorms,
    LogitEdits,
    Matrices,
    Normalization,
    Packed,
    Routing,
    Samples,
    SamplingOptions,
    SigmoidRouter,
)
from jax_engine.kernels.quantized import Quantized
from jax_engine.kernels.xla import attention as xla_attention
from jax_engine.kernels.xla.backend import XlaBackend
from jax_engine.kernels.xla.layers import fuse, rotate

_KERNEL_ACTIVATIONS = ("none", "silu", "gelu_tanh")


def _activated_by_xla(packed: Packed, multiply: Callable[[Packed], Array]) -> tuple[Array, ...]:
    """Multiplies by all the matrices as one, and leaves the activation to XLA."""
    layout = replace(packed, fusion=Fusion()) if packing.keeps_xla_form(packed.weights) else packed
    spans = packing.spans(layout)
    product = multiply(replace(packed, outputs=(spans[-1].stop,), fusion=Fusion()))
    parts = fuse([product[:, span].astype(jnp.float32) for span in spans], packed.fusion)
    return tuple(part.astype(product.dtype) for part in parts)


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

    def embed(self, tokens: Array, table: Packed) -> Array:
        return packing.rows(tokens, table)

    def linear(self, inputs: Array, packed: Packed, live: Array) -> tuple[Array, ...]:
        if packed.fusion.activation not in _KERNEL_ACTIVATIONS:
            return _activated_by_xla(packed, lambda joined: self.linear(inputs, joined, live)[0])
        return multiply.multiply(self.card, self.batch_invariant, inputs, packed, live)

    def grouped_linear(self, inputs: Array, experts: Packed, dispatch: Dispatch) -> Array:
        if experts.fusion.activation not in _KERNEL_ACTIVATIONS:
            return _activated_by_xla(experts, lambda joined: self.grouped_linear(inputs, joined, dispatch))[0]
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
        if sigmoid is not None:
            return super().route_and_sort(logits, top, renormalized, first, held, live, sigmoid)
        return route.route_and_sort(self.card, logits, top, renormalized, first, held, live)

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

    def pool_shape(
        self, pages: int, kv_heads: int, page_size: int, head_size: int, dtype: DTypeLike
    ) -> jax.ShapeDtypeStruct:
        return attend.pool_shape(pages, kv_heads, page_size, head_size, dtype)

    def attend(
        self,
        queries: Array,
        keys: Array | None,
        values: Array | None,
        rotation: Array,
        pool: Array,
        batch: Batch,
        scale: float,
        window: int,
        sinks: Array | None = None,
    ) -> tuple[Array, Array]:
        return self.norm_and_attend(None, queries, keys, values, rotation, pool, batch, scale, window, sinks)

    def norm_and_attend(
        self,
        norms: HeadNorms | None,
        queries: Array,
        keys: Array | None,
        values: Array | None,
        rotation: Array,
        pool: Array,
        batch: Batch,
        scale: float,
        window: int,
        sinks: Array | None = None,
    ) -> tuple[Array, Array]:
        if keys is None or values is None:
            if norms is not None:
                queries, _ = self.norm(queries, None, norms.query, None, norms.kind, batch.starts[-1])
            outputs = xla_attention.attend(rotate(queries, rotation) * scale, pool, batch, window, sinks=sinks)
            return outputs.astype(queries.dtype), pool
        tokens, _, head_size = queries.shape
        if 2 * rotation.shape[2] < head_size:
            # The kernel turns whole heads, so XLA turns these and the kernel gets angles of zero.
            if norms is not None and norms.key is not None:
                queries, _ = self.norm(queries, None, norms.query, None, norms.kind, batch.starts[-1])
                keys, _ = self.norm(keys, None, norms.key, None, norms.kind, batch.starts[-1])
            queries, keys = (rotate(part, rotation).astype(values.dtype) for part in (queries, keys))
            rotation = jnp.broadcast_to(jnp.array([[1.0], [0.0]]), (tokens, 2, head_size // 2))
            norms = None
        arguments = norms, queries, keys, values, rotation, pool, batch, scale, window
        return attend.attend(self.card, self.batch_invariant, *arguments, sinks=sinks)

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
