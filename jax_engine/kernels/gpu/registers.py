"""Layouts, which say in which lane and register each element of an array lies, and the loads and stores that use them.

Mosaic checks the alignment of neither. A register's address must be a multiple of its size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Int

from jax_engine.kernels.gpu.inline import inline
from jax_engine.kernels.gpu.launch import LANES, Ref

Layout = Any  # Pallas has no public type for it.

WARPS = 4  # in a thread
WARP_LANES = 32


def tiled_layout(tiles: tuple[tuple[int, ...], ...], warps: Sequence[Any], lanes: Sequence[Any]) -> Layout:
    """Spreads the tiled array's axes `warps` over warps and `lanes` over lanes. A register spans the last axis."""
    layout = mgpu.TiledLayout(plgpu.Tiling(tiles), (*warps,), (*lanes,), -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def replicated(count: int) -> list[Any]:
    """The axes for `tiled_layout` along which this many warps or lanes hold copies."""
    return [plgpu.Replicated(count)] if count > 1 else []


def as_left_operand(values: Array) -> Array:
    """Casts from the layout of a product to that of `mma`'s left operand.

    Each lane already holds the elements that it needs, but Mosaic knows no cast between the two layouts.
    """
    left = plgpu.Layout.MMA_LHS(values.dtype)
    layout = left.to_mgpu()

    @inline(plgpu.Layout.WGMMA, result=plgpu.ShapeDtypeStruct(values.shape, values.dtype, left))
    def relabel_as_left_operand(_: Any, product: Any) -> Any:
        registers = product.registers.reshape(layout.registers_shape(values.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    relabelled: Array = relabel_as_left_operand(values)
    return relabelled


def load(ref: Ref, layout: Layout) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Ref, values: Array) -> None:
    """From JAX 0.12, an assignment refuses to write part of a 32-byte sector of global memory."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, values, optimized=False)
    else:
        ref[...] = values


def indices(shape: tuple[int, ...], axis: int, layout: Layout) -> Int[Array, "*shape"]:
    """Each element's index along `axis`."""
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


@dataclass(frozen=True)
class Vector:
    """A vector's size and layout. A lane holds runs of `run` neighbours, and loads each run with one instruction."""

    size: int
    run: int = 1

    @classmethod
    def holding(cls, count: int) -> "Vector":
        return cls(pl.cdiv(count, LANES) * LANES)

    @property
    def layout(self) -> Layout:
        """Mosaic's strided layout puts elements in the same lanes, but is slower to reduce."""
        return tiled_layout(((LANES * self.run,), (WARP_LANES * self.run,), (self.run,)), (-3,), (-2,))

    def places(self) -> Int[Array, " size"]:
        return indices((self.size,), 0, self.layout)

    def full(self, value: Array | int | float) -> Array:
        return plgpu.layout_cast(jnp.full(self.size, value, jnp.result_type(value)), self.layout)

    def load(self, ref: Ref, start: Array | int = 0) -> Array:
        """From a one-dimensional array. In shared memory, which `ldmatrix` may read, 16 must divide the address."""
        return load(ref.at[pl.ds(start, self.size)], self.layout)
