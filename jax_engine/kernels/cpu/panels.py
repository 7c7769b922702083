"""The layout of weights that native/linear.h reads: [panels, depth blocks, 2, words, BLOCK].

A word is one float32, or the bfloat16 values of two neighbouring depths in a uint32. Each matrix is padded to whole
panels, except that a gated pair shares its panels: the gate on the left and the matrix that it gates on the right.
"""

from collections.abc import Sequence
from itertools import accumulate

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jax_engine.kernels.interface import Matrices, Packed

BLOCK = 16
PANEL = 2 * BLOCK


def _pad(array: Array, axis: int, multiple: int) -> Array:
    return jnp.pad(array, [(0, -size % multiple if at == axis else 0) for at, size in enumerate(array.shape)])


def _join(parts: Sequence[Array], gated: bool) -> Array:
    """From matrices [outputs, ...] to [panels, 2, BLOCK, ...]."""
    rest = parts[0].shape[1:]
    if gated:
        return jnp.stack([_pad(part, 0, BLOCK).reshape(-1, BLOCK, *rest) for part in parts], axis=1)
    return jnp.concatenate([_pad(part, 0, PANEL).reshape(-1, 2, BLOCK, *rest) for part in parts])


def _part(joined: Array, packed: Packed) -> tuple[Array, ...]:
    if packed.fusion.gated:
        parts = [joined[:, 0], joined[:, 1]]
    else:
        parts = jnp.split(joined, list(accumulate(-(-width // PANEL) for width in packed.outputs[:-1])))
    return tuple(part.reshape(-1, *joined.shape[3:])[:width] for part, width in zip(parts, packed.outputs, strict=True))


def _to_words(weight: Array) -> Array:
    blocks = _pad(weight, 1, BLOCK).reshape(len(weight), -1, BLOCK)
    if weight.dtype == jnp.float32:
        return blocks
    return lax.bitcast_convert_type(blocks.reshape(*blocks.shape[:2], -1, 2), jnp.uint32)


def _from_words(words: Array, depth: int) -> Array:
    values = words if words.dtype == jnp.float32 else lax.bitcast_convert_type(words, jnp.bfloat16)
    return values.reshape(len(words), -1)[:, :depth]


def pack(matrices: Matrices) -> Packed:
    weights, gated = matrices.weights, matrices.fusion.gated
    values = jnp.einsum("phcbw->pbhwc", _join([_to_words(weight) for weight in weights], gated))
    bias = _join(matrices.biases, gated).astype(jnp.float32) if matrices.biases else None
    return Packed(values, bias, weights[0].shape[1], tuple(map(len, weights)), matrices.fusion)


def unpack(packed: Packed) -> Matrices:
    parts = _part(jnp.einsum("pbhwc->phcbw", packed.values), packed)
    weights = tuple(_from_words(words, packed.inputs) for words in parts)
    biases = () if packed.bias is None else _part(packed.bias.astype(weights[0].dtype), packed)
    return Matrices(weights, biases, packed.fusion)


def rows(ids: Int[Array, " tokens"], packed: Packed) -> Float[Array, "tokens inputs"]:
    words = packed.values[ids // PANEL, :, ids // BLOCK % 2, :, ids % BLOCK]
    return _from_words(words, packed.inputs).astype(jnp.float32)
