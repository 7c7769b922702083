"""The thread that owns the loop. Other threads send it commands through a queue, and get updates in a callback."""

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

# The callback that takes a caller's updates from one step. It runs on the engine's thread, so it must be quick.
Sink = Callable[[list[Update]], None]


class EngineStoppedError(RuntimeError):
    """The engine was closed, a step raised and so lost the KV pool, or this process is a fork of the engine's."""


def _fulfil(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)


class Engine:
    """Runs an `EngineLoop` on a thread of its own. Any thread may call its public methods."""

    def __init__(self, loop: EngineLoop) -> None:
        self.loop = loop
        self.failure: BaseException | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self.refusal: str | None = None  # why no request can run now. Only `call_when_idle`'s work may set it.
        self._idle_work: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        # Requests that arrived after the idle work start once it is done. Each is kept with `is_streamed`.
        self._postponed: dict[int, tuple[Request, bool]] = {}
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None tells the thread to stop.
        self._sinks: dict[int, Sink] = {}
        self._ids = itertools.count()
        self._gate = threading.RLock()  # It guards `_is_open`, so that no command is queued after the None.
        self._is_open = True
        self._process_id = os.getpid()
        self._thread = threading.Thread(target=self._run, name="jax-engine", daemon=True)
        self._thread.start()

    @property
    def is_forked(self) -> bool:
        """Whether this is the copy in a forked process, which has no thread and whose lock may be held for ever."""
        return os.getpid() != self._process_id

    def check_process(self) -> None:
        if self.is_forked:
            raise EngineStoppedError(FORKED)

    def check_running(self) -> None:
        self.check_process()
        if not self._is_open:
            reason = f"failed: {self.failure!r}" if self.failure else "is closed"
            raise EngineStoppedError(f"the engine {reason}") from self.failure

    def new_ids(self, count: int) -> list[int]:
        """Ids are issued before submission, so that a caller who is interrupted at any point knows what to abort."""
        self.check_process()
        with self._gate:
            return list(itertools.islice(self._ids, count))

    def submit(self, ids: Sequence[int], requests: Sequence[Request], sink: Sink, is_streamed: bool = False) -> None:
        """`is_streamed` says that someone reads the tokens as they come."""
        pairs = list(zip(ids, requests, strict=True))

        def add() -> None:
            for id, request in pairs:
                self._sinks[id] = sink
                if self._idle_work:
                    self._postponed[id] = request, is_streamed
                else:
                    self._admit(id, request, is_streamed)

        with self._while_running():
            if self.refusal:
                raise RuntimeError(self.refusal)
            self._commands.put(add)

    def abort(self, ids: Iterable[int]) -> None:
        listed = list(ids)
        self._send(lambda: self._end(listed, "abort"))

    def flush_cache(self, tenant: str) -> None:
        """Drops a tenant's cached pages. This takes effect before any request that is submitted later."""
        self._send(lambda: self.loop.cache.flush(tenant))

    def call(self, work: Callable[[], T]) -> Future[T]:
        """Runs `work` on the engine's thread, between two steps. The earlier step may still be in flight."""
        future: Future[T] = Future()
        with self._while_running():
            self._commands.put(partial(_fulfil, future, work))
        return future

    def call_when_idle(self, work: Callable[[], T]) -> Future[T]:
        """As `call`, once the requests submitted before it have ended. Those submitted later wait for it."""
        future: Future[T] = Future()
        with self._while_running():
            self._commands.put(partial(self._idle_work.append, (future, work)))
        return future

    def fail(self, error: BaseException) -> None:
        """Stops the engine as if a step had raised this error, even if the engine is idle."""

        def throw() -> None:
            if not self.failure:
                raise error

        self._send(throw)

    def close(self) -> None:
        """Aborts the live requests, and waits for the step in progress."""
        if self.is_forked:
            return
        self._stop_accepting()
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
            if self._is_open:
                self._commands.put(command)

    def _stop_accepting(self) -> None:
        with self._gate:
            self._send(None)
            self._is_open = False

    def _run(self) -> None:
        try:
            while self._run_commands(wait=not self.loop.has_work):
                if self.loop.has_work:
                    self.loop.step()
                    self._deliver()
                self._run_idle_work()
        except BaseException as error:
            logger.exception("The engine has stopped")
            self.failure = error
            self._stop_accepting()
            self.on_failure()
            while self._run_commands(wait=True):
                continue
            self._end([*self.loop.groups, *self._postponed], "error", f"the engine failed: {error!r}")
        self._end([*self.loop.groups, *self._postponed], "abort")
        self._deliver()
        for future, _ in self._idle_work:
            _fulfil(future, self.check_running)
        self._idle_work.clear()

    def _run_idle_work(self) -> None:
        """Runs the work of `call_when_idle` once no request is live, and then admits the postponed requests."""
        while self._idle_work and (not self.loop.has_work or self._idle_work[0][0].cancelled()):
            _fulfil(*self._idle_work.popleft())
        if self._postponed and not self._idle_work:
            for id in list(self._postponed):
                self._admit(id, *self._postponed.pop(id))
            self._deliver()

    def _admit(self, id: int, request: Request, is_streamed: bool) -> None:
        self.loop.add(id, request, is_streamed)
        if self.refusal:
            self.loop.end(id, "error", self.refusal)

    def _run_commands(self, wait: bool) -> bool:
        """Carries out the commands that have arrived. Returns False if one of them says to stop."""
        for _ in range(max(self._commands.qsize(), wait)):
            command = self._commands.get()
            if command is None:
                return False
            command()
        self._deliver()
        return True

    def _end(self, ids: Iterable[int], reason: FinishReason, message: str | None = None) -> None:
        for id in ids:
            if id in self._postponed:  # Only the loop makes final updates, so the request passes through it.
                self.loop.add(id, *self._postponed.pop(id))
            self.loop.end(id, reason, message)

    def _deliver(self) -> None:
        """Passes the loop's updates to their sinks, and forgets the sinks of the requests that have ended."""
        while updates := self.loop.take_updates():
            batches: dict[Sink, list[Update]] = defaultdict(list)
            for update in updates:
                batches[self._sinks[update.request_id]].append(update)
            finals = filter(attrgetter("finish_reason"), updates)
            for id in {update.request_id for update in finals}:
                if id not in self.loop.groups:
                    del self._sinks[id]
            for sink, batch in batches.items():
                try:
                    sink(batch)
                except Exception:
                    logger.exception("A caller could not take its output, so its requests are aborted")
                    self._end([update.request_id for update in batch], "abort")
