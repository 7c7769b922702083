"""Matrix products. The packed form is the canonical matrices end to end; quantised ones are expanded at each use."""

from dataclasses import replace
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jax_engine.kernels.dispatch import pad_to_tiles
from jax_engine.kernels.indices import checked_index
from jax_engine.kernels.interface import Dispatch, Matrices, Packed
from jax_engine.kernels.quantized import Quantized, along_outputs, column_values, values_of
from jax_engine.kernels.xla.layers import contract, fuse

_TILE_ROWS = 16
_EXPANDED_AT_ONCE = 2**20  # weights. A whole head in float32 could be gigabytes.


def _spans(packed: Packed) -> list[slice]:
    return [slice(*span) for span in pairwise(accumulate(packed.outputs, initial=0))]


def _take(array: Array, index: Any) -> Array:
    """On a CPU, indexing bfloat16 would first convert the whole array."""
    bits = lax.bitcast_convert_type(array, jnp.dtype(f"uint{array.dtype.itemsize * 8}"))
    return lax.bitcast_convert_type(bits[index], array.dtype)


def pack(matrices: Matrices) -> Packed:
    weights = matrices.weights
    bias = jnp.concatenate(matrices.biases) if matrices.biases else None
    joined = along_outputs(lambda *parts: jnp.concatenate(parts), *weights)
    return Packed(joined, bias, weights[0].shape[1], tuple(weight.shape[0] for weight in weights), matrices.fusion)


def unpack(packed: Packed) -> Matrices:
    weights = tuple(along_outputs(itemgetter(span), packed.weights) for span in _spans(packed))
    return Matrices(
        weights, () if packed.bias is None else tuple(packed.bias[span] for span in _spans(packed)), packed.fusion
    )


def rows(ids: Int[Array, " tokens"], packed: Packed) -> Float[Array, "tokens inputs"]:
    return values_of(along_outputs(lambda array: _take(array, ids), packed.weights)).astype(jnp.float32)


def finish(product: Float[Array, "rows joined_outputs"], bias: Array | None, packed: Packed) -> tuple[Array, ...]:
    product += 0 if bias is None else bias
    return fuse([product[:, span] for span in _spans(packed)], packed.fusion)


def columns_of(inputs: Float[Array, "rows inputs"], weights: Quantized) -> Float[Array, "rows columns"]:
    """The inputs as the weights' columns meet them."""
    padding = [(0, 0), (0, weights.columns - weights.inputs)]
    return jnp.pad(inputs, padding) if weights.order is None else inputs[:, weights.order]


def _multiply_quantized(inputs: Float[Array, "rows inputs"], weights: Quantized) -> Float[Array, "rows outputs"]:
    columns = columns_of(inputs, weights)

    def one_output(output: Quantized) -> Float[Array, " rows"]:
        return contract("ri,i->r", columns, column_values(jax.tree.map(lambda array: array[None], output))[0])

    return lax.map(one_output, replace(weights, order=None), batch_size=-(-_EXPANDED_AT_ONCE // weights.columns)).T


def multiply(inputs: Float[Array, "rows inputs"], packed: Packed) -> tuple[Array, ...]:
    weights = packed.weights
    product = (
        _multiply_quantized(inputs, weights)
        if isinstance(weights, Quantized)
        else contract("ri,oi->ro", inputs, weights)
    )
    return finish(product, packed.bias, packed)


def multiply_grouped(
    inputs: Float[Array, "sources inputs"], experts: Packed, dispatch: Dispatch
) -> Float[Array, "rows outputs"]:
    tiles, count = pad_to_tiles(dispatch, _TILE_ROWS), len(dispatch.rows)

    def add_tile(tile: Array, outputs: Array) -> Array:
        sources, _ = checked_index(tiles.rows[tile] // (count // len(inputs)), len(inputs))
        (product,) = multiply(inputs[sources], jax.tree.map(lambda array: _take(array, tiles.experts[tile]), experts))
        return outputs.at[tiles.rows[tile]].add(jnp.where(tiles.valid[tile, :, None], product, 0))

    return lax.fori_loop(0, tiles.live, add_tile, jnp.zeros((count, experts.outputs[0]), jnp.float32))
