"""The job that tunes one use in the tile table, a field at a time, by the geometric mean of its workloads' times."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from statistics import geometric_mean

from benchmarks.gpu_trial.clock import Layers
from benchmarks.gpu_trial.trial import Trial, WrongResultError
from benchmarks.gpu_trial.workloads.workload import Workload
from jax_engine.kernels.gpu.card import tile_table

Tiles = dict[str, int]

_GAIN = 0.985  # A smaller one could be noise.
_SMALL = 8  # Up to here a field counts stages, warps or the like. Above, it is a size.


def neighbours(value: int) -> list[int]:
    values = [value + 1, value - 1, value * 2, value // 2] if value <= _SMALL else [value * 2, value // 2]
    return [each for each in dict.fromkeys(values) if each > 0 and each != value]


def descend(start: Tiles, seconds_of: Callable[[Tiles], float | None], keep: Callable[[Tiles], None]) -> None:
    """Moves to any neighbour that is faster, until none is. `seconds_of` gives None for tiles that do not work.

    A value that has failed is not tried again, since it may have hung the card, which holds up every job.
    """
    best, least, has_moved = start, seconds_of(start), True
    failed: set[tuple[str, int]] = set()
    while least is not None and has_moved:
        has_moved = False
        for field in start:
            for value in [value for value in neighbours(best[field]) if (field, value) not in failed]:
                seconds = seconds_of(tiles := best | {field: value})
                if seconds is None:
                    failed.add((field, value))
                elif seconds < _GAIN * least:
                    best, least, has_moved = tiles, seconds, True
                    keep(best)
                    break


def sweep_use(use: str, workloads: Sequence[Workload], trial: Trial) -> None:
    """The journal is its memory, so after a candidate has ended the process, the next process goes on from there."""
    backend = trial.kernels()
    start = tile_table()[use][backend.card.generation]
    expected = [workload.expected(trial) for workload in workloads]

    @cache
    def prepared() -> list[Layers]:
        return [Layers(trial, workload, backend) for workload in workloads]

    def measure(tiles: Tiles) -> list[float]:
        changed = replace(backend, card=backend.card.with_tiles(use, **tiles))
        with ThreadPoolExecutor() as pool:
            programs = list(pool.map(lambda layers: layers.compile(changed), prepared()))
        try:
            for workload, layers, program, answer in zip(workloads, prepared(), programs, expected, strict=True):
                workload.judge(layers.result(program), answer)
        except WrongResultError:
            prepared.cache_clear()  # It may have spoilt a pool too.
            raise
        return [layers.seconds(program) for layers, program in zip(prepared(), programs, strict=True)]

    def seconds_of(tiles: Tiles) -> float | None:
        name = " ".join(f"{field}={value}" for field, value in tiles.items())
        tried = {case["case"]: case for case in trial.journal.cases(trial.stage, trial.job) if "tiles" in case}
        if name in tried or len(tried) > trial.sizes.most_candidates:
            return tried.get(name, {}).get("seconds")
        with trial.case(name, on_error="failed" if tiles == start else "rejected", tiles=tiles) as figures:
            figures["each"] = dict(zip((workload.name for workload in workloads), measure(tiles), strict=True))
            figures["seconds"] = geometric_mean(figures["each"].values())
        return figures.get("seconds")

    descend(start, seconds_of, lambda tiles: trial.record("best", "ok", chosen=tiles, seconds=seconds_of(tiles)))
