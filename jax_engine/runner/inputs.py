"""Checks a plan's indices and pads it to static shapes.

Every array is made afresh: dispatch is asynchronous, and the device may read the host's memory after the call returns.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jax_engine.core.config import Limits
from jax_engine.core.plan import MAX_LOGIT_BIASES, ROW, StepPlan
from jax_engine.kernels.interface import Batch, LogitEdits
from jax_engine.runner.step import ForwardInputs, HeadInputs


def _in_range(name: str, indices: np.ndarray, size: int, lowest: int = 0) -> np.ndarray:
    if indices.size and (indices.min() < lowest or indices.max() >= size):
        raise IndexError(f"the step's {name} span {indices.min()} to {indices.max()}, outside {lowest} to {size - 1}")
    return indices


def _padded(values: np.ndarray, size: int, fill: int = 0) -> Any:
    padded = np.full(size, fill, np.int32)
    padded[: len(values)] = values
    return padded


class Padder:
    def __init__(self, limits: Limits, upload: Callable[[Any], Any]) -> None:
        self._limits = limits
        self._upload = upload
        self._no_edits: dict[int, LogitEdits] = {}

    def forward_inputs(self, plan: StepPlan, bucket: int) -> ForwardInputs:
        limits, count, counts = self._limits, len(plan.tokens), plan.page_counts
        sequences = min(bucket, limits.max_num_seqs)
        _in_range("positions", plan.positions, limits.max_model_len)
        _in_range("spare slots", counts * limits.block_size - 1 - plan.positions[plan.starts[1:] - 1], 2**31)
        table: Any = np.zeros((sequences, limits.pages_per_sequence), np.int32)  # Page 0 is the null page.
        used = np.arange(counts.max(initial=0)) < counts[:, None]
        table[: len(used), : used.shape[1]][used] = _in_range("pages", plan.pages, limits.pages + 1, lowest=1)
        return ForwardInputs(
            tokens=_padded(_in_range("tokens", plan.tokens, limits.vocab_size), bucket),
            carry_slots=_padded(_in_range("carry slots", plan.carry_slots, limits.max_num_seqs + 1), bucket),
            logit_tokens=_padded(_in_range("logit rows", plan.rows.tokens, count), bucket),
            batch=Batch(_padded(plan.positions, bucket), _padded(plan.starts, sequences + 1, fill=count), table),
        )

    def head_inputs(self, plan: StepPlan, first: int, tile: int) -> HeadInputs:
        """For the tile of logit rows that begins at `first`."""
        limits, rows = self._limits, plan.rows
        live = rows.options[first : first + tile]
        _in_range("given tokens", live["given_token"], limits.vocab_size)
        _in_range("history lengths", live["history_length"], limits.max_model_len + 1)
        _in_range("bias counts", live["bias_count"], MAX_LOGIT_BIASES + 1)
        options = np.zeros(tile, ROW)
        options["top_p"] = options["repetition_penalty"] = 1
        options[: len(live)] = live

        def filled(
            values: Mapping[int, np.ndarray], blank: Callable[[int], np.ndarray], default: Any, ids: bool
        ) -> Any:
            present = [row for row in range(len(live)) if first + row in values]
            if not present:
                return default
            array = blank(tile)
            for row in present:
                value = values[first + row]
                array[row, : len(value)] = _in_range("edited ids", value, limits.vocab_size) if ids else value
            return array

        blanks = (self._all_allowed, self._no_bias_ids, self._no_bias_values, self._no_history, self._own_page)
        if tile not in self._no_edits:  # Uploaded once and never written, so a step with no edits pays for none.
            self._no_edits[tile] = self._upload(LogitEdits._make(blank(tile) for blank in blanks))
        sources = (rows.allowed, rows.bias_ids, rows.bias_values, rows.histories, {})
        edits = LogitEdits._make(map(filled, sources, blanks, self._no_edits[tile], (False, True, False, True, False)))
        slots = _in_range("carry slots", rows.carry_slots[first : first + tile], limits.max_num_seqs + 1)
        bits: Any = options.view(np.int32).reshape(tile, -1)
        count: Any = np.int32(len(live))
        return HeadInputs(bits, _padded(slots, tile), edits, count)

    def _all_allowed(self, tile: int) -> np.ndarray:
        return np.tile(self._limits.token_bits, (tile, 1))

    def _no_history(self, tile: int) -> np.ndarray:
        return np.zeros((tile, self._limits.max_model_len), np.int32)

    def _own_page(self, tile: int) -> np.ndarray:
        return np.arange(tile, dtype=np.int32)[:, None]

    def _no_bias_ids(self, tile: int) -> np.ndarray:
        return np.zeros((tile, MAX_LOGIT_BIASES), np.int32)

    def _no_bias_values(self, tile: int) -> np.ndarray:
        return np.zeros((tile, MAX_LOGIT_BIASES), np.float32)
