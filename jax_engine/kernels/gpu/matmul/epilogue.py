"""The end of a task: its sums are gathered from the cluster, biased, activated and written to their rows."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float

from jax_engine.kernels.gpu.activations import activate, activate_gated
from jax_engine.kernels.gpu.launch import Ref
from jax_engine.kernels.gpu.matmul import copies
from jax_engine.kernels.gpu.matmul.pairs import load_across
from jax_engine.kernels.gpu.matmul.panels import PANEL, SUMS
from jax_engine.kernels.gpu.matmul.plan import MatmulPlan, MatmulScratch
from jax_engine.kernels.gpu.matmul.row_tiles import RowTile

Sums = list[Float[Array, "panel rows"]]


def _output_panels(plan: MatmulPlan, output_tile: Array, thread: Array | int) -> list[Array]:
    """The panels of output that a thread writes. In the last output tile, some may lie past the end."""
    return [
        (output_tile * plan.tiles.threads + thread) * plan.output_panels + place for place in range(plan.output_panels)
    ]


def weight_panels(plan: MatmulPlan, output_tile: Array, thread: Array | int) -> list[Array]:
    """The panels of weights that a thread multiplies, clamped into range."""
    count = pl.cdiv(plan.product.outputs, PANEL)
    panels = [jnp.minimum(panel, count - 1) for panel in _output_panels(plan, output_tile, thread)]
    return [panels[0], count + panels[0]] if plan.product.fusion.gated else panels


def add_splits(
    plan: MatmulPlan, scratch: MatmulScratch, split: Array, sums: Sums, then: Callable[[Sums], None]
) -> None:
    """Ends split-K: the cluster's first block adds the others' sums in a fixed order, and only it calls `then`."""
    if plan.splits == 1:
        then(sums)
        return
    thread = lax.axis_index("thread")
    joined = jnp.concatenate(sums)

    def send() -> None:
        target = scratch.partials.at[split - 1, thread]
        plgpu.async_store_smem(joined, target, scratch.partials_sent, cluster_idx=jnp.int32(0), cluster_dim="split")

    def receive() -> None:
        plgpu.barrier_wait(scratch.partials_sent)
        others = (plgpu.load(scratch.partials.at[other, thread], layout=SUMS) for other in range(plan.splits - 1))
        total = sum(others, joined)
        then([total[start : start + PANEL] for start in range(0, len(total), PANEL)])

    lax.cond(split == 0, receive, send)


def finish(
    plan: MatmulPlan,
    scratch: MatmulScratch,
    weights: Any,
    bias: Ref | None,
    outputs: Ref,
    tile: RowTile,
    output_tile: Array,
    sums: Sums,
) -> None:
    product = plan.product
    thread = lax.axis_index("thread")
    rows = plan.tiles.rows

    def biased(values: Array, panel: Array) -> Array:
        values = product.encoding.rescaled(weights, tile.expert, panel, values)
        return values if bias is None else values + load_across(bias, tile.expert, panel, values)

    sums = list(map(biased, sums, weight_panels(plan, output_tile, thread)))
    fusion = product.fusion
    finished = [activate_gated(sums[0], sums[1], fusion)] if fusion.gated else (activate(part, fusion) for part in sums)
    by_row = scratch.staging.at[thread]
    # `stmatrix` transposes 16-bit values as it stores them. Otherwise the lanes must exchange them first.
    stored = SUMS if plan.card.has_tma and product.dtype.itemsize == 2 else plgpu.Layout.WGMMA_TRANSPOSED
    for values, panel in zip(finished, _output_panels(plan, output_tile, thread), strict=True):
        by_row.transpose((1, 0))[...] = plgpu.layout_cast(values.astype(product.dtype), stored)
        transposed = plgpu.load(by_row, layout=copies.copy_layout(rows, product.dtype.itemsize), optimized=False)
        copies.store_rows(outputs, tile.rows, tile.valid, panel * PANEL, transposed)
