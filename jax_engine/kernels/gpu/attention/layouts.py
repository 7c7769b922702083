"""How the attention kernels lay arrays out in registers."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_engine.kernels.gpu.launch import Ref
from jax_engine.kernels.gpu.registers import WARP_LANES, WARPS, Layout, replicated, tiled_layout

# The layout of a 64-row product from `wgmma` or `mma`. Each row lies in four lanes of one warp.
PRODUCT = plgpu.Layout.WGMMA


def spread_layout(shape: tuple[int, ...]) -> Layout:
    """A layout for any shape, in which neighbouring lanes hold neighbouring elements.

    Where the shape does not divide among all the lanes or warps, some of them hold copies.
    """
    candidates = [_distribute(shape, vector) for vector in (8, 4, 2, 1) if shape[-1] % vector == 0]
    vector, lanes, warps = max(candidates, key=lambda candidate: math.prod(candidate[1]) * math.prod(candidate[2]))
    warp_tile = (*lanes[:-1], lanes[-1] * vector)
    whole_tile = tuple(count * size for count, size in zip(warps, warp_tile, strict=True))
    # Lanes come in pairs, or Mosaic would read four neighbours with `ldmatrix`, which needs aligned rows.
    pair_tile = (min(lanes[-1], 2) * vector,)
    rank = len(shape)
    return tiled_layout(
        (whole_tile, warp_tile, pair_tile, (vector,)),
        warps=(*replicated(WARPS // math.prod(warps)), *range(-2 * rank - 2, -rank - 2)),
        lanes=(*replicated(WARP_LANES // math.prod(lanes)), *range(-rank - 2, -1)),
    )


def _distribute(shape: tuple[int, ...], vector: int) -> tuple[int, list[int], list[int]]:
    """Returns `vector`, and the number of lanes and of warps along each axis. The last axis gets the most."""
    lanes: list[int] = []
    warps: list[int] = []
    for size in reversed((*shape[:-1], shape[-1] // vector)):
        lanes.insert(0, math.gcd(size, WARP_LANES // math.prod(lanes)))
        warps.insert(0, math.gcd(size // lanes[0], WARPS // math.prod(warps)))
    return vector, lanes, warps


def load(ref: Ref, layout: Layout | None = None) -> Array:
    """Loads in `spread_layout` by default."""
    if layout is None and math.prod(ref.shape) == 1:  # Mosaic can later store a single element only if it is a scalar.
        return jnp.full(ref.shape, ref[(0,) * len(ref.shape)])
    return plgpu.load(ref, layout=layout or spread_layout(ref.shape), optimized=False)


def full(shape: tuple[int, ...], value: float, layout: Layout, dtype: Any = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)


def broadcast_rows(per_row: Array, like: Array, layout: Layout = PRODUCT) -> Array:
    """Repeats each row's value along the last axis."""
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, like.shape, tuple(range(per_row.ndim))), layout)
