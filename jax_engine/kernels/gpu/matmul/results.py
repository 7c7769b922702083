"""The end of a task: its sums are gathered from the cluster, biased, activated and written to their rows."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float

from jax_engine.kernels.gpu.launch import Ref
from jax_engine.kernels.gpu.matmul import copies
from jax_engine.kernels.gpu.matmul.pairs import across_columns
from jax_engine.kernels.gpu.matmul.panels import PANEL
from jax_engine.kernels.gpu.matmul.plan import Plan, Scratch
from jax_engine.kernels.gpu.matmul.row_tiles import RowTile
from jax_engine.kernels.interface import Activation

Sums = list[Float[Array, "panel rows"]]

_SUMS = plgpu.Layout.WGMMA  # `mma` leaves them in the same layout.


def _sigmoid(values: Array) -> Array:
    """A division would branch for each value."""
    return jnp.square(lax.rsqrt(1 + jnp.exp(-values)))


_ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "silu": lambda x: x * _sigmoid(x),
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
}


def _output_panels(plan: Plan, run: Array, thread: Array | int) -> list[Array]:
    """In the last run, some may lie past the outputs' end."""
    return [(run * plan.tiles.threads + thread) * plan.output_panels + place for place in range(plan.output_panels)]


def weight_panels(plan: Plan, run: Array, thread: Array | int) -> list[Array]:
    """Those that a thread multiplies. They are all in range."""
    count = pl.cdiv(plan.product.outputs, PANEL)
    panels = [jnp.minimum(panel, count - 1) for panel in _output_panels(plan, run, thread)]
    return [panels[0], count + panels[0]] if plan.product.fusion.gated else panels


def add_shares(plan: Plan, scratch: Scratch, share: Array, sums: Sums, then: Callable[[Sums], None]) -> None:
    """The cluster's first block adds the others' sums to its own, in order, and goes on alone."""
    if plan.shares == 1:
        then(sums)
        return
    thread, joined = lax.axis_index("thread"), jnp.concatenate(sums)

    def send() -> None:
        target = scratch.shares.at[share - 1, thread]
        plgpu.async_store_smem(joined, target, scratch.shares_sent, cluster_idx=jnp.int32(0), cluster_dim="share")

    def receive() -> None:
        plgpu.barrier_wait(scratch.shares_sent)
        others = (plgpu.load(scratch.shares.at[other, thread], layout=_SUMS) for other in range(plan.shares - 1))
        total = sum(others, joined)
        then([total[start : start + PANEL] for start in range(0, len(total), PANEL)])

    lax.cond(share == 0, receive, send)


def finish(plan: Plan, scratch: Scratch, bias: Ref | None, outputs: Ref, tile: RowTile, run: Array, sums: Sums) -> None:
    product, thread, rows = plan.product, lax.axis_index("thread"), plan.tiles.rows

    def biased(values: Array, panel: Array) -> Array:
        values *= product.encoding.unit
        if bias is None:
            return values
        own = plgpu.load(bias.at[tile.expert, pl.ds(panel * PANEL, PANEL)], layout=_SUMS.reduce(1), optimized=False)
        return values + across_columns(own.astype(jnp.float32), rows, _SUMS)

    sums = list(map(biased, sums, weight_panels(plan, run, thread)))
    activate = _ACTIVATIONS[product.fusion.activation]
    finished = [activate(sums[0]) * sums[1]] if product.fusion.gated else map(activate, sums)
    by_row = scratch.results.at[thread]
    # `stmatrix` transposes 16-bit values as it stores them. Otherwise the lanes must exchange them first.
    stored = _SUMS if plan.card.has_tma and product.dtype.itemsize == 2 else plgpu.Layout.WGMMA_TRANSPOSED
    for values, panel in zip(finished, _output_panels(plan, run, thread), strict=True):
        by_row.transpose((1, 0))[...] = plgpu.layout_cast(values.astype(product.dtype), stored)
        transposed = plgpu.load(by_row, layout=copies.row_layout(rows, product.dtype.itemsize), optimized=False)
        copies.store_rows(outputs, tile.rows, tile.valid, panel * PANEL, transposed)
