"""Vectors that are spread over a warpgroup's lanes, and what the sampler builds from reductions over them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Bool, Float, Int

from jax_engine.kernels.gpu.launch import LANES, Ref

Carry = TypeVar("Carry")

NO_ID = 2**31 - 1
_WARP = 32


@dataclass(frozen=True)
class Vector:
    """A vector's size and layout. A lane holds runs of `run` neighbours, and loads each run with one instruction."""

    size: int
    run: int = 1

    @classmethod
    def holding(cls, count: int) -> "Vector":
        return cls(pl.cdiv(count, LANES) * LANES)

    @property
    def layout(self) -> Any:
        """Mosaic's strided layout puts elements in the same lanes, but is slower to reduce."""
        tiling = plgpu.Tiling(((LANES * self.run,), (_WARP * self.run,), (self.run,)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)

    def places(self) -> Int[Array, " size"]:
        return plgpu.broadcasted_iota(jnp.int32, (self.size,), 0, layout=self.layout)

    def full(self, value: Array | int | float) -> Array:
        return plgpu.layout_cast(jnp.full(self.size, value, jnp.result_type(value)), self.layout)

    def load(self, ref: Ref, start: Array | int = 0) -> Array:
        """From a one-dimensional array. The address must be a multiple of a run's size."""
        return plgpu.load(ref.at[pl.ds(start, self.size)], layout=self.layout, optimized=False)


def least(integers: Int[Array, " size"]) -> Int[Array, ""]:
    """Mosaic takes a warp's maximum in one instruction, but its minimum in five shuffles."""
    return ~(~integers).max()


def best(scores: Float[Array, " size"], ids: Int[Array, " size"]) -> tuple[Float[Array, ""], Int[Array, ""]]:
    """The highest score and the lowest id that has it. If a score is NaN, the id is `NO_ID`."""
    peak = scores.max()
    return peak, least(jnp.where(scores == peak, ids, NO_ID))


def each_chosen(
    places: Int[Array, " size"], chosen: Bool[Array, " size"], visit: Callable[[Array, Carry], Carry], carry: Carry
) -> Carry:
    """A `fori_loop` over the chosen places alone, in ascending order. The others cost nothing."""
    candidates = jnp.where(chosen, places, NO_ID)

    def advance(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        place, carry = state
        carry = visit(place, carry)
        return least(jnp.where(candidates > place, candidates, NO_ID)), carry

    return lax.while_loop(lambda state: state[0] < NO_ID, advance, (least(candidates), carry))[1]
