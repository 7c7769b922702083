"""Keeps token masks that can take arbitrarily long, such as a grammar's, from holding up a step.

They are computed on other threads, and a step waits for them only briefly. If a sequence's mask is late, its row in
that step is discarded, and it is paused until the mask is ready. That delays its tokens, but never changes them.
"""

import threading
import time
from array import array
from collections import Counter
from collections.abc import Container
from typing import TYPE_CHECKING, Protocol, cast

import numpy as np

from jax_engine.core.mask_threads import MaskThreads
from jax_engine.core.request.types import Constraint

if TYPE_CHECKING:
    from jax_engine.core.sequence import Sequence

MIN_WAIT_SECONDS = 0.005  # A step waits this long for masks, or half of the last step's time if that is more.
TENANT_BYTES = 256 * 2**20  # for the constraints of a tenant's running sequences; any beyond it are paused
_SMALL_BYTES = 2 * 2**20  # A constraint that takes no more than this is never paused for memory.


class SlowConstraint(Constraint, Protocol):
    """A constraint whose time and memory depend on what the caller wrote."""

    @property
    def shared(self) -> object:
        """The state that it shares with other sequences' constraints. Only one of those may run at a time."""

    def memory(self) -> tuple[int, int]:
        """The bytes that it takes while it runs: its own, and those of `shared`. Any thread may ask."""

    def release(self) -> None:
        """Frees that memory, until it is asked for another mask."""


class LateMaskError(Exception):
    """The mask is still being computed."""


class _Task:
    """Computes the mask after a sequence's known tokens, and the mask after each token that is expected to follow.

    Those are the sequence's drafts or, if it has none, the tokens that the constraint forces.
    """

    def __init__(self, constraint: SlowConstraint, tokens: "array[int]", drafts: int) -> None:
        self.known = len(tokens) - drafts
        self.ahead = tokens[self.known :]
        self.has_drafts = drafts > 0
        self.masks: list[np.ndarray | Exception] = []  # It is empty until the task is done.
        self.is_wanted = True
        self.seconds = 0.0  # from submission to completion
        self.running = threading.Lock()  # It is held until the task is done, so acquiring it waits for the task.
        self.running.acquire()
        self._submitted_at = time.perf_counter()
        self._input: tuple[SlowConstraint, array[int]] | None = constraint, tokens[:]

    def __call__(self) -> None:
        assert self._input
        constraint, tokens = self._input
        self._input = None
        masks: list[np.ndarray | Exception] = []
        try:
            if self.is_wanted and not self.has_drafts:
                self.ahead = array("i", constraint.forced(tokens))
                tokens += self.ahead
            while self.is_wanted and len(masks) <= len(self.ahead):
                masks.append(constraint.allowed(tokens, self.known + len(masks)))
        except BaseException as error:  # A panic in native code does not derive from Exception.
            failure = error if isinstance(error, Exception) else RuntimeError(type(error).__name__)
            masks += [failure] * (len(self.ahead) + 1 - len(masks))
        constraint.rewind(self.known)
        self.seconds = time.perf_counter() - self._submitted_at
        self.masks = masks
        self.running.release()

    def covers(self, tokens: "array[int]", position: int) -> bool:
        """Whether this task computes the mask that follows tokens[:position]."""
        return position >= self.known and tokens[self.known : position] == self.ahead[: position - self.known]


class DeferredConstraint:
    """Stands in for a `SlowConstraint` on the engine's thread. It only looks up masks that other threads computed."""

    def __init__(self, scheduler: "MaskScheduler", tenant: str, constraint: SlowConstraint) -> None:
        self.constraint = constraint
        self._is_released = False
        self._scheduler = scheduler
        self._tenant = tenant
        self._done: _Task | None = None
        self._pending: _Task | None = None

    @property
    def is_slow(self) -> bool:
        """Whether its last masks took longer than a step waits, so that the next are not worth waiting for."""
        return self._done is not None and self._done.seconds > self._scheduler.max_wait

    @property
    def is_ready(self) -> bool:
        return self._pending is None

    def request_masks(self, sequence: "Sequence") -> None:
        """Submits a task for the masks up to the one after the sequence's last token, unless a task covers them."""
        tokens = sequence.tokens
        self._scheduler.active[sequence] = self
        if self._done and self._done.covers(tokens, len(tokens)):
            self._cancel()
        elif not (self._pending and self._pending.covers(tokens, len(tokens))):
            self._cancel()
            self._pending = _Task(self.constraint, tokens, sequence.drafts)
            self._is_released = False
            self._scheduler.threads.submit(self._tenant, self.constraint.shared, self._pending)

    def wait(self, seconds: float) -> None:
        """Makes the pending task's masks available, if it finishes within this time."""
        if self._pending and self._pending.running.acquire(timeout=seconds):
            self._done = self._pending
            self._pending = None

    def wait_briefly(self) -> None:
        """Waits for as long as this step may still wait for masks, unless the constraint is known to be slow."""
        began = time.perf_counter()
        self.wait(0 if self.is_slow else max(self._scheduler.wait_left, 0))
        self._scheduler.wait_left -= time.perf_counter() - began

    def release(self) -> None:
        self._cancel()
        if not self._is_released:
            self._is_released = True
            self._scheduler.threads.submit(self._tenant, self.constraint.shared, self.constraint.release)

    def allowed(self, tokens: "array[int]", position: int) -> np.ndarray:
        if not (self._done and self._done.covers(tokens, position)):
            raise LateMaskError
        mask = self._done.masks[position - self._done.known]
        if isinstance(mask, Exception):
            raise mask
        return mask

    def forced(self, tokens: "array[int]") -> list[int]:
        if self._done and not self._done.has_drafts and self._done.covers(tokens, len(tokens)):
            return self._done.ahead[len(tokens) - self._done.known :].tolist()
        return []

    def rewind(self, length: int) -> None:
        """There is nothing to undo: a task's masks are looked up by the tokens before them, so none can be stale."""

    def _cancel(self) -> None:
        if self._pending:
            self._pending.is_wanted = False
        self._pending = None


def collect_masks(sequences: list["Sequence"], may_wait: bool = True) -> None:
    """Requests the sequences' slow masks, and makes available those that are ready in time."""
    deferring = [(sequence, sequence.deferred) for sequence in sequences if sequence.deferred]
    for sequence, deferred in deferring:
        deferred.request_masks(sequence)
    if may_wait:
        for _, deferred in reversed(deferring):  # They are mostly done in order, so this sleeps once or twice.
            deferred.wait_briefly()
    for _, deferred in deferring:
        deferred.wait(0)


class MaskScheduler:
    """Decides how long the engine's thread waits for masks, and which sequences are paused."""

    def __init__(self) -> None:
        self.threads = MaskThreads()
        # The running sequences that have requested a mask, oldest first.
        self.active: dict[Sequence, DeferredConstraint] = {}
        self.max_wait = MIN_WAIT_SECONDS  # the seconds that a step may wait for masks
        self.wait_left = MIN_WAIT_SECONDS  # in this step

    def defer(self, sequence: "Sequence") -> None:
        """Wraps the sequence's slow constraint. It has at most one, which is for its structured output."""
        for index, constraint in enumerate(sequence.constraints):
            if hasattr(constraint, "shared"):
                sequence.deferred = DeferredConstraint(self, sequence.tenant, cast(SlowConstraint, constraint))
                sequence.constraints[index] = sequence.deferred

    def drop(self, sequence: "Sequence") -> None:
        """Frees the constraint of a sequence that has ended or been preempted."""
        if deferred := self.active.pop(sequence, None):
            deferred.release()
            sequence.is_paused = False

    def begin_step(self, running: Container["Sequence"], last_seconds: float, may_wait: bool) -> None:
        """Sets `is_paused`. With `may_wait` it waits for the masks now, so that their forced tokens can be drafted."""
        self.max_wait = self.wait_left = max(MIN_WAIT_SECONDS, last_seconds / 2)
        for preempted in [sequence for sequence in self.active if sequence not in running]:
            self.drop(preempted)
        requesting = []
        for sequence in self._within_memory_limit():
            if sequence.computed < len(sequence.tokens):
                requesting.append(sequence)
            else:  # Its latest token is still on the device, so its mask cannot start until this step is launched.
                sequence.is_paused = self.active[sequence].is_slow
        collect_masks(requesting, may_wait)
        for sequence in requesting:
            sequence.is_paused = not self.active[sequence].is_ready

    def wait_while_idle(self) -> None:
        """Waits for a mask when every sequence is paused, but only briefly, since commands may be waiting."""
        for deferred in self.active.values():
            if not deferred.is_ready:
                deferred.wait(MIN_WAIT_SECONDS)
                return

    def _within_memory_limit(self) -> list["Sequence"]:
        """Returns the sequences whose constraints fit in `TENANT_BYTES`. It pauses the others and frees their memory.

        A tenant's oldest sequence always fits, so every sequence gets its turn.
        """
        used: Counter[str] = Counter()
        counted: set[object] = set()
        kept = []
        for sequence, deferred in self.active.items():
            own_bytes, shared_bytes = deferred.constraint.memory()
            size = own_bytes + (0 if deferred.constraint.shared in counted else shared_bytes)
            if size > _SMALL_BYTES and used[sequence.tenant] and used[sequence.tenant] + size > TENANT_BYTES:
                deferred.release()
                sequence.is_paused = True
                continue
            used[sequence.tenant] += size
            counted.add(deferred.constraint.shared)
            kept.append(sequence)
        return kept
