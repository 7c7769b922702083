"""The operations that the decoder is written in, in their dense and differentiable form.

The engine runs the same decoder with the paged form in runner/step.py.
"""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jax_engine.kernels.xla.layers import contract, fuse, rms_norm, rotate
from jax_engine.model.architecture import Architecture
from jax_engine.model.layers import Linear, Norm

Hidden = Float[Array, "*tokens width"]
Heads = Float[Array, "*tokens heads head_size"]


class Operations(Protocol):
    """`module` is a `Linear`, in whichever form these operations keep it."""

    def embed(self, tokens: Int[Array, "*tokens"], module: Any) -> Hidden: ...

    def linear(self, inputs: Hidden, module: Any) -> tuple[Hidden, ...]: ...

    def norm(self, hidden: Hidden, update: Hidden | None, module: Norm) -> tuple[Hidden, Hidden]:
        """The norm of hidden + update, and that sum."""

    def attend(self, queries: Heads, keys: Heads, values: Heads, layer: int) -> Heads: ...


class DenseOperations:
    """For whole sequences that start at position 0, with any batch axes in front."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture

    def embed(self, tokens: Int[Array, "*tokens"], module: Linear) -> Hidden:
        table = jnp.asarray(module.matrices().weights[0])
        return table.at[tokens].get(mode="fill", wrap_negative_indices=False).astype(jnp.float32)

    def linear(self, inputs: Hidden, module: Linear) -> tuple[Hidden, ...]:
        matrices = module.matrices()
        products = [contract("...i,oi->...o", inputs, weight) for weight in matrices.weights]
        if matrices.biases:
            products = [product + bias for product, bias in zip(products, matrices.biases, strict=True)]
        return fuse(products, matrices.fusion)

    def norm(self, hidden: Hidden, update: Hidden | None, module: Norm) -> tuple[Hidden, Hidden]:
        return rms_norm(hidden, update, module.weight, module.epsilon)

    def attend(self, queries: Heads, keys: Heads, values: Heads, layer: int) -> Heads:
        length, kv_heads, head_size = keys.shape[-3:]
        rotation = jnp.asarray(self.architecture.rope.table(length))
        grouped = rotate(queries, rotation).reshape(*keys.shape[:-2], kv_heads, -1, head_size)
        scores = contract("...thgd,...chd->...hgtc", grouped, rotate(keys, rotation))
        weights = jax.nn.softmax(scores * self.architecture.attention_scale, where=jnp.tri(length, dtype=bool))
        return contract("...hgtc,...chd->...thgd", weights, values).reshape(queries.shape)
