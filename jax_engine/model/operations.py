"""The interface of the operations that the decoder is written in, and its dense, differentiable implementation.

The engine runs the same decoder with `PagedOperations`, in runner/paged.py, which uses kernels and the KV pool.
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
# The residual stream, as the two terms of hidden + update. The next norm does that addition, which saves a pass.
Residual = tuple[Hidden, Hidden]


class Operations(Protocol):
    """What a layer may do with its weights.

    A module of type `Any` is a `Linear` for the dense operations, and a `PlacedLinear` for the paged ones.
    """

    def embed(self, ids: Int[Array, "*tokens"], module: Any) -> Hidden: ...

    def linear(self, inputs: Hidden, module: Any) -> tuple[Hidden, ...]:
        """A product for each of the module's matrices, or just one if its fusion is gated."""

    def experts(self, inputs: Hidden, logits: Hidden, kind: Experts, up: Any, down: Any) -> Hidden:
        """The weighted sum of the experts that each token's router logits choose."""

    def norm(self, hidden: Hidden, update: Hidden | None, module: Norm) -> tuple[Hidden, Hidden]:
        """Returns the norm of hidden + update, and also that sum."""

    def norm_and_linear(
        self, hidden: Hidden, update: Hidden | None, norm: Norm, module: Any
    ) -> tuple[tuple[Hidden, ...], Hidden]:
        """`norm` and then `linear`, which a back end may fuse. Returns the products, and hidden + update."""

    def attend(self, queries: Heads, keys: Heads, values: Heads, norms: HeadNorms | None, layer: int) -> Heads:
        """Applies the heads' norms and the layer's RoPE, and attends causally within the layer's window."""


def _multiply(inputs: Hidden, matrices: Matrices) -> tuple[Hidden, ...]:
    products = [contract("...i,oi->...o", inputs, values_of(weight)) for weight in matrices.weights]
    if matrices.biases:
        products = [product + bias for product, bias in zip(products, matrices.biases, strict=True)]
    return fuse(products, matrices.fusion)


class DenseOperations:
    """The operations in plain JAX with no cache, for whole sequences with any batch axes in front.

    Where `mask` is false there is padding, which takes no position and which no other token sees.
    """

    def __init__(self, architecture: Architecture, mask: Bool[Array, "*tokens"] | None = None) -> None:
        self.architecture = architecture
        self._mask = mask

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
            index, expert_up, expert_down = expert
            weight = jnp.where(choices == index, weights, 0).sum(-1, keepdims=True)
            (inner,) = _multiply(inputs, expert_up)
            return total + weight * _multiply(inner, expert_down)[0], None

        experts = (jnp.arange(up.experts), up.matrices(), down.matrices())
        return jax.lax.scan(add_expert, jnp.zeros_like(inputs), experts)[0]

    def norm(self, hidden: Hidden, update: Hidden | None, module: Norm) -> tuple[Hidden, Hidden]:
        return normalize(hidden, update, *module.operands())

    def norm_and_linear(
        self, hidden: Hidden, update: Hidden | None, norm: Norm, module: Linear
    ) -> tuple[tuple[Hidden, ...], Hidden]:
        normed, total = self.norm(hidden, update, norm)
        return self.linear(normed, module), total

    def attend(self, queries: Heads, keys: Heads, values: Heads, norms: HeadNorms | None, layer: int) -> Heads:
        architecture = self.architecture
        length, kv_heads, head_size = keys.shape[-3:]
        if norms is not None and norms.key is not None:
            queries, _ = normalize(queries, None, norms.query, None, norms.kind)
            keys, _ = normalize(keys, None, norms.key, None, norms.kind)
        positions = self.positions(length)
        rotation = jnp.asarray(architecture.layers[layer].rope.table(length))[positions]
        # With padding, each sequence of the batch has its own positions.
        apply_rope = jnp.vectorize(rotate, signature="(t,h,d),(t,two,half)->(t,h,d)")
        # The axes are t for a query's token, c for a key's, h for the KV head and g for the query in its group.
        grouped = apply_rope(queries, rotation).reshape(*keys.shape[:-2], kv_heads, -1, head_size)
        scores = contract("...thgd,...chd->...hgtc", grouped, apply_rope(keys, rotation))
        distances = positions[..., None] - positions[..., None, :]
        visible = jnp.tri(length, dtype=bool) & (distances < architecture.window(layer))
        if self._mask is not None:  # Padding sees itself, so that no softmax is empty.
            visible &= self._mask[..., None, :] | jnp.eye(length, dtype=bool)
        weights = jax.nn.softmax(scores * architecture.attention_scale, where=visible[..., None, None, :, :])
        return contract("...hgtc,...chd->...thgd", weights, values).reshape(queries.shape)
