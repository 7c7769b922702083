"""The threads that compute slow constraints' masks. Each tenant has its own, so it can hold up no other."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from weakref import WeakKeyDictionary

_TURN_SECONDS = 0.002  # of CPU time, after which a thread turns to its next line
_SLOW_SECONDS = 0.005  # A line whose last task took longer moves to its tenant's second thread.
_IDLE_SECONDS = 5  # after which a thread ends


@dataclass
class _Line:
    """The tasks that share some state, and so run one at a time, in order."""

    tenant: str
    tasks: deque[Callable[[], None]] = field(default_factory=deque)
    is_slow: bool = False
    is_taken: bool = False  # It is in a thread's queue, or is being run.


class MaskThreads:
    def __init__(self) -> None:
        self._lines: WeakKeyDictionary[object, _Line] = WeakKeyDictionary()
        self._queues: dict[tuple[str, bool], SimpleQueue[_Line]] = {}  # one for each thread that is alive
        self._lock = threading.Lock()

    def submit(self, tenant: str, shared: object, task: Callable[[], None]) -> None:
        """The task must not raise. Those with one `shared` run in order."""
        line = self._lines.get(shared) or self._lines.setdefault(shared, _Line(tenant))
        with self._lock:
            line.tasks.append(task)
            if not line.is_taken:
                self._hand_over(line)

    def _hand_over(self, line: _Line) -> None:
        key = line.tenant, line.is_slow
        if key not in self._queues:
            queue: SimpleQueue[_Line] = SimpleQueue()
            threading.Thread(target=self._work, args=(key, queue), name="jax-engine-masks", daemon=True).start()
            self._queues[key] = queue
        line.is_taken = True
        self._queues[key].put(line)

    def _work(self, key: tuple[str, bool], queue: "SimpleQueue[_Line]") -> None:
        while True:
            try:
                self._take_turn(queue.get(timeout=_IDLE_SECONDS))
            except Empty:
                with self._lock:
                    if queue.empty():
                        del self._queues[key]
                        return

    def _take_turn(self, line: _Line) -> None:
        began = now = time.thread_time()
        while line.tasks and now - began < _TURN_SECONDS:
            before = now
            line.tasks.popleft()()
            now = time.thread_time()
            line.is_slow = now - before > _SLOW_SECONDS
        with self._lock:
            line.is_taken = False
            if line.tasks:
                self._hand_over(line)
