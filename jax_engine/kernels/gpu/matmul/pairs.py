"""Arithmetic on registers that hold two 16-bit numbers, for decoding weights. Pallas would take each pair apart."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector
from jaxtyping import Float, Shaped, UInt16

from jax_engine.kernels.gpu.inline import SCALAR, from_elements, inline, integer
from jax_engine.kernels.gpu.launch import Ref
from jax_engine.kernels.gpu.matmul.panels import PANEL, SUMS
from jax_engine.kernels.gpu.registers import tiled_layout

Words = UInt16[Array, "outputs columns"]


class Field(NamedTuple):
    """The bits (words >> shift) & mask. A negative shift is to the left.

    A pair is shifted as a whole, so the mask must drop what moves from one of its words into the other.
    """

    words: Words
    shift: int
    mask: int


def _map_pairs(function: Callable[..., Any], result: Any, *arrays: Any) -> Any:
    """Applies a function of 32-bit integers to each pair in the arrays. A scalar is the same for every pair."""
    layout = result.layout.to_mgpu()
    count = layout.vector_length // 2
    as_pairs = ir.VectorType.get((count,), integer(32))
    register_type = ir.VectorType.get((2 * count,), mgpu.utils.dtype_to_ir_type(result.dtype))

    def pairs_in(array: Any, place: tuple[int, ...]) -> list[Any]:
        if not array.shape:
            return [array.registers.item()] * count
        register = vector.bitcast(as_pairs, array.registers[place])
        return [vector.extract(register, [], [at]) for at in range(count)]

    registers = np.empty(layout.registers_shape(result.shape), object)
    for place in np.ndindex(registers.shape):
        pairs = list(map(function, *(pairs_in(array, place) for array in arrays)))
        registers[place] = vector.bitcast(register_type, vector.from_elements(as_pairs, pairs))
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=mgpu.utils.is_signed(result.dtype))


def _scalar(bits: int) -> np.ndarray:
    return np.asarray(bits, np.uint32).view(np.int32)


def _field_operands(fields: Sequence[Field]) -> list[list[Any]]:
    """For each field: its words, a shift to the right, one to the left, and the mask of a whole pair."""
    return [
        [words, _scalar(max(shift, 0)), _scalar(max(-shift, 0)), _scalar(mask * 0x10001)]
        for words, shift, mask in fields
    ]


def _join(*operands: Any) -> Any:
    """Takes one pair's `_field_operands`, flattened."""
    by_field = zip(*[iter(operands)] * 4, strict=True)
    parts = [arith.andi(arith.shli(arith.shrui(pair, right), left), mask) for pair, right, left, mask in by_field]
    return reduce(arith.ori, parts)


def full(shape: tuple[int, ...], value: np.ndarray, layout: Any) -> Array:
    filled: Array = plgpu.layout_cast(jnp.full(shape, value), layout)
    return filled


def join_fields(fields: Sequence[Field], layout: Any) -> Words:
    """The bitwise or of the fields."""
    result = plgpu.ShapeDtypeStruct(fields[0].words.shape, jnp.uint16, layout)

    @inline([[layout, SCALAR, SCALAR, SCALAR]] * len(fields), result=result)
    def shift_and_mask(_: Any, fields: Any) -> Any:
        return _map_pairs(_join, result, *chain.from_iterable(fields))

    joined: Array = shift_and_mask(_field_operands(fields))
    return joined


def multiply_add(fields: Sequence[Field], factors: Array, addends: Array, layout: Any) -> Array:
    """x * factors + addends, rounded once. The joined fields are the bits of x, a bfloat16 that may be subnormal."""
    result = plgpu.ShapeDtypeStruct(factors.shape, jnp.bfloat16, layout)

    def fma(factor: Any, addend: Any, *operands: Any) -> Any:
        terms = _join(*operands), factor, addend
        return llvm.inline_asm(integer(32), terms, "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r")

    @inline([[layout, SCALAR, SCALAR, SCALAR]] * len(fields), layout, layout, result=result)
    def multiply_add_fields(_: Any, fields: Any, factors: Any, addends: Any) -> Any:
        return _map_pairs(fma, result, factors, addends, *chain.from_iterable(fields))

    total: Array = multiply_add_fields(_field_operands(fields), factors, addends)
    return total


def _permute(first: Words | int, second: Words | int, selectors: Words | int, layout: Any) -> Words:
    """PTX's `prmt`. Each of the four low nibbles of a register of selectors picks one of two registers' eight bytes."""
    operands = [_scalar(operand) if isinstance(operand, int) else operand for operand in (first, second, selectors)]
    result = plgpu.ShapeDtypeStruct(max(operand.shape for operand in operands), jnp.uint16, layout)

    def prmt(*registers: Any) -> Any:
        return llvm.inline_asm(integer(32), registers, "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r")

    @inline(*(layout if operand.shape else SCALAR for operand in operands), result=result)
    def permute_bytes(_: Any, *arrays: Any) -> Any:
        return _map_pairs(prmt, result, *arrays)

    permuted: Array = permute_bytes(*operands)
    return permuted


def look_up(words: Words, byte: int, table: Sequence[int], layout: Any) -> Words:
    """Looks up both nibbles of one byte of each word in a table of 16 bytes, which gives a word's two bytes."""
    quarters = [int.from_bytes(bytes(table[start : start + 4]), "little") for start in range(0, 16, 4)]
    codes = _permute(words, words, 0x20 + 0x11 * byte, layout)  # The low half has that byte of both words.
    # One `prmt` reaches only half of the table, so a code's highest bit then picks between two results.
    within_half = join_fields([Field(codes, 0, 0x7777)], layout)
    lower = _permute(quarters[0], quarters[1], within_half, layout)
    upper = _permute(quarters[2], quarters[3], within_half, layout)
    in_order = full(words.shape, np.asarray(0x3210, np.uint16), layout)
    return _permute(lower, upper, join_fields([Field(codes, 1, 0x4444), Field(in_order, 0, 0xFFFF)], layout), layout)


def by_output(width: int) -> Any:
    """Each lane holds two whole rows: the two of which it holds a part in the tensor cores' left operand."""
    return tiled_layout(((64, width), (16, width), (8, width)), (-6,), (-2, plgpu.Replicated(4)))


def load_by_output(source: Ref) -> Shaped[Array, "64 width"]:
    """Loads a few values for each output of a panel, such as its scales."""
    return plgpu.load(source, layout=by_output(source.shape[1]), optimized=False)


def repeat_columns(values: Shaped[Array, "64 columns"], width: int) -> Shaped[Array, "64 width"]:
    """Widens what `load_by_output` gave, by repeating each column."""
    columns = values.shape[1]
    result = plgpu.ShapeDtypeStruct((len(values), width), values.dtype, by_output(width))

    @inline(by_output(columns), SCALAR, result=result)
    def repeat_each(_: Any, values: Any, times: Any) -> Any:
        places = [arith.divui(mgpu.c(place, integer(32)), times.registers.item()) for place in range(width)]
        return from_elements([llvm.extractelement(row, at) for row in values.registers.flat for at in places], result)

    repeated: Array = repeat_each(values, np.int32(width // columns))
    return repeated


def broadcast_column(values: Float[Array, "64 width"], column: int, count: int, layout: Any) -> Array:
    """One column of what `load_by_output` gave, repeated `count` times."""
    result = plgpu.ShapeDtypeStruct(values.shape[:1], values.dtype, layout.reduce(1))

    @inline(by_output(values.shape[1]), SCALAR, result=result)
    def take_column(_: Any, values: Any, column: Any) -> Any:
        taken = [llvm.extractelement(row, column.registers.item()) for row in values.registers.flat]
        return from_elements(taken, result)

    return across_columns(take_column(values, np.int32(column)), count, layout)


def across_columns(by_row: Array, count: int, layout: Any) -> Array:
    spread: Array = plgpu.layout_cast(lax.broadcast_in_dim(by_row, (len(by_row), count), (0,)), layout)
    return spread


def load_across(source: Ref, expert: Array, panel: Array, sums: Float[Array, "64 rows"]) -> Float[Array, "64 rows"]:
    """Loads a panel's part of `source`, which is [experts, outputs], and repeats it to match the panel's sums."""
    by_output = plgpu.load(source.at[expert, pl.ds(panel * PANEL, PANEL)], layout=SUMS.reduce(1), optimized=False)
    return across_columns(by_output.astype(jnp.float32), sums.shape[1], SUMS)
