"""How attention is divided among a GPU's blocks.

Positions are cut into spans at fixed places, and the spans are dealt in turn to a fixed number of splits. So the splits
are even at any length and under any window, their number does not grow with the context, and nothing but a key's
position decides which sum it joins. A task is one split of the keys for one tile: a few tokens of one sequence.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from jax_engine.kernels.indices import checked_index
from jax_engine.kernels.interface import Batch


@dataclass(frozen=True)
class Splits:
    count: int  # a power of two
    span: int
    window: int

    def oldest(self, positions: Array) -> Array:
        """The first key that each position sees."""
        return jnp.maximum(positions - self.window + 1, 0)

    def seen(self, first: Array, last: Array) -> tuple[Array, Array]:
        """The first span that a run of positions sees, and the number of splits that it sees from there on."""
        start = self.oldest(first) // self.span
        return start, jnp.minimum(last // self.span - start + 1, self.count)


class Tasks(NamedTuple):
    """Only the first `live` are real. A tile has `lengths` tokens, from row `tokens` and from `positions` on."""

    live: Int[Array, " 1"]
    sequences: Int[Array, " tasks"]
    tokens: Int[Array, " tasks"]
    positions: Int[Array, " tasks"]
    lengths: Int[Array, " tasks"]
    splits: Int[Array, " tasks"]


def _search(ends: Int[Array, " runs"], count: int) -> tuple[Int[Array, " count"], Bool[Array, " count"]]:
    """The run that holds each of `count` items, and whether any does. The other methods of searching are loops."""
    return checked_index(jnp.searchsorted(ends, jnp.arange(count), side="right", method="compare_all"), len(ends))


def owners(batch: Batch) -> tuple[Int[Array, " tokens"], Bool[Array, " tokens"]]:
    """Each token's sequence, and whether the token is live."""
    return _search(batch.starts[1:], len(batch.positions))


def list_tasks(batch: Batch, tile_tokens: int, splits: Splits) -> Tasks:
    """The tasks that have a key to see, with no gaps. XLA computes the list once for all layers with one window."""
    tokens = jnp.arange(len(batch.positions))
    sequences, live = owners(batch)
    leads = live & ((tokens - batch.starts[sequences]) % tile_tokens == 0)
    lengths = jnp.minimum(batch.starts[1:][sequences] - tokens, tile_tokens)
    first_spans, counts = splits.seen(batch.positions, batch.positions + lengths - 1)
    counts = jnp.where(leads, counts, 0)
    ends = jnp.cumsum(counts)
    # Each sequence leaves at most one tile part full.
    most = min(len(tokens), len(tokens) // tile_tokens + len(batch.page_table)) * splits.count
    leader, _ = _search(ends, most)
    spans = (first_spans - (ends - counts))[leader] + jnp.arange(most)
    return Tasks(ends[-1:], sequences[leader], leader, batch.positions[leader], lengths[leader], spans % splits.count)
