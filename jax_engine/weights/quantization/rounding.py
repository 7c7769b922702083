"""Rounds floats to the nearest FP8 or FP4: for `quantization="fp8"`, for updates of FP8 weights, and for dummy ones."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_engine.kernels.quantized import GROUP_MULTIPLE, SMALLEST_GROUP, TABLES, Quantized, pack_codes
from jax_engine.model.decoder import Decoder
from jax_engine.model.layers import Linear, Parameters
from jax_engine.weights.loading import Checkpoint, Reader
from jax_engine.weights.modules import modules_of, with_modules, with_values

_WEIGHTS_AT_ONCE = 2**20  # so that their float32 copy stays small
_LARGEST_FP8 = 448
_LARGEST_FP4 = 12  # in the table of doubled values


class Rounding(NamedTuple):
    """A floating-point format, and the modules that take it."""

    format: Literal["fp8", "mxfp4", "nvfp4"]
    group: int | None  # the inputs under one scale, or None for a whole row
    only_experts: bool = False

    def group_for(self, inputs: int) -> int:
        """The `group` of a `Quantized`. A scale is repeated if the kernels cannot take its own number of inputs."""
        if self.group is None or (self.format == "fp8" and self.group >= inputs):
            return inputs + -inputs % GROUP_MULTIPLE
        return SMALLEST_GROUP if self.group % GROUP_MULTIPLE else self.group

    def applies_to(self, module: Linear | Parameters) -> bool:
        """As in vLLM and in published checkpoints, the embedding, the head and the routers are left as they are."""
        if isinstance(module, Parameters) or module.split in ("none", "vocabulary"):
            return False
        return module.experts > 0 or not self.only_experts


FP8_BY_CHANNEL = Rounding("fp8", None)
MXFP4 = Rounding("mxfp4", 32)
NVFP4 = Rounding("nvfp4", 16)


@partial(jax.jit, static_argnames="rounding")
def _round_rows(rows: Array, rounding: Rounding) -> Quantized:
    count, inputs = rows.shape
    group = rounding.group_for(inputs)
    columns = inputs + -inputs % GROUP_MULTIPLE
    groups = jnp.pad(rows.astype(jnp.float32), [(0, 0), (0, columns - inputs + -columns % group)])
    groups = groups.reshape(count, -1, group)
    peaks = jnp.abs(groups).max(-1)

    def divided(values: Array, scales: Array) -> Array:
        return jnp.where(scales > 0, values / scales, 0)

    def in_steps_of(scales: Array) -> Array:
        return divided(groups, scales[..., None]).reshape(count, -1)[:, :columns]

    if rounding.format == "fp8":
        scales = peaks / _LARGEST_FP8
        codes = in_steps_of(scales).clip(-_LARGEST_FP8, _LARGEST_FP8).astype(jnp.float8_e4m3fn)
        return Quantized(codes.view(jnp.uint8), scales, None, None, 8, group, inputs, "fp8")
    if rounding.format == "mxfp4":
        coarse = None
        scales = jnp.maximum(peaks / _LARGEST_FP4, 2.0**-126).astype(jnp.float8_e8m0fnu)
    else:
        coarse = peaks.max(-1, keepdims=True) / (_LARGEST_FP4 * _LARGEST_FP8)
        scales = divided(peaks / _LARGEST_FP4, coarse).astype(jnp.float8_e4m3fn)
    steps = in_steps_of(scales.astype(jnp.float32) * (1 if coarse is None else coarse))
    codes = jnp.abs(steps[..., None] - jnp.array(TABLES["fp4"])).argmin(-1).astype(jnp.uint8)
    matrix = Quantized(pack_codes(codes, 4), scales, None, None, 4, group, inputs, "fp4")
    return matrix if coarse is None else replace(matrix, coarse_scales=coarse, coarse_group=columns)


def _rounded_shapes(shape: tuple[int, ...], rounding: Rounding) -> Quantized:
    one_row = _round_rows.eval_shape(jax.ShapeDtypeStruct((1, shape[-1]), jnp.float32), rounding)
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct((*shape[:-1], array.shape[1]), array.dtype), one_row)


def rounded(weight: np.ndarray, rounding: Rounding) -> Quantized:
    """`weight` is [..., outputs, inputs]. The default device rounds a few rows at a time, and hands them back."""
    rows = weight.reshape(-1, weight.shape[-1])
    matrix = jax.tree.map(lambda array: np.empty(array.shape, array.dtype), _rounded_shapes(rows.shape, rounding))
    height = min(len(rows), -(-_WEIGHTS_AT_ONCE // rows.shape[1]))
    for first in range(0, len(rows), height):
        first = min(first, len(rows) - height)  # The last tile overlaps, so that all have one shape and compile once.
        tile = _round_rows(rows[first : first + height], rounding)
        for whole, part in zip(jax.tree.leaves(matrix), jax.tree.leaves(tile), strict=True):
            whole[first : first + height] = part
    return jax.tree.map(lambda array: array.reshape(*weight.shape[:-1], -1), matrix)


def with_rounded_shapes(model: Decoder, rounding: Rounding) -> Decoder:
    """A copy of an unfilled decoder, with the shapes that its weights have once they are rounded."""

    def changed(module: Any) -> Any:
        weights = [_rounded_shapes(weight.shape, rounding) for weight in module.weights]
        return with_values(module, [*weights, *module.matrices().biases])

    modules = modules_of(model).items()
    return with_modules(model, {path: changed(each) if rounding.applies_to(each) else each for path, each in modules})


@dataclass(frozen=True)
class RoundedCheckpoint:
    """A `Checkpoint` that rounds the floats of another as they are read."""

    floats: Checkpoint
    rounding: Rounding

    def claim(self, path: str, module: Linear | Parameters) -> tuple[Reader, Reader]:
        read_weights, read_biases = self.floats.claim(path, module)
        if not self.rounding.applies_to(module):
            return read_weights, read_biases
        return lambda _: read_weights(partial(rounded, rounding=self.rounding)), read_biases

    def finish(self) -> None:
        self.floats.finish()
