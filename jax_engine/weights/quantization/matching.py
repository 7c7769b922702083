"""Gives quantised matrices the same arrays, so that experts can be stacked and a module's matrices packed together."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from jax_engine.kernels.quantized import Quantized

Weight = np.ndarray | Quantized
_MATRICES_IN_A_PACK = 6  # kMaxOutputs in kernels/cpu/native/calls.h


def _encoding(weight: Weight) -> object:
    return (weight.bits, weight.group, weight.columns) if isinstance(weight, Quantized) else weight.dtype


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
    midpoints = np.full(matrix.scales.shape, 2 ** (matrix.bits - 1), np.uint8)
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
    """Cuts a module's matrices into runs that can be packed together. Returns each run's place and its matrices."""
    packs = []
    for first in range(0, len(weights), _MATRICES_IN_A_PACK):
        run = slice(first, first + _MATRICES_IN_A_PACK)
        if (together := packable_together(weights[run])) is not None:
            packs.append((run, together))
        else:
            packs += [(slice(index, index + 1), [weight]) for index, weight in enumerate(weights[run], first)]
    return packs


def stack_quantized(experts: Sequence[Weight], name: str) -> Weight:
    matched = _with_same_arrays(experts)
    if matched is None:
        raise ValueError(f"{name} is not quantised in the same way for every expert, which is not supported")
    return jax.tree.map(lambda *arrays: arrays[0].__array_namespace__().stack(arrays), *matched)
