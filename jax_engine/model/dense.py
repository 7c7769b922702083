"""The decoder's operations in plain, differentiable JAX, with no cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jax_engine.kernels.interface import (
    ConvolutionActivation,
    HeadNorms,
    Matrices,
    Normalization,
    Recurrence,
    RecurrenceWeights,
)
from jax_engine.kernels.quantized import values_of
from jax_engine.kernels.xla.convolution import convolve_sequence
from jax_engine.kernels.xla.layers import contract, fuse, gated_norm, normalize, rotate
from jax_engine.kernels.xla.recurrent import recur_sequence
from jax_engine.kernels.xla.routing import route
from jax_engine.model.layers import Linear, Norm, Parameters
from jax_engine.model.operations import Heads, Hidden, Router, in_groups
from jax_engine.model.rope import Rope


class Adapted(NamedTuple):
    """A matrix that stands for `base + b @ a`. The sum is never made, since the base's type would round it."""

    base: Any
    a: Float[Array, "*experts rank inputs"]
    b: Float[Array, "*experts outputs rank"]


def _product(inputs: Hidden, weight: Any) -> Hidden:
    if isinstance(weight, Adapted):
        return _product(inputs, weight.base) + _product(_product(inputs, weight.a), weight.b)
    return contract("...i,oi->...o", inputs, values_of(weight))


def _multiply(inputs: Hidden, matrices: Matrices) -> tuple[Hidden, ...]:
    products = [_product(inputs, weight) for weight in matrices.weights]
    if matrices.biases:
        products = [product + bias for product, bias in zip(products, matrices.biases, strict=True)]
    return fuse(products, matrices.fusion)


class DenseOperations:
    """The `Operations` for one pass over whole sequences, with any batch axes in front.

    Where `mask` is false there is padding, which takes no position and which no other token sees.
    """

    def __init__(self, mask: Bool[Array, "*tokens"] | None = None) -> None:
        self._mask = mask
        self._keys_and_values: dict[int, tuple[Heads, Heads]] = {}  # by layer, for the later layers that share them

    def positions(self, length: int) -> Int[Array, "*tokens"]:
        return jnp.arange(length) if self._mask is None else jnp.maximum(jnp.cumsum(self._mask, axis=-1) - 1, 0)

    def embed(self, ids: Int[Array, "*tokens"], module: Linear) -> Hidden:
        table = jnp.asarray(values_of(module.matrices().weights[0]))
        return table.at[ids].get(mode="fill", wrap_negative_indices=False).astype(jnp.float32)

    def linear(self, inputs: Hidden, module: Linear) -> tuple[Hidden, ...]:
        return _multiply(inputs, module.matrices())

    def linear_by_head(self, inputs: Heads, module: Linear) -> Heads:
        return jax.vmap(_multiply, in_axes=(-2, 0), out_axes=-2)(inputs, module.matrices())[0]

    def experts(self, inputs: Hidden, logits: Hidden, router: Router, up: Linear, down: Linear) -> Hidden:
        """Every expert runs on every token, which needs no dispatch."""
        choices, weights = route(logits, router.per_token, router.renormalized, router.sigmoid)
        weights = router.scaled(weights, choices)

        def add_expert(total: Hidden, expert: tuple[Array, Matrices, Matrices]) -> tuple[Hidden, None]:
            index, expert_up, expert_down = expert
            weight = jnp.where(choices == index, weights, 0).sum(-1, keepdims=True)
            (inner,) = _multiply(inputs, expert_up)
            return total + weight * _multiply(inner, expert_down)[0], None

        experts = (jnp.arange(up.experts), up.matrices(), down.matrices())
        return jax.lax.scan(add_expert, jnp.zeros_like(inputs), experts)[0]

    def norm(self, hidden: Hidden, update: Hidden | None, module: Norm) -> tuple[Hidden, Hidden]:
        return normalize(hidden, update, *module.operands())

    def weightless_norm(self, inputs: Hidden, epsilon: float) -> Hidden:
        return normalize(inputs, None, jnp.ones(inputs.shape[-1], jnp.float32), None, Normalization(epsilon))[0]

    def norm_and_linear(
        self, hidden: Hidden, update: Hidden | None, norm: Norm, module: Linear
    ) -> tuple[tuple[Hidden, ...], Hidden]:
        normed, total = self.norm(hidden, update, norm)
        return self.linear(normed, module), total

    def gated_norm(
        self, inputs: Hidden, gates: Hidden, gains: Float[Array, " _width"], size: int, epsilon: float, gate_first: bool
    ) -> Hidden:
        return gated_norm(*in_groups(inputs, gates, gains, size), epsilon, gate_first).reshape(inputs.shape)

    def attend(
        self,
        queries: Heads,
        keys: Heads | None,
        values: Heads | None,
        norms: HeadNorms | None,
        *,
        sinks: Float[Array, " heads"] | None,
        rope: Rope,
        scale: float,
        window: int | None,
        layer: int,
    ) -> Heads:
        if norms is not None:
            queries, _ = normalize(queries, None, norms.query, None, norms.kind)
        if keys is not None and values is not None:
            if norms is not None and norms.key is not None:
                keys, _ = normalize(keys, None, norms.key, None, norms.kind)
            self._keys_and_values[layer] = self._rotated(keys, rope), values
        return self._attend(self._rotated(queries, rope), *self._keys_and_values[layer], scale, window, sinks)

    def attend_bidirectional(self, queries: Heads, keys: Heads, values: Heads, *, scale: float) -> Heads:
        scores = contract("...thd,...chd->...htc", queries, keys) * scale
        visible = None if self._mask is None else self._mask[..., None, None, :]
        return contract("...htc,...chd->...thd", jax.nn.softmax(scores, where=visible), values)

    def attend_latent(self, queries: Heads, keys: Hidden, *, rope: Rope, scale: float, layer: int) -> Heads:
        head = self._rotated(keys[..., None, :], rope)
        return self._attend(self._rotated(queries, rope), head, head[..., rope.size :], scale, None, None)

    def convolve(
        self, inputs: tuple[Hidden, ...], module: Parameters, activation: ConvolutionActivation, layer: int
    ) -> tuple[Hidden, ...]:
        biases = module.matrices().biases or (None,) * len(inputs)

        def convolve_parts(*parts: Hidden) -> tuple[Hidden, ...]:
            operands = zip(parts, module.arrays(), biases, strict=True)
            return tuple(convolve_sequence(part, weight, bias, activation) for part, weight, bias in operands)

        return self._skipping_padding(convolve_parts, *inputs)

    def recur(
        self,
        queries: Heads,
        keys: Heads,
        values: Heads,
        steps: Hidden,
        strengths: Hidden | None,
        weights: RecurrenceWeights,
        kind: Recurrence,
        layer: int,
    ) -> Heads:
        def run(queries: Heads, keys: Heads, values: Heads, steps: Hidden, strengths: Hidden | None) -> Heads:
            return recur_sequence(queries, keys, values, steps, strengths, weights, kind)

        return self._skipping_padding(run, queries, keys, values, steps, strengths)

    def _skipping_padding(self, causal: Callable[..., Any], *inputs: Any) -> Any:
        """Calls a causal function of sequences with their padding moved to the end, and moves its results back."""
        if (mask := self._mask) is None:
            return causal(*inputs)

        def reordered(arrays: Any, order: Int[Array, "*tokens"]) -> Any:
            def take(array: Array) -> Array:
                indices = order.reshape(order.shape + (1,) * (array.ndim - order.ndim))
                return jnp.take_along_axis(array, indices, axis=order.ndim - 1)

            return jax.tree.map(take, arrays)

        padding_last = jnp.argsort(~mask, axis=-1, stable=True)
        return reordered(causal(*reordered(inputs, padding_last)), jnp.argsort(padding_last, axis=-1))

    def _rotated(self, heads: Heads, rope: Rope) -> Heads:
        length = heads.shape[-3]
        rotation = jnp.asarray(rope.table(length))[self.positions(length)]
        # With padding, each sequence of the batch has its own positions.
        rotated: Heads = jnp.vectorize(rotate, signature="(t,h,d),(t,two,half)->(t,h,d)")(heads, rotation)
        return rotated

    def _attend(
        self, queries: Heads, keys: Heads, values: Heads, scale: float, window: int | None, sinks: Array | None
    ) -> Heads:
        length, kv_heads, head_size = keys.shape[-3:]
        positions = self.positions(length)
        # The axes are t for a query's token, c for a key's, h for the KV head and g for the query in its group.
        grouped = queries.reshape(*keys.shape[:-2], kv_heads, -1, head_size)
        scores = contract("...thgd,...chd->...hgtc", grouped, keys) * scale
        distances = positions[..., None] - positions[..., None, :]
        visible = jnp.tri(length, dtype=bool) & (distances < (window or length))
        if self._mask is not None:  # Padding sees itself, so that no softmax is empty.
            visible &= self._mask[..., None, :] | jnp.eye(length, dtype=bool)
        visible = visible[..., None, None, :, :]
        weights = jax.nn.softmax(scores, where=visible)
        if sinks is not None:  # The keys keep this fraction of the weight, and the sink takes the rest.
            log_total = jax.nn.logsumexp(scores, axis=-1, keepdims=True, where=visible)
            weights *= jax.nn.sigmoid(log_total - sinks.reshape(kv_heads, -1, 1, 1))
        return contract("...hgtc,...chd->...thgd", weights, values).reshape(*queries.shape[:-1], -1)
