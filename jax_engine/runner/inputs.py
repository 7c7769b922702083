"""Checks a plan's indices and pads it to static shapes.

Every array is made afresh: dispatch is asynchronous, and the device may read the host's memory after the call returns.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_engine.core.config import Limits
from jax_engine.core.plan import MAX_LOGIT_BIASES, PLAIN_ROW, PlanEdits, StepPlan
from jax_engine.runner.step import HeadEdits
from jax_engine.runner.upload import RowColumns, StepInputs, UploadLayout

_PLAIN_BITS = PLAIN_ROW.view(np.int32)


def _in_range(name: str, indices: np.ndarray, size: int, lowest: int = 0) -> np.ndarray:
    """Returns the indices, or raises unless all are in range(lowest, size)."""
    # On a few numbers, `argmin` and `argmax` take a fraction of the time of `min` and `max`.
    if indices.size and (indices.item(indices.argmin()) < lowest or indices.item(indices.argmax()) >= size):
        raise IndexError(f"the step's {name} span {indices.min()} to {indices.max()}, outside {lowest} to {size - 1}")
    return indices


def _write_page_list(
    plan: StepPlan, inputs: StepInputs, width: int, token_sequences: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Writes the pages end to end. Returns each token's page, from its sequence and its column of the page table."""
    counts = _in_range("page counts", plan.page_counts, width + 1)
    inputs.page_starts[1 : len(counts) + 1] = counts.cumsum()
    total = inputs.page_starts[len(counts)]
    inputs.page_starts[len(counts) :] = total
    inputs.pages[:total] = plan.pages
    _in_range("pages left after a token's", counts[token_sequences] - 1 - columns, width)
    return np.asarray(inputs.pages[inputs.page_starts[token_sequences] + columns])


def _write_page_table(
    plan: StepPlan, inputs: StepInputs, width: int, token_sequences: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """As `_write_page_list`, but it writes the whole table."""
    table = inputs.pages.reshape(-1, width)
    longest = max(plan.page_counts.tolist(), default=0)
    used = np.arange(longest, dtype=np.int32) < plan.page_counts[:, None]
    table[: len(used), :longest][used] = plan.pages
    return np.asarray(table[token_sequences, columns])


def padded_plan(plan: StepPlan, limits: Limits, layout: UploadLayout) -> np.ndarray:
    """The step's upload. Padding is token 0 at position 0 of page 0, which is the null page."""
    upload = np.zeros(layout.length_for(len(plan.pages)), np.int32)
    inputs = layout.split(upload)
    count = len(plan.tokens)
    starts, ends = plan.starts[:-1], plan.starts[1:]
    inputs.tokens[:count] = _in_range("tokens", plan.tokens, limits.vocab_size)
    inputs.positions[:count] = _in_range("positions", plan.positions, limits.max_model_len)
    inputs.carry_slots[starts] = _in_range("carry slots", plan.carry_slots, limits.max_num_seqs + 1)
    inputs.starts[: len(starts)] = starts
    inputs.starts[len(starts) :] = count

    _in_range("pages", plan.pages, limits.pages + 1, lowest=1)
    token_sequences = np.arange(len(starts)).repeat(ends - starts)
    write_pages = _write_page_list if layout.is_compact else _write_page_table
    written = write_pages(plan, inputs, layout.table_width, token_sequences, plan.positions // limits.block_size)
    inputs.written_pages[:count] = _in_range("written pages", written, limits.pages + 1, lowest=1)

    row_tokens = _in_range("logit rows", plan.rows.tokens, count)
    options = plan.rows.options
    _in_range("given tokens", options["given_token"], limits.vocab_size)
    _in_range("tokens beyond the history", plan.positions[row_tokens] - options["history_length"], 2**31, lowest=-1)
    _in_range("bias counts", options["bias_count"], MAX_LOGIT_BIASES + 1)
    live = len(row_tokens)
    row_sequences = token_sequences[row_tokens]
    ends_its_sequence = row_tokens + 1 == ends[row_sequences]
    inputs.logit_tokens[:live] = row_tokens
    rows = RowColumns.of(inputs.rows)
    rows.is_live[:live] = True
    rows.sequence[:live] = row_sequences
    rows.carry_slot[:live] = (row_sequences + 1) * ends_its_sequence
    rows.options[:live] = np.frombuffer(options, np.int32).reshape(-1, len(_PLAIN_BITS))
    rows.options[live:] = _PLAIN_BITS
    return upload


def no_edits(limits: Limits, tile: int) -> HeadEdits:
    """The edits of a tile in which no row has any. The arrays are read-only broadcasts, which take no memory."""

    def for_each_row(values: np.ndarray) -> Any:
        return np.broadcast_to(values, (tile, len(values)))

    return HeadEdits(
        allowed=for_each_row(limits.token_bits),
        bias_ids=for_each_row(np.zeros(MAX_LOGIT_BIASES, np.int32)),
        bias_values=for_each_row(np.zeros(MAX_LOGIT_BIASES, np.float32)),
    )


def padded_edits(edits: PlanEdits, limits: Limits, rows: range, unedited: HeadEdits) -> HeadEdits:
    """The edits of one tile. An array that no row changes comes from `unedited`, which is on the device already."""

    def filled(values: Mapping[int, np.ndarray], field: str) -> Any:
        if values.keys().isdisjoint(rows):
            return getattr(unedited, field)
        array = np.array(getattr(no_edits(limits, len(rows)), field), order="C")
        for row in values.keys() & rows:
            cells = array[row - rows.start]
            count = len(values[row])
            cells[:count] = values[row]
            cells[count:] = 0
        return _in_range("biased ids", array, limits.vocab_size) if field == "bias_ids" else array

    return HeadEdits._make(filled(getattr(edits, field), field) for field in HeadEdits._fields)
