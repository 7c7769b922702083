"""Checks a plan's indices and pads it to static shapes.

Every array is made afresh: dispatch is asynchronous, and the device may read the host's memory after the call returns.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_engine.core.config import Limits
from jax_engine.core.plan import MAX_LOGIT_BIASES, PLAIN_ROW, PlanEdits, StepPlan
from jax_engine.runner.step import HeadEdits
from jax_engine.runner.upload import Inputs, RowColumns, UploadLayout

_PLAIN_BITS = PLAIN_ROW.view(np.int32)


def _in_range(name: str, indices: np.ndarray, size: int, lowest: int = 0) -> np.ndarray:
    """On a few numbers, `argmin` and `argmax` take a fraction of the time of `min` and `max`."""
    if indices.size and (indices.item(indices.argmin()) < lowest or indices.item(indices.argmax()) >= size):
        raise IndexError(f"the step's {name} span {indices.min()} to {indices.max()}, outside {lowest} to {size - 1}")
    return indices


def _list_pages(plan: StepPlan, inputs: Inputs, width: int, owners: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Writes the pages end to end. Returns the page in each token's column of its owner's row."""
    counts = _in_range("page counts", plan.page_counts, width + 1)
    inputs.page_starts[1 : len(counts) + 1] = counts.cumsum()
    inputs.page_starts[len(counts) :] = total = inputs.page_starts[len(counts)]
    inputs.pages[:total] = plan.pages
    _in_range("pages left after a token's", counts[owners] - 1 - columns, width)
    return np.asarray(inputs.pages[inputs.page_starts[owners] + columns])


def _tabulate_pages(plan: StepPlan, inputs: Inputs, width: int, owners: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """As `_list_pages`, but it writes the whole table."""
    table = inputs.pages.reshape(-1, width)
    used = np.arange(max(plan.page_counts.tolist(), default=0), dtype=np.int32) < plan.page_counts[:, None]
    table[: len(used), : used.shape[1]][used] = plan.pages
    return np.asarray(table[owners, columns])


def padded_plan(plan: StepPlan, limits: Limits, layout: UploadLayout) -> np.ndarray:
    """The step's upload. Padding is token 0 at position 0 of page 0, which is the null page."""
    upload = np.zeros(layout.length_for(len(plan.pages)), np.int32)
    inputs = layout.split(upload)
    count, starts, ends = len(plan.tokens), plan.starts[:-1], plan.starts[1:]
    inputs.tokens[:count] = _in_range("tokens", plan.tokens, limits.vocab_size)
    inputs.positions[:count] = _in_range("positions", plan.positions, limits.max_model_len)
    inputs.carry_slots[starts] = _in_range("carry slots", plan.carry_slots, limits.max_num_seqs + 1)
    inputs.starts[: len(starts)], inputs.starts[len(starts) :] = starts, count

    _in_range("pages", plan.pages, limits.pages + 1, lowest=1)
    owners = np.arange(len(starts)).repeat(ends - starts)
    write_pages = _list_pages if layout.is_compact else _tabulate_pages
    written = write_pages(plan, inputs, layout.table_width, owners, plan.positions // limits.block_size)
    inputs.written_pages[:count] = _in_range("written pages", written, limits.pages + 1, lowest=1)

    tokens, options = _in_range("logit rows", plan.rows.tokens, count), plan.rows.options
    _in_range("given tokens", options["given_token"], limits.vocab_size)
    _in_range("tokens beyond the history", plan.positions[tokens] - options["history_length"], 2**31, lowest=-1)
    _in_range("bias counts", options["bias_count"], MAX_LOGIT_BIASES + 1)
    rows, live, owner = RowColumns.of(inputs.rows), len(tokens), owners[tokens]
    inputs.logit_tokens[:live] = tokens
    rows.is_live[:live] = True
    rows.sequence[:live] = owner
    rows.carry_slot[:live] = (owner + 1) * (tokens + 1 == ends[owner])
    rows.options[:live] = np.frombuffer(options, np.int32).reshape(-1, len(_PLAIN_BITS))
    rows.options[live:] = _PLAIN_BITS
    return upload


def no_edits(limits: Limits, tile: int) -> HeadEdits:
    """Read-only arrays that take no memory."""
    blanks = limits.token_bits, np.zeros(MAX_LOGIT_BIASES, np.int32), np.zeros(MAX_LOGIT_BIASES, np.float32)
    return HeadEdits._make(np.broadcast_to(blank, (tile, len(blank))) for blank in blanks)


def padded_edits(edits: PlanEdits, limits: Limits, rows: range, unedited: HeadEdits) -> HeadEdits:
    """For one tile. An array that no row changes is taken from `unedited`, which is on the device already."""

    def filled(values: Mapping[int, np.ndarray], field: str) -> Any:
        if values.keys().isdisjoint(rows):
            return getattr(unedited, field)
        array = np.array(getattr(no_edits(limits, len(rows)), field), order="C")
        for row in values.keys() & rows:
            cells, count = array[row - rows.start], len(values[row])
            cells[:count], cells[count:] = values[row], 0
        return _in_range("biased ids", array, limits.vocab_size) if field == "bias_ids" else array

    return HeadEdits._make(filled(getattr(edits, field), field) for field in HeadEdits._fields)
