"""Pads or repeats parts of a module's matrices, so that cutting one axis evenly gives each device its shard.

The arrays are NumPy's or lazy tensors as a model loads, JAX's in an update, and tracers when only shapes are wanted.
"""

from dataclasses import replace
from functools import partial
from math import gcd
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_engine.kernels.interface import Matrices
from jax_engine.kernels.quantized import BY_COARSE_GROUP, BY_GROUP, GROUP_MULTIPLE, Quantized, along_outputs, pack_codes
from jax_engine.model.layers import Split
from jax_engine.weights.lazy_tensor import LazyTensor, concatenate
from jax_engine.weights.quantization.matching import with_order


def to_shards(matrices: Matrices, split: Split, head_sizes: tuple[int, ...], devices: int) -> Matrices:
    if devices == 1:
        return matrices
    weights = matrices.weights
    biases = matrices.biases
    if split == "vocabulary":
        weights = (along_outputs(lambda table: _pad(table, 0, -len(table) % devices), weights[0]),)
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

        def by_old_group(name: str, old_group: int, group: int) -> Any:
            if getattr(like, name) is None:
                return None
            return original(getattr(weight, name)[..., :: -(-old_group // group)], getattr(like, name), head_size)

        return replace(
            like,
            codes=original(weight.codes, like.codes, head_size),
            order=None if like.order is None else weight.order[..., : like.columns],
            **{name: by_old_group(name, like.group, weight.group) for name in BY_GROUP},
            **{name: by_old_group(name, like.coarse_group, weight.coarse_group) for name in BY_COARSE_GROUP},
        )

    sizes = head_sizes or (0,) * len(canonical.weights)
    weights = tuple(map(matrix, matrices.weights, canonical.weights, sizes))
    return replace(canonical, weights=weights, biases=tuple(map(original, matrices.biases, canonical.biases, sizes)))


def _pad(array: Any, axis: int, count: int, value: int = 0) -> Any:
    if array is None or count == 0:
        return array
    if array.dtype == jnp.float8_e8m0fnu:  # It has no zero. The codes that it scales are zero instead.
        value = 1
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
    Otherwise `inputs` covers all of them, `order` says which input each column multiplies, and the devices exchange
    their inputs before each product. The alternative is to give a device just the columns of the inputs that it holds,
    but that would scatter every act-order group over all the devices, and each would have to pad its part.
    """
    padding = -matrix.columns % (devices * GROUP_MULTIPLE)
    shard_columns = (matrix.columns + padding) // devices
    if matrix.order is None and shard_columns * devices == matrix.inputs:
        matrix = replace(matrix, inputs=shard_columns)
    elif matrix.order is None:  # Zeros fill the last run of inputs, so that it is rounded as on one device.
        matrix = with_order(replace(matrix, inputs=matrix.columns))
    # Groups are made smaller, with their scales repeated, so that no shard begins inside one. Nor may padding, which
    # needs a scale of zero, unless the encoding has a code that is zero under any scale.
    has_zero_code = matrix.encoding in ("fp8", "fp4")

    def divided(size: int) -> int:
        return shard_columns if size >= matrix.columns else gcd(size, shard_columns)

    group = divided(matrix.group) if has_zero_code else gcd(matrix.group, matrix.columns, shard_columns)
    coarse_group = matrix.coarse_group and divided(matrix.coarse_group)

    def regrouped(name: str, old_size: int, size: int) -> Any:
        if (array := getattr(matrix, name)) is None:
            return None
        if size != old_size:
            array = array.take(np.arange(0, matrix.columns, size) // old_size, axis=-1)
        fill = matrix.default_zero if name == "zeros" else 0
        return _pad(array, -1, shard_columns * devices // size - array.shape[-1], fill)

    return replace(
        matrix,
        codes=_padded_codes(matrix, padding),
        order=_pad(matrix.order, -1, padding),
        group=group,
        coarse_group=coarse_group,
        **{name: regrouped(name, matrix.group, group) for name in BY_GROUP},
        **{name: regrouped(name, matrix.coarse_group, coarse_group) for name in BY_COARSE_GROUP},
    )


def _padded_codes(matrix: Quantized, columns: int) -> Any:
    if not columns:
        return matrix.codes
    zero = matrix.default_zero if matrix.encoding == "integer" else 0
    padding = pack_codes(np.full(columns, zero, np.uint8), matrix.bits)
    padding = np.broadcast_to(padding, (*matrix.shape[:-1], len(padding)))
    return matrix.codes.__array_namespace__().concatenate([matrix.codes, padding], axis=-1)
