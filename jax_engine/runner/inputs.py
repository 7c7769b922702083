"""Checks a plan's indices and pads it to static shapes.

Every array is made afresh: dispatch is asynchronous, and the device may read the host's memory after the call returns.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jax_engine.core.limits import Limits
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


def _one_each(name: str, indices: np.ndarray, count: int, highest: int) -> np.ndarray:
    """Returns the indices, or raises unless there are `count` and all are from 0 to `highest`."""
    if len(indices) != count:
        raise IndexError(f"the step has {len(indices)} {name}, and needs {count}")
    return _in_range(name, indices, highest + 1)


def _write_page_starts(
    plan: StepPlan, inputs: StepInputs, width: int, token_sequences: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """For pages that lie end to end. Returns where each token's page is, from its sequence and column in the table."""
    counts = _in_range("page counts", plan.page_counts, width + 1)
    inputs.page_starts[1 : len(counts) + 1] = counts.cumsum()
    inputs.page_starts[len(counts) :] = inputs.page_starts[len(counts)]
    _in_range("pages left after a token's", counts[token_sequences] - 1 - columns, width)
    return np.asarray(inputs.page_starts[token_sequences] + columns)


def _page_writer(
    plan: StepPlan, inputs: StepInputs, layout: UploadLayout, token_sequences: np.ndarray, columns: np.ndarray
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Returns a function that writes one group's pages into its part of the upload, and gives each token's page."""
    if layout.is_compact:
        places = _write_page_starts(plan, inputs, layout.table_width, token_sequences, columns)

        def write_list(pages: np.ndarray, part: np.ndarray) -> np.ndarray:
            part[: inputs.page_starts[-1]] = pages
            return np.asarray(part[places])

        return write_list

    longest = max(plan.page_counts.tolist(), default=0)
    used = np.arange(longest, dtype=np.int32) < plan.page_counts[:, None]

    def write_table(pages: np.ndarray, part: np.ndarray) -> np.ndarray:
        table = part.reshape(-1, layout.table_width)
        table[: len(used), :longest][used] = pages
        return np.asarray(table[token_sequences, columns])

    return write_table


def _write_image_inputs(plan: StepPlan, inputs: StepInputs, limits: Limits, token_sequences: np.ndarray) -> None:
    count = len(plan.tokens)
    inputs.is_image[_in_range("image tokens", plan.image_tokens, count)] = True
    if len(inputs.horizons):
        inputs.horizons[:count] = plan.horizons if len(plan.horizons) else plan.positions
    if len(plan.horizons):
        last_positions = plan.positions[plan.starts[1:] - 1][token_sequences]
        _in_range("positions up to a horizon", plan.horizons - plan.positions, count)
        _in_range("positions after a horizon", last_positions - plan.horizons, count)
    if len(inputs.grid_positions):
        given = plan.grid_positions if len(plan.grid_positions) else plan.positions[:, None]
        inputs.grid_positions[:count] = _in_range("grid positions", given, limits.max_model_len)


def padded_features(plan: StepPlan, bucket: int) -> np.ndarray:
    """Each image token's features in its own row. `padded_plan` has checked the indices."""
    features = np.zeros((bucket, plan.features.shape[1]), np.float32)
    features[plan.image_tokens] = plan.features
    return features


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
    write_pages = _page_writer(plan, inputs, layout, token_sequences, plan.positions // limits.block_size)
    written = write_pages(plan.pages, inputs.pages)
    inputs.written_pages[:count] = _in_range("written pages", written, limits.pages + 1, lowest=1)
    if layout.has_window:
        window_pages = _one_each("window pages", plan.window_pages, len(plan.pages), limits.window_pages)
        written = write_pages(window_pages, inputs.window_pages)
        _in_range("written window pages", written, limits.window_pages + 1, lowest=1)
    if layout.has_states:
        inputs.state_reads[: len(starts)] = _one_each("state reads", plan.state_reads, len(starts), limits.state_slots)
        inputs.state_writes[:count] = _one_each("state writes", plan.state_writes, count, limits.state_slots)
    if len(plan.adapter_slots):
        slots = _one_each("adapter slots", plan.adapter_slots, len(starts), limits.adapter_slots)
        inputs.adapter_slots[:count] = slots[token_sequences]
    if len(plan.second_segments):
        types = plan.positions >= plan.second_segments[token_sequences]
        inputs.token_types[:count] = _in_range("token types", types.astype(np.int32), limits.token_types)
    if layout.images:
        _write_image_inputs(plan, inputs, limits, token_sequences)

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
