"""Fits the table's tiles to one product. The plan depends on shapes alone, so no row's result depends on another's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_engine.kernels.gpu.card import Card
from jax_engine.kernels.gpu.launch import free_shared_bytes, swizzled
from jax_engine.kernels.gpu.matmul.panels import PANEL, Encoding
from jax_engine.kernels.interface import Fusion

USES = ("matmul_decode", "matmul_batch", "matmul_prefill")  # in order of their rows

_LEAST_STAGES, _MOST_STAGES = 3, 8
_ALIGNMENT = 1024  # bytes, of each array in shared memory. The hardware also keeps this many for each block.


@dataclass(frozen=True)
class MatmulTileSizes:
    """Upper limits on a task, which is a tile of rows by a run of outputs."""

    rows: int  # a multiple of 16
    threads: int  # that multiply. Each has its own outputs, and one more thread copies for them all.
    panels: int  # of each such thread: 1 or 2. A gated product always takes 2.
    depth: int  # the columns of one step
    blocks: int  # that share a multiprocessor, and so its shared memory


@dataclass(frozen=True)
class Product:
    """`experts` is 0 for a dense one."""

    encoding: Encoding
    fusion: Fusion
    rows: int
    outputs: int
    dtype: jnp.dtype
    experts: int


class Scratch(NamedTuple):
    """The weights and inputs are rings of stages. A stage's barriers say when it has been filled, and emptied."""

    weights: Any
    inputs: Any
    filled: Any
    emptied: Any
    results: Any  # on their way out, where they are transposed
    shares: Any  # the sums of a cluster's other blocks, which send them to its first
    shares_sent: Any


@dataclass(frozen=True)
class Plan:
    """A task's columns are divided into `shares`, one for each block of a cluster."""

    card: Card
    product: Product
    tiles: MatmulTileSizes
    shares: int = 1
    stages: int = _LEAST_STAGES

    @property
    def steps(self) -> int:
        return self.product.encoding.columns // self.tiles.depth

    @property
    def output_panels(self) -> int:
        """Of one thread."""
        return 1 if self.product.fusion.gated else self.tiles.panels

    @property
    def runs(self) -> int:
        """Of outputs: the tasks of one tile of rows."""
        return pl.cdiv(self.product.outputs, self.tiles.threads * self.output_panels * PANEL)

    @property
    def most_tasks(self) -> int:
        rows, experts = self.product.rows, self.product.experts
        # Each expert that has rows leaves at most one tile part full.
        return self.runs * min(pl.cdiv(rows, self.tiles.rows) + max(experts - 1, 0), rows)

    @property
    def clusters(self) -> int:
        """They all run at once, and each takes tasks until there are none."""
        return min(self.most_tasks, self.card.multiprocessors * self.tiles.blocks // self.shares)

    @property
    def moves_registers(self) -> bool:
        """From the copying thread to the others. Three threads start with 168 a lane, too few for the largest sums."""
        return self.tiles.threads == 2 and self.card.has_wgmma

    @property
    def cycles(self) -> float:
        """A rough time for the busiest multiprocessor, to choose between plans by. Its rates are an H100's."""
        rows, encoding, panels = self.tiles.rows, self.product.encoding, self.tiles.threads * self.tiles.panels
        multiplying = panels * max(rows, 48) / 32  # for one column. Decoding it takes as long as 48 rows do.
        copying = (2 * rows + panels * PANEL * encoding.bits / 8) / 24  # with 24 bytes a cycle from the L2 cache
        rounds = pl.cdiv(self.most_tasks * self.shares, self.card.multiprocessors)
        return rounds * encoding.columns / self.shares * max(multiplying, copying)

    def scratch(self) -> Scratch:
        rows, threads, panels = self.tiles.rows, self.tiles.threads, self.tiles.threads * self.tiles.panels
        others = self.shares - 1
        return Scratch(
            self.product.encoding.buffers(self.stages * panels, self.tiles.depth),
            swizzled((self.stages, rows, self.tiles.depth), jnp.bfloat16),
            plgpu.Barrier(num_arrivals=1 + panels * self.card.has_tma, num_barriers=self.stages),
            plgpu.Barrier(num_arrivals=threads, num_barriers=self.stages),
            swizzled((threads, rows, PANEL), self.product.dtype),
            swizzled((others, threads, self.tiles.panels * PANEL, rows), jnp.float32, row_bytes=32) if others else None,
            plgpu.Barrier(num_arrivals=others * threads) if others else None,
        )

    def fits(self) -> bool:
        arrays = [each for each in jax.tree.leaves(self.scratch()) if not isinstance(each, plgpu.Barrier)]
        used = sum(pl.cdiv(math.prod(each.shape) * each.dtype.itemsize, _ALIGNMENT) for each in arrays) * _ALIGNMENT
        blocks = self.tiles.blocks
        return used <= (free_shared_bytes(self.card) - 2 * _ALIGNMENT * (blocks - 1)) // blocks


def _fitted(plan: Plan) -> Plan | None:
    """With the deepest step that leaves room for enough stages, and then as many stages as fit."""
    encoding = plan.product.encoding
    deepest = max(min(plan.tiles.depth, encoding.columns // plan.shares), encoding.least_depth)
    depths = range(deepest // encoding.least_depth * encoding.least_depth, 0, -encoding.least_depth)
    for depth in (depth for depth in depths if encoding.columns % depth == 0):
        for stages in range(_MOST_STAGES, _LEAST_STAGES - 1, -1):
            fitted = replace(plan, tiles=replace(plan.tiles, depth=depth), stages=stages)
            if fitted.steps >= plan.shares and fitted.fits():
                return fitted
    return None


def _height(product: Product, most: int) -> int:
    if product.experts:  # With this much to spare, few experts need a second tile, which reads their weights again.
        return min(pl.cdiv(3 * product.rows // (2 * product.experts) + 8, 16) * 16, most)
    if product.rows <= 8:
        return 8
    return pl.cdiv(product.rows, pl.cdiv(product.rows, most) * 16) * 16


def _task_sizes(card: Card, product: Product) -> Iterator[MatmulTileSizes]:
    """From the largest, which read the least, to the smallest."""
    table = [card.tiles(MatmulTileSizes, use) for use in USES]
    wanted = _height(product, most=product.rows + 16)
    largest = sum(tiles.rows < wanted for tiles in table[:-1])
    for tiles in table[largest::-1]:
        for panels in [2] if product.fusion.gated else range(tiles.panels, 0, -1):
            for rows in range(tiles.rows, 0, -32):
                yield replace(tiles, rows=_height(product, rows), panels=panels)


def _sharings(whole: Plan) -> list[Plan]:
    """A cluster takes one task at most. It fits on two multiprocessors, the most that are sure to be neighbours."""
    plans = [replace(whole, shares=shares) for shares in (4, 2) if shares <= 2 * whole.tiles.blocks]
    return [plan for plan in plans if plan.clusters == plan.most_tasks]


@cache
def choose_plan(card: Card, product: Product, batch_invariant: bool) -> Plan:
    """Only sharing the columns changes the order of an output's sum."""
    may_share = card.has_tma and not batch_invariant and not product.experts
    wholes = [Plan(card, product, tiles) for tiles in _task_sizes(card, product)]
    plans = [plan for whole in wholes for plan in [*(_sharings(whole) if may_share else ()), whole]]
    for plan in sorted(plans, key=lambda plan: plan.cycles):
        if fitted := _fitted(plan):
            return fitted
    raise ValueError(f"no tiles of the matmul fit the shared memory of {card.generation} for {product}")
