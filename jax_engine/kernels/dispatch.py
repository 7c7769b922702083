"""Sorts a mixture's rows by expert, and pads each expert's rows to whole tiles, in plain JAX."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from jax_engine.kernels.indices import checked_index
from jax_engine.kernels.interface import Dispatch


class ExpertTiles(NamedTuple):
    """Tiles of rows that each belong to one expert.

    Only the first `live` tiles have valid rows. Every expert and row index is in range, even in the padding.
    """

    experts: Int[Array, " tiles"]
    rows: Int[Array, "tiles height"]
    valid: Bool[Array, "tiles height"]
    live: Int[Array, ""]


def sort_by_expert(
    choices: Int[Array, "tokens top"], experts: int, live: Int[Array, ""]
) -> tuple[Dispatch, Bool[Array, "tokens top"]]:
    _, in_range = checked_index(choices, experts)
    served = in_range & (jnp.arange(len(choices)) < live)[:, None]
    # The key `experts` sorts the unserved rows last. It is only compared, and never used as an index.
    keys = jnp.where(served, choices, experts).ravel()
    counts = (keys[:, None] == jnp.arange(experts)).sum(0, dtype=jnp.int32)
    return Dispatch(jnp.argsort(keys), counts), served


def pad_to_tiles(dispatch: Dispatch, height: int) -> ExpertTiles:
    rows, counts = dispatch
    # Each expert that has rows leaves at most one tile partly full. Every array and loop is sized by this bound.
    max_tiles = len(rows) // height + min(len(counts), len(rows))
    tile_counts = -(-counts // height)
    tile_ends = jnp.cumsum(tile_counts)
    tiles = jnp.arange(max_tiles)
    # For a padding tile this count is one past the last expert, so the tile is not live.
    experts, live = checked_index((tile_ends <= tiles[:, None]).sum(1), len(counts))
    first_tiles = tile_ends - tile_counts
    places = (tiles - first_tiles[experts])[:, None] * height + jnp.arange(height)  # among the expert's rows
    first_rows = jnp.cumsum(counts) - counts
    sorted_places, inside = checked_index(first_rows[experts, None] + places, len(rows))
    valid = live[:, None] & inside & (places < counts[experts, None])
    return ExpertTiles(experts, rows[sorted_places], valid, tile_ends[-1])


def expert_of_each_row(dispatch: Dispatch) -> Int[Array, " rows"]:
    """Returns the experts in the rows' unsorted order. A row with no expert gets expert 0."""
    rows, counts = dispatch
    experts, _ = checked_index((jnp.cumsum(counts) <= jnp.arange(len(rows))[:, None]).sum(1), len(counts))
    return jnp.zeros_like(rows).at[rows].set(experts, unique_indices=True)
