"""The program that compute-sanitizer watches. It runs one operation's kernels on the toy workloads."""

import sys
import tempfile
from pathlib import Path

import jax

from benchmarks.gpu_trial.journal import Journal
from benchmarks.gpu_trial.sizes import TOY
from benchmarks.gpu_trial.trial import Trial

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        trial = Trial(TOY, "rehearse" in sys.argv, 1, (), Journal(folder / "journal"), folder, folder, cache=None)
        trial.start_jax()
        backend = trial.kernels()
        for workload in TOY.workloads:
            if workload.operation == sys.argv[1]:
                arrays = workload.arrays(trial, backend)
                jax.block_until_ready(workload.compile(backend, arrays)(*arrays))
