"""The layout of a step's one upload, a flat int32 array. The host writes it and the device reads it by the same names.

A page table is as wide as `max_model_len`, and mostly empty. So the upload ends with only the live pages, which the
device spreads into the table. A program's shapes are static, so it has an argument for each of a few lengths. A step
uploads the shortest that holds its pages, and for the others passes zeros that are on the device already.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from jax_engine.core.config import Limits
from jax_engine.core.plan import ROW
from jax_engine.runner.buckets import Buckets

ROW_WORDS = 3 + ROW.itemsize // 4
_NULL_PAGE = 0


class Inputs(NamedTuple):
    """The parts of the upload, in order: NumPy's views of it on the host, and JAX's slices on the device."""

    tokens: Any
    positions: Any
    written_pages: Any  # the page of each token
    carry_slots: Any
    logit_tokens: Any  # each logit row's index among the tokens
    rows: Any  # `RowColumns` names the columns.
    starts: Any  # where each sequence's tokens begin, and then their total
    page_starts: Any  # the same for its pages
    pages: Any


class RowColumns(NamedTuple):
    """What the head is told of each logit row."""

    is_live: Any
    sequence: Any
    carry_slot: Any  # where its token is left for the next step. Slot 0 is never read.
    options: Any  # the bits of `ROW`

    @classmethod
    def of(cls, rows: Any) -> Self:
        return cls(is_live=rows[:, 0], sequence=rows[:, 1], carry_slot=rows[:, 2], options=rows[:, 3:])


@dataclass(frozen=True)
class UploadLayout:
    """Where each of `Inputs` lies, for one bucket.

    The native CPU kernels read the host's memory, and would only lose time by spreading pages. So their layout is not
    compact: `pages` is the whole table, `page_starts` is empty, and there is one length.
    """

    tokens: int
    logit_rows: int
    sequences: int
    table_width: int
    is_compact: bool

    @classmethod
    def of(cls, limits: Limits, buckets: Buckets, bucket: int) -> Self:
        tile = buckets.tile(bucket)
        return cls(
            tokens=bucket,
            logit_rows=-(-bucket // tile) * tile,
            sequences=min(bucket, limits.max_num_seqs),
            table_width=limits.pages_per_sequence,
            is_compact=not buckets.padding_is_free,
        )

    @cached_property
    def _places(self) -> list[tuple[slice, tuple[int, ...]]]:
        """Where each of `Inputs` before the pages lies, and its shape."""
        *shapes, _ = Inputs(
            tokens=(self.tokens,),
            positions=(self.tokens,),
            written_pages=(self.tokens,),
            carry_slots=(self.tokens,),
            logit_tokens=(self.logit_rows,),
            rows=(self.logit_rows, ROW_WORDS),
            starts=(self.sequences + 1,),
            page_starts=(self.sequences + 1 if self.is_compact else 0,),
            pages=None,
        )
        bounds = list(accumulate(map(math.prod, shapes), initial=0))
        return list(zip(map(slice, bounds, bounds[1:]), shapes, strict=True))

    @cached_property
    def _pages_start(self) -> int:
        return int(self._places[-1][0].stop)

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        """The longest holds a full table, since sequences that share pages may list more than the pool has.

        Powers of two let all the buckets use the same zeros.
        """
        fullest = self._pages_start + self.sequences * self.table_width
        if not self.is_compact:
            return (fullest,)
        return tuple(2**power for power in range(self._pages_start.bit_length(), (fullest - 1).bit_length() + 1))

    def length_for(self, pages: int) -> int:
        return self.lengths[bisect_left(self.lengths, self._pages_start + pages)]

    def split(self, upload: Any) -> Inputs:
        return Inputs._make([*(upload[cut].reshape(shape) for cut, shape in self._places), upload[self._pages_start :]])

    def read(self, uploads: Sequence[Int[Array, " _length"]]) -> Inputs:
        """On the device. There is an array of each length, and all but one hold zeros, so their sum is the upload."""
        start, cells = self._pages_start, self.sequences * self.table_width
        fixed = reduce(jnp.add, (upload[:start] for upload in uploads))
        lists = (upload[start : start + cells] for upload in uploads)
        pages = reduce(jnp.add, (jnp.pad(listed, (0, cells - len(listed))) for listed in lists))
        return self.split(fixed)._replace(pages=pages)

    def page_table(self, inputs: Inputs) -> Int[Array, "sequences pages"]:
        """On the device. The host has checked that no sequence has more pages than a row, so each slice is in range."""
        if not self.is_compact:
            return jnp.reshape(inputs.pages, (self.sequences, self.table_width))
        firsts = inputs.page_starts[:-1]
        rows = jax.vmap(lambda first: lax.dynamic_slice_in_dim(inputs.pages, first, self.table_width))(firsts)
        return jnp.where(jnp.arange(self.table_width) < jnp.diff(inputs.page_starts)[:, None], rows, _NULL_PAGE)
