"""Writes a step's plan from the sequences in it. Nothing is kept from an earlier step, so nothing can be stale."""

from array import array
from typing import NamedTuple

import numpy as np

from jax_engine.core.plan import ROW, LogitRows, StepPlan
from jax_engine.core.sequence import Sequence


class Chunk(NamedTuple):
    """A sequence's part in a step: the positions that it computes, and those of them whose logits it needs."""

    sequence: Sequence
    positions: range
    logit_positions: range


def next_chunk(sequence: Sequence, budget: int) -> Chunk:
    start = sequence.computed
    end = min(start + budget, len(sequence.tokens))
    return Chunk(sequence, range(start, end), range(max(start, sequence.first_needing_logits), end))


def _scoring_row(position: int, token: int) -> tuple[float, ...]:
    return (0, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, True, position, 0, True, token)


def _sampling_row(sequence: Sequence) -> tuple[float, ...]:
    sampling, length = sequence.sampling, len(sequence.tokens)
    return (
        *(sampling.temperature, sampling.top_p, sampling.min_p),
        *(sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty),
        *(sampling.top_k, sampling.seed & 0xFFFFFFFF, sampling.seed >> 32 & 0xFFFFFFFF, sequence.choice),
        *(sequence.prompt_length, len(sampling.bias_ids), sampling.logprobs is not None),
        *(length, length if sampling.penalised else 0, False, 0),
    )


def _logit_rows(chunks: list[Chunk], starts: list[int]) -> LogitRows:
    tokens: list[int] = []
    options, slots = [], []
    allowed, histories, bias_ids, bias_values = {}, {}, {}, {}
    for index, (sequence, positions, logit_positions) in enumerate(chunks):
        sampling = sequence.sampling
        for position in logit_positions:
            row = len(tokens)
            tokens.append(starts[index] + position - positions.start)
            if position + 1 < len(sequence.tokens):
                options.append(_scoring_row(position + 1, sequence.tokens[position + 1]))
                slots.append(0)
                continue
            options.append(_sampling_row(sequence))
            slots.append(index + 1)
            mask = sampling.allowed_early if sequence.generated < sampling.min_tokens else sampling.allowed
            if mask is not None:
                allowed[row] = mask
            if sampling.penalised:
                histories[row] = np.array(sequence.tokens, np.int32)
            if len(sampling.bias_ids):
                bias_ids[row], bias_values[row] = sampling.bias_ids, sampling.bias_values
    arrays = np.array(tokens, np.int32), np.array(options, ROW), np.array(slots, np.int32)
    return LogitRows(*arrays, allowed, histories, bias_ids, bias_values)


def make_plan(chunks: list[Chunk]) -> StepPlan:
    tokens, positions, pages = array("i"), array("i"), array("i")
    starts = [0]
    for sequence, computed, _ in chunks:
        tokens += sequence.tokens[computed.start : computed.stop]
        positions.extend(computed)
        pages += sequence.pages
        starts.append(len(tokens))
    return StepPlan(
        tokens=np.array(tokens, np.int32),
        positions=np.array(positions, np.int32),
        carry_slots=np.zeros(len(tokens), np.int32),
        starts=np.array(starts, np.int32),
        pages=np.array(pages, np.int32),
        page_counts=np.array([len(chunk.sequence.pages) for chunk in chunks], np.int32),
        rows=_logit_rows(chunks, starts),
    )
