"""Matrix products, on the XLA back end's packed form. One kernel serves both kinds: a dense layer is a single expert.

A block multiplies a tile of rows by a run of outputs, over a share of the columns. Its size depends on the shapes
alone, and the shares are added in order afterwards, so no row's result depends on another row.
"""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jax_engine.kernels import dispatch as routing
from jax_engine.kernels.gpu.launch import Ref, dot, launch, load, padded, store
from jax_engine.kernels.gpu.weights import read_block
from jax_engine.kernels.indices import checked_index
from jax_engine.kernels.interface import Dispatch, Packed
from jax_engine.kernels.quantized import GROUP_MULTIPLE, Quantized
from jax_engine.kernels.xla import linear as xla


@dataclass(frozen=True)
class Tiles:
    """Upper limits, which shrink to fit a small product. The first three are powers of two."""

    rows: int = 128
    outputs: int = 128
    depth: int = 256  # the columns of one step
    step_bytes: int = 32 * 1024  # The depth is halved until a step's operands fit. Shared memory holds `stages` steps.
    blocks: int = 264  # The columns are shared out until there are about this many blocks: two for each SM of an H100.
    warps: int = 8
    stages: int = 3


def _kernel(
    inputs: Ref, weights: Ref, routes: routing.Tiles, sources: Ref, sums: Ref, *, width: int, depth: int, steps: int
) -> None:
    run, share, tile = (pl.program_id(axis) for axis in range(3))
    (_, count, output_count), lanes = sums.shape, jnp.arange(sources.shape[1])

    @pl.when(tile < routes.live[0])
    def multiply_tile() -> None:
        expert, outputs = routes.experts[tile], run * width + jnp.arange(width)
        rows, valid, source = (load(each, (tile, lanes))[:, None] for each in (routes.rows, routes.valid, sources))

        def add_step(index: Array, total: Array) -> Array:
            step = share * steps + index
            columns = (step * depth + jnp.arange(depth))[None]
            values = load(inputs, (source, columns), valid & (columns < inputs.shape[1]))
            # The weights go on the left, which is the only operand that an H100's tensor cores take from registers.
            return total + dot(
                read_block(weights, expert, jnp.minimum(outputs, output_count - 1), step, depth), values.T
            )

        total = lax.fori_loop(0, steps, add_step, jnp.zeros((width, len(lanes)), jnp.float32))
        # A padding lane's row is some live row, so it is moved past the end, where no store shares its address.
        store(
            sums, (share, jnp.where(valid, rows, count), outputs[None]), total.T, valid & (outputs[None] < output_count)
        )


def _check_offsets(weights: Array | Quantized) -> None:
    """Pallas takes 64-bit offsets only above 2**32 bytes, and signed 32-bit ones run out at 2**31 elements."""
    if isinstance(weights, Quantized) and 2**31 < weights.codes.size <= 2**32:
        raise ValueError(
            f"the GPU matmul cannot address the {weights.codes.size} bytes of codes of shape {weights.codes.shape}, "
            "which are between 2 and 4 GiB; raise tensor_parallel_size, or use kernel_backend='xla'"
        )


@partial(jax.jit, static_argnames=("count", "tiles", "interpret"))  # so that layers of one shape are traced once
def _multiply_tiles(
    inputs: Float[Array, "sources columns"],
    weights: Float[Array, "experts outputs columns"] | Quantized,
    routes: routing.Tiles,
    count: int,
    tiles: Tiles,
    interpret: bool,
) -> Float[Array, "count outputs"]:
    """Rows that are in no tile may hold any bits."""
    _check_offsets(weights)
    (tile_count, height), outputs, columns = routes.rows.shape, weights.shape[1], inputs.shape[1]
    dtype = jnp.dtype(jnp.bfloat16 if isinstance(weights, Quantized) else weights.dtype)
    bits = weights.bits if isinstance(weights, Quantized) else 8 * dtype.itemsize
    width, depth = min(tiles.outputs, padded(outputs)), min(tiles.depth, padded(max(columns, GROUP_MULTIPLE)))
    while depth > GROUP_MULTIPLE and depth * (width * bits // 8 + height * dtype.itemsize) > tiles.step_bytes:
        depth //= 2
    runs, all_steps = pl.cdiv(outputs, width), pl.cdiv(columns, depth)
    steps = pl.cdiv(all_steps, max(1, tiles.blocks // (runs * tile_count)))
    shares = pl.cdiv(all_steps, steps)
    sources, _ = checked_index(routes.rows // (count // len(inputs)), len(inputs))
    sums = launch(
        partial(_kernel, width=width, depth=depth, steps=steps),
        name="matmul",
        grid=(runs, shares, tile_count),
        out_shape=jax.ShapeDtypeStruct((shares, count, outputs), jnp.float32),
        warps=tiles.warps,
        stages=tiles.stages,
        interpret=interpret,
    )(inputs.astype(dtype), weights, routes._replace(live=routes.live[None]), sources)
    return sum(sums[1:], sums[0])


def multiply(
    inputs: Float[Array, "rows inputs"], packed: Packed, live: Int[Array, ""], tiles: Tiles, interpret: bool
) -> tuple[Array, ...]:
    weights, count = packed.weights, len(inputs)
    if not isinstance(weights, Quantized):
        return xla.multiply(inputs, packed)
    height = min(tiles.rows, padded(count))
    places = jnp.arange(0, count, height)[:, None] + jnp.arange(height)
    rows, inside = checked_index(places, count)
    routes = routing.Tiles(jnp.zeros(len(rows), jnp.int32), rows, inside & (places < live), -(-live // height))
    columns = inputs if weights.order is None else inputs[:, weights.order]
    expert = jax.tree.map(lambda array: array[None], replace(weights, order=None))
    product = _multiply_tiles(columns, expert, routes, count, tiles, interpret)
    return xla.finish(product, packed.bias, packed)


def _expert_of_each_row(dispatch: Dispatch) -> Int[Array, " rows"]:
    rows, counts = dispatch
    experts, _ = checked_index((jnp.cumsum(counts) <= jnp.arange(len(rows))[:, None]).sum(1), len(counts))
    return jnp.zeros_like(rows).at[rows].set(experts, unique_indices=True)


def multiply_grouped(
    inputs: Float[Array, "sources inputs"], experts: Packed, dispatch: Dispatch, tiles: Tiles, interpret: bool
) -> Float[Array, "rows outputs"]:
    weights, count, owners = experts.weights, len(dispatch.rows), _expert_of_each_row(dispatch)
    if isinstance(weights, Quantized) and weights.order is not None:
        inputs = jnp.take_along_axis(jnp.repeat(inputs, count // len(inputs), axis=0), weights.order[owners], axis=1)
        weights = replace(weights, order=None)
    # At twice the mean, nearly every expert of a small batch has one tile, and so its weights are read once.
    routes = routing.pad_to_tiles(dispatch, min(tiles.rows, padded(2 * count // len(dispatch.counts))))
    product = _multiply_tiles(inputs, weights, routes, count, tiles, interpret)
    (outputs,) = xla.finish(product, None if experts.bias is None else experts.bias[owners], experts)
    return outputs
