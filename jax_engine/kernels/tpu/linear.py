"""Matrix products on the XLA back end's packed weights: JAX's megablox kernel for plain experts, and XLA otherwise."""

from operator import itemgetter

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas.ops.tpu.megablox import gmm
from jaxtyping import Float, Int

from jax_engine.kernels.dispatch import pad_to_tiles
from jax_engine.kernels.indices import checked_index
from jax_engine.kernels.interface import Dispatch, Packed
from jax_engine.kernels.quantized import GROUP_MULTIPLE, Quantized, along_outputs, column_values, values_of
from jax_engine.kernels.xla.layers import contract
from jax_engine.kernels.xla.linear import epilogue, to_column_order

_LANES = 128
_DEQUANTIZED_AT_ONCE = 2**24  # The most weights to dequantise at once. A whole LM head could take gigabytes.
_FEW_ROWS = 16
_TILE_ROWS = 128
_TILE_INPUTS = 1024
_TILE_OUTPUTS = 512


def embed(ids: Int[Array, " tokens"], packed: Packed) -> Float[Array, "tokens inputs"]:
    """Indexes the table directly. The XLA back end casts it to integers first, which on a TPU copies all of it."""
    return values_of(along_outputs(lambda array: array[ids], packed.weights)).astype(jnp.float32)


def _quantized_product(inputs: Float[Array, "rows inputs"], weights: Quantized) -> Float[Array, "rows outputs"]:
    """Rounds the weights to bfloat16. Low and high nibbles get separate products, to avoid interleaving them."""
    columns = to_column_order(inputs, weights)
    if not weights.is_simple:
        return contract("ri,oi->ro", columns, column_values(weights).astype(jnp.bfloat16))
    outputs = len(weights.codes)
    runs = weights.columns // GROUP_MULTIPLE

    def by_run(by_group: Array) -> Float[Array, "outputs runs 1"]:
        return jnp.repeat(by_group.astype(jnp.float32), weights.group // GROUP_MULTIPLE, axis=1)[:, :runs, None]

    zeros = 2 ** (weights.bits - 1) if weights.zeros is None else by_run(weights.zeros)
    parts = (weights.codes & 15, weights.codes >> 4) if weights.bits == 4 else (weights.codes,)
    total = jnp.zeros((len(inputs), outputs), jnp.float32)
    for place, codes in enumerate(parts):
        values = (codes.reshape(outputs, runs, -1).astype(jnp.float32) - zeros) * by_run(weights.scales)
        part_columns = columns.reshape(len(inputs), -1, len(parts))[..., place]
        total += contract("ri,oi->ro", part_columns, values.reshape(outputs, -1).astype(jnp.bfloat16))
    return total


def multiply(inputs: Float[Array, "rows inputs"], packed: Packed) -> tuple[Array, ...]:
    weights = packed.weights
    if not isinstance(weights, Quantized):
        return epilogue(contract("ri,oi->ro", inputs, weights), packed.bias, packed)
    height = _LANES * max(1, _DEQUANTIZED_AT_ONCE // (_LANES * weights.columns))
    spans = [slice(first, first + height) for first in range(0, len(weights.codes), height)]
    products = [_quantized_product(inputs, along_outputs(itemgetter(span), weights)) for span in spans]
    return epilogue(jnp.concatenate(products, axis=1), packed.bias, packed)


def _tile_by_tile(
    inputs: Float[Array, "sources inputs"], experts: Packed, dispatch: Dispatch
) -> Float[Array, "rows outputs"]:
    count = len(dispatch.rows)
    tiles = pad_to_tiles(dispatch, _FEW_ROWS if count <= _FEW_ROWS * len(dispatch.counts) else _TILE_ROWS)

    def add_tile(tile: Array, outputs: Array) -> Array:
        sources, _ = checked_index(tiles.rows[tile] // (count // len(inputs)), len(inputs))
        tile_inputs = inputs[sources]
        expert = jax.tree.map(lambda array: array[tiles.experts[tile]], experts)
        (product,) = multiply(tile_inputs, expert)
        return outputs.at[tiles.rows[tile]].add(jnp.where(tiles.valid[tile, :, None], product, 0))

    return lax.fori_loop(0, tiles.live, add_tile, jnp.zeros((count, experts.outputs[0]), jnp.float32))


def multiply_grouped(
    inputs: Float[Array, "sources inputs"], experts: Packed, dispatch: Dispatch
) -> Float[Array, "rows outputs"]:
    weights = experts.weights
    count = len(dispatch.rows)
    if isinstance(weights, Quantized):
        return _tile_by_tile(inputs, experts, dispatch)
    sources, _ = checked_index(dispatch.rows // (count // len(inputs)), len(inputs))
    in_order = jnp.pad(inputs.astype(weights.dtype)[sources], [(0, -count % _TILE_ROWS), (0, 0)])
    tiling = (_TILE_ROWS, min(_TILE_INPUTS, experts.inputs), min(_TILE_OUTPUTS, weights.shape[1]))
    # XLA stores an array transposed if its last axis would not fill the lanes. The kernel is given that same order,
    # since any other would cost a copy.
    as_packed = experts.inputs % _LANES == 0
    stored = weights if as_packed else weights.mT
    with jax.default_matmul_precision("highest" if weights.dtype == jnp.float32 else "default"):
        product = gmm(in_order, stored, dispatch.counts, jnp.float32, tiling, transpose_rhs=as_packed)[:count]
    ends = jnp.cumsum(dispatch.counts)
    row_experts, served = checked_index((ends <= jnp.arange(count)[:, None]).sum(1), len(ends))
    (fused,) = epilogue(product, None if experts.bias is None else experts.bias[row_experts], experts)
    places = jnp.zeros_like(dispatch.rows).at[dispatch.rows].set(jnp.arange(count), unique_indices=True)
    return jnp.where(served[:, None], fused, 0)[places]  # The kernel writes only the served rows.
