"""Arithmetic on registers that hold two 16-bit numbers, for decoding weights. Pallas would take each pair apart."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm
from jaxtyping import Float, UInt16

from jax_engine.kernels.gpu.inline import SCALAR, from_elements, inline
from jax_engine.kernels.gpu.launch import Ref
from jax_engine.kernels.gpu.registers import tiled_layout


class Field(NamedTuple):
    """The bfloat16 numbers whose bits are (words >> shift) & mask."""

    words: UInt16[Array, "outputs columns"]
    shift: int
    mask: int


def multiply_add(field: Field, factors: Array, addends: Array, layout: Any) -> Float[Array, "outputs columns"]:
    """field * factors + addends, rounded once. Subnormal numbers keep their value."""
    result = plgpu.ShapeDtypeStruct(factors.shape, jnp.bfloat16, layout)

    @inline(layout, SCALAR, SCALAR, layout, layout, result=result)
    def multiply_add_field(_: Any, words: Any, shift: Any, mask: Any, factors: Any, addends: Any) -> Any:
        i32 = ir.IntegerType.get_signless(32)
        # The masks also drop what the shift moves from one word into the other.
        both_masks = (mask * 0x10001).registers.item()
        registers = np.empty_like(factors.registers)
        for place in np.ndindex(registers.shape):
            pair, *terms = (mgpu.utils.bitcast(array.registers[place], i32) for array in (words, factors, addends))
            masked = arith.andi(arith.shrui(pair, shift.registers.item()), both_masks)
            total: Any = llvm.inline_asm(i32, [masked, *terms], "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r")
            registers[place] = mgpu.utils.bitcast(total, factors.registers[place].type)
        return mgpu.FragmentedArray(_registers=registers, _layout=factors.layout, _is_signed=None)

    total: Array = multiply_add_field(field.words, np.int32(field.shift), np.int32(field.mask), factors, addends)
    return total


def _by_output(width: int) -> Any:
    """Each lane holds two whole rows: the two of which it holds a part in the tensor cores' left operand."""
    return tiled_layout(((64, width), (16, width), (8, width)), (-6,), (-2, plgpu.Replicated(4)))


def load_by_output(source: Ref) -> Float[Array, "64 width"]:
    """Loads a few values for each output of a panel, such as its scales, as bfloat16."""
    values = plgpu.load(source, layout=_by_output(source.shape[1]), optimized=False)
    if jnp.issubdtype(values.dtype, jnp.integer):
        values = values.astype(jnp.int32).astype(jnp.float32)
    return values.astype(jnp.bfloat16)


def broadcast_column(values: Float[Array, "64 width"], column: int, count: int, layout: Any) -> Array:
    """One column of what `load_by_output` gave, repeated `count` times."""
    result = plgpu.ShapeDtypeStruct(values.shape[:1], values.dtype, layout.reduce(1))

    @inline(_by_output(values.shape[1]), SCALAR, result=result)
    def take_column(_: Any, values: Any, column: Any) -> Any:
        taken = [llvm.extractelement(row, column.registers.item()) for row in values.registers.flat]
        return from_elements(taken, result)

    return across_columns(take_column(values, np.int32(column)), count, layout)


def across_columns(by_row: Array, count: int, layout: Any) -> Array:
    spread: Array = plgpu.layout_cast(lax.broadcast_in_dim(by_row, (len(by_row), count), (0,)), layout)
    return spread
