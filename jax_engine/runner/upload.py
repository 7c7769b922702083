"""The layout of a step's one upload, a flat int32 array. The host writes it and the device reads it by the same names.

A page table is as wide as `max_model_len`, and mostly empty. So the upload ends with only the live pages, which the
device spreads into the table. A program's shapes are static, so it has an argument for each of a few lengths. A step
uploads the shortest that holds its pages, and for the others passes zeros that are on the device already.
If there is a window group, the end of the upload is in two halves, and the second holds that group's pages.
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

from jax_engine.core.images import ImageLimits
from jax_engine.core.limits import Limits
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
    state_reads: Any  # These two and `window_pages` are as in `StepPlan`, and empty if the model lacks their group.
    state_writes: Any
    adapter_slots: Any  # each token's, or 0; empty in an engine without adapters
    token_types: Any  # empty if the model has none
    is_image: Any  # whether features replace the token's embedding; empty if the model takes no images
    horizons: Any  # These two are as in `StepPlan`, and empty if the model's images do not need them.
    grid_positions: Any
    pages: Any
    window_pages: Any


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
    has_window: bool = False
    has_states: bool = False
    adapter_slots: int = 0
    has_token_types: bool = False
    images: ImageLimits | None = None

    @classmethod
    def of(cls, limits: Limits, buckets: Buckets, bucket: int) -> Self:
        tile = buckets.tile(bucket)
        return cls(
            tokens=bucket,
            logit_rows=-(-bucket // tile) * tile,
            sequences=min(bucket, limits.max_num_seqs),
            table_width=limits.pages_per_sequence,
            is_compact=not buckets.padding_is_free,
            has_window=limits.window > 0,
            has_states=limits.state_slots > 0,
            adapter_slots=limits.adapter_slots,
            has_token_types=limits.token_types > 0,
            images=limits.images,
        )

    @cached_property
    def _fixed_parts(self) -> dict[str, tuple[slice, tuple[int, ...]]]:
        """The place and the shape of each of `StepInputs` except the pages, which take the rest of the upload."""
        shapes = {
            "tokens": (self.tokens,),
            "positions": (self.tokens,),
            "written_pages": (self.tokens,),
            "carry_slots": (self.tokens,),
            "logit_tokens": (self.logit_rows,),
            "rows": (self.logit_rows, ROW_WORDS),
            "starts": (self.sequences + 1,),
            "page_starts": (self.sequences + 1 if self.is_compact else 0,),
            "state_reads": (self.sequences if self.has_states else 0,),
            "state_writes": (self.tokens if self.has_states else 0,),
            "adapter_slots": (self.tokens if self.adapter_slots else 0,),
            "token_types": (self.tokens if self.has_token_types else 0,),
            "is_image": (self.tokens if self.images else 0,),
            "horizons": (self.tokens if self.images and self.images.is_bidirectional else 0,),
            "grid_positions": (self.tokens if self.images and self.images.has_grid_positions else 0, 3),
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

    @property
    def _tables(self) -> int:
        return 2 if self.has_window else 1

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        """The lengths that an upload may have. They are powers of two, so that all the buckets can use the same zeros.

        The longest holds a full table, since sequences that share pages may list more pages than the pool has.
        """
        fullest = self._pages_start + self._tables * self.sequences * self.table_width
        if not self.is_compact:
            return (fullest,)
        return tuple(2**power for power in range(self._pages_start.bit_length(), (fullest - 1).bit_length() + 1))

    def length_for(self, pages: int) -> int:
        return self.lengths[bisect_left(self.lengths, self._pages_start + self._tables * pages)]

    def split(self, upload: Any) -> StepInputs:
        parts = {name: upload[place].reshape(shape) for name, (place, shape) in self._fixed_parts.items()}
        pages, window_pages = self._page_lists(upload)
        return StepInputs(**parts, pages=pages, window_pages=window_pages)

    def _page_lists(self, upload: Any) -> tuple[Any, Any]:
        middle = self._pages_start + (len(upload) - self._pages_start) // self._tables
        return upload[self._pages_start : middle], upload[middle:]

    def read(self, uploads: Sequence[Int[Array, " _length"]]) -> StepInputs:
        """Runs on the device. It gets an array of each length. All but one hold zeros, so their sum is the upload."""
        cells = self.sequences * self.table_width

        def total(page_lists: Sequence[Array]) -> Array:
            return reduce(jnp.add, (jnp.pad(listed[:cells], (0, max(cells - len(listed), 0))) for listed in page_lists))

        fixed = reduce(jnp.add, (upload[: self._pages_start] for upload in uploads))
        pages, window_pages = zip(*map(self._page_lists, uploads), strict=True)
        inputs = self.split(fixed)._replace(pages=total(pages))
        return inputs._replace(window_pages=total(window_pages)) if self.has_window else inputs

    def page_table(self, inputs: StepInputs) -> Int[Array, "sequences pages"]:
        return self._spread(inputs.pages, inputs.page_starts)

    def window_table(self, inputs: StepInputs) -> Int[Array, "sequences pages"]:
        return self._spread(inputs.window_pages, inputs.page_starts)

    def _spread(self, pages: Array, page_starts: Array) -> Int[Array, "sequences pages"]:
        """Runs on the device. The host has checked that each sequence's pages fit in a row, so no slice is clamped."""
        if not self.is_compact:
            return jnp.reshape(pages, (self.sequences, self.table_width))
        rows = jax.vmap(lambda first: lax.dynamic_slice_in_dim(pages, first, self.table_width))(page_starts[:-1])
        is_live = jnp.arange(self.table_width) < jnp.diff(page_starts)[:, None]
        return jnp.where(is_live, rows, _NULL_PAGE)
