"""Gives quantised matrices the same arrays, so that experts can be stacked and a module's matrices packed together."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from jax_engine.kernels.quantized import Quantized

Weight = np.ndarray | Quantized
_MATRICES_IN_A_PACK = 6  # kMaxOutputs in kernels/cpu/native/calls.h


def _encoding(weight: Weight) -> object:
    """What two matrices must share for their arrays to be matched."""
    if not isinstance(weight, Quantized):
        return weight.dtype
    # Only a simple matrix may have its scales widened. Each of the others keeps the size that it was published in.
    exact = () if weight.is_simple else (weight.scales, weight.zeros, weight.offsets, weight.coarse_scales)
    types = tuple(None if array is None else array.dtype.name for array in exact)
    return weight.type_name, weight.group, weight.coarse_group, weight.columns, types


def _with_same_arrays(weights: Sequence[Weight]) -> list[Weight] | None:
    """Equal matrices that all have zero points, an order or float32 scales if any one has.

    Returns None if their types, bits, groups or columns differ, since those cannot be matched.
    """
    if len(set(map(_encoding, weights))) > 1:
        return None
    matrices = [weight for weight in weights if isinstance(weight, Quantized)]
    if not matrices:
        return list(weights)
    if len({matrix.scales.dtype for matrix in matrices}) > 1:
        matrices = [replace(matrix, scales=matrix.scales.astype(np.float32)) for matrix in matrices]
    if any(matrix.zeros is not None for matrix in matrices):
        matrices = [_with_zeros(matrix) for matrix in matrices]
    if any(matrix.order is not None for matrix in matrices):
        matrices = [with_order(matrix) for matrix in matrices]
    return list(matrices)


def _with_zeros(matrix: Quantized) -> Quantized:
    midpoints = np.full(matrix.scales.shape, matrix.default_zero, np.uint8)
    return matrix if matrix.zeros is not None else replace(matrix, zeros=midpoints)


def with_order(matrix: Quantized) -> Quantized:
    """An equal matrix whose order is spelt out."""
    plain = np.minimum(np.arange(matrix.columns, dtype=np.int32), matrix.inputs - 1)
    return matrix if matrix.order is not None else replace(matrix, order=np.tile(plain, (*matrix.shape[:-2], 1)))


def packable_together(weights: Sequence[Weight]) -> list[Weight] | None:
    """The matrices with the same arrays in each, or None if they differ in encoding or in the order of their inputs."""
    matched = _with_same_arrays(weights)
    orders = [weight.order for weight in matched or () if isinstance(weight, Quantized)]
    return matched if all(np.array_equal(order, orders[0]) for order in orders) else None


def in_packs(weights: Sequence[Weight]) -> list[tuple[slice, list[Weight]]]:
    """Cuts a module's matrices into the longest runs that can be packed together. Returns each one's place too."""
    packs: list[tuple[slice, list[Weight]]] = []
    first = 0
    while first < len(weights):
        longest = min(first + _MATRICES_IN_A_PACK, len(weights))
        runs = ((slice(first, stop), packable_together(weights[first:stop])) for stop in range(longest, first, -1))
        packs.append(next((run, together) for run, together in runs if together is not None))
        first = packs[-1][0].stop
    return packs


def stack_quantized(experts: Sequence[Weight], name: str) -> Weight:
    matched = _with_same_arrays(experts)
    if matched is None:
        raise ValueError(f"{name} is not quantised in the same way for every expert, which is not supported")
    return jax.tree.map(lambda *arrays: arrays[0].__array_namespace__().stack(arrays), *matched)
