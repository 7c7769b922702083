"""One run of a batch job of either kind: it loads the model if rows are missing, adds them, and returns a summary."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tqdm import tqdm

from jax_engine.api.instance import ModelInstance
from jax_engine.core.config import EngineConfig
from jax_engine.serve.batch.identity import JobIdentity
from jax_engine.serve.batch.output import OutputFile
from jax_engine.serve.batch.sources import SourceFolders

_SECONDS_BETWEEN_LOGS = 10  # for progress that goes to a file


class Usage(NamedTuple):
    """What one row counts for in the summary."""

    tokens: Mapping[str, int]
    cut_short: int


@dataclass
class Summary:
    """What the command reports at the end of a run."""

    unit: str  # "line" for a file of requests, and "row" for a table
    total: int
    earlier: int  # those that earlier runs answered
    errors: int = 0  # in the whole file
    first_error: str | None = None
    # The remaining fields count only this run.
    tokens: Counter[str] = field(default_factory=Counter)
    cut_short: int = 0
    seconds: float = 0.0


def add_missing_rows(
    job: JobIdentity,
    sources: SourceFolders,
    engine: EngineConfig,
    output: OutputFile,
    unit: str,
    total: int,
    answer: Callable[[ModelInstance, JobIdentity], Iterator[Usage]],
) -> Summary:
    """`answer` adds the rows after `output.rows`, and yields once for each. A finished job loads no model."""
    output.resume(job)
    summary = Summary(unit, total, output.rows)
    if output.rows < total:
        with closing(ModelInstance(engine)) as instance:
            sources.check_unchanged(engine)
            job = job.with_engine(instance)
            output.begin(job)
            _count(answer(instance, job), summary)
    output.sync()
    summary.errors = output.errors
    summary.first_error = output.first_error
    return summary


def _count(usages: Iterator[Usage], summary: Summary) -> None:
    start = time.perf_counter()
    options: dict[str, Any] = {} if sys.stderr.isatty() else {"mininterval": _SECONDS_BETWEEN_LOGS}
    # Rows end in bursts, so the time left is estimated from the mean rate of the whole run.
    options |= {"total": summary.total, "initial": summary.earlier, "smoothing": 0, "miniters": 1}
    with tqdm(usages, unit=summary.unit, **options) as progress:
        for usage in progress:
            summary.tokens.update(usage.tokens)
            summary.cut_short += usage.cut_short
    summary.seconds = time.perf_counter() - start
