"""The context that every job receives."""

import faulthandler
import fcntl
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from benchmarks.gpu_trial.journal import FAULTS, Case, Journal
from jax_engine.kernels.check.fallback import Fallback
from jax_engine.kernels.choose import choose_backend
from jax_engine.kernels.gpu.backend import GpuBackend
from jax_engine.kernels.interface import Backend

if TYPE_CHECKING:
    from benchmarks.gpu_trial.sizes import Sizes

_TURN_SECONDS = 20
_LONGEST_ERROR = 1500  # characters. The log has the rest.


class WrongResultError(Exception):
    """A kernel or a model ran, and its result failed a check."""


@dataclass(frozen=True)
class Trial:
    """Gives a job the sizes, the back end, its turns on the card, and a way to record its cases."""

    sizes: "Sizes"
    is_rehearsal: bool
    processes: int  # that may share the card
    without: tuple[str, ...]  # operations that are known to fail
    journal: Journal
    out: Path
    scratch: Path
    cache: Path | None  # of compiled programs
    stage: str = ""
    job: str = ""
    takes_turns: bool = False

    def record(self, name: str, outcome: str, **figures: Any) -> None:
        self.journal.write({"stage": self.stage, "job": self.job, "case": name, "outcome": outcome, **figures})

    @contextmanager
    def case(self, name: str, on_error: str = "failed", **known: Any) -> Iterator[Case]:
        """Records one case. The `with` block puts its figures in the yielded dictionary.

        An exception ends only the block, unless it has ruined the CUDA context.
        """
        self.record(name, "began", **known)
        figures = dict(known)
        began = time.monotonic()
        try:
            yield figures
        except Exception as error:
            traceback.print_exc()
            message = f"{type(error).__name__}: {error}"[:_LONGEST_ERROR]
            self.record(name, on_error, **figures, error=message, took=round(time.monotonic() - began, 1))
            np.asarray(jax.device_put(np.ones(1)) + 1)  # After a bad address this raises too, which ends the job.
        else:
            self.record(name, "ok", **figures, took=round(time.monotonic() - began, 1))

    @contextmanager
    def turn(self, may_hang: bool = True) -> Iterator[None]:
        """Wraps work on the card. Jobs that time kernels enter one at a time, and a hang ends the process."""
        with (self.scratch / "card.lock").open("w") as lock:
            if self.takes_turns:
                fcntl.flock(lock, fcntl.LOCK_EX)
            if may_hang and not self.is_rehearsal:
                faulthandler.dump_traceback_later(_TURN_SECONDS, exit=True)
            try:
                yield
            finally:
                faulthandler.cancel_dump_traceback_later()

    def start_jax(self) -> None:
        """Call it in a job's process, before any use of JAX."""
        os.environ["HF_HUB_OFFLINE"] = "1"
        jax.config.update("jax_compilation_cache_dir", self.cache and str(self.cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        if self.is_rehearsal:
            jax.config.update("jax_platforms", "cpu")
            jax.config.update("jax_disable_most_optimizations", True)

    def kernels(self, batch_invariant: bool = False) -> GpuBackend:
        if self.is_rehearsal:
            from tests.kernels.cards import GPUS  # Importing it installs the interpreter.

            return replace(GPUS["gpu_sm_90"], batch_invariant=batch_invariant)
        return choose_backend("gpu", jax.devices()[0], batch_invariant)

    def failed_operations(self) -> tuple[str, ...]:
        faults = [case for case in self.journal.cases("kernels") if case["outcome"] in FAULTS]
        return tuple(sorted({*self.without, *(case["operation"] for case in faults if "operation" in case)}))

    def working_backend(self, batch_invariant: bool = False) -> Backend:
        """The kernels, with XLA in the place of those that have failed."""
        kernels = self.kernels(batch_invariant)
        failed = self.failed_operations()
        return Fallback(kernels, failed) if failed else kernels
