"""The life of a request, as a state machine with no threads: add, then schedule, run and commit until it ends."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress

from jax_engine.core.config import Limits
from jax_engine.core.plan import StepPlan, StepResult
from jax_engine.core.planning import Chunk, make_plan
from jax_engine.core.request import Request
from jax_engine.core.scheduler import Scheduler
from jax_engine.core.sequence import Job, Sequence
from jax_engine.core.updates import FinishReason, Score, Update

logger = logging.getLogger(__name__)


def _score(result: StepResult, row: int, count: int) -> Score:
    top = zip(result.top_ids[row, :count].tolist(), result.top_logprobs[row, :count].tolist(), strict=True)
    possible = tuple((token, logprob) for token, logprob in top if logprob > -math.inf)
    return Score(int(result.tokens[row]), float(result.logprobs[row]), int(result.ranks[row]), possible)


class Loop:
    def __init__(self, limits: Limits, run: Callable[[StepPlan], StepResult]) -> None:
        self.scheduler = Scheduler(limits)
        self.jobs: dict[int, Job] = {}
        self._run = run
        self._updates: list[Update] = []

    def take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates

    def add(self, id: int, request: Request) -> None:
        """Among requests of one priority, the lowest id runs first."""
        job = self.jobs[id] = Job(id, request)
        try:
            self._begin(job, 1)
        except Exception as error:
            self._fail(job, error)

    def end(self, id: int, reason: FinishReason, message: str | None = None) -> None:
        """Ends every choice that has not ended. Valid in any state, and for an id that is no longer live."""
        job = self.jobs.pop(id, None)
        if job is None:
            return
        for sequence in list(job.sequences.values()):
            text = ""
            with suppress(Exception):  # A broken detokeniser may be why it is ending.
                text = sequence.flush()
            self._exit(sequence, job.end(sequence.choice, reason, message, text))
        self._updates += (job.end(choice, reason, message) for choice in range(job.begun, job.request.sampling.n))

    def step(self) -> None:
        chunks = self.scheduler.schedule()
        result = self._run(make_plan(chunks))
        finite, valid = result.finite.tolist(), result.valid.tolist()
        token = row = 0
        for chunk in chunks:
            job = chunk.sequence.job
            next_token, next_row = token + len(chunk.positions), row + len(chunk.logit_positions)
            try:
                if job.id in self.jobs:  # Another of its choices may have failed in this step.
                    if not all(finite[token:next_token]) or not all(valid[row:next_row]):
                        raise FloatingPointError("the model computed a value that is not finite")
                    self._commit(chunk, result, row)
            except Exception as error:
                self._fail(job, error)
            token, row = next_token, next_row

    def _commit(self, chunk: Chunk, result: StepResult, first_row: int) -> None:
        sequence, job, sampling = chunk.sequence, chunk.sequence.job, chunk.sequence.sampling
        self.scheduler.mark_computed(sequence, chunk.positions.stop)
        for row, position in enumerate(chunk.logit_positions, first_row):
            if position + 1 < len(sequence.tokens):
                job.prompt_scores.append(_score(result, row, sampling.prompt_logprobs or 0))
                continue
            self._begin(job, sampling.n)
            score = None if sampling.logprobs is None else _score(result, row, sampling.logprobs)
            update = sequence.append(int(result.tokens[row]), score)
            if update.finish_reason:
                self._exit(sequence, update)
            else:
                self._updates.append(update)
        if not job.sequences:
            del self.jobs[job.id]

    def _begin(self, job: Job, choices: int) -> None:
        while job.begun < choices:
            sequence = job.sequences[job.begun] = Sequence(job, job.begun)
            self.scheduler.add(sequence)
            job.begun += 1

    def _exit(self, sequence: Sequence, final: Update) -> None:
        """The one way out for a sequence: it frees the pages and sends the final update."""
        del sequence.job.sequences[sequence.choice]
        self.scheduler.remove(sequence)
        self._updates.append(final)

    def _fail(self, job: Job, error: Exception) -> None:
        logger.error("Request %d failed: %r", job.id, error)
        self.end(job.id, "error", str(error) or type(error).__name__)
