"""What the sampler's kernels share: each row's needs, and the splits that spread its vocabulary over blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from jax_engine.kernels.gpu.launch import Ref, load, padded
from jax_engine.kernels.interface import SamplingOptions
from jax_engine.kernels.noise import gumbel, row_keys, token_bits

# How a row gets its token. Each kind needs the kernels of the kinds before it. FLOORED has min-p and no other filter.
PADDING, GIVEN, GREEDY, DRAWN, FLOORED, SEARCHED = range(6)

LOWEST = -3e38  # It lies below every token that is allowed, and above those that are not.
_NO_ID = 2**31 - 1


@dataclass(frozen=True)
class Splits:
    vocabulary: int
    size: int

    @property
    def count(self) -> int:
        return -(-self.vocabulary // self.size)

    def ids(self, split: Array) -> Int[Array, " size"]:
        """The last split's run past the vocabulary."""
        return split * self.size + jnp.arange(self.size)

    def lanes(self) -> Int[Array, " lanes"]:
        return jnp.arange(padded(self.count))

    def across(self, ref: Ref, row: Array, other: float) -> Array:
        """What each split of a row has stored, and `other` in the spare lanes."""
        return load(ref, (row, self.lanes()), self.lanes() < self.count, other)


class Rows(NamedTuple):
    """One value for each row. A scaled logit is its distance from the row's peak, times `sharpness`."""

    kind: Ref
    sharpness: Ref
    top_k: Ref
    top_p: Ref
    given_token: Ref
    wants_logprobs: Ref
    keys: tuple[Ref, Ref]

    def noise(self, row: Array, ids: Int[Array, " lanes"]) -> Float[Array, " lanes"]:
        return gumbel(token_bits(ids, *(load(key, (row,)) for key in self.keys)))


def describe_rows(options: SamplingOptions, live: Int[Array, ""]) -> Rows:
    kind = jnp.where((options.top_k > 0) | (options.top_p < 1), SEARCHED, jnp.where(options.min_p > 0, FLOORED, DRAWN))
    kind = jnp.where(options.is_given > 0, GIVEN, jnp.where(options.temperature == 0, GREEDY, kind))
    kind = jnp.where(jnp.arange(len(kind)) < live, kind, PADDING)
    sharpness = 1 / jnp.where(kind >= DRAWN, options.temperature, 1)
    wants_logprobs = jnp.where(kind > PADDING, options.wants_logprobs, 0)
    return Rows(kind, sharpness, options.top_k, options.top_p, options.given_token, wants_logprobs, row_keys(options))


def each_row(needs: Ref, least: int, *index: Array) -> Callable[[Callable[[Array], None]], None]:
    """Runs a function on each of this block's rows where needs[row, *index] >= least. Grid axis 0 deals out the rows.

    With a block for every row, a kernel that no row needs would still take many waves of blocks to find that out.
    """
    count, blocks = needs.shape[0], int(pl.num_programs(0))
    own = pl.program_id(0) + blocks * jnp.arange(pl.next_power_of_2(-(-count // blocks)))
    needy = load(needs, (own, *index), own < count) >= least

    def first_from(row: Array | int) -> Array:
        return jnp.where(needy & (own >= row), own, count).min()

    def run(visit: Callable[[Array], None]) -> None:
        def advance(row: Array) -> Array:
            visit(row)
            return first_from(row + 1)

        lax.while_loop(lambda row: row < count, advance, first_from(0))

    return run


class Logits(NamedTuple):
    """`edited` is written only in the splits that `touched` marks, so a row with no edits is never copied."""

    raw: Ref  # [rows, vocabulary]
    edited: Ref  # [rows, vocabulary]
    touched: Ref  # [rows, splits]

    def read(self, row: Array, split: Array, ids: Array) -> tuple[Array, Array]:
        """The raw and the edited logits of ids in one split. Past the vocabulary, both are -inf."""
        inside, touched = ids < self.raw.shape[1], load(self.touched, (row, split)) > 0
        raw = load(self.raw, (row, ids), inside, -jnp.inf)
        return raw, jnp.where(touched, load(self.edited, (row, ids), inside & touched, -jnp.inf), raw)


def best(scores: Float[Array, " lanes"], ids: Int[Array, " lanes"]) -> tuple[Float[Array, ""], Int[Array, ""]]:
    """The highest score and the lowest id that has it. If a score is NaN, the id may be out of range."""
    peak = scores.max()
    return peak, jnp.where(scores == peak, ids, _NO_ID).min()
