"""The operations that the decoder is written in, in their dense and differentiable form.

The engine runs the same decoder with the paged form in runner/step.py.
"""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jax_engine.kernels.interface import HeadNorms, Matrices
from jax_engine.kernels.quantized import values_of
from jax_engine.kernels.xla.layers import contract, fuse, normalize, rotate
from jax_engine.kernels.xla.routing import route
from jax_engine.model.architecture import Architecture, Experts
from jax_engine.model.layers import Linear, Norm

Hidden = Float[Array, "*tokens width"]
Heads = Float[Array, "*tokens heads head_size"]


class Operations(Protocol):
    """A `module`, `up` or `down` is a `Linear`, in whichever form these operations keep it."""

    def embed(self, ids: Int[Array, "*tokens"], module: Any) -> Hidden: ...

    def linear(self, inputs: Hidden, module: Any) -> tuple[Hidden, ...]: ...

    def experts(self, inputs: Hidden, logits: Hidden, kind: Experts, up: Any, down: Any) -> Hidden:
        """The weighted sum of the experts that each token's router logits choose."""

    def norm(self, hidden: Hidden, update: Hidden | None, module: Norm) -> tuple[Hidden, Hidden]:
        """The norm of hidden + update, and that sum."""

    def norm_and_linear(
        self, hidden: Hidden, update: Hidden | None, norm: Norm, module: Any
    ) -> tuple[tuple[Hidden, ...], Hidden]:
        """The products of that norm, where nothing else reads it, and the sum."""

    def attend(self, queries: Heads, keys: Heads, values: Heads, norms: HeadNorms | None, layer: int) -> Heads: ...


def _multiply(inputs: Hidden, matrices: Matrices) -> tuple[Hidden, ...]:
    products = [contract("...i,oi->...o", inputs, values_of(weight)) for weight in matrices.weights]
    if matrices.biases:
        products = [product + bias for product, bias in zip(products, matrices.biases, strict=True)]
    return fuse(products, matrices.fusion)


class DenseOperations:
    """For whole sequences that start at position 0, with any batch axes in front.

    Where `mask` is false there is padding, which takes no position and which no other token sees.
    """

    def __init__(self, architecture: Architecture, mask: Bool[Array, "*tokens"] | None = None) -> None:
        self.architecture, self._mask = architecture, mask

    def positions(self, length: int) -> Int[Array, "*tokens"]:
        return jnp.arange(length) if self._mask is None else jnp.maximum(jnp.cumsum(self._mask, axis=-1) - 1, 0)

    def embed(self, ids: Int[Array, "*tokens"], module: Linear) -> Hidden:
        table = jnp.asarray(values_of(module.matrices().weights[0]))
        return table.at[ids].get(mode="fill", wrap_negative_indices=False).astype(jnp.float32)

    def linear(self, inputs: Hidden, module: Linear) -> tuple[Hidden, ...]:
        return _multiply(inputs, module.matrices())

    def experts(self, inputs: Hidden, logits: Hidden, kind: Experts, up: Linear, down: Linear) -> Hidden:
        """Every expert runs on every token, which needs no dispatch."""
        choices, weights = route(logits, kind.per_token, kind.renormalized)

        def add_expert(total: Hidden, expert: tuple[Array, Matrices, Matrices]) -> tuple[Hidden, None]:
            index, first, second = expert
            share = jnp.where(choices == index, weights, 0).sum(-1, keepdims=True)
            return total + share * _multiply(_multiply(inputs, first)[0], second)[0], None

        each = (jnp.arange(up.experts), up.matrices(), down.matrices())
        return jax.lax.scan(add_expert, jnp.zeros_like(inputs), each)[0]

    def norm(self, hidden: Hidden, update: Hidden | None, module: Norm) -> tuple[Hidden, Hidden]:
        return normalize(hidden, update, *module.operands())

    def norm_and_linear(
        self, hidden: Hidden, update: Hidden | None, norm: Norm, module: Linear
    ) -> tuple[tuple[Hidden, ...], Hidden]:
        normed, total = self.norm(hidden, update, norm)
        return self.linear(normed, module), total

    def attend(self, queries: Heads, keys: Heads, values: Heads, norms: HeadNorms | None, layer: int) -> Heads:
        spec, (length, kv_heads, head_size) = self.architecture, keys.shape[-3:]
        if norms is not None:
            queries, _ = normalize(queries, None, norms.query, None, norms.kind)
            keys, _ = normalize(keys, None, norms.key, None, norms.kind)
        positions = self.positions(length)
        rotation = jnp.asarray(spec.layers[layer].rope.table(length))[positions]
        turn = jnp.vectorize(rotate, signature="(t,h,d),(t,two,half)->(t,h,d)")  # Each row may have its own positions.
        grouped = turn(queries, rotation).reshape(*keys.shape[:-2], kv_heads, -1, head_size)
        scores = contract("...thgd,...chd->...hgtc", grouped, turn(keys, rotation))
        visible = jnp.tri(length, dtype=bool) & (positions[..., None] - positions[..., None, :] < spec.window(layer))
        if self._mask is not None:  # Padding sees itself, so that no softmax is empty.
            visible &= self._mask[..., None, :] | jnp.eye(length, dtype=bool)
        weights = jax.nn.softmax(scores * spec.attention_scale, where=visible[..., None, None, :, :])
        return contract("...hgtc,...chd->...thgd", weights, values).reshape(queries.shape)
