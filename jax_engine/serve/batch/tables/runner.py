"""Submits a table's rows to the engine, enough at a time to keep it busy, and returns their answers."""

import logging
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue

from jax_engine.api.instance import ModelInstance
from jax_engine.core.checks import InvalidRequestError
from jax_engine.core.request.types import Request
from jax_engine.core.updates import ChoiceCollector, Update
from jax_engine.serve.batch.line_runner import OVERSUBSCRIPTION, spare_seed
from jax_engine.serve.batch.tables.cells import Cells
from jax_engine.serve.batch.tables.embedding_task import EmbeddingTask
from jax_engine.serve.batch.tables.task import Answer, Task

logger = logging.getLogger(__name__)

Answers = list[tuple[int, Answer]]  # with the positions of their rows


def _failure(error: Exception) -> Answer:
    if isinstance(error, InvalidRequestError):
        return Answer({}, error.message, error.field)
    logger.error("A row failed by a fault of jax-engine's", exc_info=error)
    return Answer({}, "internal error; see the log")


class RowRunner:
    """It works on several rows at a time, since each switch to the engine's thread and back costs as much as a row."""

    def __init__(self, instance: ModelInstance, task: Task | EmbeddingTask, seed: int | None) -> None:
        """`task` has been started. With a `seed`, a row's own is derived from its position."""
        self._engine = instance.engine
        self._task = task
        self._seed = seed
        self._random_seeds = instance.spare_seeds()
        self._group_rows = instance.limits.max_num_seqs
        self._open: dict[int, tuple[int, int]] = {}  # a row's position and its prompt's length, by the engine's id
        self._collector = ChoiceCollector()  # Only the engine's thread uses it.
        self._ended: SimpleQueue[list[Update]] = SimpleQueue()

    def answers(
        self, rows: Iterable[tuple[int, Cells]], is_backed_up: Callable[[], bool] = lambda: False
    ) -> Iterator[Answers]:
        """Takes rows with their positions, and yields answers as they end. If the engine stops, this raises."""
        requests: list[tuple[int, Request]] = []
        refused: Answers = []
        for position, row in rows:
            seed = next(self._random_seeds) if self._seed is None else spare_seed(self._seed, position, 0)
            try:
                requests.append((position, self._task.request(row, seed)))
            except Exception as error:
                refused.append((position, _failure(error)))
            if len(requests) + len(refused) == self._group_rows:
                self._submit(requests)
                yield refused
                requests = []
                refused = []
                while not self._ended.empty() or self._is_full or is_backed_up():
                    yield self._next_answers()
        self._submit(requests)
        yield refused
        while self._open:
            yield self._next_answers()

    @property
    def _is_full(self) -> bool:
        return len(self._open) >= OVERSUBSCRIPTION * self._group_rows

    def _submit(self, requests: list[tuple[int, Request]]) -> None:
        ids = self._engine.new_ids(len(requests))
        for id, (position, request) in zip(ids, requests, strict=True):
            self._open[id] = position, len(request.prompt)
        self._engine.submit(ids, [request for _, request in requests], self._receive)

    def _receive(self, updates: list[Update]) -> None:
        """The engine's sink, which runs on the engine's thread."""
        for update in updates:
            self._collector.add(update)
        if ended := [self._collector.pop(update.request_id, 0) for update in updates if update.finish_reason]:
            self._ended.put(ended)

    def _next_answers(self) -> Answers:
        answers = []
        for update in self._ended.get():
            position, prompt_tokens = self._open.pop(update.request_id)
            answers.append((position, self._answer(update)._replace(prompt_tokens=prompt_tokens, update=update)))
        return answers

    def _answer(self, update: Update) -> Answer:
        if update.finish_reason in ("error", "abort"):
            self._engine.check_running()  # If the engine itself failed, the row gets no answer, and is run again.
            return _failure(update.refusal or InvalidRequestError(None, str(update.stop_reason)))
        try:
            return self._task.answer(update)
        except Exception as error:
            return _failure(error)
