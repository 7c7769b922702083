"""The row-wise operations. They are differentiable, so the dense model uses them too."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jax_engine.kernels.interface import Activation, Fusion, Normalization


def _clamped_silu(gate: Array, limit: float) -> Array:
    clamped = jnp.minimum(gate, limit)
    return clamped * jax.nn.sigmoid(1.702 * clamped)


_ACTIVATIONS: dict[Activation, Callable[[Array, float], Array]] = {
    "none": lambda x, _: x,
    "silu": lambda x, _: jax.nn.silu(x),
    "gelu_tanh": lambda x, _: jax.nn.gelu(x),
    "relu_squared": lambda x, _: jnp.square(jax.nn.relu(x)),
    "soft_cap": lambda x, limit: limit * jnp.tanh(x / limit),
    "clamped_swiglu": _clamped_silu,
    "gelu": lambda x, _: jax.nn.gelu(x, approximate=False),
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
    if not fusion.gated:
        return tuple(activate(product, fusion.limit) for product in products)
    gate, up = products
    if fusion.activation == "clamped_swiglu":
        up = jnp.clip(up, -fusion.limit, fusion.limit) + 1
    return (activate(gate, fusion.limit) * up,)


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


def gated_norm(
    inputs: Float[Array, "*rows groups size"],
    gates: Float[Array, "*rows groups size"],
    weight: Float[Array, "groups size"],
    epsilon: float,
    gate_first: bool,
) -> Float[Array, "*rows groups size"]:
    """`Backend.gated_norm` gives the formulas."""
    factors = jax.nn.silu(gates.astype(jnp.float32))
    values = inputs * factors if gate_first else inputs.astype(jnp.float32)
    normed = values * jax.lax.rsqrt(jnp.mean(values * values, -1, keepdims=True) + epsilon) * weight
    return (normed if gate_first else normed * factors).astype(inputs.dtype)


def rotate(
    heads: Float[Array, "*batch tokens heads head_size"], rotation: Float[Array, "tokens 2 half"]
) -> Float[Array, "*batch tokens heads head_size"]:
    """Applies RoPE to the first 2 * half features of each head, pairing feature i with feature half + i."""
    cosine, sine = rotation[:, None, 0], rotation[:, None, 1]
    half = rotation.shape[-1]
    low, high, rest = jnp.split(heads, [half, 2 * half], axis=-1)
    return jnp.concatenate([low * cosine - high * sine, high * cosine + low * sine, rest], axis=-1)
