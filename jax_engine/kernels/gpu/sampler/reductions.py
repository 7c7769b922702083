"""What the sampler builds from reductions across a thread's lanes."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

Carry = TypeVar("Carry")

NO_ID = 2**31 - 1


def least(integers: Int[Array, " size"]) -> Int[Array, ""]:
    """The minimum by way of a maximum, which takes a warp one instruction in Mosaic. A minimum takes five shuffles."""
    return ~(~integers).max()


def best(scores: Float[Array, " size"], ids: Int[Array, " size"]) -> tuple[Float[Array, ""], Int[Array, ""]]:
    """The highest score and the lowest id that has it. If a score is NaN, the id is `NO_ID`."""
    peak = scores.max()
    return peak, least(jnp.where(scores == peak, ids, NO_ID))


def for_each_chosen(
    places: Int[Array, " size"], chosen: Bool[Array, " size"], visit: Callable[[Array, Carry], Carry], carry: Carry
) -> Carry:
    """Loops over only the chosen places, in ascending order. The others cost nothing."""
    candidates = jnp.where(chosen, places, NO_ID)

    def advance(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        place, carry = state
        carry = visit(place, carry)
        return least(jnp.where(candidates > place, candidates, NO_ID)), carry

    return lax.while_loop(lambda state: state[0] < NO_ID, advance, (least(candidates), carry))[1]
