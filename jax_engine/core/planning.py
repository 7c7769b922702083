"""Writes a step's plan from the sequences in it. Nothing is kept from an earlier step, so nothing can be stale."""

from array import array

import numpy as np

from jax_engine.core.plan import PLAIN_ROW, ROW, Edits, LogitRows, StepPlan
from jax_engine.core.sequence import Sequence

# A sequence's part in a step: it computes the positions from the first number to the last, and needs logits from the
# second. A named tuple would cost more to make than all the rest of scheduling.
Chunk = tuple[Sequence, int, int, int]


def _runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """These ranges, end to end."""
    ends = lengths.cumsum()
    return np.arange(ends[-1]) + (starts + lengths - ends).repeat(lengths)


def _options(sequences: tuple[Sequence, ...], counts: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """For rows that give the tokens at `positions`. Those of a prompt are scored rather than chosen."""
    fixed = np.frombuffer(b"".join([sequence.row for sequence in sequences]), f"V{ROW.itemsize}")
    options = fixed.repeat(counts).view(ROW)
    if (given := positions < options["prompt_length"]).any():
        owners = np.arange(len(sequences)).repeat(counts)[given]
        options[given] = PLAIN_ROW
        options["is_given"][given] = options["wants_logprobs"][given] = True
        options["given_token"][given] = [
            sequences[i].tokens[at] for i, at in zip(owners, positions[given], strict=True)
        ]
    options["position"] = positions
    options["history_length"] *= positions
    return options


def make_plan(chunks: list[Chunk]) -> StepPlan:
    tokens, carry_slots = array("i"), array("i")
    for slot, (sequence, start, _, end) in enumerate(chunks, 1):
        if start < len(sequence.tokens):
            tokens += sequence.tokens[start:end]
            carry_slots.append(0)
        else:
            tokens.append(0)
            carry_slots.append(sequence.carry_slot)
        sequence.carry_slot = slot
    sequences, *bounds = zip(*chunks, strict=True)
    firsts, logit_firsts, ends = (np.frombuffer(array("i", column), np.int32) for column in bounds)
    starts, row_counts = np.append(0, (ends - firsts).cumsum()), ends - logit_firsts
    positions, rows = _runs(firsts, ends - firsts), _runs(starts[1:] - row_counts, row_counts)
    pages = [sequence.pages for sequence in sequences]
    return StepPlan(
        tokens=np.frombuffer(tokens, np.int32),
        positions=positions,
        starts=starts,
        carry_slots=np.frombuffer(carry_slots, np.int32),
        pages=np.frombuffer(b"".join(pages), np.int32),
        page_counts=np.fromiter(map(len, pages), np.int32),
        rows=LogitRows(rows, _options(sequences, row_counts, positions[rows] + 1)),
    )


def make_edits(chunks: list[Chunk]) -> Edits:
    """Call it once every token that the rows follow is known."""
    edits, next_row = Edits(), 0
    for sequence, _, first, end in chunks:
        next_row += end - first
        if not sequence.is_edited:
            continue
        for position in range(max(first + 1, sequence.prompt_length), min(end, len(sequence.tokens)) + 1):
            row = next_row - 1 - (end - position)
            try:
                mask = sequence.allowed(position)
            except Exception:  # The row is then not valid, which fails its request unless it follows a bad draft.
                mask = np.zeros(0, np.uint32)
            if mask is not None:
                edits.allowed[row] = mask
            if len(sequence.sampling.bias_ids):
                edits.bias_ids[row], edits.bias_values[row] = sequence.sampling.bias_ids, sequence.sampling.bias_values
    return edits
