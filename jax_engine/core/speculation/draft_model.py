"""Drafts by sampling a smaller model with the target's own noise, options and masks.

It has its own pool under the target's page ids, and computes a sequence's tokens only once drafts are wanted for it.
"""

import logging

import numpy as np

from jax_engine.core.cache.pages import PagePool
from jax_engine.core.config import Limits
from jax_engine.core.plan import Launch, PlanEdits, StepPlan, StepResult
from jax_engine.core.planning import Chunk, make_edits, make_plan
from jax_engine.core.sequence import Sequence
from jax_engine.core.speculation.costs import StepCosts
from jax_engine.core.speculation.drafter import DraftEstimate

logger = logging.getLogger(__name__)

_USUAL_CHANCE = 0.7
_USUAL_STEPS = 64  # that a sequence has still to run, over which the cost of catching up with it is spread


class ModelDrafter:
    def __init__(self, longest: int, limits: Limits, launch: Launch, pool: PagePool) -> None:
        """`limits` are the draft model's. No page may be in use yet, since timing it writes to the first ones."""
        self._longest, self._limits, self._launch, self._pool = longest, limits, launch, pool
        self._costs = StepCosts()
        self._sizes = np.array([1, min(32, limits.max_num_batched_tokens, limits.max_model_len)])
        for size in self._sizes.repeat(3):
            self._run(StepPlan.scoring([0] * size, 0, limits.block_size), PlanEdits())
        self._estimate_costs()

    def offer(self, sequence: Sequence) -> DraftEstimate | None:
        known = len(sequence.tokens)
        length = min(self._longest, self._limits.max_model_len - known)
        if length < 1 or len(sequence.pages) > self._limits.pages_per_sequence:
            return None
        steps = min(max(_USUAL_STEPS, sequence.generated), sequence.last_position - known + 1)
        behind = (known - 1 - self._first_missing(sequence)) * self._token_seconds
        return DraftEstimate(length, _USUAL_CHANCE, "model", behind / steps, self._token_seconds, self._round_seconds)

    def draft(self, lengths: dict[Sequence, int]) -> None:
        try:
            sequences = list(lengths)
            while sequences:
                sequences = [each for each in self._round(sequences) if each.drafts < lengths[each]]
            self._estimate_costs()
        except Exception:  # It may have lost its pool, which no answer depends on.
            logger.exception("The draft model has failed, and is turned off")
            self._longest = 0

    def _estimate_costs(self) -> None:
        few, many = self._costs.seconds(self._sizes)
        self._token_seconds = (many - few) / max(self._sizes[1] - 1, 1)
        self._round_seconds = few - self._token_seconds

    def _first_missing(self, sequence: Sequence) -> int:
        """Pages that it filled for another sequence serve this one too."""
        size, last = self._limits.block_size, len(sequence.tokens) - 1
        while (index := sequence.draft_computed // size) < last // size and self._pool.drafted[sequence.pages[index]]:
            sequence.draft_computed = (index + 1) * size
        return min(sequence.draft_computed, last)

    def _chunks(self, sequences: list[Sequence]) -> list[Chunk]:
        limits, size = self._limits, self._limits.block_size
        chunks, budget = [], limits.max_num_batched_tokens
        for sequence in sequences:
            start, length = self._first_missing(sequence), len(sequence.tokens)
            end = min(length, start + budget)
            if max([*sequence.tokens[start:end], sequence.sampling.bias_ids.max(initial=0)]) >= limits.vocab_size:
                sequence.may_draft = False  # Only the target's padding has such an id.
            elif end > start:
                chunks.append((sequence, start, end - (end == length), end))
                sequence.draft_computed, budget = end, budget - (end - start)
                settled = min(end, length - sequence.drafts)
                for page in sequence.pages[max(start - self._longest, 0) // size : settled // size]:
                    self._pool.drafted[page] = True
        return chunks

    def _round(self, sequences: list[Sequence]) -> list[Sequence]:
        """Returns those that got a draft. One that is far behind only catches up by a step's worth."""
        if not (chunks := self._chunks(sequences)):
            return []
        plan, bits = make_plan(chunks), self._limits.token_bits
        edits, _ = make_edits(chunks)  # A row whose mask is late is not valid, and so gives no draft.
        plan.rows.options["wants_logprobs"] = False
        edits.allowed.update({row: mask[: len(bits)] & bits[: len(mask)] for row, mask in edits.allowed.items()})
        result, drafted = self._run(plan, edits), []
        rows = zip(result.tokens.tolist(), result.valid.tolist(), strict=True)
        for (sequence, _, first, end), finite in zip(chunks, result.finite.tolist(), strict=True):
            token, valid = next(rows) if first < end else (0, False)
            if not finite:
                sequence.may_draft = False
            elif valid:
                sequence.add_draft(token)
                drafted.append(sequence)
        return drafted

    def _run(self, plan: StepPlan, edits: PlanEdits) -> StepResult:
        step = self._launch(plan)
        step.sample(edits)
        result = step.read()
        self._costs.record(len(plan.tokens), result.seconds)
        return result
