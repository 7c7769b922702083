"""Lays a module's matrices out on the host so that cutting one axis evenly gives each device its share.

The arrays are NumPy's or `LazyTensor` as a model loads, and JAX's tracers when only the shapes are wanted.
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


def to_shards(matrices: Matrices, split: Split, head_size: int, devices: int) -> Matrices:
    weights, biases = matrices.weights, matrices.biases
    if devices == 1:
        return matrices
    if split == "vocabulary":
        weights = (along_outputs(lambda table: _pad(table, 0, -len(table) % devices, 0), weights[0]),)
    elif split == "inputs":
        weights = tuple(_divide_columns(each, devices) if isinstance(each, Quantized) else each for each in weights)
    elif head_size:
        repeat = partial(_a_head_for_each_device, head_size=head_size, devices=devices)
        weights, biases = tuple(along_outputs(repeat, each) for each in weights), tuple(map(repeat, biases))
    return replace(matrices, weights=weights, biases=biases)


def from_shards(matrices: Matrices, canonical: Matrices, head_size: int) -> Matrices:
    """Undoes `in_equal_shares`, and whatever made the matrices alike. `canonical` has the shapes from before."""

    def original(array: Any, like: Any) -> Any:
        if head_size and len(array) > like.shape[0]:
            array = array.reshape(like.shape[0] // head_size, -1, head_size, *array.shape[1:])[:, 0]
            array = array.reshape(-1, *array.shape[2:])
        return array[tuple(map(slice, like.shape))].astype(like.dtype)

    def matrix(weight: Any, like: Any) -> Any:
        if not isinstance(like, Quantized):
            return original(weight, like)
        first_of_each = np.s_[..., :: like.group // weight.group]
        return replace(
            like,
            codes=original(weight.codes, like.codes),
            scales=original(weight.scales[first_of_each], like.scales),
            zeros=None if like.zeros is None else original(weight.zeros[first_of_each], like.zeros),
            order=None if like.order is None else weight.order[..., : like.columns],
        )

    weights = tuple(map(matrix, matrices.weights, canonical.weights))
    return replace(canonical, weights=weights, biases=tuple(map(original, matrices.biases, canonical.biases)))


def _pad(array: Any, axis: int, count: int, value: int) -> Any:
    if array is None or count == 0:
        return array
    if isinstance(array, LazyTensor):  # It is a plain matrix, so only its rows are ever padded.
        return concatenate([array, np.full((count, *array.shape[1:]), value, array.dtype)])
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, count)
    return array.__array_namespace__().pad(array, widths, constant_values=value)


def _a_head_for_each_device(array: Any, head_size: int, devices: int) -> Any:
    heads, rest = len(array) // head_size, array.shape[1:]
    if heads >= devices:
        return array
    if isinstance(array, LazyTensor):
        firsts = np.arange(0, len(array), head_size).repeat(devices // heads)
        return concatenate([array[first : first + head_size,] for first in firsts])
    return array.reshape(heads, head_size, *rest).repeat(devices // heads, axis=0).reshape(-1, *rest)


def _divide_columns(matrix: Quantized, devices: int) -> Quantized:
    """Each device takes a run of the columns, with the codes and scales that they have on one device.

    If those runs are the devices' own inputs, `inputs` becomes one device's. Otherwise it stays whole, with an `order`
    to say which the columns multiply, and the devices exchange their inputs before each product. Giving a device just
    its own inputs' columns would scatter every act-order group over all devices, each padding its part to a whole run.
    """
    padding = -matrix.columns % (devices * GROUP_MULTIPLE)
    share = (matrix.columns + padding) // devices
    own_inputs = matrix.order is None and share * devices == matrix.inputs
    matrix = replace(matrix, inputs=share) if own_inputs else with_order(matrix)
    group = gcd(matrix.group, matrix.columns, share)  # No cut, and no padding, begins inside one of these.
    owners, middle = np.arange(0, matrix.columns, group) // matrix.group, 2 ** (matrix.bits - 1)

    def regrouped(array: Any, fill: int) -> Any:
        finer = array if array is None or group == matrix.group else array.take(owners, axis=-1)
        return _pad(finer, -1, padding // group, fill)

    return replace(
        matrix,
        codes=_pad(matrix.codes, -1, padding * matrix.bits // 8, middle * (0x11 if matrix.bits == 4 else 1)),
        scales=regrouped(matrix.scales, 0),
        zeros=regrouped(matrix.zeros, middle),
        order=_pad(matrix.order, -1, padding, 0),
        group=group,
    )
