"""Ragged paged attention. One kernel serves prompts and decoding, so a token's sums do not depend on its chunk.

A fixed number of blocks work through the list of live tasks, so the cost follows neither the page table's width nor the
bucket's padding. A tile's rows are its tokens times the query heads of one KV head.
"""

import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float

from jax_engine.kernels.gpu.launch import Ref, dot, launch, load, padded, store
from jax_engine.kernels.gpu.merge import Partials, merge
from jax_engine.kernels.gpu.splits import Splits, Tasks, list_tasks
from jax_engine.kernels.interface import Batch
from jax_engine.kernels.xla.attention import LOWEST, value_dtype

Softmax = tuple[Array, Array, Array]  # the peak score, the total weight and the weighted sum so far


@dataclass(frozen=True)
class Tiles:
    """Rows, keys and the span are powers of two from 16. Rows and keys shrink for heads of more than 256 bytes."""

    rows: int = 16
    keys: int = 64  # in one step of a task
    tall_from: int = 512  # A bucket of this many tokens is mostly prompts, and has tall tiles.
    tall_rows: int = 64
    tall_keys: int = 32  # An upper limit. With more, some shapes spill registers on an A100.
    span: int = 256
    request_blocks: int = 256  # One long request spreads over more than half this many blocks.
    # A larger bucket has fewer splits in proportion. That bounds the partials, and its step is longer anyway.
    fully_split_tokens: int = 128
    blocks: int = 1024
    warps: int = 4
    stages: int = 5  # Triton spends half of them on the page ids. Five keep two steps of keys and values in flight.


def _splits(tiles: Tiles, tokens: int, kv_heads: int, positions: int, window: int) -> Splits:
    wanted = tiles.request_blocks * tiles.fully_split_tokens // (kv_heads * max(tokens, tiles.fully_split_tokens))
    count = min(pl.next_power_of_2(wanted + 1) // 2, pl.next_power_of_2(pl.cdiv(positions, tiles.span)))
    return Splits(max(count, 1), tiles.span, min(window, positions))


def _attend_tasks(
    tasks: Tasks, table: Ref, queries: Ref, pool: Ref, partials: Partials, *, splits: Splits, height: int, keys: int
) -> None:
    _, kv_heads, _, page_size, head_size = pool.shape
    kv_head, group = pl.program_id(0), queries.shape[1] // kv_heads
    worker, workers = pl.program_id(1), pl.num_programs(1)
    span_steps = splits.span // keys

    def attend_task(turn: Array, _: None) -> None:
        task = worker + turn * workers
        sequence, token, first, length, split = (field[task] for field in tasks[1:])
        oldest, last = splits.oldest(first), first + length - 1
        rows, lanes = jnp.arange(height), jnp.arange(padded(head_size))
        offsets, heads = lax.div(rows, group), kv_head * group + lax.rem(rows, group)
        real_rows, real_lanes = offsets < length, lanes < head_size
        tile, real = ((token + offsets)[:, None], heads[:, None]), real_rows[:, None] & real_lanes
        tile_queries = load(queries, (*tile, lanes), real)

        def steps_before(block: Array) -> Array:
            """How many of the earlier blocks of `keys` positions are this split's."""
            rounds, rest = (divide(block, splits.count * span_steps) for divide in (lax.div, lax.rem))
            return rounds * span_steps + jnp.clip(rest - split * span_steps, 0, span_steps)

        def add_keys(step: Array, so_far: Softmax) -> Softmax:
            peak, total, mixed = so_far
            span = lax.div(step, span_steps) * splits.count + split
            columns = span * splits.span + lax.rem(step, span_steps) * keys + jnp.arange(keys)
            # Any other slot may hold NaN, which a weight of zero would not hide.
            needed = (columns >= oldest) & (columns <= last)
            pages = load(table, (sequence, lax.div(columns, page_size)), needed)[:, None]
            slots, mask = lax.rem(columns, page_size)[:, None], needed[:, None] & real_lanes
            step_keys, values = (
                lax.bitcast_convert_type(load(pool, (pages, kv_head, kind, slots, lanes), mask), queries.dtype)
                for kind in range(2)
            )
            distance = (first + offsets)[:, None] - columns
            scores = jnp.where((distance >= 0) & (distance < splits.window), dot(tile_queries, step_keys.T), -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(1))
            fade, weights = jnp.exp2(peak - new_peak), jnp.exp2(scores - new_peak[:, None])
            return new_peak, total * fade + weights.sum(1), mixed * fade[:, None] + dot(weights, values)

        zeros = jnp.zeros(height, jnp.float32)
        nothing = (zeros + LOWEST, zeros, jnp.zeros(tile_queries.shape, jnp.float32))
        start, stop = steps_before(lax.div(oldest, keys)), steps_before(lax.div(last, keys) + 1)
        peak, total, mixed = lax.fori_loop(start, stop, add_keys, nothing)
        store(partials.peaks, (token + offsets, heads, split), peak, real_rows)
        store(partials.totals, (token + offsets, heads, split), total, real_rows)
        store(partials.sums, (*tile, split, lanes), mixed, real)

    lax.fori_loop(0, lax.div(tasks.live[0] - worker + workers - 1, workers), attend_task, None)


@partial(jax.jit, static_argnames=("window", "tiles", "interpret"))  # so that the layers share one trace
def attend(
    queries: Float[Array, "tokens heads head_size"],
    pool: Array,
    batch: Batch,
    window: int,
    tiles: Tiles,
    interpret: bool,
) -> Float[Array, "tokens heads head_size"]:
    """The queries are already rotated and scaled, and the pool already holds their keys."""
    tokens, heads, head_size = queries.shape
    _, kv_heads, _, page_size, _ = pool.shape
    group, shrink = heads // kv_heads, pl.cdiv(padded(head_size) * pool.dtype.itemsize, 256)
    # Tall float32 products spill registers.
    tall = tokens >= tiles.tall_from and value_dtype(pool.dtype) == jnp.bfloat16
    height = padded(max(group, (tiles.tall_rows if tall else tiles.rows) // shrink))
    keys = padded(min(tiles.keys // shrink, tiles.tall_keys if tall else tiles.keys, tiles.span))
    splits = _splits(tiles, tokens, kv_heads, batch.page_table.shape[1] * page_size, window)
    tasks = list_tasks(batch, height // group, splits)
    statistic = jax.ShapeDtypeStruct((tokens, heads, splits.count), jnp.float32)
    sums = jax.ShapeDtypeStruct((*statistic.shape, head_size), jnp.float32)
    (partials,) = launch(
        partial(_attend_tasks, splits=splits, height=height, keys=keys),
        name="attend",
        grid=(kv_heads, min(len(tasks.tokens), pl.cdiv(tiles.blocks, kv_heads))),
        out_shape=[Partials._make((statistic, statistic, sums))],
        warps=tiles.warps,
        stages=tiles.stages,
        interpret=interpret,
    )(tasks, batch.page_table, (queries * math.log2(math.e)).astype(value_dtype(pool.dtype)), pool)
    return merge(partials, batch, splits, interpret)
