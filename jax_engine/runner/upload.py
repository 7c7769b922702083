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
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from jax_engine.core.config import Limits
from jax_engine.core.plan import ROW
from jax_engine.runner.buckets import Buckets

_NULL_PAGE = 0


class StepInputs(NamedTuple):
    """The parts of the upload. They are NumPy views of it on the host, and JAX slices of it on the device."""

    tokens: Any
    positions: Any
    written_pages: Any  # the page that each token is written to
    carry_slots: Any  # for each token, the slot of the carry that holds it, or 0 if `tokens` has it
    logit_tokens: Any  # each logit row's index among the tokens
    rows: Any  # `RowColumns` names the columns.
    starts: Any  # where each sequence's tokens begin, and then their total
    page_starts: Any  # the same for its pages
    pages: Any


class RowColumns(NamedTuple):
    """The columns of `StepInputs.rows`, which has a row for each logit row."""

    is_live: Any  # false for padding
    sequence: Any  # its sequence's index in the step
    carry_slot: Any  # where its token is left for the next step. Slot 0 is never read.
    options: Any  # the bits of `ROW`

    @classmethod
    def of(cls, rows: Any) -> Self:
        return cls._make([rows[:, columns] for columns in _ROW_COLUMNS])


_ROW_COLUMNS = RowColumns(is_live=0, sequence=1, carry_slot=2, options=slice(3, None))
ROW_WORDS: int = _ROW_COLUMNS.options.start + ROW.itemsize // 4


@dataclass(frozen=True)
class UploadLayout:
    """Where each of `StepInputs` lies, for one bucket.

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
    def _fixed_parts(self) -> dict[str, tuple[slice, tuple[int, ...]]]:
        """The place and the shape of each of `StepInputs` except `pages`, which takes the rest of the upload."""
        shapes = {
            "tokens": (self.tokens,),
            "positions": (self.tokens,),
            "written_pages": (self.tokens,),
            "carry_slots": (self.tokens,),
            "logit_tokens": (self.logit_rows,),
            "rows": (self.logit_rows, ROW_WORDS),
            "starts": (self.sequences + 1,),
            "page_starts": (self.sequences + 1 if self.is_compact else 0,),
        }
        parts = {}
        start = 0
        for name, shape in shapes.items():
            end = start + math.prod(shape)
            parts[name] = slice(start, end), shape
            start = end
        return parts

    @cached_property
    def _pages_start(self) -> int:
        return sum(math.prod(shape) for _, shape in self._fixed_parts.values())

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        """The lengths that an upload may have. They are powers of two, so that all the buckets can use the same zeros.

        The longest holds a full table, since sequences that share pages may list more pages than the pool has.
        """
        fullest = self._pages_start + self.sequences * self.table_width
        if not self.is_compact:
            return (fullest,)
        return tuple(2**power for power in range(self._pages_start.bit_length(), (fullest - 1).bit_length() + 1))

    def length_for(self, pages: int) -> int:
        return self.lengths[bisect_left(self.lengths, self._pages_start + pages)]

    def split(self, upload: Any) -> StepInputs:
        parts = {name: upload[place].reshape(shape) for name, (place, shape) in self._fixed_parts.items()}
        return StepInputs(**parts, pages=upload[self._pages_start :])

    def read(self, uploads: Sequence[Int[Array, " _length"]]) -> StepInputs:
        """Runs on the device. It gets an array of each length. All but one hold zeros, so their sum is the upload."""
        start = self._pages_start
        cells = self.sequences * self.table_width
        fixed = reduce(jnp.add, (upload[:start] for upload in uploads))
        page_lists = (upload[start : start + cells] for upload in uploads)
        pages = reduce(jnp.add, (jnp.pad(listed, (0, cells - len(listed))) for listed in page_lists))
        return self.split(fixed)._replace(pages=pages)

    def page_table(self, inputs: StepInputs) -> Int[Array, "sequences pages"]:
        """Runs on the device. The host has checked that each sequence's pages fit in a row, so no slice is clamped."""
        if not self.is_compact:
            return jnp.reshape(inputs.pages, (self.sequences, self.table_width))
        firsts = inputs.page_starts[:-1]
        rows = jax.vmap(lambda first: lax.dynamic_slice_in_dim(inputs.pages, first, self.table_width))(firsts)
        is_live = jnp.arange(self.table_width) < jnp.diff(inputs.page_starts)[:, None]
        return jnp.where(is_live, rows, _NULL_PAGE)
