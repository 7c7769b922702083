"""Brings matrices to one form on the host, so that experts can be stacked and a layer's matrices packed together."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from jax_engine.kernels.quantized import Quantized

Weight = np.ndarray | Quantized


def _form(weight: Weight) -> object:
    return (weight.bits, weight.group, weight.columns) if isinstance(weight, Quantized) else weight.dtype


def alike(weights: Sequence[Weight]) -> list[Weight] | None:
    """The same matrices with the same arrays present in each, or None if their bits or groups differ."""
    if len(set(map(_form, weights))) > 1:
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
    middle = np.full(matrix.scales.shape, 2 ** (matrix.bits - 1), np.uint8)
    return matrix if matrix.zeros is not None else replace(matrix, zeros=middle)


def with_order(matrix: Quantized) -> Quantized:
    plain = np.minimum(np.arange(matrix.columns, dtype=np.int32), matrix.inputs - 1)
    return matrix if matrix.order is not None else replace(matrix, order=np.tile(plain, (*matrix.shape[:-2], 1)))


def packable_together(weights: Sequence[Weight]) -> list[Weight] | None:
    """As `alike`, and None also if they take their inputs in different orders."""
    matched = alike(weights)
    orders = [weight.order for weight in matched or () if isinstance(weight, Quantized)]
    return matched if all(np.array_equal(order, orders[0]) for order in orders) else None


def stack_quantized(experts: Sequence[Weight], name: str) -> Weight:
    matched = alike(experts)
    if matched is None:
        raise ValueError(f"{name} is not quantised in the same way for every expert, which is not supported")
    return jax.tree.map(lambda *arrays: arrays[0].__array_namespace__().stack(arrays), *matched)
