"""How attention is divided among a GPU's blocks, by split-KV as in flash-decoding.

Positions are cut into spans at fixed boundaries, and the spans go round-robin to a fixed number of splits. So the
splits are balanced at any length and under any window, their number does not grow with the context, and only a key's
position decides which sum it joins. A task is one split of the keys for one tile, which is a few tokens of one
sequence.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from jax_engine.kernels.gpu.launch import Ref
from jax_engine.kernels.indices import checked_index
from jax_engine.kernels.interface import Batch

Carry = TypeVar("Carry")


@dataclass(frozen=True)
class KvSplits:
    """Maps positions to splits, and to the steps of the kernel's loop.

    A step takes `keys` positions, starting at a multiple of `keys`. Each split numbers its steps from 0.
    """

    count: int
    span: int  # a multiple of `keys`
    keys: int
    window: int | None

    def oldest(self, position: Array) -> Array:
        """The first key that a position sees."""
        return position * 0 if self.window is None else jnp.maximum(position - self.window + 1, 0)

    def seen(self, first: Array, last: Array) -> tuple[Array, Array]:
        """The first span, and the number of splits, that tokens see from position `first` on with horizon `last`."""
        start = lax.div(self.oldest(first), self.span)
        return start, jnp.minimum(lax.div(last, self.span) - start + 1, self.count)

    def steps(self, split: Array, first: Array, last: Array) -> tuple[Array, Array]:
        """The start and stop of the steps of this split that those tokens see."""
        span_steps = self.span // self.keys

        def steps_before(block: Array) -> Array:
            rounds = lax.div(block, self.count * span_steps)
            rest = lax.rem(block, self.count * span_steps) - split * span_steps
            return rounds * span_steps + jnp.minimum(jnp.maximum(rest, 0), span_steps)

        return steps_before(lax.div(self.oldest(first), self.keys)), steps_before(lax.div(last, self.keys) + 1)

    def first_key(self, split: Array, step: Array) -> Array:
        span_steps = self.span // self.keys
        return (lax.div(step, span_steps) * self.count + split) * self.span + lax.rem(step, span_steps) * self.keys


class Task(NamedTuple):
    """One split for one tile, whose `length` tokens start at row `token` of the batch and at position `first`."""

    sequence: Array
    token: Array
    first: Array
    length: Array
    split: Array
    last_horizon: Array | None = None  # The list has this field only if the batch has horizons.

    @property
    def last(self) -> Array:
        return self.first + self.length - 1

    @property
    def newest(self) -> Array:
        """The last key that any of the tokens sees."""
        return self.last if self.last_horizon is None else self.last_horizon


def _search(ends: Int[Array, " ranges"], count: int) -> tuple[Int[Array, " count"], Bool[Array, " count"]]:
    """Finds the range that holds each of `count` items, and whether any does. Other search methods would loop."""
    return checked_index(jnp.searchsorted(ends, jnp.arange(count), side="right", method="compare_all"), len(ends))


def list_tasks(batch: Batch, tile_tokens: int, splits: KvSplits) -> Int[Array, "tasks fields"]:
    """Lists each `Task` that has a key to see, the longest first. At least one row of length 0 follows them.

    XLA computes the list once for all the layers that have the same window.
    """
    tokens = jnp.arange(len(batch.positions))
    sequences, live = _search(batch.starts[1:], len(tokens))
    leads_tile = live & ((tokens - batch.starts[sequences]) % tile_tokens == 0)
    lengths = jnp.minimum(batch.starts[1:][sequences] - tokens, tile_tokens)
    if batch.horizons is None:
        lasts = batch.positions + lengths - 1
    else:
        lasts = batch.horizons[checked_index(tokens + lengths - 1, len(tokens))[0]]
    first_spans, counts = splits.seen(batch.positions, lasts)
    counts = jnp.where(leads_tile, counts, 0)
    keys_per_task = (lasts - splits.oldest(batch.positions)) // jnp.maximum(counts, 1)
    _, leaders, counts = lax.sort((-keys_per_task, tokens, counts), num_keys=2)
    ends = jnp.cumsum(counts)
    # Each sequence leaves at most one tile partly full.
    rows = min(len(tokens), len(tokens) // tile_tokens + len(batch.page_table)) * splits.count + 1
    tile, real = _search(ends, rows)
    leader = leaders[tile]
    span = first_spans[leader] + jnp.arange(rows) - (ends - counts)[tile]
    length = jnp.where(real, lengths[leader], 0)
    task = Task(sequences[leader], leader, batch.positions[leader], length, span % splits.count)
    if batch.horizons is not None:
        task = task._replace(last_horizon=lasts[leader])
    return jnp.stack(jax.tree.leaves(task), axis=1)


def for_each_task(
    tasks: Ref, subtasks: int, blocks: int, body: Callable[[Task, Array, Carry], Carry], carry: Carry
) -> None:
    """Runs this block's part of the list. Each task has several `subtasks`, and the body is told which to run.

    Subtasks go to the blocks forwards and then backwards in turn, which balances a list that is sorted by length.
    """
    block = lax.axis_index("block")

    def take(turn: Array) -> tuple[Task, Array]:
        item = turn * blocks + jnp.where(lax.rem(turn, 2) == 0, block, blocks - 1 - block)
        row = jnp.minimum(lax.div(item, subtasks), tasks.shape[0] - 1)
        return Task(*(tasks[row, field] for field in range(tasks.shape[1]))), lax.rem(item, subtasks)

    def run(state: tuple[Task, Array, Array, Carry]) -> tuple[Task, Array, Array, Carry]:
        task, subtask, turn, carry = state
        carry = body(task, subtask, carry)
        return *take(turn + 1), turn + 1, carry

    lax.while_loop(lambda state: state[0].length > 0, run, (*take(jnp.int32(0)), jnp.int32(0), carry))
