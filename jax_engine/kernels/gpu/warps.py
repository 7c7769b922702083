"""Layouts in which each warp has a row, and a barrier for the whole block, for the row-wise kernels.

A reduction along such a row stays inside its warp. A reduction across warps would use scratch memory that Mosaic shares
among all of a block's threads, so it would be a race in a block with several threads.

These kernels turn off the two barriers that Mosaic puts around every store. So `synchronize` must lie between a store
to shared memory and any load of it, even in the same thread.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import gpu
from jaxtyping import Shaped

from jax_engine.kernels.gpu.inline import inline
from jax_engine.kernels.gpu.launch import Ref
from jax_engine.kernels.gpu.registers import WARP_LANES, WARPS, Layout, indices, load, replicated, store, tiled_layout

_ACCESS_BYTES = 16  # the most that a lane moves in one instruction


def synchronize() -> None:
    """Waits for every thread of the block. Unlike a `plgpu.Barrier`, it is one instruction and needs no setting up."""

    @inline()
    def synchronize_block(_: Any) -> None:
        gpu.barrier()

    synchronize_block()


def _layout(tiles: tuple[tuple[int, ...], ...], lanes: int, vector: int) -> Layout:
    """Pairs the lanes, since Mosaic loads four neighbouring lanes with `ldmatrix` without checking alignment."""
    tiles = *tiles, (min(lanes, 2) * vector,), (vector,)
    return tiled_layout(tiles, (-4,), (*replicated(WARP_LANES // lanes), -3, -2))


def row_layout(columns: int, vector: int = 1) -> Layout:
    """Gives each warp a row, and each lane runs of `vector` columns. Lanes that are left over hold copies."""
    lanes = math.gcd(columns // vector, WARP_LANES)
    return _layout(((WARPS, lanes * vector),), lanes, vector)


def column_layout() -> Layout:
    """Each of a thread's 128 lanes has a column."""
    return _layout(((1, WARPS * WARP_LANES), (WARP_LANES,)), WARP_LANES, 1)


def broadcast_per_warp(
    per_row: Shaped[Array, " warps"], columns: int, layout: Layout
) -> Shaped[Array, "warps columns"]:
    """Repeats each warp's value along its row."""
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, (WARPS, columns), (0,)), layout)


@dataclass(frozen=True)
class Strips:
    """A row cut into equal strips, one for each warp of `parts` threads. A warp moves its strip in whole windows.

    Mosaic cannot mask an access, so the last window steps back to end where the strip does, and repeats some columns.
    """

    parts: int
    columns: int
    vector: int

    @classmethod
    def of(cls, width: int, dtype: DTypeLike, max_parts: int) -> "Strips":
        """Chooses the cut that repeats the fewest columns, then the most parts. WARPS must divide the width."""
        vector = math.gcd(width // WARPS, _ACCESS_BYTES // jnp.dtype(dtype).itemsize)
        vectors = width // WARPS // vector
        cuts = [
            cls(parts, width // WARPS // parts, vector) for parts in range(max_parts, 0, -1) if vectors % parts == 0
        ]
        return min(cuts, key=lambda cut: cut.parts * len(cut.starts))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.parts, WARPS, self.columns

    @property
    def window(self) -> int:
        return self.vector * min(WARP_LANES, 1 << (self.columns // self.vector).bit_length() - 1)

    @property
    def starts(self) -> list[int]:
        return [min(start, self.columns - self.window) for start in range(0, self.columns, self.window)]

    @property
    def layout(self) -> Layout:
        return row_layout(self.window, self.vector)

    def load(self, part: Ref) -> list[Array]:
        """Loads each window of one thread's strips, in float32."""
        return [load(part.at[:, pl.ds(start, self.window)], self.layout).astype(jnp.float32) for start in self.starts]

    def store(self, part: Ref, windows: list[Array]) -> None:
        for start, window in zip(self.starts, windows, strict=True):
            store(part.at[:, pl.ds(start, self.window)], window.astype(part.dtype))

    def sum(self, windows: list[Array]) -> Array:
        """Each strip's sum, in which a repeated column counts once."""
        *earlier, last = windows
        if repeated := -self.columns % self.window:
            last = jnp.where(indices(last.shape, 1, self.layout) >= repeated, last, 0)
        return sum(earlier, last).sum(1)
