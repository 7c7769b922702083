"""What every GPU kernel is built from. A kernel sees whole arrays, and indexes them from its block's ids."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Float

Ref = Any  # An array in the device's memory, as a kernel sees it. The supported JAX versions share no type for it.
Index = tuple[Array | int, ...]  # One entry for each axis. They broadcast against each other and against a mask.


def launch(
    kernel: Callable[..., None],
    *,
    name: str,
    grid: tuple[int, ...],
    out_shape: Any,
    warps: int,
    stages: int,
    interpret: bool,
    aliases: Mapping[int, int] | None = None,
) -> Callable[..., Any]:
    """The kernel as a function of arrays. `aliases` gives the output that each input's memory becomes."""
    return pl.pallas_call(
        kernel,
        name=name,
        grid=grid,
        out_shape=out_shape,
        input_output_aliases=aliases or {},
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=stages),
        interpret=interpret,
    )


def _view(ref: Ref, index: Index) -> Ref:
    """Triton broadcasts only between equal ranks."""
    rank = max(map(jnp.ndim, index))
    return ref.at[tuple(lax.broadcast_to_rank(axis, rank) if jnp.ndim(axis) else axis for axis in index)]


def load(ref: Ref, index: Index, mask: Array | None = None, other: float = 0) -> Array:
    """Masked lanes touch no memory, and give `other`."""
    return triton.load(_view(ref, index), mask=mask, other=None if mask is None else jnp.asarray(other, ref.dtype))


def store(ref: Ref, index: Index, value: Array, mask: Array | None = None) -> None:
    """A masked lane must not share its address with a live one: the interpreter writes the old value back there."""
    triton.store(_view(ref, index), value, mask=mask)


def dot(left: Float[Array, "rows depth"], right: Float[Array, "depth columns"]) -> Float[Array, "rows columns"]:
    """A product in the right operand's type, summed in float32. By default, Triton rounds float32 operands to TF32."""
    precision = lax.Precision.HIGHEST if right.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot(left.astype(right.dtype), right, precision=precision, preferred_element_type=jnp.float32)


def padded(size: int) -> int:
    """The lanes that hold an axis of this size: Triton's axes are powers of two, and at least 16 in a product."""
    return max(16, pl.next_power_of_2(size))
