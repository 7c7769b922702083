"""Sorts the tokens' choices of expert, and pads each expert's rows to tiles. It is plain JAX."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from jax_engine.kernels.indices import checked_index
from jax_engine.kernels.interface import Dispatch


class ExpertTiles(NamedTuple):
    """The first `live` tiles have rows. Every expert and row here is in range, in the padding too."""

    experts: Int[Array, " tiles"]
    rows: Int[Array, "tiles height"]
    valid: Bool[Array, "tiles height"]
    live: Int[Array, ""]


def sort_by_expert(
    choices: Int[Array, "tokens top"], experts: int, live: Int[Array, ""]
) -> tuple[Dispatch, Bool[Array, "tokens top"]]:
    _, real = checked_index(choices, experts)
    served = real & (jnp.arange(len(choices)) < live)[:, None]
    keys = jnp.where(served, choices, experts).ravel()  # Only ever compared. It sorts the others last.
    counts = (keys[:, None] == jnp.arange(experts)).sum(0, dtype=jnp.int32)
    return Dispatch(jnp.argsort(keys), counts), served


def pad_to_tiles(dispatch: Dispatch, height: int) -> ExpertTiles:
    rows, counts = dispatch
    # Each expert that has rows leaves at most one tile part full. Every array and loop takes its size from this.
    most = len(rows) // height + min(len(counts), len(rows))
    tile_counts = -(-counts // height)
    tile_ends, tiles = jnp.cumsum(tile_counts), jnp.arange(most)
    experts, live = checked_index((tile_ends <= tiles[:, None]).sum(1), len(counts))  # Padding is one past the last.
    places = (tiles - (tile_ends - tile_counts)[experts])[:, None] * height + jnp.arange(height)
    sorted_places, inside = checked_index((jnp.cumsum(counts) - counts)[experts, None] + places, len(rows))
    valid = live[:, None] & inside & (places < counts[experts, None])
    return ExpertTiles(experts, rows[sorted_places], valid, tile_ends[-1])


def expert_of_each_row(dispatch: Dispatch) -> Int[Array, " rows"]:
    """In the rows' own order. One that has no expert is given the first."""
    rows, counts = dispatch
    experts, _ = checked_index((jnp.cumsum(counts) <= jnp.arange(len(rows))[:, None]).sum(1), len(counts))
    return jnp.zeros_like(rows).at[rows].set(experts, unique_indices=True)
