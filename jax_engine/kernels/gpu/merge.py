"""Joins the splits of each token's attention, in an order that only the shapes decide."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float

from jax_engine.kernels.gpu.launch import Ref, launch, load, padded, store
from jax_engine.kernels.gpu.splits import Splits
from jax_engine.kernels.interface import Batch

_ELEMENTS = 4096  # that one block holds


class Partials(NamedTuple):
    """Each split's peak score in base 2, total weight and weighted sum. A split that a token does not see is junk."""

    peaks: Float[Array, "tokens heads splits"]
    totals: Float[Array, "tokens heads splits"]
    sums: Float[Array, "tokens heads splits head_size"]


def _merge_token(
    live: Ref, positions: Ref, partials: Partials, outputs: Ref, *, splits: Splits, height: int, width: int
) -> None:
    token = pl.program_id(0)
    heads = pl.program_id(1) * height + jnp.arange(height)[:, None]
    lanes = pl.program_id(2) * width + jnp.arange(width)

    @pl.when(token < live[0])
    def _() -> None:
        first, count = splits.seen(positions[token], positions[token])
        each = jnp.arange(splits.count)
        real_heads, real_lanes = heads < outputs.shape[1], lanes < outputs.shape[2]
        seen = real_heads & (((each - first) & (splits.count - 1)) < count)
        peaks = load(partials.peaks, (token, heads, each), seen, other=-jnp.inf)
        totals = load(partials.totals, (token, heads, each), seen)
        sums = load(partials.sums, (token, heads[..., None], each[:, None], lanes), seen[..., None] & real_lanes)
        weights = jnp.exp2(peaks - peaks.max(1, keepdims=True))
        merged = (sums * weights[..., None]).sum(1) / (totals * weights).sum(1, keepdims=True)
        store(outputs, (token, heads, lanes), merged, real_heads & real_lanes)


def merge(partials: Partials, batch: Batch, splits: Splits, interpret: bool) -> Float[Array, "tokens heads head_size"]:
    tokens, heads, _, head_size = partials.sums.shape
    width = min(padded(head_size), pl.cdiv(_ELEMENTS, splits.count))
    height = min(pl.next_power_of_2(heads), pl.cdiv(_ELEMENTS, splits.count * width))
    return launch(
        partial(_merge_token, splits=splits, height=height, width=width),
        name="merge_splits",
        grid=(tokens, pl.cdiv(heads, height), pl.cdiv(head_size, width)),
        out_shape=jax.ShapeDtypeStruct((tokens, heads, head_size), jnp.float32),
        warps=4,
        stages=1,
        interpret=interpret,
    )(batch.starts[-1:], batch.positions, partials)
