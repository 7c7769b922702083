"""The canonical layout of a quantised matrix, whichever scheme it came from."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

GROUP_MULTIPLE = 32  # Kernels process this many columns at once, under one scale. They call that a run.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """A matrix of 4-bit or 8-bit codes, with a scale and a zero point for each group of columns.

    Column j has the value (code - zero) * scale, using group j // `group`, and it multiplies input `order[j]`.

    The number of columns and `group` are multiples of GROUP_MULTIPLE, and the last group may be short. A padding column
    holds its group's zero point, so it adds nothing. The arrays are NumPy's or JAX's, and experts add a first axis.
    """

    codes: Any  # uint8 [outputs, columns * bits / 8]; of two 4-bit codes, the first is the low half
    scales: Any  # bfloat16 or float32 [outputs, groups]
    zeros: Any  # uint8 [outputs, groups], or None if all are 2 ** (bits - 1)
    order: Any  # int32 [columns], each below `inputs`; or None if column j multiplies input j
    bits: int = field(metadata={"static": True})  # 4 or 8
    group: int = field(metadata={"static": True})
    inputs: int = field(metadata={"static": True})

    @property
    def columns(self) -> int:
        return self.codes.shape[-1] * 8 // self.bits

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.inputs)


def column_values(matrix: Quantized) -> Float[Array, "outputs columns"]:
    """Dequantises the matrix, but keeps the stored column order and the padding columns."""
    codes = jnp.asarray(matrix.codes)
    if matrix.bits == 4:
        codes = jnp.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1)

    def by_column(by_group: Any) -> Array:
        return jnp.repeat(by_group.astype(jnp.float32), matrix.group, axis=1)[:, : matrix.columns]

    zeros = 2 ** (matrix.bits - 1) if matrix.zeros is None else by_column(matrix.zeros)
    return (codes.astype(jnp.float32) - zeros) * by_column(matrix.scales)


def dequantize(matrix: Quantized) -> Float[Array, "outputs inputs"]:
    values = column_values(matrix)
    if matrix.order is None:
        return values[:, : matrix.inputs]
    return jnp.zeros(matrix.shape, jnp.float32).at[:, matrix.order].add(values)


def along_outputs(function: Callable[..., Any], *matrices: Any) -> Any:
    """Maps a function over the arrays whose first axis is the matrix's outputs, as `jax.tree.map` would.

    That is a plain matrix itself, or the codes, scales and zeros of a quantised one.
    """
    first = matrices[0]
    if not isinstance(first, Quantized):
        return function(*matrices)
    mapped = jax.tree.map(function, *(replace(matrix, order=None) for matrix in matrices))
    return replace(mapped, order=first.order)


def values_of(matrix: Any) -> Array:
    """Returns a plain matrix unchanged, and dequantises a quantised one to float32."""
    return dequantize(matrix) if isinstance(matrix, Quantized) else matrix
