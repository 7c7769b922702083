"""The threads that do the callers' host work, such as parsing, tokenising and writing replies.

Python runs one thread at a time, so a busy one slows the event loop and the engine. Work that goes on for long
therefore sleeps, at each `pause`, until it has had no more than its tenant's share of one core.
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
Kind = Literal["small", "large", "grammar", "reply", "abort"]

_AT_ONCE = 2  # of one kind for one tenant. Parsing the largest body takes some hundreds of megabytes.
_SLICE_SECONDS = 0.005


class _Pace:
    """One piece of work's `pause`."""

    def __init__(self, share: Callable[[], float]) -> None:
        self.abandoned = threading.Event()
        self._share = share
        self._next_look = self._cpu_seconds = 0.0

    def run(self, work: Callable[[], T]) -> T:
        pacer.set(self._pause)
        self._cpu_seconds = time.thread_time()
        try:
            return work()
        finally:
            self._pause()

    def _pause(self) -> None:
        if time.monotonic() < self._next_look:
            return
        if (used := time.thread_time() - self._cpu_seconds) > _SLICE_SECONDS:
            self._cpu_seconds += used
            self.abandoned.wait(used * (1 / self._share() - 1))
        if self.abandoned.is_set():
            raise asyncio.CancelledError
        self._next_look = time.monotonic() + _SLICE_SECONDS


class Workers:
    def __init__(self, engine_is_busy: Callable[[], bool]) -> None:
        self._engine_is_busy = engine_is_busy
        self._threads = ThreadPoolExecutor(sys.maxsize, "jax-engine-host")  # The queues bound their number.
        self._queues: dict[tuple[str, Kind], asyncio.Semaphore] = defaultdict(partial(asyncio.Semaphore, _AT_ONCE))
        self._running: Counter[str] = Counter()  # by tenant; none is 0

    async def run(self, tenant: str, kind: Kind, work: Callable[[], T]) -> T:
        """If it is cancelled, the work ends at its next `pause`. It keeps its turn until then."""
        queue, pace = self._queues[tenant, kind], _Pace(partial(self._share, tenant))

        def ended(future: asyncio.Future[T]) -> None:
            future.exception()  # Nobody may be left to hear of it.
            self._running -= Counter([tenant])
            queue.release()

        await queue.acquire()
        self._running[tenant] += 1
        future = asyncio.get_running_loop().run_in_executor(self._threads, Context().run, pace.run, work)
        future.add_done_callback(ended)
        try:
            return await asyncio.shield(future)
        finally:
            pace.abandoned.set()

    def _share(self, tenant: str) -> float:
        """The tenants share evenly, and a busy engine counts as one of them."""
        return 1 / ((len(self._running) + self._engine_is_busy()) * self._running[tenant])
