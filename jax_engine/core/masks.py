"""Keeps the masks that can take any time, such as a grammar's, from holding up a step.

They are computed on other threads, and a step waits for them only briefly. A sequence whose mask is late loses its row
in that step, and sits out until the mask is there. That changes when it gets its tokens, but never which.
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

LEAST_PATIENCE = 0.005  # seconds that a step waits for masks. It is half of the last step's time if that is more.
TENANT_BYTES = 256 * 2**20  # for the constraints of a tenant's running sequences. Later ones wait for room.
_SMALL_BYTES = 2 * 2**20  # A constraint that takes no more than this never waits.


class SlowConstraint(Constraint, Protocol):
    """A constraint whose time and memory depend on what the caller wrote."""

    @property
    def shared(self) -> object:
        """What it has in common with other sequences' constraints. Only one thread at a time may use those."""

    def memory(self) -> tuple[int, int]:
        """The bytes that it takes while it runs: its own, and those of `shared`. Any thread may ask."""

    def release(self) -> None:
        """Frees that memory, until it is asked for another mask."""


class LateMaskError(Exception):
    """The mask is still being computed."""


class _Task:
    """Computes the masks after a sequence's known tokens, and after each draft or else each forced token."""

    def __init__(self, constraint: SlowConstraint, tokens: "array[int]", drafts: int) -> None:
        self.known = len(tokens) - drafts
        self.ahead = tokens[self.known :]
        self.is_drafted = drafts > 0
        self.masks: list[np.ndarray | Exception] = []  # It is empty until the task is done.
        self.is_wanted = True
        self.seconds = 0.0  # from being asked to being done
        self.running = threading.Lock()
        self.running.acquire()
        self._asked = time.perf_counter()
        self._input: tuple[SlowConstraint, array[int]] | None = constraint, tokens[:]

    def __call__(self) -> None:
        assert self._input
        (constraint, tokens), self._input = self._input, None
        masks: list[np.ndarray | Exception] = []
        try:
            if self.is_wanted and not self.is_drafted:
                self.ahead = array("i", constraint.forced(tokens))
                tokens += self.ahead
            while self.is_wanted and len(masks) <= len(self.ahead):
                masks.append(constraint.allowed(tokens, self.known + len(masks)))
        except BaseException as error:  # A panic in native code is no Exception.
            failure = error if isinstance(error, Exception) else RuntimeError(type(error).__name__)
            masks += [failure] * (len(self.ahead) + 1 - len(masks))
        constraint.rewind(self.known)
        self.seconds = time.perf_counter() - self._asked
        self.masks = masks
        self.running.release()

    def covers(self, tokens: "array[int]", position: int) -> bool:
        return position >= self.known and tokens[self.known : position] == self.ahead[: position - self.known]


class DeferredConstraint:
    """A `Constraint` that stands for a slow one on the engine's thread, and only looks up what was computed."""

    def __init__(self, masks: "MaskScheduler", tenant: str, constraint: SlowConstraint) -> None:
        self.constraint = constraint
        self._is_released = False
        self._masks = masks
        self._tenant = tenant
        self._done: _Task | None = None
        self._pending: _Task | None = None

    @property
    def is_slow(self) -> bool:
        """Whether its last masks took longer than a step waits, so that the next are not worth waiting for."""
        return self._done is not None and self._done.seconds > self._masks.patience

    @property
    def is_ready(self) -> bool:
        return self._pending is None

    def ask(self, sequence: "Sequence") -> None:
        """Begins on the masks as far as the one after all its tokens, unless they have been asked for."""
        tokens = sequence.tokens
        self._masks.active[sequence] = self
        if self._done and self._done.covers(tokens, len(tokens)):
            self._cancel()
        elif not (self._pending and self._pending.covers(tokens, len(tokens))):
            self._cancel()
            self._pending = _Task(self.constraint, tokens, sequence.drafts)
            self._is_released = False
            self._masks.threads.submit(self._tenant, self.constraint.shared, self._pending)

    def wait(self, seconds: float) -> None:
        """Takes in what was asked for, if it is done within this time."""
        if self._pending and self._pending.running.acquire(timeout=seconds):
            self._done, self._pending = self._pending, None

    def wait_briefly(self) -> None:
        """Spends the step's patience on it, unless it is slow."""
        began = time.perf_counter()
        self.wait(0 if self.is_slow else max(self._masks.patience_left, 0))
        self._masks.patience_left -= time.perf_counter() - began

    def release(self) -> None:
        self._cancel()
        if not self._is_released:
            self._is_released = True
            self._masks.threads.submit(self._tenant, self.constraint.shared, self.constraint.release)

    def allowed(self, tokens: "array[int]", position: int) -> np.ndarray:
        if not (self._done and self._done.covers(tokens, position)):
            raise LateMaskError
        if isinstance(mask := self._done.masks[position - self._done.known], Exception):
            raise mask
        return mask

    def forced(self, tokens: "array[int]") -> list[int]:
        if self._done and not self._done.is_drafted and self._done.covers(tokens, len(tokens)):
            return self._done.ahead[len(tokens) - self._done.known :].tolist()
        return []

    def rewind(self, length: int) -> None:
        """A task's masks are looked up by the tokens before them, so none can be stale."""

    def _cancel(self) -> None:
        if self._pending:
            self._pending.is_wanted = False
        self._pending = None


def gather(sequences: list["Sequence"], may_wait: bool = True) -> None:
    """Asks for the sequences' slow masks, and takes in those that come in time."""
    deferring = [(sequence, sequence.deferred) for sequence in sequences if sequence.deferred]
    for sequence, deferred in deferring:
        deferred.ask(sequence)
    if may_wait:
        for _, deferred in reversed(deferring):  # They are mostly done in order, so this sleeps once or twice.
            deferred.wait_briefly()
    for _, deferred in deferring:
        deferred.wait(0)


class MaskScheduler:
    """Decides how long the engine's thread waits for masks, and which sequences sit out."""

    def __init__(self) -> None:
        self.threads = MaskThreads()
        self.active: dict[
            Sequence, DeferredConstraint
        ] = {}  # the running sequences that have asked for a mask, oldest first
        self.patience = LEAST_PATIENCE
        self.patience_left = LEAST_PATIENCE  # in this step

    def defer(self, sequence: "Sequence") -> None:
        """A sequence has at most one slow constraint, which is its structure."""
        for index, constraint in enumerate(sequence.constraints):
            if hasattr(constraint, "shared"):
                sequence.deferred = DeferredConstraint(self, sequence.tenant, cast(SlowConstraint, constraint))
                sequence.constraints[index] = sequence.deferred

    def drop(self, sequence: "Sequence") -> None:
        """For a sequence that no longer runs."""
        if deferred := self.active.pop(sequence, None):
            deferred.release()
            sequence.sits_out = False

    def begin_step(self, running: Container["Sequence"], last_seconds: float, may_wait: bool) -> None:
        """Sets `sits_out`. With `may_wait` it waits for the masks now, so that their forced tokens can be drafted."""
        self.patience = self.patience_left = max(LEAST_PATIENCE, last_seconds / 2)
        for preempted in [sequence for sequence in self.active if sequence not in running]:
            self.drop(preempted)
        asking = []
        for sequence in self._with_room():
            if sequence.computed < len(sequence.tokens):
                asking.append(sequence)
            else:  # Its next token is on the device, so this step's mask could only be begun once the step has.
                sequence.sits_out = self.active[sequence].is_slow
        gather(asking, may_wait)
        for sequence in asking:
            sequence.sits_out = not self.active[sequence].is_ready

    def idle(self) -> None:
        """For when every sequence sits out. It returns soon in any case, since commands may be waiting."""
        for deferred in self.active.values():
            if not deferred.is_ready:
                deferred.wait(LEAST_PATIENCE)
                return

    def _with_room(self) -> list["Sequence"]:
        """The others free their memory and sit out. A tenant's oldest always has room, so each has its turn."""
        used: Counter[str] = Counter()
        counted: set[object] = set()
        with_room = []
        for sequence, deferred in self.active.items():
            own, shared = deferred.constraint.memory()
            size = own + (0 if deferred.constraint.shared in counted else shared)
            if size > _SMALL_BYTES and used[sequence.tenant] and used[sequence.tenant] + size > TENANT_BYTES:
                deferred.release()
                sequence.sits_out = True
                continue
            used[sequence.tenant] += size
            counted.add(deferred.constraint.shared)
            with_room.append(sequence)
        return with_room
