"""The thread that owns the loop. Other threads reach it by a queue, and hear back through their sink."""

import itertools
import logging
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from queue import SimpleQueue
from typing import Any, TypeVar

from jax_engine.core.forking import FORKED
from jax_engine.core.loop import EngineLoop
from jax_engine.core.request.types import Request
from jax_engine.core.updates import FinishReason, Update

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Called on the engine's thread with one step's updates, so it must be quick.
Sink = Callable[[list[Update]], None]


class EngineStoppedError(RuntimeError):
    """The engine was closed, a step raised and took the KV pool with it, or this is a forked copy of it."""


def _fulfil(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)


class Engine:
    def __init__(self, loop: EngineLoop) -> None:
        self.loop = loop
        self.failure: BaseException | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self.refusal: str | None = None  # why no request can run now. Only `call_when_idle`'s work may set it.
        self._awaiting_idle: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._held: dict[int, Request] = {}  # They came after that work, and begin once it is done.
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._sinks: dict[int, Sink] = {}
        self._ids = itertools.count()
        self._gate = threading.RLock()  # Nothing is submitted after the gate has shut.
        self._open = True
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._work, name="jax-engine", daemon=True)
        self._thread.start()

    @property
    def is_forked(self) -> bool:
        """Whether this is a child's copy. That has no thread, and its gate may be held for ever."""
        return os.getpid() != self._process

    def check_process(self) -> None:
        if self.is_forked:
            raise EngineStoppedError(FORKED)

    def check_running(self) -> None:
        self.check_process()
        if not self._open:
            reason = f"failed: {self.failure!r}" if self.failure else "is closed"
            raise EngineStoppedError(f"the engine {reason}") from self.failure

    def new_ids(self, count: int) -> list[int]:
        """Issued before submission, so that a caller who is interrupted at any point knows what to abort."""
        self.check_process()
        with self._gate:
            return list(itertools.islice(self._ids, count))

    def submit(self, ids: Sequence[int], requests: Sequence[Request], sink: Sink) -> None:
        pairs = list(zip(ids, requests, strict=True))

        def add() -> None:
            for id, request in pairs:
                self._sinks[id] = sink
                if self._awaiting_idle:
                    self._held[id] = request
                else:
                    self._admit(id, request)

        with self._while_running():
            if self.refusal:
                raise RuntimeError(self.refusal)
            self._inbox.put(add)

    def abort(self, ids: Iterable[int]) -> None:
        listed = list(ids)
        self._send(lambda: self._end(listed, "abort"))

    def flush_cache(self, tenant: str) -> None:
        """Takes effect before any request that is submitted later."""
        self._send(lambda: self.loop.scheduler.pool.flush(tenant))

    def call(self, work: Callable[[], T]) -> Future[T]:
        """Runs `work` on the engine's thread, between two steps. The earlier step may not have been read yet."""
        future: Future[T] = Future()
        with self._while_running():
            self._inbox.put(partial(_fulfil, future, work))
        return future

    def call_when_idle(self, work: Callable[[], T]) -> Future[T]:
        """As `call`, once the requests submitted before it have ended. Those submitted later wait for it."""
        future: Future[T] = Future()
        with self._while_running():
            self._inbox.put(partial(self._awaiting_idle.append, (future, work)))
        return future

    def fail(self, error: BaseException) -> None:
        """Stops the engine as a step that raised this would, even if it is idle."""

        def throw() -> None:
            if not self.failure:
                raise error

        self._send(throw)

    def close(self) -> None:
        """Aborts the live requests, and waits for the step in progress."""
        if self.is_forked:
            return
        self._shut()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    @contextmanager
    def _while_running(self) -> Iterator[None]:
        self.check_process()
        with self._gate:
            self.check_running()
            yield

    def _send(self, command: Callable[[], None] | None) -> None:
        if self.is_forked:
            return
        with self._gate:
            if self._open:
                self._inbox.put(command)

    def _shut(self) -> None:
        with self._gate:
            self._send(None)
            self._open = False

    def _work(self) -> None:
        try:
            while self._obey(wait=not self.loop.has_work):
                if self.loop.has_work:
                    self.loop.step()
                    self._deliver()
                self._use_idleness()
        except BaseException as error:
            logger.exception("The engine has stopped")
            self.failure = error
            self._shut()
            self.on_failure()
            while self._obey(wait=True):
                continue
            self._end([*self.loop.jobs, *self._held], "error", f"the engine failed: {error!r}")
        self._end([*self.loop.jobs, *self._held], "abort")
        self._deliver()
        for future, _ in self._awaiting_idle:
            _fulfil(future, self.check_running)
        self._awaiting_idle.clear()

    def _use_idleness(self) -> None:
        while self._awaiting_idle and (not self.loop.has_work or self._awaiting_idle[0][0].cancelled()):
            _fulfil(*self._awaiting_idle.popleft())
        if self._held and not self._awaiting_idle:
            for id in list(self._held):
                self._admit(id, self._held.pop(id))
            self._deliver()

    def _admit(self, id: int, request: Request) -> None:
        self.loop.add(id, request)
        if self.refusal:
            self.loop.end(id, "error", self.refusal)

    def _obey(self, wait: bool) -> bool:
        """Carries out the commands that have arrived. Returns False on reaching the last."""
        for _ in range(max(self._inbox.qsize(), wait)):
            command = self._inbox.get()
            if command is None:
                return False
            command()
        self._deliver()
        return True

    def _end(self, ids: Iterable[int], reason: FinishReason, message: str | None = None) -> None:
        for id in ids:
            if id in self._held:
                self.loop.add(id, self._held.pop(id))
            self.loop.end(id, reason, message)

    def _deliver(self) -> None:
        while updates := self.loop.take_updates():
            batches: dict[Sink, list[Update]] = defaultdict(list)
            for update in updates:
                batches[self._sinks[update.request_id]].append(update)
            for id in {update.request_id for update in filter(attrgetter("finish_reason"), updates)}:
                if id not in self.loop.jobs:
                    del self._sinks[id]
            for sink, batch in batches.items():
                try:
                    sink(batch)
                except Exception:
                    logger.exception("A caller could not take its output, so its requests are aborted")
                    self._end([update.request_id for update in batch], "abort")
