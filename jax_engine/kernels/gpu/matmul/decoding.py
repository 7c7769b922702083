"""How a kernel decodes quantised weights, whichever format they came from.

The bits of a code, put in the right place of a 16-bit word, are a bfloat16 number that is the code's value times a tiny
power of two. For an integer that place is the low byte, since bfloat16 is linear through its subnormals and its first
normal exponent. For FP8 and FP4 it is the sign, the low end of the exponent and the high end of the mantissa, so a card
needs no instruction to convert them. One fused multiply-add by the scale then gives two weights, correctly rounded.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_engine.kernels.gpu.card import Card
from jax_engine.kernels.gpu.launch import Ref, swizzled
from jax_engine.kernels.gpu.matmul import copies, pairs, scales
from jax_engine.kernels.gpu.matmul.interleaving import Spacing, group_arrays, row_scales_name
from jax_engine.kernels.gpu.matmul.panels import BLOCK, PANEL, PanelStep, operand_layout
from jax_engine.kernels.gpu.matmul.words import SEGMENT, Piece, Run, runs_of
from jax_engine.kernels.gpu.registers import Layout, as_left_operand
from jax_engine.kernels.quantized import BY_COARSE_GROUP, TABLES, Encoding, Quantized

_SMALLEST = 2.0**-133  # the least bfloat16 above zero
# A scale times 2**133 would overflow, so weights are decoded 2**32 times too small. Scales may be 2**-94 to 2**26.
_SHRINK = 2.0**-32
# For each float: the bit of a bfloat16 at which its mantissa starts, and what the bfloat16 is for a value of one.
_FLOATS = {"fp8": (4, 2.0**-120), "fp4": (6, 2.0**-127)}
_TABLE_ZERO = 128  # A table's items are looked up as bytes, with this zero point.


class GroupArray(NamedTuple):
    """A field of `Quantized` that has a value for each group, and passes through shared memory."""

    name: str
    dtype: jnp.dtype
    spacing: Spacing


class Operands(NamedTuple):
    """A stack of packed weights as the kernel takes it, or the shared memory for one step of it."""

    codes: Any
    by_group: list[Any]
    row_scales: Any = None  # [experts, outputs]


class _Numbers(NamedTuple):
    """A run's codes as the fields of bfloat16 numbers. A code's value is number / one - zero."""

    fields: list[pairs.Field]
    one: float
    zero: int


def _bfloat(value: float) -> np.ndarray:
    return np.asarray(value, jnp.bfloat16)


@dataclass(frozen=True)
class QuantizedEncoding:
    """A group's scale and offset are worked out in float32 and rounded to bfloat16, and then the weight is rounded.

    A scale for a whole row of FP8 or FP4 is not rounded, since it multiplies the sum instead.
    """

    columns: int
    bits: int
    kind: Encoding
    arrays: tuple[GroupArray, ...]
    min_depth = SEGMENT

    @classmethod
    def of(cls, weights: Quantized) -> "QuantizedEncoding":
        columns = weights.inputs
        arrays = tuple(
            GroupArray(name, getattr(weights, name).dtype, spacing)
            for name, _, spacing in group_arrays(weights, columns)
            if name != row_scales_name(weights, columns)
        )
        return cls(pl.cdiv(columns, SEGMENT) * SEGMENT, weights.bits, weights.encoding, arrays)

    def operands(self, weights: Quantized) -> Operands:
        def stored(array: GroupArray) -> Array:
            values = lax.bitcast_convert_type(getattr(weights, array.name), scales.stored_dtype(array.dtype))
            # With one index for an entry, not three, the copying thread needs fewer registers for addresses.
            return values if array.spacing.span == 1 else values.reshape(-1, PANEL, 1)

        name = row_scales_name(weights, weights.inputs)
        row_scales = getattr(weights, name).reshape(len(weights.codes), -1).astype(jnp.float32) if name else None
        return Operands(weights.codes, list(map(stored, self.arrays)), row_scales)

    def buffers(self, count: int, depth: int) -> Operands:
        by_group = [
            plgpu.SMEM((count, depth // SEGMENT, PANEL, array.spacing.entries), scales.stored_dtype(array.dtype))
            for array in self.arrays
        ]
        return Operands(swizzled((count, depth * self.bits // 16, PANEL), jnp.uint16), by_group)

    def start_copies(self, card: Card, weights: Operands, part: PanelStep, buffers: Operands, barrier: Ref) -> None:
        def this_step(array: Ref, target: Ref) -> Ref:
            return array.at[part.expert, part.panel, pl.ds(part.step * target.shape[0], target.shape[0])]

        copies.start_word_copy(card, this_step(weights.codes, buffers.codes), buffers.codes, barrier)
        segments = part.depth // SEGMENT
        for array, source, target in zip(self.arrays, weights.by_group, buffers.by_group, strict=True):
            if array.spacing.span == 1:
                copies.start_small_copy(this_step(source, target), target)
                continue
            experts, panels, *_ = weights.codes.shape
            first = (part.expert * panels + part.panel) * (source.shape[0] // (experts * panels))
            for segment in range(segments):
                entry = first + lax.div(part.step * segments + segment, array.spacing.span)
                copies.start_small_copy(source.at[entry], target.at[segment])

    def blocks(self, card: Card, buffers: Operands) -> Iterator[Array]:
        width = SEGMENT // len(runs_of(self.kind, self.bits))
        # The operand layout of `mma` has no tile narrower than 16 columns.
        layout = operand_layout(card) if width >= 16 else plgpu.Layout.WGMMA
        # With no `wgmma` to wait for, the compiler decodes far ahead. It then has no registers left to widen scales in.
        widens_scales = any(array.dtype == jnp.float16 or array.name in BY_COARSE_GROUP for array in self.arrays)
        for segment in range(buffers.codes.shape[0] * 16 // self.bits // SEGMENT):
            runs = self._runs(layout, buffers, segment)
            for parts in zip(*[runs] * (BLOCK // width), strict=True):
                block = jnp.concatenate(parts, axis=1)
                yield block if layout == operand_layout(card) else as_left_operand(block)
                if widens_scales and not card.has_wgmma:
                    copies.fence_loads()

    def rescaled(self, weights: Operands, expert: Array, panel: Array, sums: Array) -> Array:
        sums *= 1 / _SHRINK
        return sums if weights.row_scales is None else sums * pairs.load_across(weights.row_scales, expert, panel, sums)

    def _runs(self, layout: Layout, buffers: Operands, segment: int) -> Iterator[Array]:
        runs = runs_of(self.kind, self.bits)
        width = SEGMENT // len(runs)
        sources = zip(self.arrays, buffers.by_group, strict=True)
        groups = scales.load({array.name: (source.at[segment], array.dtype) for array, source in sources})

        @cache
        def words(tile: int) -> Array:
            first = segment * SEGMENT * self.bits // 16 + tile * width
            return plgpu.load(buffers.codes.at[pl.ds(first, width)].transpose((1, 0)), layout=layout)

        @cache
        def looked_up(byte: int) -> Array:
            return pairs.look_up(words(0), byte, [item + _TABLE_ZERO for item in TABLES[self.kind]], layout)

        def moved(piece: Piece, place: int) -> pairs.Field:
            return pairs.Field(words(piece.tile), piece.start - place, (2**piece.width - 1) << place)

        def numbers(run: Run) -> _Numbers:
            if self.kind in _FLOATS:
                mantissa, one = _FLOATS[self.kind]
                # The highest bit is the sign.
                places = [15 if piece.lowest == self.bits - 1 else mantissa + piece.lowest for piece in run]
                return _Numbers(list(map(moved, run, places)), one, 0)
            if self.kind in TABLES:
                byte, nibble = divmod(run[0].start // 4, 2)
                return _Numbers([pairs.Field(looked_up(byte), 8 * nibble, 0xFF)], _SMALLEST, _TABLE_ZERO)
            # If codes fill their bytes, those of one byte share a shift, and their factors make up the difference.
            lift = run[0].start % 8 if 8 % self.bits == 0 else 0
            places = [lift + piece.lowest for piece in run]
            return _Numbers(list(map(moved, run, places)), _SMALLEST * 2**lift, 2 ** (self.bits - 1))

        for place, run in enumerate(runs):
            yield _weights(layout, numbers(run), groups, place * width)


def _weights(layout: Layout, numbers: _Numbers, groups: scales.Groups, first: int) -> Array:
    """Scales the run that starts at column `first` of its segment."""
    shape = _, width = numbers.fields[0].words.shape

    def across(by_group: Array) -> Array:
        group = SEGMENT // by_group.shape[1]
        count = min(group, width)
        starts = range(first, first + width, count)
        return jnp.concatenate([pairs.broadcast_column(by_group, at // group, count, layout) for at in starts], axis=1)

    def full(value: np.ndarray) -> Array:
        return pairs.full(shape, value, layout)

    growth = _bfloat(_SHRINK / numbers.one)
    if groups.scales is None:
        return pairs.multiply_add(numbers.fields, full(growth), full(_bfloat(0)), layout)
    if groups.zeros is not None:
        addends = across(groups.zeros * _bfloat(-_SHRINK))
        return pairs.multiply_add(numbers.fields, full(growth), addends, layout) * across(groups.scales)
    if groups.offsets is not None:
        addends = across(groups.offsets * _bfloat(_SHRINK))
    elif numbers.zero:  # The zero is a power of two, so its product with the scale is exact.
        addends = across(groups.scales * _bfloat(-numbers.zero * _SHRINK))
    else:
        addends = full(_bfloat(0))
    return pairs.multiply_add(numbers.fields, across(groups.scales * growth), addends, layout)
