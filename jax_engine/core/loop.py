"""The life of a request, as a state machine with no threads: add, then schedule, run and commit until it ends."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from jax_engine.core.adapter_slots import WriteAdapter
from jax_engine.core.cache.kv_cache import KVCache
from jax_engine.core.cache.pages import PagePool
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.images import EncodeCrop
from jax_engine.core.limits import Limits
from jax_engine.core.masks import MaskScheduler
from jax_engine.core.plan import Fit, Launch, LaunchedStep, PoolingResult, StepResult, whole_step
from jax_engine.core.planning import Chunk, make_edits, with_model_inputs
from jax_engine.core.request.types import Request
from jax_engine.core.scheduler import Scheduler
from jax_engine.core.sequence import Sequence, SequenceGroup
from jax_engine.core.speculation.drafter import Drafter
from jax_engine.core.speculation.speculator import Speculator
from jax_engine.core.updates import NOT_FINITE, FinishReason, TokenLogprobs, Update

logger = logging.getLogger(__name__)

_ADAPTER_SHARE = 0.25  # While others are running, copying adapters into slots adds at most this share to a step's time.


def _invalid_row_error(sequence: Sequence, position: int) -> Exception:
    """Finds out why a row was invalid. A constraint that raised when the row's mask was made raises again here."""
    mask = sequence.allowed(position) if position >= sequence.prompt_length else None
    if mask is None or mask.any():
        return FloatingPointError(NOT_FINITE)
    field = "structured_outputs" if sequence.sampling.is_structured else "bad_words"
    return InvalidRequestError(
        field, "no token satisfies structured_outputs, bad_words, allowed_token_ids and min_tokens together"
    )


def _row_logprobs(result: StepResult, row: int, count: int) -> TokenLogprobs:
    top = zip(result.top_ids[row, :count].tolist(), result.top_logprobs[row, :count].tolist(), strict=True)
    possible = tuple((token, logprob) for token, logprob in top if logprob > -math.inf)
    return TokenLogprobs(int(result.tokens[row]), float(result.logprobs[row]), int(result.ranks[row]), possible)


class _StepInFlight(NamedTuple):
    """A step that has been launched and sampled, and whose result has not been read."""

    chunks: list[Chunk]
    token_count: int
    launched: LaunchedStep
    late_rows: dict[Sequence, int]  # as `make_edits` returns them
    slices: int  # the encoder's total, before the step was scheduled


class EngineLoop:
    """Takes requests through scheduling and steps, and collects their updates. Only one thread may use it."""

    def __init__(
        self,
        limits: Limits,
        launch: Launch,
        overlap: bool = False,
        drafter: Callable[[PagePool], Drafter] | None = None,
        fit: Fit = whole_step,
        write_adapter: WriteAdapter | None = None,
        encode: EncodeCrop | None = None,
    ) -> None:
        """With `overlap`, each step is launched before the previous one is read."""
        self.cache = KVCache(limits, overlap)
        self.scheduler = Scheduler(limits, self.cache, fit, write_adapter, encode)
        self.speculator = Speculator(limits, self.scheduler, drafter(self.cache.full.pool) if drafter else None, fit)
        self.masks = MaskScheduler()
        self.groups: dict[int, SequenceGroup] = {}
        self._limits = limits
        self._launch = launch
        self._overlap = overlap
        self._page_size = limits.block_size
        self._in_flight: _StepInFlight | None = None
        self._last_seconds = 0.0  # of the last step that was read
        self._updates: list[Update] = []

    @property
    def has_work(self) -> bool:
        return bool(self.groups or self._in_flight)

    def take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates

    def add(self, id: int, request: Request, is_streamed: bool = False) -> None:
        """Among requests of one priority, the lowest id runs first."""
        group = self.groups[id] = SequenceGroup(id, request, is_streamed)
        try:
            self._start_choices(group, 1)
        except Exception as error:
            self._fail(group, error)

    def end(
        self, id: int, reason: FinishReason, message: str | None = None, refusal: InvalidRequestError | None = None
    ) -> None:
        """Ends a request's remaining choices, whatever their state. It does nothing if the request is not live."""
        group = self.groups.pop(id, None)
        if group is None:
            return
        for sequence in list(group.sequences.values()):
            final = group.final_update(sequence.choice, reason, message)
            with suppress(Exception):  # A broken detokeniser may be why it is ending.
                final = sequence.flushed(final)
            self._finish(sequence, final._replace(refusal=refusal))
        for choice in range(group.started_choices, group.request.sampling.n):
            self._updates.append(group.final_update(choice, reason, message)._replace(refusal=refusal))

    def step(self) -> None:
        """Launches the next step, and commits the result of the previous one or, without overlap, of this one."""
        if self._in_flight and self.speculator.would_draft():
            self._read()
        self.masks.begin_step(self.scheduler.running, self._last_seconds, may_wait=not self._in_flight)
        self.scheduler.adapters.write(self._last_seconds * _ADAPTER_SHARE if self.scheduler.running else math.inf)
        slices = self.scheduler.images.slices
        # Nothing is preempted while a step is in flight, so a result always belongs to the pages that a sequence holds.
        chunks = self.scheduler.schedule(may_preempt=not self._in_flight)
        if self.scheduler.images.ended:
            self._end_encodings()
            chunks = [chunk for chunk in chunks if chunk[0] in self.scheduler.running]
        if not chunks:
            if not self._in_flight and slices == self.scheduler.images.slices:
                self.masks.wait_while_idle()
            self._read()
            return
        with_drafts = None if self._in_flight else self.speculator.add_drafts(chunks)
        chunks = with_drafts or chunks
        plan = with_model_inputs(self.cache.plan(chunks), chunks, self._limits)
        launched = self._launch(plan)
        # The forward takes the previous step's tokens from the device. The masks need them on the host, so that step is
        # read now, while the forward runs.
        self._read()
        edits, late_rows = make_edits(chunks)
        launched.sample(edits)
        for sequence in late_rows:  # Its last token is computed again, to the same bits, once its mask is ready.
            sequence.computed = len(sequence.tokens) - 1
        self._in_flight = _StepInFlight(chunks, len(plan.tokens), launched, late_rows, slices)
        if with_drafts or not self._overlap:  # The next step's positions depend on how many drafts are accepted.
            self._read()

    def _read(self) -> None:
        """Waits for the step in flight, if there is one, and commits its result."""
        if self._in_flight is None:
            return
        chunks, token_count, launched, late_rows, slices = self._in_flight
        self._in_flight = None
        result = launched.read()
        if slices == self.scheduler.images.slices:  # Otherwise a part of its time was the encoder's.
            self.scheduler.costs.record(token_count, result.seconds)
        self._last_seconds = result.seconds
        if isinstance(result, PoolingResult):
            self._commit_pooling(chunks, result)
            return
        tokens = result.tokens.tolist()
        valid = result.valid.tolist()
        running = self.scheduler.running
        next_row = 0
        for (sequence, _, logits_start, end), finite in zip(chunks, result.finite.tolist(), strict=True):
            first_row = next_row
            next_row += end - logits_start
            rows = range(first_row, next_row)
            if sequence not in running:  # It has ended since the step was launched.
                continue
            if late_rows and sequence in late_rows:
                rows = rows[: -late_rows[sequence]]
            try:
                if sequence.drafts:
                    rows = self.speculator.verify(sequence, rows, tokens, valid, finite)
                elif not finite:
                    raise FloatingPointError(NOT_FINITE)
                self._commit(sequence, logits_start, rows, result, tokens, valid)
            except Exception as error:
                self._fail(sequence.group, error)

    def _commit(
        self, sequence: Sequence, position: int, rows: range, result: StepResult, tokens: list[int], valid: list[bool]
    ) -> None:
        """Applies a sequence's rows of the result. `position` is that of the first row's input token."""
        group = sequence.group
        sampling = sequence.sampling
        final = None
        for row in rows:
            position += 1
            if not valid[row]:
                raise _invalid_row_error(sequence, position)
            if position < sequence.prompt_length:
                group.prompt_logprobs.append(_row_logprobs(result, row, sampling.prompt_logprobs or 0))
                continue
            if group.started_choices < sampling.n:
                self._start_choices(group, sampling.n)
            logprobs = None if sampling.logprobs is None else _row_logprobs(result, row, sampling.logprobs)
            update = sequence.append(tokens[row], logprobs)
            if update.finish_reason:
                sequence.accepted -= max(rows[-1] - row - 1, 0)  # Drafts after the end do not count.
                final = update
                break
            self._updates.append(update)
        if position // self._page_size > sequence.published:
            self.cache.publish(sequence, position)
        if final:
            self._finish(sequence, final)
            if not group.sequences:
                del self.groups[group.id]

    def _commit_pooling(self, chunks: list[Chunk], result: PoolingResult) -> None:
        """Pools each sequence's rows, and ends those whose prompts are complete."""
        next_row = 0
        for (sequence, _, rows_start, end), finite in zip(chunks, result.finite.tolist(), strict=True):
            states = result.hidden[next_row : next_row + end - rows_start]
            next_row += len(states)
            if sequence not in self.scheduler.running or not sequence.pooled:
                continue
            group = sequence.group
            if not (finite and np.isfinite(states).all()):
                self._fail(group, FloatingPointError(NOT_FINITE))
                continue
            sequence.pooled.add(states)
            self.cache.publish(sequence, end)
            if end == sequence.prompt_length:
                self._finish(sequence, group.final_update(0, "stop", None)._replace(pooled=sequence.pooled.result()))
                del self.groups[group.id]

    def _end_encodings(self) -> None:
        ended = self.scheduler.images.ended
        while ended:
            sequence, error = ended.popitem()
            group = sequence.group
            if error:
                self._fail(group, error)
            elif not np.isfinite(features := np.concatenate(list(sequence.features.values()))).all():
                self._fail(group, FloatingPointError(NOT_FINITE))
            else:
                self._finish(sequence, group.final_update(0, "stop", None)._replace(pooled=features))
                del self.groups[group.id]

    def _start_choices(self, group: SequenceGroup, count: int) -> None:
        """Queues the request's choices until `count` of them have started."""
        while group.started_choices < count:
            sequence = Sequence(group, group.started_choices)
            group.sequences[sequence.choice] = sequence
            self.masks.defer(sequence)
            self.scheduler.add(sequence)
            group.started_choices += 1

    def _finish(self, sequence: Sequence, final: Update) -> None:
        """Frees a sequence's pages and sends its final update. Every sequence ends here."""
        del sequence.group.sequences[sequence.choice]
        self.scheduler.remove(sequence)
        self.masks.drop(sequence)
        # It may still have a row in a step that has been launched. That row is discarded, so it needs no mask.
        sequence.deferred = None
        sequence.has_edits = False
        self._updates.append(
            final._replace(
                draft_steps=sequence.draft_steps,
                drafted=sequence.drafted,
                accepted=sequence.accepted,
                scheduled_at=sequence.group.scheduled_at,
                encoded_tokens=0 if sequence.choice else sequence.group.encoded_tokens,
            )
        )

    def _fail(self, group: SequenceGroup, error: Exception) -> None:
        if isinstance(error, InvalidRequestError):
            logger.warning("Request %d cannot go on: %s", group.id, error)
            # A copy has no traceback, whose frames would keep the sequence alive for as long as the update.
            self.end(group.id, "error", error.message, InvalidRequestError(error.field, error.message))
        else:
            logger.error("Request %d failed", group.id, exc_info=error)
            self.end(group.id, "error", str(error) or type(error).__name__)
