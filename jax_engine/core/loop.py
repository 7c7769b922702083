"""The life of a request, as a state machine with no threads: add, then schedule, run and commit until it ends."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress

from jax_engine.core.cache.pages import PagePool
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.config import Limits
from jax_engine.core.masks import MaskScheduler
from jax_engine.core.plan import Fit, Launch, LaunchedStep, StepResult, whole_step
from jax_engine.core.planning import Chunk, make_edits, make_plan
from jax_engine.core.request.types import Request
from jax_engine.core.scheduler import Scheduler
from jax_engine.core.sequence import Sequence, SequenceGroup
from jax_engine.core.speculation.drafter import Drafter
from jax_engine.core.speculation.speculator import Speculator
from jax_engine.core.updates import NOT_FINITE, FinishReason, TokenLogprobs, Update

logger = logging.getLogger(__name__)


def _why_invalid(sequence: Sequence, position: int) -> Exception:
    """A constraint that raised when the row's mask was made raises again here."""
    mask = sequence.allowed(position) if position >= sequence.prompt_length else None
    if mask is None or mask.any():
        return FloatingPointError(NOT_FINITE)
    field = "structured_outputs" if sequence.sampling.is_structured else "bad_words"
    return InvalidRequestError(
        field, "no token satisfies structured_outputs, bad_words, allowed_token_ids and min_tokens together"
    )


def _score(result: StepResult, row: int, count: int) -> TokenLogprobs:
    top = zip(result.top_ids[row, :count].tolist(), result.top_logprobs[row, :count].tolist(), strict=True)
    possible = tuple((token, logprob) for token, logprob in top if logprob > -math.inf)
    return TokenLogprobs(int(result.tokens[row]), float(result.logprobs[row]), int(result.ranks[row]), possible)


class EngineLoop:
    def __init__(
        self,
        limits: Limits,
        launch: Launch,
        overlap: bool = False,
        drafter: Callable[[PagePool], Drafter] | None = None,
        fit: Fit = whole_step,
    ) -> None:
        """With `overlap`, each step is launched before the one before it is read."""
        self.scheduler = Scheduler(limits, fit)
        self.speculator = Speculator(limits, self.scheduler, drafter(self.scheduler.pool) if drafter else None, fit)
        self.masks = MaskScheduler()
        self.jobs: dict[int, SequenceGroup] = {}
        self._launch = launch
        self._overlap = overlap
        self._page_size = limits.block_size
        self._unread: tuple[list[Chunk], int, LaunchedStep, dict[Sequence, int]] | None = None
        self._last_seconds = 0.0  # of the last step that was read
        self._updates: list[Update] = []

    @property
    def has_work(self) -> bool:
        return bool(self.jobs or self._unread)

    def take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates

    def add(self, id: int, request: Request) -> None:
        """Among requests of one priority, the lowest id runs first."""
        job = self.jobs[id] = SequenceGroup(id, request)
        try:
            self._begin(job, 1)
        except Exception as error:
            self._fail(job, error)

    def end(
        self, id: int, reason: FinishReason, message: str | None = None, refusal: InvalidRequestError | None = None
    ) -> None:
        """Ends every choice that has not ended. Valid in any state, and for an id that is no longer live."""
        job = self.jobs.pop(id, None)
        if job is None:
            return
        for sequence in list(job.sequences.values()):
            text = ""
            with suppress(Exception):  # A broken detokeniser may be why it is ending.
                text = sequence.flush()
            self._exit(sequence, job.end(sequence.choice, reason, message, text)._replace(refusal=refusal))
        for choice in range(job.begun, job.request.sampling.n):
            self._updates.append(job.end(choice, reason, message)._replace(refusal=refusal))

    def step(self) -> None:
        if self._unread and self.speculator.would_draft():
            self._read()
        self.masks.begin_step(self.scheduler.running, self._last_seconds, may_wait=not self._unread)
        # A sequence is never preempted with a step unread, so a result always belongs to the pages that it holds.
        if not (chunks := self.scheduler.schedule(may_preempt=not self._unread)):
            if not self._unread:
                self.masks.idle()
            self._read()
            return
        with_drafts = None if self._unread else self.speculator.add_drafts(chunks)
        chunks = with_drafts or chunks
        plan = make_plan(chunks)
        launched = self._launch(plan)
        self._read()  # The device is busy with the forward, which needs no token from the host. The masks may.
        edits, late = make_edits(chunks)
        launched.sample(edits)
        for sequence in late:  # Its last token is computed again, to the same bits, when its mask is there.
            sequence.computed = len(sequence.tokens) - 1
        self._unread = chunks, len(plan.tokens), launched, late
        if with_drafts or not self._overlap:  # The next step's positions depend on how many drafts are accepted.
            self._read()

    def _read(self) -> None:
        if self._unread is None:
            return
        (chunks, size, launched, late), self._unread = self._unread, None
        result, running, row = launched.read(), self.scheduler.running, 0
        self.speculator.costs.record(size, result.seconds)
        self._last_seconds = result.seconds
        tokens, valid = result.tokens.tolist(), result.valid.tolist()
        for (sequence, _, position, end), finite in zip(chunks, result.finite.tolist(), strict=True):
            rows = range(row, row := row + end - position)
            if sequence not in running:  # It has ended since the step was launched.
                continue
            if late and sequence in late:
                rows = rows[: -late[sequence]]
            try:
                if sequence.drafts:
                    rows = self.speculator.verify(sequence, rows, tokens, valid, finite)
                elif not finite:
                    raise FloatingPointError(NOT_FINITE)
                self._commit(sequence, position, rows, result, tokens, valid)
            except Exception as error:
                self._fail(sequence.job, error)

    def _commit(
        self, sequence: Sequence, position: int, rows: range, result: StepResult, tokens: list[int], valid: list[bool]
    ) -> None:
        """`position` is that of the first row's input."""
        job, sampling, final = sequence.job, sequence.sampling, None
        for row in rows:
            position += 1
            if not valid[row]:
                raise _why_invalid(sequence, position)
            if position < sequence.prompt_length:
                job.prompt_logprobs.append(_score(result, row, sampling.prompt_logprobs or 0))
                continue
            if job.begun < sampling.n:
                self._begin(job, sampling.n)
            score = None if sampling.logprobs is None else _score(result, row, sampling.logprobs)
            update = sequence.append(tokens[row], score)
            if update.finish_reason:
                sequence.accepted -= max(rows[-1] - row - 1, 0)  # Drafts after the end do not count.
                final = update
                break
            self._updates.append(update)
        if position // self._page_size > sequence.published:
            self.scheduler.publish(sequence, position)
        if final:
            self._exit(sequence, final)
            if not job.sequences:
                del self.jobs[job.id]

    def _begin(self, job: SequenceGroup, choices: int) -> None:
        while job.begun < choices:
            sequence = job.sequences[job.begun] = Sequence(job, job.begun)
            self.masks.defer(sequence)
            self.scheduler.add(sequence)
            job.begun += 1

    def _exit(self, sequence: Sequence, final: Update) -> None:
        """The one way out for a sequence: it frees the pages and sends the final update."""
        del sequence.job.sequences[sequence.choice]
        self.scheduler.remove(sequence)
        self.masks.drop(sequence)
        sequence.deferred, sequence.is_edited = None, False  # It may have a row left in a step, which needs no mask.
        self._updates.append(
            final._replace(
                draft_steps=sequence.draft_steps,
                drafted=sequence.drafted,
                accepted=sequence.accepted,
                scheduled_at=sequence.job.scheduled_at,
            )
        )

    def _fail(self, job: SequenceGroup, error: Exception) -> None:
        if isinstance(error, InvalidRequestError):
            logger.warning("Request %d cannot go on: %s", job.id, error)
            # A copy has no traceback, whose frames would keep the sequence alive for as long as the update.
            self.end(job.id, "error", error.message, InvalidRequestError(error.field, error.message))
        else:
            logger.error("Request %d failed", job.id, exc_info=error)
            self.end(job.id, "error", str(error) or type(error).__name__)
