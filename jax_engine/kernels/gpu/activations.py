"""The activation functions, written for a kernel's registers."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jax_engine.kernels.interface import Fusion


def sigmoid(values: Array) -> Array:
    """Uses `rsqrt`, since a division would branch for each value."""
    return jnp.square(lax.rsqrt(1 + jnp.exp(-values)))


def activate(values: Array, fusion: Fusion) -> Array:
    match fusion.activation:
        case "none":
            return values
        case "silu":
            return values * sigmoid(values)
        case "gelu":
            return 0.5 * values * (1 + lax.erf(values * math.sqrt(0.5)))
        case "gelu_tanh":
            return values * sigmoid(math.sqrt(8 / math.pi) * (values + 0.044715 * values * values * values))
        case "relu_squared":
            return jnp.square(jnp.maximum(values, 0))
        case "soft_cap":  # The card's own tanh has only 11 bits, which is too few for logits.
            return sigmoid(values * (2 / fusion.limit)) * (2 * fusion.limit) - fusion.limit
        case "clamped_swiglu":
            clamped = jnp.minimum(values, fusion.limit)
            return clamped * sigmoid(1.702 * clamped)


def activate_gated(gate: Array, up: Array, fusion: Fusion) -> Array:
    if fusion.activation == "clamped_swiglu":
        up = jnp.maximum(jnp.minimum(up, fusion.limit), -fusion.limit) + 1
    return activate(gate, fusion) * up
