"""Finds by bisection where a filter cuts an unsorted list.

Weights are fixed-point integers, so their sums are exact, and the same in any order.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jax_engine.kernels.gpu.registers import Vector
from jax_engine.kernels.gpu.sampler.reductions import least

Integer = Int[Array, ""]

WHOLE_WEIGHT = 2.0**30  # the most that all tokens weigh together, apart from rounding


def fixed_weights(depths: Float[Array, " size"], peak_weight: Float[Array, ""]) -> Int[Array, " size"]:
    return (jnp.exp(-depths) * peak_weight + 0.5).astype(jnp.int32)


def top_p_target(top_p: Float[Array, ""], total: Integer) -> Integer:
    """The weight to keep. It is at least one, so the peak is always kept."""
    return jnp.minimum((top_p * total.astype(jnp.float32)).astype(jnp.int32) + 1, total)


@dataclass(frozen=True)
class WeightedKeys:
    """A list of keys with weights. `read(step)` returns a vector of keys and one of weights, where padding weighs 0."""

    vector: Vector
    steps: Integer | int
    read: Callable[[Array], tuple[Int[Array, " size"], Int[Array, " size"]]]

    def weight_up_to(self, limit: Integer | int) -> Integer:
        def add(step: Array, sums: Array) -> Array:
            keys, weights = self.read(step)
            return sums + jnp.where(keys <= limit, weights, 0)

        return lax.fori_loop(0, self.steps, add, self.vector.full(0)).sum()

    def cut(self, low: Integer, high: Integer, target: Integer) -> Integer:
        """Returns the least limit from `low` to `high` up to which the keys weigh `target`, or else `high`.

        Each round moves a bound past the middle to the nearest key, so n keys take about log2(n) rounds, and not 31.
        """

        def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = low + ((high - low) >> 1)

            def add(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                sums, below, above = state
                keys, weights = self.read(step)
                is_below = keys <= middle
                return (
                    jnp.where(is_below, sums + weights, sums),
                    jnp.where(is_below, jnp.maximum(below, keys), below),
                    jnp.where(is_below, above, jnp.minimum(above, keys)),
                )

            start = self.vector.full(0), self.vector.full(low), self.vector.full(high)
            sums, below, above = lax.fori_loop(0, self.steps, add, start)
            return lax.cond(sums.sum() >= target, lambda: (low, below.max()), lambda: (least(above), high))

        return lax.while_loop(lambda bounds: bounds[0] < bounds[1], halve, (low, high))[1]
