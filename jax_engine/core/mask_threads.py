"""The threads that compute slow constraints' masks.

Each tenant has two of its own, one for quick tasks and one for slow ones, so that it cannot hold up another tenant.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from weakref import WeakKeyDictionary

_TURN_SECONDS = 0.002  # of CPU time, after which a thread turns to its next lane
_SLOW_SECONDS = 0.005  # A lane whose last task took longer moves to its tenant's second thread.
_IDLE_SECONDS = 5  # A thread ends after this long with no task.


@dataclass
class _Lane:
    """The tasks that share some state, and so run one at a time, in order."""

    tenant: str
    tasks: deque[Callable[[], None]] = field(default_factory=deque)
    is_slow: bool = False
    is_queued: bool = False  # It is in a thread's queue, or is being run.


class MaskThreads:
    """Runs tasks on their tenant's threads, which start on demand and take the tenant's lanes in turn."""

    def __init__(self) -> None:
        self._lanes: WeakKeyDictionary[object, _Lane] = WeakKeyDictionary()
        self._queues: dict[tuple[str, bool], SimpleQueue[_Lane]] = {}  # of the live threads, by tenant and `is_slow`
        self._lock = threading.Lock()

    def submit(self, tenant: str, shared: object, task: Callable[[], None]) -> None:
        """The task must not raise. Tasks with the same `shared` run one at a time, in order."""
        lane = self._lanes.get(shared) or self._lanes.setdefault(shared, _Lane(tenant))
        with self._lock:
            lane.tasks.append(task)
            if not lane.is_queued:
                self._enqueue(lane)

    def _enqueue(self, lane: _Lane) -> None:
        key = lane.tenant, lane.is_slow
        if key not in self._queues:
            queue: SimpleQueue[_Lane] = SimpleQueue()
            threading.Thread(target=self._work, args=(key, queue), name="jax-engine-masks", daemon=True).start()
            self._queues[key] = queue
        lane.is_queued = True
        self._queues[key].put(lane)

    def _work(self, key: tuple[str, bool], queue: "SimpleQueue[_Lane]") -> None:
        while True:
            try:
                self._take_turn(queue.get(timeout=_IDLE_SECONDS))
            except Empty:
                with self._lock:
                    if queue.empty():
                        del self._queues[key]
                        return

    def _take_turn(self, lane: _Lane) -> None:
        began = now = time.thread_time()
        while lane.tasks and now - began < _TURN_SECONDS:
            before = now
            lane.tasks.popleft()()
            now = time.thread_time()
            lane.is_slow = now - before > _SLOW_SECONDS
        with self._lock:
            lane.is_queued = False
            if lane.tasks:
                self._enqueue(lane)
