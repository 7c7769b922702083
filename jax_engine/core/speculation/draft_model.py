"""Drafts by sampling a smaller model with the same noise, options and masks as the target model.

The draft model has its own KV pool, under the ids of the target's full cache group, and keeps every page even for its
window layers. It computes a sequence's tokens only once drafts are wanted, so it may first have to catch up.
"""

import logging

import numpy as np

from jax_engine.core.cache.pages import PagePool
from jax_engine.core.limits import Limits
from jax_engine.core.plan import Launch, PlanEdits, StepPlan, StepResult
from jax_engine.core.planning import Chunk, make_edits, make_plan
from jax_engine.core.sequence import Sequence
from jax_engine.core.speculation.drafter import DraftEstimate
from jax_engine.core.step_costs import StepCosts

logger = logging.getLogger(__name__)

_USUAL_CHANCE = 0.7  # that a draft is accepted
_USUAL_STEPS = 64  # that a sequence is expected to have left. The cost of catching up is spread over them.


class ModelDrafter:
    """A `Drafter` that runs a draft model."""

    def __init__(self, max_drafts: int, limits: Limits, launch: Launch, pool: PagePool) -> None:
        """`limits` are the draft model's. No page may be in use yet, since timing the model overwrites some."""
        self._max_drafts = max_drafts
        self._limits = limits
        self._launch = launch
        self._pool = pool
        self._costs = StepCosts()
        self._timed_sizes = np.array([1, min(32, limits.max_num_batched_tokens, limits.max_model_len)])
        for size in self._timed_sizes.repeat(3):
            self._run(StepPlan.of_one_sequence([0] * size, 0, limits), PlanEdits())
        self._estimate_costs()

    def estimate(self, sequence: Sequence) -> DraftEstimate | None:
        known = len(sequence.tokens)
        length = min(self._max_drafts, self._limits.max_model_len - known)
        if length < 1 or len(sequence.pages) > self._limits.pages_per_sequence:
            return None
        steps = min(max(_USUAL_STEPS, sequence.generated), sequence.last_position - known + 1)
        catch_up_seconds = (known - 1 - self._first_uncomputed(sequence)) * self._token_seconds
        return DraftEstimate(
            length,
            chance=_USUAL_CHANCE,
            kind="model",
            seconds_once=catch_up_seconds / steps,
            seconds_per_token=self._token_seconds,
            seconds_per_round=self._round_seconds,
        )

    def draft(self, lengths: dict[Sequence, int]) -> None:
        try:
            sequences = list(lengths)
            while sequences:
                sequences = [sequence for sequence in self._round(sequences) if sequence.drafts < lengths[sequence]]
            self._estimate_costs()
        except Exception:  # The draft model may have lost its pool, but no answer depends on that.
            logger.exception("The draft model has failed, and is turned off")
            self._max_drafts = 0

    def _estimate_costs(self) -> None:
        """Fits a step's time to a fixed cost for the round plus a cost for each token."""
        small_step, large_step = self._costs.seconds(self._timed_sizes)
        self._token_seconds = (large_step - small_step) / max(self._timed_sizes[1] - 1, 1)
        self._round_seconds = small_step - self._token_seconds

    def _first_uncomputed(self, sequence: Sequence) -> int:
        """The first position that the draft model must compute. It skips shared pages that it has filled already."""
        page_size = self._limits.block_size
        last = len(sequence.tokens) - 1
        index = sequence.draft_computed // page_size
        while index < last // page_size and self._pool.has_draft_kv[sequence.pages[index]]:
            index += 1
            sequence.draft_computed = index * page_size
        return min(sequence.draft_computed, last)

    def _schedule(self, sequences: list[Sequence]) -> list[Chunk]:
        """The chunks of one step of the draft model, whose tokens count as computed from here on."""
        page_size = self._limits.block_size
        budget = self._limits.max_num_batched_tokens
        chunks = []
        for sequence in sequences:
            length = len(sequence.tokens)
            start = self._first_uncomputed(sequence)
            end = min(length, start + budget)
            largest_id = max([*sequence.tokens[start:end], sequence.sampling.bias_ids.max(initial=0)])
            if largest_id >= self._limits.vocab_size:  # The target's vocabulary may be padded further.
                sequence.may_draft = False
            elif end > start:
                logits_start = end - 1 if end == length else end
                chunks.append((sequence, start, logits_start, end))
                sequence.draft_computed = end
                budget -= end - start
                # A page counts as filled once it holds no draft. That includes those whose drafts were since accepted.
                first_page = max(start - self._max_drafts, 0) // page_size
                settled = min(end, length - sequence.drafts)
                for page in sequence.pages[first_page : settled // page_size]:
                    self._pool.has_draft_kv[page] = True
        return chunks

    def _round(self, sequences: list[Sequence]) -> list[Sequence]:
        """Runs one step, and returns the sequences that got a draft. One that is far behind only catches up."""
        chunks = self._schedule(sequences)
        if not chunks:
            return []
        plan = make_plan(chunks)
        plan.rows.options["wants_logprobs"] = False
        edits, _ = make_edits(chunks)  # A row whose mask is late is invalid, and so gives no draft.
        bits = self._limits.token_bits  # The two vocabularies may differ in their padding.
        edits.allowed.update({row: mask[: len(bits)] & bits[: len(mask)] for row, mask in edits.allowed.items()})
        result = self._run(plan, edits)
        drafted = []
        rows = zip(result.tokens.tolist(), result.valid.tolist(), strict=True)
        for (sequence, _, logits_start, end), finite in zip(chunks, result.finite.tolist(), strict=True):
            token, valid = next(rows) if logits_start < end else (0, False)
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
        assert isinstance(result, StepResult), "a draft model generates"
        self._costs.record(len(plan.tokens), result.seconds)
        return result
