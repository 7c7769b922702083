"""How a kernel finds its rows. A tile holds up to `height` rows of one expert, and a dense layer is a single expert."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Bool, Int

from jax_engine.kernels.gpu.indexed import gather
from jax_engine.kernels.gpu.launch import Ref
from jax_engine.kernels.gpu.matmul import copies
from jax_engine.kernels.gpu.registers import WARP_LANES, WARPS, indices, replicated, tiled_layout


class RowTile(NamedTuple):
    """One tile's expert and row indices. The expert is always in range, and so is each valid row."""

    expert: Int[Array, ""]
    rows: Int[Array, " height"]
    valid: Bool[Array, " height"]


@dataclass
class DenseRowTiles:
    """The first `live` rows, in order."""

    live: Int[Array, ""]
    height: int

    @classmethod
    def read(cls, live: Ref, rows: int, height: int) -> "DenseRowTiles":
        # A single tile computes its padding too, so that its first copies need not wait to load `live`.
        return cls(jnp.int32(rows) if rows <= height else jnp.clip(live[0], 0, rows), height)

    @property
    def count(self) -> Int[Array, ""]:
        return lax.div(self.live + (self.height - 1), self.height)

    def find(self, tile: Int[Array, ""]) -> RowTile:
        rows = tile * self.height + indices((self.height,), 0, copies.copy_layout(self.height).reduce(1))
        return RowTile(jnp.int32(0), rows, rows < self.live)


class ExpertRowTiles:
    """The rows of a `Dispatch`. Every warp loads all of its counts, so a sum of them needs no barrier."""

    def __init__(self, dispatch: Ref, height: int) -> None:
        self.rows, self.counts = dispatch
        self.height = height
        _, _, tile_counts = self._load()
        self.count = tile_counts.sum()

    def _load(self) -> tuple[Array, Array, Array]:
        """Loads each expert's index, row count and tile count. Keeping them between tasks would cost registers."""
        layout = tiled_layout(((WARP_LANES,), (1,)), replicated(WARPS), (-2,))
        experts = indices((pl.cdiv(self.counts.shape[0], WARP_LANES) * WARP_LANES,), 0, layout)
        counts = gather(self.counts, [experts], experts < self.counts.shape[0], layout)
        counts = jnp.minimum(jnp.maximum(counts, 0), self.rows.shape[0])
        return experts, counts, lax.div(counts + (self.height - 1), self.height)

    def find(self, tile: Int[Array, ""]) -> RowTile:
        """Bisects for the last expert with at most `tile` tiles before it, which is real since tile < `count`."""
        experts, counts, tile_counts = self._load()

        def before(expert: Int[Array, ""], values: Int[Array, " experts"]) -> Int[Array, ""]:
            return jnp.where(experts < expert, values, 0).sum()

        expert = jnp.int32(0)
        for bit in reversed(range((self.counts.shape[0] - 1).bit_length())):
            later = expert + 2**bit
            expert = jnp.where(before(later, tile_counts) <= tile, later, expert)
        first = before(expert, counts) + (tile - before(expert, tile_counts)) * self.height
        end = jnp.minimum(before(expert + 1, counts), self.rows.shape[0])
        layout = copies.copy_layout(self.height).reduce(1)
        places = first + indices((self.height,), 0, layout)
        rows = gather(self.rows, [places], places < end, layout)
        return RowTile(expert, rows, (places < end) & (rows >= 0) & (rows < self.rows.shape[0]))
