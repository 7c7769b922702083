"""Builds a step's plan from the chunks that the scheduler chose.

Every array is made afresh from the sequences. The one thing taken from the previous step is `Sequence.carry_slot`,
which says where that step left the sequence's next token on the device.
"""

from array import array
from dataclasses import replace

import numpy as np

from jax_engine.core.images import ImageLimits
from jax_engine.core.limits import Limits
from jax_engine.core.masks import LateMaskError, collect_masks
from jax_engine.core.plan import ROW, LogitRows, PlanEdits, StepPlan
from jax_engine.core.sequence import Sequence

# (sequence, start, logits_start, end): the step computes the sequence's positions in range(start, end), and needs
# logits for those in range(logits_start, end). A named tuple would cost more to make than all the rest of scheduling.
Chunk = tuple[Sequence, int, int, int]


def make_plan(chunks: list[Chunk]) -> StepPlan:
    """Lays the chunks end to end, and gives each sequence its new carry slot.

    It uses plain Python, since each call to NumPy is slow once a step has emptied the processor's caches.
    """
    tokens = array("i")
    positions = array("i")
    starts = array("i", [0])
    carry_slots = array("i")
    pages = []
    row_tokens = array("i")
    row_options = []
    for slot, (sequence, start, logits_start, end) in enumerate(chunks, 1):
        if start < len(sequence.tokens):
            tokens += sequence.tokens[start:end]
            carry_slots.append(0)
        else:  # The previous step has not been read, so only the device has this token.
            tokens.append(0)
            carry_slots.append(sequence.carry_slot)
        sequence.carry_slot = slot
        for position in range(start, end):
            if position >= logits_start:
                row_tokens.append(len(positions))
                row_options.append(sequence.row_options(position + 1))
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
        rows=LogitRows(np.frombuffer(row_tokens, np.int32), np.frombuffer(bytearray().join(row_options), ROW)),
    )


def with_model_inputs(plan: StepPlan, chunks: list[Chunk], limits: Limits) -> StepPlan:
    """Adds the adapters' slots, the token types and the images, if the model takes them."""
    if limits.adapter_slots:
        plan = replace(plan, adapter_slots=np.array([sequence.adapter_slot for sequence, *_ in chunks], np.int32))
    if limits.token_types:
        plan = replace(plan, second_segments=np.array([sequence.second_segment for sequence, *_ in chunks], np.int32))
    if limits.images and any(sequence.crops for sequence, *_ in chunks):
        plan = _with_images(plan, chunks, limits.images)
    return plan


def _with_images(plan: StepPlan, chunks: list[Chunk], limits: ImageLimits) -> StepPlan:
    """Takes from each sequence the features of the crops that its chunk finishes."""
    indices = []
    features = []
    horizons = plan.positions.copy()
    grid_positions = plan.positions[:, None].repeat(3, axis=1)
    for (sequence, start, _, end), first in zip(chunks, plan.starts.tolist(), strict=False):
        if limits.has_grid_positions and sequence.crops:
            grid_positions[first : first + end - start] = sequence.crops.grid_positions(start, end)
        for placed in sequence.crops.within(start, end):
            inside = range(max(placed.start, start), min(placed.end, end))
            indices.append(np.arange(inside.start, inside.stop, dtype=np.int32) + (first - start))
            features.append(sequence.features[placed.start][inside.start - placed.start : inside.stop - placed.start])
            horizons[indices[-1]] = placed.end - 1
            if placed.end <= end:
                del sequence.features[placed.start]
    if limits.has_grid_positions:
        plan = replace(plan, grid_positions=grid_positions)
    if indices:
        plan = replace(plan, image_tokens=np.concatenate(indices), features=np.concatenate(features))
    return replace(plan, horizons=horizons) if limits.is_bidirectional else plan


def make_edits(chunks: list[Chunk]) -> tuple[PlanEdits, dict[Sequence, int]]:
    """Collects the logit rows' masks and biases. A mask depends on the tokens before it, so those must all be known.

    Also returns the sequences whose masks were late, each with the number of its last rows that must be discarded.
    """
    edits = PlanEdits()
    late_rows: dict[Sequence, int] = {}
    deferring = [sequence for sequence, _, logits_start, end in chunks if sequence.deferred and logits_start < end]
    if deferring:
        collect_masks(deferring)
    rows_end = 0  # one past this chunk's last row
    for sequence, _, logits_start, end in chunks:
        rows_end += end - logits_start
        if not sequence.has_edits:
            continue
        # Each position here is that of the token which a row samples. Rows for prompt logprobs get no edits.
        first_position = max(logits_start + 1, sequence.prompt_length)
        for position in range(first_position, min(end, len(sequence.tokens)) + 1):
            rows_left = end - position + 1
            row = rows_end - rows_left
            try:
                mask = sequence.allowed(position)
            except Exception as error:  # An empty mask makes the row invalid, which fails the request if it is used.
                mask = np.zeros(0, np.uint32)
                if isinstance(error, LateMaskError):
                    late_rows.setdefault(sequence, rows_left)
            if mask is not None:
                edits.allowed[row] = mask
            if len(sequence.sampling.bias_ids):
                edits.bias_ids[row] = sequence.sampling.bias_ids
                edits.bias_values[row] = sequence.sampling.bias_values
    return edits, late_rows
