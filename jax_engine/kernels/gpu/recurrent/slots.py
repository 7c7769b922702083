"""Reads and writes a sequence's state in a pool. A slot that is out of range is never used as an index.

It gives NaN instead, in the state that was to be read or in the output of the token that was to be kept. The step then
flags that token.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jax_engine.kernels.gpu.launch import Ref

State = TypeVar("State")


def holds_state(pool: Ref, slot: Int[Array, ""]) -> Bool[Array, ""]:
    """Whether the slot may be read or written. Slot 0 may not, since it stands for no state."""
    return (slot > 0) & (slot < pool.shape[0])


def zero_if_valid(pool: Ref, slot: Int[Array, ""]) -> Float[Array, ""]:
    """Returns 0, or NaN if the slot is out of range."""
    return jnp.where((slot >= 0) & (slot < pool.shape[0]), jnp.float32(0), jnp.float32(jnp.nan))


def read_state(pool: Ref, slot: Int[Array, ""], load: Callable[[Ref], State], fill: Callable[[Array], State]) -> State:
    """Returns `load` of the slot's part of the pool. Without one, `fill` makes a state of zeros or of NaN."""
    state: State = lax.cond(
        holds_state(pool, slot), lambda: load(pool.at[slot]), lambda: fill(zero_if_valid(pool, slot))
    )
    return state
