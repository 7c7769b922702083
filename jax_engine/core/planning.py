"""Writes a step's plan from the sequences in it. Nothing is kept from an earlier step, so nothing can be stale."""

from array import array

import numpy as np

from jax_engine.core.masks import LateMaskError, gather
from jax_engine.core.plan import ROW, LogitRows, PlanEdits, StepPlan
from jax_engine.core.sequence import Sequence

# A sequence's part in a step: it computes the positions from the first number to the last, and needs logits from the
# second. A named tuple would cost more to make than all the rest of scheduling.
Chunk = tuple[Sequence, int, int, int]


def make_plan(chunks: list[Chunk]) -> StepPlan:
    """Plain Python, since each call to NumPy is slow once a step has emptied the processor's caches."""
    tokens, positions, starts, carry_slots = array("i"), array("i"), array("i", [0]), array("i")
    pages, rows, options = [], array("i"), []
    for slot, (sequence, start, first, end) in enumerate(chunks, 1):
        if start < len(sequence.tokens):
            tokens += sequence.tokens[start:end]
            carry_slots.append(0)
        else:
            tokens.append(0)
            carry_slots.append(sequence.carry_slot)
        sequence.carry_slot = slot
        for position in range(start, end):
            if position >= first:
                rows.append(len(positions))
                options.append(sequence.row(position + 1))
            positions.append(position)
        starts.append(len(tokens))
        pages.append(sequence.pages)
    return StepPlan(
        tokens=np.frombuffer(tokens, np.int32),
        positions=np.frombuffer(positions, np.int32),
        starts=np.frombuffer(starts, np.int32),
        carry_slots=np.frombuffer(carry_slots, np.int32),
        pages=np.frombuffer(b"".join(pages), np.int32),
        page_counts=np.frombuffer(array("i", map(len, pages)), np.int32),
        rows=LogitRows(np.frombuffer(rows, np.int32), np.frombuffer(bytearray().join(options), ROW)),
    )


def make_edits(chunks: list[Chunk]) -> tuple[PlanEdits, dict[Sequence, int]]:
    """Call it once every token that the rows follow is known.

    It also gives the sequences whose masks were late, each with the number of its last rows that must not be used.
    """
    edits, next_row = PlanEdits(), 0
    late: dict[Sequence, int] = {}
    if deferring := [sequence for sequence, _, first, end in chunks if sequence.deferred and first < end]:
        gather(deferring)
    for sequence, _, first, end in chunks:
        next_row += end - first
        if not sequence.is_edited:
            continue
        for position in range(max(first + 1, sequence.prompt_length), min(end, len(sequence.tokens)) + 1):
            row = next_row - 1 - (end - position)
            try:
                mask = sequence.allowed(position)
            except Exception as error:  # The row is not valid, which fails its request if the row is used.
                mask = np.zeros(0, np.uint32)
                if isinstance(error, LateMaskError):
                    late.setdefault(sequence, end - position + 1)
            if mask is not None:
                edits.allowed[row] = mask
            if len(sequence.sampling.bias_ids):
                edits.bias_ids[row], edits.bias_values[row] = sequence.sampling.bias_ids, sequence.sampling.bias_values
    return edits, late
