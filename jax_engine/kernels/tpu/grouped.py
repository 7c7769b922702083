"""The experts' matmul through JAX's megablox kernel, on the XLA back end's packed weights."""

from itertools import accumulate

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu.megablox import gmm
from jaxtyping import Float

from jax_engine.kernels.indices import checked_index
from jax_engine.kernels.interface import Dispatch, Packed
from jax_engine.kernels.xla.layers import fuse

_LANES = 128
_TILE_ROWS = 128
_TILE_INPUTS = 1024
_TILE_OUTPUTS = 512


def multiply_grouped(
    inputs: Float[Array, "sources inputs"],
    weights: Float[Array, "experts joined_outputs inputs"],
    experts: Packed,
    dispatch: Dispatch,
) -> Float[Array, "rows outputs"]:
    count = len(dispatch.rows)
    sources, _ = checked_index(dispatch.rows // (count // len(inputs)), len(inputs))
    in_order = jnp.pad(inputs.astype(weights.dtype)[sources], [(0, -count % _TILE_ROWS), (0, 0)])
    tiling = (_TILE_ROWS, min(_TILE_INPUTS, experts.inputs), min(_TILE_OUTPUTS, weights.shape[1]))
    # XLA stores an array transposed if its last axis would not fill the lanes, and copies it to give any other order.
    as_packed = experts.inputs % _LANES == 0
    stored = weights if as_packed else weights.mT
    product = gmm(in_order, stored, dispatch.counts, jnp.float32, tiling, transpose_rhs=as_packed)[:count]
    ends = jnp.cumsum(dispatch.counts)
    owner, served = checked_index((ends <= jnp.arange(count)[:, None]).sum(1), len(ends))
    product += 0 if experts.bias is None else experts.bias[owner]
    (fused,) = fuse(jnp.split(product, list(accumulate(experts.outputs[:-1])), axis=1), experts.fusion)
    return jnp.where(served[:, None], fused, 0)[jnp.argsort(dispatch.rows)]  # The kernel writes only served rows.
