"""The row-wise operations. They are differentiable, so the dense model uses them too."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jax_engine.kernels.interface import Activation, Fusion, Normalization

_ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "silu": jax.nn.silu,
    "gelu_tanh": jax.nn.gelu,
}


def contract(subscripts: str, left: Array, right: Array) -> Array:
    """An einsum in the right operand's type, summed in float32.

    Float32 operands need the highest precision, because by default an accelerator rounds them.
    """
    precision = "highest" if right.dtype == jnp.float32 else "default"
    return jnp.einsum(
        subscripts, left.astype(right.dtype), right, precision=precision, preferred_element_type=jnp.float32
    )


def fuse(products: Sequence[Array], fusion: Fusion) -> tuple[Array, ...]:
    """Applies the activation, and the gate if there is one, to the products of a group of matrices."""
    activate = _ACTIVATIONS[fusion.activation]
    if fusion.gated:
        gate, up = products
        return (activate(gate) * up,)
    return tuple(map(activate, products))


def normalize(
    inputs: Float[Array, "*rows width"],
    update: Float[Array, "*rows width"] | None,
    weight: Float[Array, " width"],
    bias: Float[Array, " width"] | None,
    kind: Normalization,
) -> tuple[Float[Array, "*rows width"], Float[Array, "*rows width"]]:
    total = inputs if update is None else inputs + update * kind.update_scale
    deviations = total - total.mean(-1, keepdims=True) if kind.centred else total
    unit = deviations * jax.lax.rsqrt(jnp.mean(deviations * deviations, -1, keepdims=True) + kind.epsilon)
    return unit * (weight + kind.weight_offset) + (0 if bias is None else bias), total


def rotate(
    heads: Float[Array, "*batch tokens heads head_size"], rotation: Float[Array, "tokens 2 half"]
) -> Float[Array, "*batch tokens heads head_size"]:
    """Applies RoPE, pairing each feature in a head's first half with the same one in its second half."""
    cosine, sine = rotation[:, None, 0], rotation[:, None, 1]
    low, high = jnp.split(heads, 2, axis=-1)
    return jnp.concatenate([low * cosine - high * sine, high * cosine + low * sine], axis=-1)
