"""JAX clamps, wraps or drops a bad index in silence, so every index derived on the device passes through here."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int


def checked_index(index: Int[Array, "*shape"], size: int) -> tuple[Int[Array, "*shape"], Bool[Array, "*shape"]]:
    """Returns an index that is safe on an axis of this size, and whether the original was in range."""
    valid = (index >= 0) & (index < size)
    return jnp.where(valid, index, 0), valid
