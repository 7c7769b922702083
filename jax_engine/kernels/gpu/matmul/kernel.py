"""The matmul kernel, for dense layers and experts alike.

XLA would expand quantised weights into memory before multiplying them, run the experts one after another, and launch
again for a bias or an activation. This kernel reads each weight once as it is stored, and is the product's only launch.

A block's last thread only copies. It fills a ring of stages with weights and gathered rows, and runs on into the next
task. The other threads decode and multiply. The weights are the tensor cores' left operand, so eight rows fill a tile.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float

from jax_engine.kernels.gpu.launch import Ref, launch
from jax_engine.kernels.gpu.matmul import copies, results
from jax_engine.kernels.gpu.matmul.panels import BLOCK, PANEL, PanelStep, operand_layout
from jax_engine.kernels.gpu.matmul.plan import Plan, Scratch
from jax_engine.kernels.gpu.matmul.row_tiles import DenseRowTiles, ExpertRowTiles, RowTile
from jax_engine.kernels.interface import Dispatch

_BAND = 8  # tiles of rows. Tasks go down a band before they go across, so those that run together share what they read.


def _is_ref(value: Any) -> bool:
    """A swizzled one is itself a tree."""
    return hasattr(value, "at")


@dataclass
class _Block:
    """One block's arrays and work. Steps are counted across its tasks, and step n goes through stage n % stages."""

    plan: Plan
    inputs: Ref
    weights: Any
    bias: Ref | None
    outputs: Ref
    scratch: Scratch
    tiles: DenseRowTiles | ExpertRowTiles

    def __post_init__(self) -> None:
        shares, steps = self.plan.shares, self.plan.steps
        self.share = lax.axis_index("share") if shares > 1 else jnp.int32(0)
        self.first_step = lax.div(self.share * steps, shares)
        self.steps = lax.div((self.share + 1) * steps, shares) - self.first_step

    def each_task(self, work: Callable[[RowTile, Array, Array], None]) -> Array:
        """Calls work(tile, run of outputs, steps so far) for this block's tasks. Gives the steps of them all."""
        runs, clusters, cluster = self.plan.runs, self.plan.clusters, lax.axis_index("cluster")
        count = lax.div(self.tiles.count * runs - cluster + (clusters - 1), clusters)

        @pl.loop(0, count)
        def _(turn: Array) -> None:
            task = turn * clusters + cluster
            top = lax.div(task, _BAND * runs) * _BAND
            height = jnp.minimum(self.tiles.count - top, _BAND)
            place = task - top * runs
            work(self.tiles.find(top + lax.rem(place, height)), lax.div(place, height), turn * self.steps)

        return count * self.steps

    def buffers(self, stage: Array, thread: Array | int, panel: int) -> Any:
        index = (stage * self.plan.tiles.threads + thread) * self.plan.tiles.panels + panel
        return jax.tree.map(lambda ring: ring.at[index], self.scratch.weights, is_leaf=_is_ref)

    def copy_task(self, tile: RowTile, run: Array, done: Array) -> None:
        plan, scratch, depth = self.plan, self.scratch, self.plan.tiles.depth
        sources = lax.div(tile.rows, plan.product.rows // self.inputs.shape[0])

        @pl.loop(0, self.steps)
        def _(turn: Array) -> None:
            stage, step = lax.rem(done + turn, plan.stages), self.first_step + turn
            pl.when(done + turn >= plan.stages)(lambda: plgpu.barrier_wait(scratch.emptied.at[stage]))
            for thread in range(plan.tiles.threads):
                for place, panel in enumerate(results.weight_panels(plan, run, thread)):
                    part, buffers = PanelStep(tile.expert, panel, step, depth), self.buffers(stage, thread, place)
                    plan.product.encoding.start_copies(plan.card, self.weights, part, buffers, scratch.filled.at[stage])
            copies.start_row_copies(self.inputs, sources, tile.valid, step * depth, scratch.inputs.at[stage])
            copies.arrive_after_copies(scratch.filled, stage)

    def copy(self) -> None:
        steps = self.each_task(self.copy_task)
        # The thread must outlive its copies.
        pl.when(steps > 0)(lambda: plgpu.barrier_wait(self.scratch.emptied.at[lax.rem(steps - 1, self.plan.stages)]))

    def operands(self, stage: Array) -> tuple[list[Ref], list[Iterator[Any]]]:
        """Waits for a stage. Gives the blocks of its inputs, and those of each of this thread's panels."""
        plan, thread = self.plan, lax.axis_index("thread")
        plgpu.barrier_wait(self.scratch.filled.at[stage])
        inputs = [self.scratch.inputs.at[stage, :, pl.ds(start, BLOCK)] for start in range(0, plan.tiles.depth, BLOCK)]
        buffers = [self.buffers(stage, thread, panel) for panel in range(plan.tiles.panels)]
        return inputs, [plan.product.encoding.blocks(plan.card, each) for each in buffers]

    def release(self, stage: Array) -> None:
        if self.plan.card.has_tma:  # This thread's reads come before TMA's next write.
            plgpu.commit_smem()
        plgpu.barrier_arrive(self.scratch.emptied.at[stage])

    def sum_by_wgmma(self, done: Array, *totals: Ref) -> list[Array]:
        """A block of weights is decoded while the one before it is multiplied, so a stage is released a step late."""
        stages = self.plan.stages

        @pl.loop(0, self.steps)
        def _(turn: Array) -> None:
            inputs, panels = self.operands(lax.rem(done + turn, stages))
            plgpu.commit_smem()  # It shows `wgmma` the gathered rows, and ends the last step's reads.
            for total, blocks in zip(totals, panels, strict=True):
                for weights, rows in zip(blocks, inputs, strict=True):
                    plgpu.wgmma(total, weights, rows.transpose((1, 0)))
                    plgpu.wgmma_wait(1)
                    if total is totals[0] and rows is inputs[0]:
                        last = lax.rem(done + turn + (stages - 1), stages)
                        plgpu.barrier_arrive(self.scratch.emptied.at[last], predicate=turn > 0)

        sums = [total[...] for total in totals]
        self.release(lax.rem(done + self.steps - 1, stages))
        return sums

    def sum_by_mma(self, done: Array) -> list[Array]:
        """Each warp needs all the inputs in its registers, so they pass through a few rows at a time."""
        tiles, layout = self.plan.tiles, operand_layout(self.plan.card)
        height = min(tiles.rows, 16)

        def add_block(totals: list[Array], inputs: Ref, blocks: list[Any]) -> Iterator[Array]:
            lefts = [each if isinstance(each, Array) else plgpu.load(each, layout=layout) for each in blocks]
            for part, start in enumerate(range(0, tiles.rows, height)):
                rows = inputs.at[pl.ds(start, height)].transpose((1, 0))
                right = plgpu.load(rows, layout=plgpu.Layout.MMA_RHS(jnp.bfloat16))
                yield from (plgpu.mma(totals[part * len(lefts) + at], left, right) for at, left in enumerate(lefts))

        def add_step(turn: Array, totals: list[Array]) -> list[Array]:
            stage = lax.rem(done + turn, self.plan.stages)
            inputs, panels = self.operands(stage)
            for rows, *blocks in zip(inputs, *panels, strict=True):
                totals = list(add_block(totals, rows, blocks))
            self.release(stage)
            return totals

        zeros = plgpu.layout_cast(jnp.zeros((PANEL, height), jnp.float32), plgpu.Layout.WGMMA)
        totals = lax.fori_loop(0, self.steps, add_step, [zeros] * (tiles.panels * tiles.rows // height))
        return [jnp.concatenate(totals[panel :: tiles.panels], axis=1) for panel in range(tiles.panels)]

    def multiply_task(self, tile: RowTile, run: Array, done: Array) -> None:
        plan = self.plan
        if plan.card.has_wgmma:
            totals = [plgpu.ACC((PANEL, plan.tiles.rows), jnp.float32)] * plan.tiles.panels
            sums = pl.run_scoped(partial(self.sum_by_wgmma, done), *totals)
        else:
            sums = self.sum_by_mma(done)
        finish = partial(results.finish, plan, self.scratch, self.bias, self.outputs, tile, run)
        results.add_shares(plan, self.scratch, self.share, sums, finish)


def _kernel(plan: Plan, inputs: Ref, weights: Any, bias: Ref | None, rows: Any, outputs: Ref, scratch: Scratch) -> None:
    height = plan.tiles.rows
    tiles = (
        ExpertRowTiles(rows, height) if plan.product.experts else DenseRowTiles.read(rows, plan.product.rows, height)
    )
    block = _Block(plan, inputs, weights, bias, outputs, scratch, tiles)

    def copy() -> None:
        if plan.moves_registers:
            plgpu.set_max_registers(72, action="decrease")
        block.copy()

    def multiply() -> None:
        if plan.moves_registers:
            plgpu.set_max_registers(216, action="increase")
        block.each_task(block.multiply_task)

    lax.cond(lax.axis_index("thread") == plan.tiles.threads, copy, multiply)


@partial(jax.jit, static_argnames="plan")
def run(
    plan: Plan,
    inputs: Float[Array, "sources columns"],
    weights: Any,
    bias: Float[Array, "experts joined_outputs"] | None,
    rows: Dispatch | Array,
) -> Float[Array, "rows outputs"]:
    """`rows` is a dispatch, or one count of live rows. The inputs' and outputs' widths are multiples of eight."""
    product = plan.product
    outputs: Array = launch(
        partial(_kernel, plan),
        plan.card,
        name="grouped_matmul" if product.experts else "matmul",
        grid={"cluster": plan.clusters},
        cluster={"share": plan.shares} if plan.shares > 1 else None,
        outputs=jax.ShapeDtypeStruct((product.rows, product.outputs), product.dtype),
        scratch=[plan.scratch()],
        threads=plan.tiles.threads + 1,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        approx_math=True,
        reduction_scratch_bytes=0,  # No sum crosses warps.
    )(inputs, weights, bias, rows)
    return outputs
