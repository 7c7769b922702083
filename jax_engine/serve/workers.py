"""The threads that do the callers' host work, such as parsing, tokenising and writing replies.

Python runs one thread at a time, so a busy one slows the event loop and the engine. Long work therefore sleeps
at each `pause`, for as long as it takes to keep it within its tenant's share of one core.
"""

import asyncio
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from functools import partial
from typing import Literal, TypeVar

from jax_engine.core.pacing import pacer

T = TypeVar("T")

# Each tenant has a queue for each kind, so slow work holds up only its own kind.
WorkKind = Literal["small", "large", "grammar", "image", "reply", "abort"]

# The threads that one queue may use at once. They are few, since parsing the largest body takes hundreds of megabytes.
_THREADS_PER_QUEUE = 2
_SLICE_SECONDS = 0.005


class _Pacer:
    """Runs one piece of work, and makes its calls of `pause` sleep or cancel it."""

    def __init__(self, share: Callable[[], float]) -> None:
        self.abandoned = threading.Event()
        self._share = share
        self._next_check = self._cpu_seconds = 0.0

    def run(self, work: Callable[[], T]) -> T:
        pacer.set(self._pause)
        self._cpu_seconds = time.thread_time()
        try:
            return work()
        finally:
            self._pause()

    def _pause(self) -> None:
        if time.monotonic() < self._next_check:
            return
        if (used := time.thread_time() - self._cpu_seconds) > _SLICE_SECONDS:
            self._cpu_seconds += used
            self.abandoned.wait(used * (1 / self._share() - 1))
        if self.abandoned.is_set():
            raise asyncio.CancelledError
        self._next_check = time.monotonic() + _SLICE_SECONDS


class WorkerThreads:
    """A thread pool with a queue for each tenant and kind of work, which shares CPU time evenly among tenants."""

    def __init__(self, engine_is_busy: Callable[[], bool]) -> None:
        self._engine_is_busy = engine_is_busy
        self._threads = ThreadPoolExecutor(sys.maxsize, "jax-engine-host")  # The queues bound their number.
        self._queues: dict[tuple[str, WorkKind], asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, _THREADS_PER_QUEUE)
        )
        self._running: Counter[str] = Counter()  # by tenant; a tenant with no running work has no entry

    async def run(self, tenant: str, kind: WorkKind, work: Callable[[], T]) -> T:
        """If this is cancelled, the work stops at its next `pause`, and counts against its queue until then."""
        queue = self._queues[tenant, kind]
        work_pacer = _Pacer(partial(self._share, tenant))

        def ended(future: asyncio.Future[T]) -> None:
            future.exception()  # The caller may have left, and asyncio logs an exception that is never read.
            self._running -= Counter([tenant])
            queue.release()

        await queue.acquire()
        self._running[tenant] += 1
        future = asyncio.get_running_loop().run_in_executor(self._threads, Context().run, work_pacer.run, work)
        future.add_done_callback(ended)
        try:
            return await asyncio.shield(future)
        finally:
            work_pacer.abandoned.set()

    def _share(self, tenant: str) -> float:
        """The part of a core for each of a tenant's threads. A busy engine counts as one more tenant."""
        return 1 / ((len(self._running) + self._engine_is_busy()) * self._running[tenant])
