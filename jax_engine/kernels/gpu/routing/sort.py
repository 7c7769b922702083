"""A stable counting sort of the tokens' choices by expert.

A block has a run of up to 32 tokens, and a mask for each expert, whose bit t says that the run's token t is live and
chose it. A choice then goes after those of all lower experts, those of its own expert in earlier runs, and the lower
bits of its mask. Every live choice gets a place. The order of the experts starts from this device's first and wraps
around, so the served rows come first. A dead row keeps its own place.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Int

from jax_engine.kernels.gpu.launch import LANES, Ref
from jax_engine.kernels.gpu.registers import WARPS, indices, load, store
from jax_engine.kernels.gpu.routing.top_k import padded
from jax_engine.kernels.gpu.warps import column_layout, row_layout, synchronize

LONGEST_RUN = 32
_RADIX = 16  # Each pass of the running sum adds this many terms.
_LOADS_IN_FLIGHT = 32  # for each lane, while it reads all runs' masks


class Sorted(NamedTuple):
    """The fields of `Dispatch`, and which choices are served."""

    rows: Ref
    counts: Ref
    served: Ref

    @classmethod
    def shapes(cls, tokens: int, top: int, held: int) -> "Sorted":
        rows, counts = (ShapeDtypeStruct((size,), jnp.int32) for size in (tokens * top, held))
        return cls(rows, counts, ShapeDtypeStruct((tokens, top), jnp.bool))


class Tally(NamedTuple):
    """A block's shared memory: for each expert, its mask in this run, its rows in earlier runs, and running sums.

    The sums' first row holds each expert's rows in all runs, and the last adds those of the lower experts. Each row
    starts with as many zeros, which a pass reads in place of experts below 0.
    """

    masks: Ref
    earlier: Ref
    sums: Ref

    @classmethod
    def scratch(cls, experts: int) -> "Tally":
        size = padded(experts)
        shapes = (size,), (size,), (len(_strides(experts)) + 1, 2 * size)
        return cls(*(plgpu.SMEM(shape, jnp.int32) for shape in shapes))


def _strides(experts: int) -> list[int]:
    return [stride for stride in (1, _RADIX, _RADIX**2) if stride < experts]


def masks_shape(runs: int, experts: int) -> tuple[int, int]:
    """It has spare rows, so that it can be read in whole steps."""
    return runs + -runs % _runs_in_a_step(runs, experts), padded(experts)


def _runs_in_a_step(runs: int, experts: int) -> int:
    return min(runs, _LOADS_IN_FLIGHT * LANES // padded(experts))


def _count_bits(words: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    """Pallas does not lower `population_count`, but LLVM knows this form of it and emits the one instruction."""
    bits = words - ((words >> 1) & 0x55555555)
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return lax.shift_right_logical(((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101, 24)


def _count(masks: Ref, live_runs: Array, tally: Tally, experts: int) -> None:
    runs, size = masks.shape
    step, layout, run = _runs_in_a_step(runs, experts), column_layout(), lax.axis_index("run")
    zeros = plgpu.layout_cast(jnp.zeros(size, jnp.int32), layout.reduce(0))

    def add_step(number: Array | int, counts: tuple[Array, Array]) -> tuple[Array, Array]:
        earlier, totals = counts
        others = number * step + indices((step, size), 0, layout)
        rows = _count_bits(load(masks.at[pl.ds(number * step, step)], layout))
        return earlier + jnp.where(others < run, rows, 0).sum(0), totals + jnp.where(others < live_runs, rows, 0).sum(0)

    own = load(masks.at[run], layout.reduce(0))
    if runs == step:
        earlier, totals = add_step(0, (zeros, zeros))
    else:
        earlier, totals = lax.fori_loop(0, pl.cdiv(live_runs, step), add_step, (zeros, zeros))
    tally.masks[...] = own
    tally.earlier[...] = earlier
    tally.sums[0, pl.ds(size, size)] = totals
    for row in range(tally.sums.shape[0]):
        tally.sums[row, pl.ds(0, size)] = zeros


def _add_lower(sums: Ref, row: int, stride: int, experts: int) -> None:
    size, layout = padded(experts), column_layout().reduce(0)
    distances = range(0, min(stride * _RADIX, experts), stride)
    first, *rest = [load(sums.at[row, pl.ds(size - distance, size)], layout) for distance in distances]
    sums[row + 1, pl.ds(size, size)] = sum(rest, first)


def _place_token(
    choices: Ref, first: Array, live: Array, outputs: Sorted, tally: Tally, experts: int, warp: Array
) -> None:
    """Pallas has no scatter, so each warp stores its own token's rows as scalars."""
    tokens, top = outputs.served.shape
    (held,) = outputs.counts.shape
    bit = lax.axis_index("thread") * WARPS + warp
    token = lax.axis_index("run") * choices.shape[0] + bit
    starts = tally.sums.at[len(_strides(experts)), pl.ds(padded(experts) - 1, experts)]

    def place(expert: Array) -> Array:
        start = starts[expert] - starts[first] + jnp.where(expert < first, live * top, 0)
        return start + tally.earlier[expert] + _count_bits(tally.masks[expert] & ((1 << bit) - 1))

    @pl.when(token < live)
    def _() -> None:
        chosen = [choices[bit, choice] for choice in range(top)]
        places = [place(expert) for expert in chosen]
        for choice, expert in enumerate(chosen):
            outputs.rows[places[choice]] = token * top + choice
            outputs.served[token, choice] = (expert >= first) & (expert < first + held)

    @pl.when((token >= live) & (token < tokens))
    def _() -> None:
        for choice in range(top):
            outputs.rows[token * top + choice] = token * top + choice
            outputs.served[token, choice] = False


def sort_run(choices: Ref, masks: Ref, first: Array, live: Array, outputs: Sorted, tally: Tally, experts: int) -> None:
    """`choices` are this run's, in shared memory, and `masks` are all runs'. The first run also writes the counts."""
    run, counting = lax.axis_index("run"), lax.axis_index("thread") == 0
    length = choices.shape[0]

    @pl.when((run == 0) | (run * length < live))
    def _() -> None:
        pl.when(counting)(partial(_count, masks, pl.cdiv(live, length), tally, experts))
        synchronize()
        for row, stride in enumerate(_strides(experts)):
            pl.when(counting)(partial(_add_lower, tally.sums, row, stride, experts))
            synchronize()

    plgpu.warp_map(partial(_place_token, choices, first, live, outputs, tally, experts))

    @pl.when((run == 0) & counting)
    def _() -> None:
        (held,) = outputs.counts.shape
        totals = tally.sums.at[0, pl.ds(padded(experts), experts)]
        store(outputs.counts, load(totals.at[pl.ds(first, held)], row_layout(held).reduce(0)))
