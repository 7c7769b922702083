"""The part of attention that every card shares: the pages that a thread reads, its masks and its softmax."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float, Int

from jax_engine.kernels.gpu.attention import codes
from jax_engine.kernels.gpu.attention.layouts import PRODUCT, broadcast_rows, full, load
from jax_engine.kernels.gpu.attention.plan import ROWS, SMALLEST_PAGE, AttentionPlan
from jax_engine.kernels.gpu.attention.splits import Task
from jax_engine.kernels.gpu.launch import Ref, start_copy
from jax_engine.kernels.quantized_pool import QuantizedPool
from jax_engine.kernels.xla.attention import LOWEST

KEYS, VALUES = 0, 1  # indices on the pool's third axis
LOG2_E = math.log2(math.e)  # Scores are kept in base 2, whose exponential is one instruction.

_PER_ROW = PRODUCT.reduce(1)
_PIECE = 8  # A product's layout repeats after this many columns.


class AttentionInputs(NamedTuple):
    """The kernel's inputs, in global memory."""

    tasks: Ref
    page_table: Ref
    queries: Ref  # [groups, rows, width], as `write` gives them
    pool: Ref  # or a `QuantizedPool` of them
    sinks: Ref | None  # [groups, ROWS]: each row's sink, in base 2
    horizons: Ref | None  # [rows]: one for each row of a group's queries


class OnlineSoftmax(NamedTuple):
    """The highest score so far, the total weight and the weighted sum of the values."""

    peak: Float[Array, " rows"]
    total: Float[Array, " rows"]
    weighted: Float[Array, "rows part_width"]


def copy_tokens(plan: AttentionPlan, pool: Ref) -> int:
    """The number of positions in one copy, chosen so that a copy never crosses the end of a page."""
    return math.gcd(pool.shape[3], plan.splits.keys)


@dataclass(frozen=True)
class QueryTile:
    """One thread's queries in a subtask.

    A block's threads share the task's keys. This one has the task's tokens from `offset` on, and may have none.
    """

    plan: AttentionPlan
    inputs: AttentionInputs
    task: Task
    subtask: Array
    offset: Array | int = 0

    @property
    def group(self) -> Array:
        return lax.div(self.subtask, self.plan.parts)

    @property
    def first_column(self) -> Array:
        return lax.rem(self.subtask, self.plan.parts) * self.plan.part_width

    @property
    def first(self) -> Array:
        """The position of the first row."""
        return self.task.first + self.offset

    def _positions(self) -> Int[Array, " rows"]:
        rows = plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=_PER_ROW)
        return self.first + lax.div(rows, self.plan.heads.group)

    def _row(self, index: Array | int) -> Array:
        """The first row of one of this thread's tokens, among all of the batch's."""
        return (self.task.token + self.offset + index) * self.plan.heads.group

    def horizon(self, index: Array | int) -> Array:
        """The last key that one of this thread's tokens sees."""
        return self.first + index if self.inputs.horizons is None else self.inputs.horizons[self._row(index)]

    def steps(self) -> tuple[Array, Array]:
        return self.plan.splits.steps(self.task.split, self.task.first, self.task.newest)

    def queries(self) -> Ref:
        return self.inputs.queries.at[self.group, pl.ds(self._row(0), ROWS)]

    def find_pages(self, step: Array) -> list[tuple[Array, Array | int]]:
        """Returns the page of each of a step's copies, and its offset in that page.

        A page-table entry that the task cannot see may be invalid, so the nearest visible one is read in its place.
        """
        splits = self.plan.splits
        page_size = self.inputs.pool.shape[3]
        size = copy_tokens(self.plan, self.inputs.pool)
        start = lax.div(splits.first_key(self.task.split, step), size)
        lowest = lax.div(splits.oldest(self.task.first), size)
        highest = lax.div(self.task.newest, size)
        found = []
        for index in range(splits.keys // size):
            piece = jnp.minimum(jnp.maximum(start + index, lowest), highest)
            offset = lax.rem(piece, page_size // size) * size if size < page_size else 0
            found.append((self.inputs.page_table[self.task.sequence, lax.div(piece, page_size // size)], offset))
        return found

    @property
    def _kv_head(self) -> Array:
        return lax.div(self.group, self.plan.heads.groups // self.plan.heads.kv_count)

    def start_copies(self, kind: int, pages: list[tuple[Array, Array | int]], target: Ref, barrier: Ref | None) -> None:
        heads = self.plan.heads
        size = copy_tokens(self.plan, self.inputs.pool)
        kv_head = self._kv_head
        pool = self.inputs.pool.codes if isinstance(self.inputs.pool, QuantizedPool) else self.inputs.pool
        first_column = self.first_column if kind == VALUES and self.plan.parts > 1 else 0
        if kind == VALUES and heads.value_start:
            kind = KEYS
            first_column += heads.value_start
        columns = pl.ds(first_column, target.shape[1])
        for index, (page, offset) in enumerate(pages):
            source = pool.at[page, kv_head, kind, pl.ds(offset, size), columns]
            start_copy(self.plan.card, source, target.at[pl.ds(index * size, size)], barrier)

    def load_scales(self, step: Array) -> list[list[Array] | None]:
        """The scales of a step's keys and of its values, for `codes.widen`.

        They go straight to registers, since a page has too few for a copy to shared memory.
        """
        if (scales := self.inputs.pool.scales) is None:
            return [None, None]
        pieces = [
            scales.at[page, self._kv_head, :, pl.ds(offset + first, SMALLEST_PAGE)]
            for page, offset in self.find_pages(step)
            for first in range(0, copy_tokens(self.plan, self.inputs.pool), SMALLEST_PAGE)
        ]
        widths = enumerate(self.plan.tile_widths)
        return [[codes.load_scales(piece.at[kind], width) for piece in pieces] for kind, width in widths]

    def has_stale_values(self, step: Array) -> Array:
        splits = self.plan.splits
        start = splits.first_key(self.task.split, step)
        return (start < splits.oldest(self.task.first)) | (start + splits.keys - 1 > self.task.newest)

    def clear_stale_values(self, step: Array, values: Ref) -> None:
        """Zeroes the slots that the task cannot see. They may hold NaN, which a weight of zero would not hide."""
        start = self.plan.splits.first_key(self.task.split, step)
        oldest = self.plan.splits.oldest(self.task.first)
        layout = plgpu.Layout.MMA_ACC(values.dtype, m_warps=1)

        @pl.loop(0, values.shape[0] // SMALLEST_PAGE)
        def _(index: Array) -> None:
            first = start + index * SMALLEST_PAGE

            @pl.when((first < oldest) | (first + SMALLEST_PAGE - 1 > self.task.newest))
            def _() -> None:
                rows = values.at[pl.ds(index * SMALLEST_PAGE, SMALLEST_PAGE)]
                position = first + plgpu.broadcasted_iota(jnp.int32, rows.shape, 0, layout=layout)
                rows[...] = jnp.where((position >= oldest) & (position <= self.task.newest), load(rows, layout), 0)

    def initial_softmax(self) -> OnlineSoftmax:
        """A sink is a key with no value. It is counted once, in the split that holds the row's position."""
        peak = full((ROWS,), LOWEST, _PER_ROW)
        total = full((ROWS,), 0, _PER_ROW)
        if self.inputs.sinks is not None:
            spans = lax.div(self._positions(), self.plan.splits.span)
            joins = lax.rem(spans, self.plan.splits.count) == self.task.split
            peak = jnp.where(joins, load(self.inputs.sinks.at[self.group], _PER_ROW), peak)
            total = jnp.where(joins, 1, total)
        return OnlineSoftmax(peak, total, full((ROWS, self.plan.part_width), 0, PRODUCT))

    def _mask(self, step: Array, scores: Array) -> Array:
        """Most steps are wholly in view of every row, and skip the comparisons."""
        splits = self.plan.splits
        start = splits.first_key(self.task.split, step)

        def masked() -> Array:
            # Each piece is compared with a constant, since an index for every column would take 32 registers.
            columns = plgpu.broadcasted_iota(jnp.int32, (ROWS, _PIECE), 1, layout=PRODUCT)
            distances = broadcast_rows(self._positions() - start, columns) - columns
            reaches = distances
            if self.inputs.horizons is not None:
                horizons = load(self.inputs.horizons.at[pl.ds(self._row(0), ROWS)], _PER_ROW)
                reaches = broadcast_rows(horizons - start, columns) - columns
            hidden = full(columns.shape, -math.inf, PRODUCT)
            pieces = []
            for column in range(0, splits.keys, _PIECE):
                visible = reaches >= column
                if splits.window is not None:
                    visible &= distances < column + splits.window
                pieces.append(lax.select(visible, scores[:, column : column + _PIECE], hidden))
            return jnp.concatenate(pieces, axis=1)

        is_edge = (start + splits.keys - 1 > self.first) | (start < splits.oldest(self.task.last))
        return lax.cond(is_edge, masked, lambda: scores)

    def softmax_step(
        self, step: Array, scores: Array, softmax: OnlineSoftmax
    ) -> tuple[Float[Array, "rows keys"], OnlineSoftmax]:
        """Returns the step's weights and the rescaled state, to which the caller adds weights @ values.

        A row that sees none of the step's keys keeps its exact state, so its bits do not depend on the tile it is in.
        """
        if self.plan.soft_cap is not None:
            cap = self.plan.soft_cap * LOG2_E
            scores = jnp.tanh(scores * (1 / cap)) * cap
        scores = self._mask(step, scores)
        peak = jnp.maximum(softmax.peak, scores.max(1))
        rescale = jnp.exp2(softmax.peak - peak)
        weights = jnp.exp2(scores - broadcast_rows(peak, scores))
        updated = OnlineSoftmax(
            peak, softmax.total * rescale + weights.sum(1), softmax.weighted * broadcast_rows(rescale, softmax.weighted)
        )
        return weights.astype(jnp.bfloat16), updated
