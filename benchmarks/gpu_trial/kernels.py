"""The jobs that check a kernel against XLA, run it under the sanitizer, and time it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu_trial import CUDA_TOOLKIT
from benchmarks.gpu_trial.clock import Layers
from benchmarks.gpu_trial.trial import Trial, WrongResultError
from benchmarks.gpu_trial.workloads.workload import XLA, Workload
from jax_engine.kernels.interface import Backend

# XLA makes some CUDA calls that it expects to fail.
_SANITIZER_OPTIONS = ["--report-api-errors", "no", "--error-exitcode", "1", "--target-processes", "application-only"]


def _poison_free_memory(trial: Trial) -> None:
    """Fills free blocks of every size with NaN. Otherwise an output left unwritten might still hold XLA's answer."""
    sizes = [4 * trial.sizes.square**2 >> shift for shift in range(20)]
    jax.block_until_ready(jax.jit(lambda: [jnp.full(size, -1, jnp.int32) for size in sizes])())


def check_kernel(workload: Workload, trial: Trial) -> None:
    expected = workload.expected(trial)  # This is outside the case, since a failure here is not the kernel's.
    with trial.case("against XLA", operation=workload.operation) as figures:
        backend = trial.kernels()
        arrays = workload.arrays(trial, backend)
        call = workload.compile(backend, arrays)
        runs = []
        for _ in range(2):
            _poison_free_memory(trial)
            with trial.turn():
                result, state = jax.block_until_ready(call(*arrays))
            arrays = arrays._replace(state=state)
            figures["relative_error"] = workload.judge(result, expected)
            runs.append(jax.device_get(jax.jit(workload.compared)(result)))
        if differing := [name for name in expected if not np.array_equal(runs[0][name], runs[1][name])]:
            raise WrongResultError(f"two runs differ in {', '.join(differing)}, so there is a race")


def sanitize_kernel(operation: str, trial: Trial) -> None:
    """If the sanitizer is not installed, a rehearsal runs the program without it."""
    folders = os.pathsep.join([os.environ.get("PATH", ""), str(CUDA_TOOLKIT / "bin")])
    sanitizer = shutil.which("compute-sanitizer", path=folders)
    if not sanitizer and not trial.is_rehearsal:
        trial.record("memcheck", "skipped", error="compute-sanitizer is not installed")
        return
    watcher = [sanitizer, *_SANITIZER_OPTIONS] if sanitizer else []
    program = [sys.executable, "-m", "benchmarks.gpu_trial.sanitized", operation, *["rehearse"] * trial.is_rehearsal]
    with trial.case("memcheck") as figures:
        # Each array gets an allocation of its own. In one large block, an address past an array would look valid.
        environment = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
        options: dict[str, Any] = {"cwd": Path(__file__).parents[2], "env": environment, "text": True}
        ran = subprocess.run(watcher + program, stdout=subprocess.PIPE, check=False, **options)
        print(ran.stdout)
        if faults := [line for line in ran.stdout.splitlines() if " Invalid __" in line]:
            figures["operation"] = operation  # Any other failure may be the sanitizer's own.
            raise WrongResultError(faults[0])
        ran.check_returncode()


def time_kernel(workload: Workload, trial: Trial) -> None:
    def seconds(work: Workload, backend: Backend) -> float:
        layers = Layers(trial, work, backend)
        return layers.seconds(layers.trace(backend).lower().compile())

    with trial.case("kernel", bytes=workload.bytes, flops=workload.flops) as figures:
        figures["seconds"] = seconds(workload, trial.kernels())
    for name, baseline in workload.baselines().items():
        # cuBLAS or cuDNN may refuse a shape. A rehearsal uses neither, so there an error is a failure.
        with trial.case(name, on_error="failed" if trial.is_rehearsal else "skipped") as figures:
            figures["seconds"] = seconds(baseline, XLA)
