"""The five stages, the most valuable first. Each yields its waves, and may read what the earlier ones found."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from benchmarks.gpu_trial import models
from benchmarks.gpu_trial.jobs import Job, Wave
from benchmarks.gpu_trial.kernels import check_kernel, sanitize_kernel, time_kernel
from benchmarks.gpu_trial.machine import describe_machine
from benchmarks.gpu_trial.profiling import profile_model
from benchmarks.gpu_trial.sweep import sweep_use
from benchmarks.gpu_trial.timings import time_model, time_server_start
from benchmarks.gpu_trial.trial import Trial
from benchmarks.gpu_trial.workloads.workload import Workload

_KERNEL_SECONDS = 120
_ENGINE_SECONDS = 240

MACHINE = Wave([Job("machine", describe_machine, 90)], autotunes=False)


def _working(trial: Trial, workloads: Iterable[Workload]) -> list[Workload]:
    failed = trial.failed_operations()
    return [workload for workload in workloads if workload.operation not in failed]


def _kernels(trial: Trial) -> Iterator[Wave]:
    jobs = [Job(each.name, partial(check_kernel, each), _KERNEL_SECONDS) for each in trial.sizes.workloads]
    yield Wave(jobs, shares_card=True, autotunes=False)
    jobs = [Job(each, partial(sanitize_kernel, each), _KERNEL_SECONDS) for each in trial.sizes.sanitized]
    yield Wave(jobs, shares_card=True, autotunes=False)


def _models(trial: Trial) -> Iterator[Wave]:
    engines = {
        "kernels": models.score_on_kernels,
        "XLA": models.score_on_xla,
        "another process": models.score_in_another_process,
        "batch invariant": models.check_batch_invariance,
    }
    every = trial.sizes.models
    jobs = [
        Job(f"{model.name}, {engine}", partial(work, model), _ENGINE_SECONDS)
        for engine, work in engines.items()
        for model in every
    ]
    yield Wave(jobs, shares_card=True, spares_seconds=5)
    yield Wave([Job(model.name, partial(models.compare_engines, model), 60) for model in every], shares_card=True)


def _kernel_timings(workloads: Iterable[Workload], with_baselines: bool) -> Wave:
    jobs = [Job(each.name, partial(time_kernel, each, with_baselines), _KERNEL_SECONDS) for each in workloads]
    return Wave(jobs, shares_card=True, takes_turns=True, autotunes=False)


def _timings(trial: Trial) -> Iterator[Wave]:
    sizes = trial.sizes
    yield Wave([Job(model.name, partial(time_model, model, False), _ENGINE_SECONDS) for model in sizes.models])
    invariant = [
        Job(f"{model.name}, batch invariant", partial(time_model, model, True), _ENGINE_SECONDS)
        for model in sizes.models
    ]
    yield Wave(invariant[:1])
    yield _kernel_timings(_working(trial, [*sizes.tuned, *sizes.timed]), with_baselines=True)
    yield Wave(invariant[1:])
    model = sizes.models[0]
    server = partial(time_server_start, model)
    yield Wave([Job(f"{model.name}, server, {cache} cache", server, _ENGINE_SECONDS) for cache in ("empty", "full")])


def _profile(trial: Trial) -> Iterator[Wave]:
    yield Wave([Job(model.name, partial(profile_model, model), _ENGINE_SECONDS) for model in trial.sizes.models])


def _sweep(trial: Trial) -> Iterator[Wave]:
    """Timing a workload also finds which uses of the table it reads. The costliest use takes longest for a token."""
    workloads = _working(trial, trial.sizes.tuned)
    untimed = [workload for workload in workloads if not trial.journal.figures(workload.name, "kernel")]
    yield _kernel_timings(untimed, with_baselines=False)
    readers, costs = defaultdict(list), defaultdict(float)
    for workload in workloads:
        timing = trial.journal.figures(workload.name, "kernel")
        for use in timing.get("uses", ()):
            readers[use].append(workload)
            costs[use] += timing["seconds"] / workload.tokens
    uses = sorted(costs, key=lambda use: -costs[use])
    jobs = [Job(use, partial(sweep_use, use, readers[use]), math.inf, resumes=True) for use in uses]
    yield Wave(jobs, shares_card=True, takes_turns=True, autotunes=False)


class Stage(NamedTuple):
    waves: Callable[[Trial], Iterator[Wave]]
    minutes: float  # the most that it takes, if another stage follows


STAGES = {
    "kernels": Stage(_kernels, 4),
    "models": Stage(_models, 5),
    "timings": Stage(_timings, 7),
    "profile": Stage(_profile, 4),
    "sweep": Stage(_sweep, 7),
}
