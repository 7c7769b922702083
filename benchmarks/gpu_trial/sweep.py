"""The job that tunes one entry of the tile table, a field at a time, for the geometric mean of its workloads' times."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import geometric_mean

from benchmarks.gpu_trial.clock import Layers
from benchmarks.gpu_trial.trial import Trial
from benchmarks.gpu_trial.workloads.workload import Workload
from jax_engine.kernels.gpu.card import tile_table
from jax_engine.kernels.interface import Backend

Tiles = dict[str, int]

_ADDRESS = re.compile("0x[0-9a-f]+")  # of a function, in the text of a program
_GAIN = 0.985  # A candidate must take less than this fraction of the best time. A smaller gain could be noise.
_SMALL = 8  # Up to here a field counts stages, warps or the like. Above, it is a size.


def neighbours(value: int) -> list[int]:
    values = [value + 1, value - 1, value * 2, value // 2] if value <= _SMALL else [value * 2, value // 2]
    return [neighbour for neighbour in dict.fromkeys(values) if neighbour > 0 and neighbour != value]


def descend(start: Tiles, seconds_of: Callable[[Tiles], float | None], keep: Callable[[Tiles], None]) -> None:
    """Moves to any neighbour that is faster, until none is. `seconds_of` gives None for tiles that do not work.

    A value that has failed is not tried again, since it may have hung the card, which holds up every job.
    """
    best = start
    least = seconds_of(start)
    has_moved = True
    failed: set[tuple[str, int]] = set()
    while least is not None and has_moved:
        has_moved = False
        for field in start:
            for value in [value for value in neighbours(best[field]) if (field, value) not in failed]:
                seconds = seconds_of(tiles := best | {field: value})
                if seconds is None:
                    failed.add((field, value))
                elif seconds < _GAIN * least:
                    best = tiles
                    least = seconds
                    has_moved = True
                    keep(best)
                    break


class _Stopwatch:
    """Checks and times one workload with any tiles."""

    def __init__(self, trial: Trial, workload: Workload) -> None:
        self._trial = trial
        self._workload = workload
        self._expected = workload.expected(trial)
        self._layers: Layers | None = None
        self._seconds: dict[int, float] = {}  # of each program so far

    def compile(self, backend: Backend) -> Callable[[], float]:
        """Returns a function that checks and times the program.

        Tiles that trace to an earlier program get its earlier time, so that noise never changes an irrelevant field.
        """
        layers = self._layers = self._layers or Layers(self._trial, self._workload, self._trial.kernels())
        traced = layers.trace(backend)
        if (key := hash(_ADDRESS.sub("", str(traced.jaxpr)))) in self._seconds:
            return lambda: self._seconds[key]
        program = traced.lower().compile()

        def measure() -> float:
            self._layers = None  # A wrong kernel may spoil the pool, which is then made again.
            self._workload.judge(layers.result(program), self._expected)
            self._layers = layers
            self._seconds[key] = layers.seconds(program)
            return self._seconds[key]

        return measure


def sweep_use(use: str, workloads: Sequence[Workload], trial: Trial) -> None:
    """Keeps its progress in the journal, so that a new process can go on after a candidate has killed this one."""
    backend = trial.kernels()
    start = tile_table()[use][backend.card.generation]
    stopwatches = [_Stopwatch(trial, workload) for workload in workloads]

    def seconds_of(tiles: Tiles) -> float | None:
        name = " ".join(f"{field}={value}" for field, value in tiles.items())
        tried = {case["case"]: case for case in trial.journal.cases(trial.stage, trial.job) if "tiles" in case}
        if name in tried or len(tried) > trial.sizes.most_candidates:
            return tried.get(name, {}).get("seconds")
        changed = replace(backend, card=backend.card.with_tiles(use, **tiles))
        with trial.case(name, on_error="failed" if tiles == start else "rejected", tiles=tiles) as figures:
            with ThreadPoolExecutor() as pool:
                measures = list(pool.map(lambda stopwatch: stopwatch.compile(changed), stopwatches))
            # Timing waits until all have compiled, since a thread that held the GIL would spoil it.
            times = [measure() for measure in measures]
            figures["each"] = {workload.name: seconds for workload, seconds in zip(workloads, times, strict=True)}
            figures["seconds"] = geometric_mean(times)
        return figures.get("seconds")

    descend(start, seconds_of, lambda tiles: trial.record("best", "ok", chosen=tiles, seconds=seconds_of(tiles)))
