"""One run of a batch job: it finds the lines that have no row yet, answers them, and returns a summary."""

import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from tqdm import tqdm

from jax_engine.api.instance import ModelInstance
from jax_engine.core.config import EngineConfig
from jax_engine.serve.batch.identity import JobIdentity
from jax_engine.serve.batch.line_runner import LineRunner
from jax_engine.serve.batch.lines import InputFile, open_lines
from jax_engine.serve.batch.output import OutputFile, open_output
from jax_engine.serve.batch.rows import Row, row_prefix
from jax_engine.serve.batch.sources import SourceFolders
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.protocols.refusals import refusal

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOGS = 10  # for progress that goes to a file


@dataclass
class Summary:
    """What the command reports at the end of a run."""

    lines: int
    earlier: int  # the lines that earlier runs answered
    errors: int = 0  # in the whole file
    first_error: str | None = None
    # The remaining fields count only this run.
    tokens: Counter[str] = field(default_factory=Counter)
    cut_short: int = 0
    seconds: float = 0.0

    def count(self, row: Row) -> None:
        self.tokens.update(row.tokens)
        self.cut_short += row.cut_short


def run_job(
    input: str, output: str, engine: EngineConfig, server: ServerConfig, defaults: Mapping[str, Any]
) -> Summary:
    """`defaults` are fields of a body, for the lines that leave them out. A finished job loads no model."""
    if os.path.isfile(output) and os.path.samefile(input, output):
        raise ValueError(f"the input and the output are the same file, {output}")
    with ExitStack() as files:
        lines = files.enter_context(open_lines(input))
        sources = SourceFolders.open(engine)  # Both open first, so that a mistake leaves no empty output file.
        rows = files.enter_context(open_output(output))
        job = _identify(rows, lines.digest, sources, engine, server, defaults)
        rows.resume(job)
        summary = Summary(lines.count, rows.rows)
        if rows.rows < lines.count:
            with closing(ModelInstance(engine)) as instance:
                sources.check_unchanged(engine)
                job = job.with_engine(instance)
                rows.begin(job)
                _answer_lines(job, lines, LineRunner(instance, server, defaults, engine.seed, job.date), rows, summary)
        rows.sync()
    summary.errors = rows.errors
    summary.first_error = rows.first_error
    return summary


def _identify(output: OutputFile, *arguments: Any) -> JobIdentity:
    """A job keeps the format and the date that it began with. `arguments` are those of `JobIdentity.of`."""
    if output.stored_job.get("format") == 1:
        logger.warning(
            "jax-engine 0.1.0 began this output. It recorded neither its kernels nor the contents of --tokenizer, so "
            "those cannot be checked, and CHANGELOG.md lists the lines that this version answers differently"
        )
        return JobIdentity.of_format_1(*arguments)
    job = JobIdentity.of(*arguments)
    if output.stored_job:
        return replace(job, date=output.stored_job.get("date"))
    if _could_begin(output, job):
        return job
    earlier = JobIdentity.of_format_1(*arguments)  # A partial first row shows its format only by its label.
    return earlier if _could_begin(output, earlier) else job


def _could_begin(output: OutputFile, job: JobIdentity) -> bool:
    """Whether the output's first row, however little of it there is, could be this job's."""
    expected = row_prefix(job, 0)
    return expected.startswith(output.first_row[: len(expected)])


def _answer_lines(job: JobIdentity, lines: InputFile, runner: LineRunner, output: OutputFile, summary: Summary) -> None:
    def write_next_row() -> None:
        row = runner.next_row()
        try:
            encoded = row.encode(job)
        except OSError:  # The temporary folder is full. The line has no row yet, so a later run answers it.
            raise
        except Exception as error:  # Parts of a response are made only as they are written.
            row = Row(row.line, row.custom_id, row.path, refusal(error))
            encoded = row.encode(job)
        output.add(row, encoded)
        summary.count(row)
        progress.update()

    start = time.perf_counter()
    tqdm_options: dict[str, Any] = {} if sys.stderr.isatty() else {"mininterval": _SECONDS_BETWEEN_LOGS}
    # Lines end in bursts, so the time left is estimated from the mean rate of the whole run.
    with tqdm(total=lines.count, initial=output.rows, unit="line", smoothing=0, miniters=1, **tqdm_options) as progress:
        for line in islice(lines, output.rows, None):
            runner.start(line, job.label(line.position))
            while runner.has_row or runner.is_full or output.is_backed_up:
                write_next_row()
        while runner.pending_lines:
            write_next_row()
    summary.seconds = time.perf_counter() - start
