"""The packed layout that native/linear.h reads: [panels, depth blocks, 2, words, BLOCK].

Depth is the axis that a product sums over. A panel is two halves of BLOCK outputs each, over the whole depth. A word is
32 bits of one output's row: one float32, two bfloat16, or four bytes of codes. FP8 has words of 16 bits. A depth block
is BLOCK depths of floats or FP8, or GROUP_MULTIPLE depths of other codes. Scales, zeros and offsets, fine or coarse,
are [panels, groups, 2, BLOCK].

Each matrix is padded to whole panels, except that a gated pair shares its panels: the gate matrix has the first half of
each, and the up matrix has the second.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jax_engine.kernels.interface import Matrices, Packed
from jax_engine.kernels.quantized import GROUP_MULTIPLE, Quantized, along_outputs, values_of

BLOCK = 16
PANEL = 2 * BLOCK
_SCALE_TYPES = ["float32", "bfloat16", "float16", "float8_e8m0fnu", "float8_e4m3fn", "int8"]  # as in native/calls.h

Kernel = Callable[[list[jax.ShapeDtypeStruct]], Callable[..., Sequence[Array]]]


def _join(parts: Sequence[Array], gated: bool) -> Array:
    """Joins vectors into one array of shape [panels, 2, BLOCK]."""
    padded = [jnp.pad(part, (0, -len(part) % (BLOCK if gated else PANEL))) for part in parts]
    if gated:
        return jnp.stack([part.reshape(-1, BLOCK) for part in padded], axis=1)
    return jnp.concatenate(padded).reshape(-1, 2, BLOCK)


def _unjoin(joined: Array, packed: Packed, index: int) -> Array:
    """Takes one matrix back out of an array of shape [panels, 2, BLOCK, ...]."""
    if packed.fusion.gated:
        part = joined[:, index]
    else:
        part = jnp.split(joined, list(accumulate(-(-width // PANEL) for width in packed.outputs[:-1])))[index]
    return part.reshape(-1, *joined.shape[3:])[: packed.outputs[index]]


def _stored_as(dtype: Any) -> Any:
    """XLA moves integers as they are, whereas it would convert a whole array of bfloat16 to look up a few rows."""
    return jnp.uint16 if dtype == jnp.bfloat16 else dtype


def _recast(array: Array, old: Any, new: Any) -> Array:
    return lax.bitcast_convert_type(array, new) if array.dtype == old else array


def _check_scales(matrix: Quantized) -> None:
    """The kernel would read past the end of an array that has too few groups, or narrower items than it expects."""
    levels = [(matrix.group, _SCALE_TYPES, matrix.scales, matrix.offsets, matrix.zeros)]
    if matrix.coarse_scales is not None:
        levels += [(matrix.coarse_group, ["float32", "float16"], matrix.coarse_scales, matrix.coarse_offsets, None)]
    for group, types, scales, offsets, zeros in levels:
        shape = (len(matrix.codes), -(-matrix.columns // group))
        if any(array is not None and array.shape != shape for array in (scales, offsets, zeros)):
            raise ValueError(f"groups of {group} need scales, offsets and zero points of shape {shape}")
        if scales.dtype.name not in types or (offsets is not None and offsets.dtype != scales.dtype):
            raise ValueError(f"the CPU kernels take scales and offsets that share one of the types {types}")


def _from_words(packed: Packed, select: Callable[[Array], Array]) -> Array | Quantized:
    """Returns, in the canonical layout, the outputs that `select` takes from each packed array."""
    words = along_outputs(select, packed.weights)
    if not isinstance(words, Quantized):
        return _recast(words, jnp.uint32, jnp.bfloat16).reshape(len(words), -1)[:, : packed.inputs]
    codes = lax.bitcast_convert_type(words.codes, jnp.uint8).reshape(len(words.codes), -1)
    return jax.tree.map(lambda array: _recast(array, jnp.uint16, jnp.bfloat16), replace(words, codes=codes))


def pack(matrices: Matrices, kernel: Kernel) -> Packed:
    """`kernel` is that of native/interleave.h. It copies each array once, and leaves XLA nothing to compile."""
    weights: Any = matrices.weights
    gated = matrices.fusion.gated
    outputs = tuple(weight.shape[0] for weight in weights)
    count = -(-outputs[0] // BLOCK) if gated else sum(-(-width // PANEL) for width in outputs)

    def interleave(parts: Sequence[Array], blocks: int, words: tuple[int, ...], word: Any) -> Array:
        sizes = {"panels": count, "blocks": blocks, "words": prod(words)}
        call = kernel([jax.ShapeDtypeStruct((count, blocks, 2, *words, BLOCK), word)])
        return call(*parts, gated=gated, **{name: np.int32(size) for name, size in sizes.items()})[0]

    def in_words(parts: Sequence[Array], block: int, word: Any) -> Array:
        words = block * parts[0].dtype.itemsize // jnp.dtype(word).itemsize
        return interleave(parts, -(-parts[0].shape[1] // block), (words,), word)

    def by_group(*parts: Array) -> Array:
        return interleave(parts, parts[0].shape[1], (), _stored_as(parts[0].dtype))

    first = weights[0]
    if isinstance(first, Quantized):
        for weight in weights:
            _check_scales(weight)
        block, word = (BLOCK, jnp.uint16) if first.encoding == "fp8" else (GROUP_MULTIPLE * first.bits // 8, jnp.uint32)
        panels = along_outputs(by_group, *(replace(weight, codes=None) for weight in weights))
        panels = replace(panels, codes=in_words([weight.codes for weight in weights], block, word))
    else:
        panels = in_words(weights, BLOCK, jnp.float32 if first.dtype == jnp.float32 else jnp.uint32)
    bias = _join(matrices.biases, gated) if matrices.biases else None
    return Packed(panels, bias, first.shape[1], outputs, matrices.fusion)


def unpack(packed: Packed) -> Matrices:
    def part(index: int, array: Array) -> Array:
        return _unjoin(jnp.einsum("pbh...c->phcb...", array), packed, index)

    indices = range(len(packed.outputs))
    biases = () if packed.bias is None else tuple(_unjoin(packed.bias, packed, index) for index in indices)
    return Matrices(tuple(_from_words(packed, partial(part, index)) for index in indices), biases, packed.fusion)


def embed(ids: Int[Array, " tokens"], packed: Packed) -> Float[Array, "tokens inputs"]:
    chosen = _from_words(packed, lambda array: array[ids // PANEL, :, ids // BLOCK % 2, ..., ids % BLOCK])
    return values_of(chosen).astype(jnp.float32)
