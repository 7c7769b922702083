"""Matrix products. Packing concatenates the matrices, and quantised ones are dequantised at each use."""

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
_DEQUANTIZED_AT_ONCE = 2**20  # The most weights to dequantise at once. A whole LM head in float32 could take gigabytes.


def spans(packed: Packed) -> list[slice]:
    """Where each matrix's outputs lie in the concatenation."""
    return [slice(*span) for span in pairwise(accumulate(packed.outputs, initial=0))]


def _take(array: Array, index: Any) -> Array:
    """Returns array[index] by way of integers, since XLA on a CPU would first convert a whole bfloat16 array."""
    bits = lax.bitcast_convert_type(array, jnp.dtype(f"uint{array.dtype.itemsize * 8}"))
    return lax.bitcast_convert_type(bits[index], array.dtype)


def pack(matrices: Matrices) -> Packed:
    weights = matrices.weights
    bias = jnp.concatenate(matrices.biases) if matrices.biases else None
    joined = along_outputs(lambda *parts: jnp.concatenate(parts), *weights)
    return Packed(joined, bias, weights[0].shape[1], tuple(weight.shape[0] for weight in weights), matrices.fusion)


def unpack(packed: Packed) -> Matrices:
    weights = tuple(along_outputs(itemgetter(span), packed.weights) for span in spans(packed))
    biases = () if packed.bias is None else tuple(packed.bias[span] for span in spans(packed))
    return Matrices(weights, biases, packed.fusion)


def embed(ids: Int[Array, " tokens"], packed: Packed) -> Float[Array, "tokens inputs"]:
    return values_of(along_outputs(lambda array: _take(array, ids), packed.weights)).astype(jnp.float32)


def epilogue(product: Float[Array, "rows joined_outputs"], bias: Array | None, packed: Packed) -> tuple[Array, ...]:
    """Adds the bias, splits the product by matrix, and applies the activation."""
    product += 0 if bias is None else bias
    return fuse([product[:, span] for span in spans(packed)], packed.fusion)


def to_column_order(inputs: Float[Array, "rows inputs"], weights: Quantized) -> Float[Array, "rows columns"]:
    """Reorders or pads the inputs to line up with the weights' stored columns."""
    padding = [(0, 0), (0, weights.columns - weights.inputs)]
    return jnp.pad(inputs, padding) if weights.order is None else inputs[:, weights.order]


def _multiply_quantized(inputs: Float[Array, "rows inputs"], weights: Quantized) -> Float[Array, "rows outputs"]:
    columns = to_column_order(inputs, weights)

    def one_output(output: Quantized) -> Float[Array, " rows"]:
        return contract("ri,i->r", columns, column_values(jax.tree.map(lambda array: array[None], output))[0])

    outputs_at_once = -(-_DEQUANTIZED_AT_ONCE // weights.columns)
    return lax.map(one_output, replace(weights, order=None), batch_size=outputs_at_once).T


def multiply(inputs: Float[Array, "rows inputs"], packed: Packed) -> tuple[Array, ...]:
    weights = packed.weights
    product = (
        _multiply_quantized(inputs, weights)
        if isinstance(weights, Quantized)
        else contract("ri,oi->ro", inputs, weights)
    )
    return epilogue(product, packed.bias, packed)


def multiply_grouped(
    inputs: Float[Array, "sources inputs"], experts: Packed, dispatch: Dispatch
) -> Float[Array, "rows outputs"]:
    tiles = pad_to_tiles(dispatch, _TILE_ROWS)
    count = len(dispatch.rows)

    def add_tile(tile: Array, outputs: Array) -> Array:
        sources, _ = checked_index(tiles.rows[tile] // (count // len(inputs)), len(inputs))
        tile_inputs = inputs[sources]
        expert = jax.tree.map(lambda array: _take(array, tiles.experts[tile]), experts)
        (product,) = multiply(tile_inputs, expert)
        return outputs.at[tiles.rows[tile]].add(jnp.where(tiles.valid[tile, :, None], product, 0))

    return lax.fori_loop(0, tiles.live, add_tile, jnp.zeros((count, experts.outputs[0]), jnp.float32))
