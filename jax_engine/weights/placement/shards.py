"""Pads or repeats parts of a module's matrices, so that cutting one axis evenly gives each device its shard.

The arrays are NumPy's or lazy tensors as a model loads, JAX's in an update, and tracers when only shapes are wanted.
"""

from dataclasses import replace
from functools import partial
from math import gcd
from typing import Any

import numpy as np

from jax_engine.kernels.interface import Matrices
from jax_engine.kernels.quantized import GROUP_MULTIPLE, Quantized, along_outputs
from jax_engine.model.layers import Split
from jax_engine.weights.lazy_tensor import LazyTensor, concatenate
from jax_engine.weights.quantization.matching import with_order


def to_shards(matrices: Matrices, split: Split, head_sizes: tuple[int, ...], devices: int) -> Matrices:
    if devices == 1:
        return matrices
    weights = matrices.weights
    biases = matrices.biases
    if split == "vocabulary":
        weights = (along_outputs(lambda table: _pad(table, 0, -len(table) % devices, 0), weights[0]),)
    elif split == "inputs":
        weights = tuple(
            _divide_columns(weight, devices) if isinstance(weight, Quantized) else weight for weight in weights
        )
    elif head_sizes:
        weights = tuple(
            along_outputs(partial(_repeat_heads, head_size=size, devices=devices), weight)
            for weight, size in zip(weights, head_sizes, strict=True)
        )
        biases = tuple(_repeat_heads(bias, size, devices) for bias, size in zip(biases, head_sizes, strict=False))
    return replace(matrices, weights=weights, biases=biases)


def from_shards(matrices: Matrices, canonical: Matrices, head_sizes: tuple[int, ...]) -> Matrices:
    """Undoes `to_shards`, and what `packable_together` added. `canonical` has the shapes and types from before."""

    def original(array: Any, like: Any, head_size: int) -> Any:
        if head_size and len(array) > like.shape[0]:  # The heads were repeated.
            array = array.reshape(like.shape[0] // head_size, -1, head_size, *array.shape[1:])[:, 0]
            array = array.reshape(-1, *array.shape[2:])
        return array[tuple(map(slice, like.shape))].astype(like.dtype)

    def matrix(weight: Any, like: Any, head_size: int) -> Any:
        if not isinstance(like, Quantized):
            return original(weight, like, head_size)
        one_per_old_group = np.s_[..., :: like.group // weight.group]
        return replace(
            like,
            codes=original(weight.codes, like.codes, head_size),
            scales=original(weight.scales[one_per_old_group], like.scales, head_size),
            zeros=None if like.zeros is None else original(weight.zeros[one_per_old_group], like.zeros, head_size),
            order=None if like.order is None else weight.order[..., : like.columns],
        )

    sizes = head_sizes or (0,) * len(canonical.weights)
    weights = tuple(map(matrix, matrices.weights, canonical.weights, sizes))
    return replace(canonical, weights=weights, biases=tuple(map(original, matrices.biases, canonical.biases, sizes)))


def _pad(array: Any, axis: int, count: int, value: int) -> Any:
    if array is None or count == 0:
        return array
    if isinstance(array, LazyTensor):  # It is a plain matrix, so only its rows are ever padded.
        return concatenate([array, np.full((count, *array.shape[1:]), value, array.dtype)])
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, count)
    return array.__array_namespace__().pad(array, widths, constant_values=value)


def _repeat_heads(array: Any, head_size: int, devices: int) -> Any:
    """With fewer heads than devices, repeats each head so that every device gets one."""
    heads = len(array) // head_size
    if heads >= devices:
        return array
    if isinstance(array, LazyTensor):
        firsts = np.arange(0, len(array), head_size).repeat(devices // heads)
        return concatenate([array[first : first + head_size,] for first in firsts])
    rest = array.shape[1:]
    return array.reshape(heads, head_size, *rest).repeat(devices // heads, axis=0).reshape(-1, *rest)


def _divide_columns(matrix: Quantized, devices: int) -> Quantized:
    """Prepares a quantised matrix so that each device can take an equal run of its columns. No weight changes value.

    If each run multiplies exactly the inputs that its device holds, `inputs` becomes one device's number of them.
    Otherwise `inputs` stays the full number, `order` says which input each column multiplies, and the devices exchange
    their inputs before each product. The alternative is to give a device just the columns of the inputs that it holds,
    but that would scatter every act-order group over all the devices, and each would have to pad its part.
    """
    padding = -matrix.columns % (devices * GROUP_MULTIPLE)
    shard_columns = (matrix.columns + padding) // devices
    matches_input_shards = matrix.order is None and shard_columns * devices == matrix.inputs
    matrix = replace(matrix, inputs=shard_columns) if matches_input_shards else with_order(matrix)
    # Groups are made smaller, with their scales repeated, so that no shard and no padding begins inside one.
    group = gcd(matrix.group, matrix.columns, shard_columns)
    old_groups = np.arange(0, matrix.columns, group) // matrix.group
    midpoint = 2 ** (matrix.bits - 1)
    padding_byte = midpoint * 0x11 if matrix.bits == 4 else midpoint  # A byte holds two 4-bit codes.

    def regrouped(array: Any, fill: int) -> Any:
        finer = array if array is None or group == matrix.group else array.take(old_groups, axis=-1)
        return _pad(finer, -1, padding // group, fill)

    return replace(
        matrix,
        codes=_pad(matrix.codes, -1, padding * matrix.bits // 8, padding_byte),
        scales=regrouped(matrix.scales, 0),
        zeros=regrouped(matrix.zeros, midpoint),
        order=_pad(matrix.order, -1, padding, 0),
        group=group,
    )
