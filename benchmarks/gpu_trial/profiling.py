"""The job that shows where a step's time goes: to each kernel, to the gaps between them, and to the host."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import jax

from benchmarks.gpu_trial.engines import Model
from benchmarks.gpu_trial.timings import decoding, prefill_seconds, started_engine
from benchmarks.gpu_trial.trial import Trial
from jax_engine.runner.runner import Step

_LONGEST_NAME = 100


def _kernels(trial: Trial, run: Callable[[], Any], steps: int) -> dict[str, Any]:
    """The profiler turns CUDA graphs off, which changes the gaps between kernels but not their own times."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with TemporaryDirectory(dir=trial.scratch) as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        (file,) = Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(file)).planes
    seconds = Counter()
    launches = Counter()
    for line in (line for plane in planes for line in plane.lines):
        for event in line.events:
            # A GPU's kernels and copies are on its streams. A CPU's operations are among the host's other events.
            is_kernel = "hlo_op" in dict(event.stats) if trial.is_rehearsal else line.name.startswith("Stream")
            if is_kernel:
                name = event.name.rstrip("0123456789_.")[:_LONGEST_NAME]  # XLA numbers each layer's fusions.
                seconds[name] += event.duration_ns / 1e9 / steps
                launches[name] += 1 / steps
    if not seconds:
        raise RuntimeError("the profile has no kernels, as when CUPTI cannot be loaded")
    kernels = [{"name": name, "seconds": time, "launches": launches[name]} for name, time in seconds.most_common()]
    return {"kernel_seconds": seconds.total(), "launches": launches.total(), "kernels": kernels}


def _host_share(decode: Callable[[], float]) -> dict[str, float]:
    """Measures the fraction of the time that the engine's thread works. At 1, the host limits the speed."""
    read = Step.read
    waits = []

    def timed_read(step: Step) -> Any:
        began = time.perf_counter()
        jax.block_until_ready(step.downloads)
        waits.append((began, time.perf_counter()))
        return read(step)

    with mock.patch.object(Step, "read", timed_read):
        seconds = decode()
    waited = sum(end - began for began, end in waits[1:])
    return {"seconds": seconds, "host_share": 1 - waited / (waits[-1][1] - waits[0][1])}


def profile_model(model: Model, trial: Trial) -> None:
    sizes = trial.sizes
    if not (llm := started_engine(trial, model)):
        return
    runs = {}
    # These come first, since launches may stay slower once the profiler has run.
    for requests, context in sizes.decodes:
        with trial.case(name := f"decode, {requests} at {context}") as figures:
            decode = decoding(trial, llm, requests, context)
            figures |= _host_share(partial(decode, sizes.timed_answer))
            runs[name] = partial(decode, sizes.profiled_steps), sizes.profiled_steps
    with trial.case(name := f"prefill of {sizes.long_prompt}") as figures:
        figures["seconds"] = prefill_seconds(trial, llm, seed=0)
        runs[name] = partial(prefill_seconds, trial, llm, seed=1), 1
    for name, (run, steps) in runs.items():
        with trial.case(f"kernels of {name}") as figures:
            figures |= _kernels(trial, run, steps)
