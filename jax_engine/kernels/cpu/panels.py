"""The packed layout that native/linear.h reads: [panels, depth blocks, 2, words, BLOCK].

Depth is the axis that a product sums over. A panel is two halves of BLOCK outputs each, over the whole depth. A word is
32 bits of neighbouring depths: one float32, two bfloat16, four 8-bit codes or eight 4-bit ones. A depth block is BLOCK
depths of floats, or GROUP_MULTIPLE depths of codes. Scales and zeros are [panels, groups, 2, BLOCK].

Each matrix is padded to whole panels, except that a gated pair shares its panels: the gate matrix has the first half of
each, and the up matrix has the second.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jax_engine.kernels.interface import Matrices, Packed
from jax_engine.kernels.quantized import GROUP_MULTIPLE, Quantized, along_outputs, values_of

BLOCK = 16
PANEL = 2 * BLOCK


def _pad(array: Array, axis: int, multiple: int) -> Array:
    return jnp.pad(array, [(0, -size % multiple if at == axis else 0) for at, size in enumerate(array.shape)])


def _join(parts: Sequence[Array], gated: bool) -> Array:
    """Joins arrays of shape [outputs, ...] into one of shape [panels, 2, BLOCK, ...]."""
    rest = parts[0].shape[1:]
    if gated:
        return jnp.stack([_pad(part, 0, BLOCK).reshape(-1, BLOCK, *rest) for part in parts], axis=1)
    return jnp.concatenate([_pad(part, 0, PANEL).reshape(-1, 2, BLOCK, *rest) for part in parts])


def _unjoin(joined: Array, packed: Packed, index: int) -> Array:
    """Takes one matrix back out of the result of `_join`."""
    if packed.fusion.gated:
        part = joined[:, index]
    else:
        part = jnp.split(joined, list(accumulate(-(-width // PANEL) for width in packed.outputs[:-1])))[index]
    return part.reshape(-1, *joined.shape[3:])[: packed.outputs[index]]


def _as_words(array: Array, block: int, word: Any = jnp.uint32) -> Array:
    """Reshapes to [outputs, blocks, words]. XLA moves integers as they are, whereas it would convert bfloat16."""
    blocks = _pad(array, 1, block).reshape(len(array), -1, block)
    if array.dtype == jnp.float32:
        return blocks
    items = jnp.dtype(word).itemsize // array.dtype.itemsize
    return lax.bitcast_convert_type(blocks.reshape(*blocks.shape[:2], -1, items), word)


def _recast(array: Array, old: Any, new: Any) -> Array:
    return lax.bitcast_convert_type(array, new) if array.dtype == old else array


def _to_words(weight: Array | Quantized) -> Array | Quantized:
    if not isinstance(weight, Quantized):
        return _as_words(weight, BLOCK)
    if weight.encoding == "fp8":
        # The kernel reads the code for NaN as a number, so the row's scales carry the NaN instead.
        broken = (weight.codes & 0x7F == 0x7F).any(axis=1, keepdims=True)
        scales = jnp.where(broken, jnp.nan, weight.scales)
        weight = replace(weight, codes=_as_words(weight.codes, BLOCK, jnp.uint16), scales=scales)
    else:
        weight = replace(weight, codes=_as_words(weight.codes, GROUP_MULTIPLE * weight.bits // 8))
    return jax.tree.map(lambda array: _recast(array, jnp.bfloat16, jnp.uint16), weight)


def _from_words(packed: Packed, select: Callable[[Array], Array]) -> Array | Quantized:
    """Returns, in the canonical layout, the outputs that `select` takes from each packed array."""
    words = along_outputs(select, packed.weights)
    if not isinstance(words, Quantized):
        return _recast(words, jnp.uint32, jnp.bfloat16).reshape(len(words), -1)[:, : packed.inputs]
    codes = lax.bitcast_convert_type(words.codes, jnp.uint8).reshape(len(words.codes), -1)
    return jax.tree.map(lambda array: _recast(array, jnp.uint16, jnp.bfloat16), replace(words, codes=codes))


def pack(matrices: Matrices) -> Packed:
    weights = matrices.weights
    gated = matrices.fusion.gated
    panels = along_outputs(lambda *parts: jnp.einsum("phcb...->pbh...c", _join(parts, gated)), *map(_to_words, weights))
    bias = _join(matrices.biases, gated) if matrices.biases else None
    return Packed(panels, bias, weights[0].shape[1], tuple(weight.shape[0] for weight in weights), matrices.fusion)


def unpack(packed: Packed) -> Matrices:
    def part(index: int, array: Array) -> Array:
        return _unjoin(jnp.einsum("pbh...c->phcb...", array), packed, index)

    indices = range(len(packed.outputs))
    biases = () if packed.bias is None else tuple(_unjoin(packed.bias, packed, index) for index in indices)
    return Matrices(tuple(_from_words(packed, partial(part, index)) for index in indices), biases, packed.fusion)


def embed(ids: Int[Array, " tokens"], packed: Packed) -> Float[Array, "tokens inputs"]:
    chosen = _from_words(packed, lambda array: array[ids // PANEL, :, ids // BLOCK % 2, ..., ids % BLOCK])
    return values_of(chosen).astype(jnp.float32)
