"""The encoding of 4-bit and 8-bit integer weights: how they are packed, and how a kernel decodes them.

A 16-bit word holds one code from each of several runs of 32 columns, and a register holds two words. Masking out a code
c leaves the bits of the bfloat16 number c * 2**-133, since bfloat16 is linear through its subnormals and its first
normal exponent. One fused multiply-add by the scale then gives a pair of weights, correctly rounded and already where
the tensor cores need them.

The packed layout is a `Quantized` whose `inputs` is the canonical matrix's number of columns, with these arrays:

    codes          uint16 [panels, words, PANEL]
    scales, zeros  [panels, segments, PANEL, 1 or 2 or 4], repeated so that no group crosses a segment's edge
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Int

from jax_engine.kernels.gpu.card import Card
from jax_engine.kernels.gpu.launch import Ref, start_copy, swizzled
from jax_engine.kernels.gpu.matmul import copies, pairs
from jax_engine.kernels.gpu.matmul.panels import BLOCK, PANEL, PanelStep, operand_layout, padded
from jax_engine.kernels.quantized import GROUP_MULTIPLE as RUN
from jax_engine.kernels.quantized import Quantized, along_outputs

SEGMENT = 128  # columns whose scales are stored and loaded together

_SHIFTS = {4: (0, 8, 4, 12), 8: (0, 8)}  # where in a word each run's code starts
_SMALLEST = 2.0**-133  # the least bfloat16 above zero
# A scale times 2**133 would overflow, so weights are decoded 2**32 times too small. Scales may be 2**-94 to 2**26.
_SHRINK = 2.0**-32


def interleave(matrix: Quantized) -> Quantized:
    """Converts to the packed layout. The matrix's outputs must already be padded to whole panels."""
    codes = matrix.codes
    shifts = _SHIFTS[matrix.bits]
    outputs = len(codes)
    if matrix.bits == 4:
        codes = jnp.stack([codes & 15, codes >> 4], axis=-1).reshape(outputs, -1)
    runs = padded(codes, 1, SEGMENT).astype(jnp.uint16).reshape(outputs, -1, len(shifts), RUN)
    words = jnp.asarray(sum(runs[:, :, run] << shift for run, shift in enumerate(shifts)))
    groups = matrix.scales.shape[1]
    width = SEGMENT if groups == 1 else math.gcd(matrix.group, SEGMENT)
    group_of_entry = np.minimum(np.arange(0, runs[0].size, width) // matrix.group, groups - 1)

    def by_segment(by_group: Array) -> Array:
        return by_group[:, group_of_entry].reshape(outputs // PANEL, PANEL, -1, SEGMENT // width).swapaxes(1, 2)

    scales, zeros = jax.tree.map(by_segment, (matrix.scales, matrix.zeros))
    words = words.reshape(outputs // PANEL, PANEL, -1).swapaxes(1, 2)
    return replace(matrix, codes=words, scales=scales, zeros=zeros, inputs=matrix.columns)


def deinterleave(matrix: Quantized) -> Quantized:
    """The inverse of `interleave`."""
    columns = matrix.inputs
    outputs = matrix.codes.shape[0] * matrix.codes.shape[2]
    words = matrix.codes.swapaxes(1, 2).reshape(outputs, -1, RUN)
    runs = jnp.stack([(words >> shift) & (2**matrix.bits - 1) for shift in _SHIFTS[matrix.bits]], axis=2)
    codes = runs.reshape(outputs, -1)[:, :columns].astype(jnp.uint8)
    if matrix.bits == 4:
        codes = codes[:, ::2] | (codes[:, 1::2] << 4)
    firsts = np.arange(0, columns, matrix.group) * matrix.scales.shape[3] // SEGMENT

    def by_group(by_segment: Array) -> Array:
        return by_segment.swapaxes(1, 2).reshape(outputs, -1)[:, firsts]

    scales, zeros = jax.tree.map(by_group, (matrix.scales, matrix.zeros))
    return replace(matrix, codes=codes, scales=scales, zeros=zeros)


def take_outputs(matrix: Quantized, ids: Int[Array, " ids"]) -> Quantized:
    """Takes these outputs from a packed matrix, each as a panel with a single output."""
    taken: Quantized = along_outputs(lambda array: array[ids // PANEL, :, ids % PANEL][:, :, None], matrix)
    return taken


@dataclass(frozen=True)
class IntegerEncoding:
    """A weight is (code - zero) * scale, with the scale and then the product rounded to bfloat16."""

    columns: int
    bits: int
    scales_per_segment: int
    scale_dtype: jnp.dtype
    has_zeros: bool
    min_depth = SEGMENT
    unit = 1 / _SHRINK

    @classmethod
    def of(cls, weights: Quantized) -> "IntegerEncoding":
        segments, _, scales_per_segment = weights.scales.shape[-3:]
        return cls(
            segments * SEGMENT, weights.bits, scales_per_segment, weights.scales.dtype, weights.zeros is not None
        )

    def buffers(self, count: int, depth: int) -> Any:
        by_segment = count, depth // SEGMENT, PANEL, self.scales_per_segment
        codes = swizzled((count, depth * self.bits // 16, PANEL), jnp.uint16)
        zeros = plgpu.SMEM(by_segment, jnp.uint8) if self.has_zeros else None
        return codes, plgpu.SMEM(by_segment, self.scale_dtype), zeros

    def start_copies(self, card: Card, weights: Quantized, part: PanelStep, buffers: Any, barrier: Ref) -> None:
        def this_step(array: Ref, target: Ref) -> Ref:
            return array.at[part.expert, part.panel, pl.ds(part.step * target.shape[0], target.shape[0])]

        codes, scales, zeros = buffers
        start_copy(card, this_step(weights.codes, codes), codes, barrier)
        copies.start_small_copy(this_step(weights.scales, scales), scales)
        if self.has_zeros:
            copies.start_small_copy(this_step(weights.zeros, zeros), zeros)

    def blocks(self, card: Card, buffers: Any) -> Iterator[Array]:
        runs = self._runs(operand_layout(card), *buffers)
        for block in zip(*[runs] * (BLOCK // RUN), strict=True):
            yield jnp.concatenate(block, axis=1)

    def _runs(self, layout: Any, codes: Ref, all_scales: Ref, all_zeros: Ref) -> Iterator[Array]:
        shifts = _SHIFTS[self.bits]
        for run in range(all_scales.shape[0] * SEGMENT // RUN):
            segment, place = divmod(run, SEGMENT // RUN)
            if place == 0:
                scales = pairs.load_by_output(all_scales.at[segment])
                zeros = pairs.load_by_output(all_zeros.at[segment]) if self.has_zeros else None
            if run % len(shifts) == 0:
                source = codes.at[pl.ds(run // len(shifts) * RUN, RUN)].transpose((1, 0))
                words = plgpu.load(source, layout=layout)
            group = place * RUN * self.scales_per_segment // SEGMENT
            yield self._decode(layout, words, shifts[run % len(shifts)], scales, zeros, group)

    def _decode(self, layout: Any, words: Array, shift: int, scales: Array, zeros: Array | None, group: int) -> Array:
        def across(by_group: Array) -> Array:
            return pairs.broadcast_column(by_group, group, RUN, layout)

        def bfloat(value: float) -> np.ndarray:
            return np.asarray(value, jnp.bfloat16)

        byte, bit = divmod(shift, 8)
        codes = pairs.Field(words, 8 * byte, (2**self.bits - 1) << bit)
        growth = bfloat(_SHRINK / _SMALLEST / 2**bit)
        if zeros is None:  # The zero is a power of two, so its product with the scale is exact.
            offsets = scales * bfloat(-(2 ** (self.bits - 1)) * _SHRINK)
            return pairs.multiply_add(codes, across(scales * growth), across(offsets), layout)
        growths = plgpu.layout_cast(jnp.full(words.shape, growth), layout)
        return pairs.multiply_add(codes, growths, across(zeros * bfloat(-_SHRINK)), layout) * across(scales)
