"""Runs each job in a process of its own, with a deadline, since a bad address or barrier ruins a whole process.

A job is forked, which spares it the imports. So the command's own process must never start a JAX back end.
"""

import faulthandler
import os
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from jax._src import xla_bridge

from benchmarks.gpu_trial import summary
from benchmarks.gpu_trial.trial import Trial

_WHOLE_CARD = 0.95  # The fraction of the card's memory that the jax-engine command also takes.
_SHARED_CARD = 0.8  # The rest is for the processes' CUDA contexts.
_LOG_BYTES_OF_JOB = 2**15
_LOG_BYTES = 15 * 2**20


@dataclass(frozen=True)
class Job:
    """Work for one process, and the seconds that it may take."""

    name: str
    work: Callable[[Trial], None]
    seconds: float
    resumes: bool = False  # If set, the job restarts after a case kills it, and must skip the journal's cases.


@dataclass(frozen=True)
class Wave:
    """Jobs that do not depend on each other. They start in this order."""

    jobs: Sequence[Job]
    shares_card: bool = False
    takes_turns: bool = False
    autotunes: bool = True  # It is off where XLA's autotuning would disturb another job's timing.
    spares_seconds: float = 0  # The wave ends this long before the stage, to leave time for a short wave after it.


def _work(trial: Trial, job: Job, wave: Wave, log: Path) -> NoReturn:
    status = 1
    try:
        os.setpgid(0, 0)
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        faulthandler.enable()
        faulthandler.register(signal.SIGTERM, chain=True)  # The log then shows where a job was at its deadline.
        os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)
        share = _SHARED_CARD / trial.processes if wave.shares_card else _WHOLE_CARD
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(share)
        if not wave.autotunes:  # Products then go to cuBLAS, which chooses its kernel by rule.
            flags = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
            os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()
        trial.start_jax()
        job.work(trial)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)


class _Process:
    """The forked process of one job."""

    def __init__(self, trial: Trial, job: Job, wave: Wave) -> None:
        if xla_bridge.backends_are_initialized():
            raise RuntimeError("an import has started a JAX back end, which a forked job could not use")
        self.trial = replace(trial, job=job.name, takes_turns=wave.takes_turns)
        self.job = job
        self.began = time.monotonic()
        self._cases_before = len(self._cases())
        self._log = trial.scratch / f"{time.monotonic_ns()}.log"
        self._log.touch()
        self._status: int | None = None
        self._cpu_seconds = 0.0
        sys.stdout.flush()
        self._id = os.fork()
        if self._id == 0:
            _work(self.trial, job, wave, self._log)

    def has_ended(self) -> bool:
        if self._status is None:
            ended, status, usage = os.wait4(self._id, os.WNOHANG)
            if ended:
                self._status = os.waitstatus_to_exitcode(status)
                self._cpu_seconds = usage.ru_utime + usage.ru_stime
        return self._status is not None

    def send(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._id, number)

    def report(self, outcome: str) -> bool:
        """Records `outcome` for any case that the process left unfinished. Returns whether the job should restart."""
        text = self._log.read_bytes()[-_LOG_BYTES_OF_JOB:].decode(errors="replace")
        with (self.trial.out / "log.txt").open("a") as log:
            if log.tell() < _LOG_BYTES:
                took = f"{time.monotonic() - self.began:.0f} s, {self._cpu_seconds:.1f} s of CPU"
                log.write(f"== {self.trial.stage}: {self.job.name}: status {self._status} after {took}\n{text}")
        if self._status == 0:
            return False
        cases = self._cases()[self._cases_before :]
        error = f"status {self._status}; see log.txt"
        if cases and cases[-1]["outcome"] == "began":
            is_candidate = self.job.resumes and outcome == "died"
            self.trial.journal.write(cases[-1] | {"outcome": "rejected" if is_candidate else outcome, "error": error})
        # If the last case ruined the CUDA context, it has already recorded why the process died.
        elif not (cases and "error" in cases[-1] and outcome == "died"):
            self.trial.record("its process", outcome, error=error)
        return self.job.resumes and outcome == "died" and bool(cases)

    def _cases(self) -> list[dict]:
        return self.trial.journal.cases(self.trial.stage, self.job.name)


def _stop(processes: Sequence[_Process]) -> None:
    """A process that the driver will not let go of is left behind, so that the command still ends in time."""
    for number, patience in ((signal.SIGTERM, 1), (signal.SIGKILL, 5)):
        for process in processes:
            process.send(number)
        limit = time.monotonic() + patience
        while not all(process.has_ended() for process in processes) and time.monotonic() < limit:
            time.sleep(0.05)


def run_wave(trial: Trial, wave: Wave, deadline: float) -> None:
    waiting = deque(wave.jobs)
    running = []
    try:
        while (waiting or running) and time.monotonic() < deadline - wave.spares_seconds:
            while waiting and len(running) < (trial.processes if wave.shares_card else 1):
                running.append(_Process(trial, waiting.popleft(), wave))
            time.sleep(0.05)
            for process in list(running):
                is_late = not trial.is_rehearsal and time.monotonic() > process.began + process.job.seconds
                if not (is_late or process.has_ended()):
                    continue
                _stop([process])
                running.remove(process)
                if process.report("hung" if is_late else "died"):
                    waiting.appendleft(process.job)
                summary.write(trial)
    finally:
        _stop(running)
        for process in running:
            process.report("unfinished")
        for job in waiting:
            replace(trial, job=job.name).record("its process", "unfinished")
        summary.write(trial)
