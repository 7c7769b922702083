"""A job on a file of requests, whose output has a row in OpenAI's format for each line."""

import logging
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from jax_engine.api.instance import ModelInstance
from jax_engine.core.config import EngineConfig
from jax_engine.serve.batch.identity import JobIdentity
from jax_engine.serve.batch.input import open_input
from jax_engine.serve.batch.job import Summary, Usage, add_missing_rows
from jax_engine.serve.batch.line_runner import LineRunner
from jax_engine.serve.batch.lines import Lines, check_holds_request
from jax_engine.serve.batch.output import OutputFile, open_output
from jax_engine.serve.batch.rows import Row, row_prefix
from jax_engine.serve.batch.sources import SourceFolders
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.protocols.refusals import refusal

logger = logging.getLogger(__name__)


def run_line_job(
    input: str, output: str, encoding: str, engine: EngineConfig, server: ServerConfig, defaults: Mapping[str, Any]
) -> Summary:
    """`defaults` are fields of a body, for the lines that leave them out."""

    def answer(instance: ModelInstance, job: JobIdentity) -> Iterator[Usage]:
        return _answer_lines(job, lines, LineRunner(instance, server, defaults, engine.seed, job.date), rows)

    with open_input(input, output) as file:
        lines = Lines(file, encoding)
        check_holds_request(lines)
        sources = SourceFolders.open(engine)  # Both open first, so that a mistake leaves no empty output file.
        with open_output(output) as rows:
            job = _identify(rows, lines.digest, sources, engine, server, defaults)
            return add_missing_rows(job, sources, engine, rows, "line", lines.count, answer)


def _identify(output: OutputFile, *arguments: Any) -> JobIdentity:
    """A job keeps the format that it began with. `arguments` are those of `JobIdentity.of`."""
    if output.stored_job.get("format") == 1:
        logger.warning(
            "jax-engine 0.1.0 began this output. It recorded neither its kernels nor the contents of --tokenizer, so "
            "those cannot be checked, and CHANGELOG.md lists the lines that this version answers differently"
        )
        return JobIdentity.of_format_1(*arguments)
    job = JobIdentity.of(*arguments).continuing(output.stored_job)
    if output.stored_job or _could_begin(output, job):
        return job
    earlier = JobIdentity.of_format_1(*arguments)  # A partial first row shows its format only by its label.
    return earlier if _could_begin(output, earlier) else job


def _could_begin(output: OutputFile, job: JobIdentity) -> bool:
    """Whether the output's first row, however little of it there is, could be this job's."""
    expected = row_prefix(job, 0)
    return expected.startswith(output.first_row[: len(expected)])


def _answer_lines(job: JobIdentity, lines: Lines, runner: LineRunner, output: OutputFile) -> Iterator[Usage]:
    def write_next_row() -> Usage:
        row = runner.next_row()
        try:
            encoded = row.encode(job)
        except OSError:  # The temporary folder is full. The line has no row yet, so a later run answers it.
            raise
        except Exception as error:  # Parts of a response are made only as they are written.
            row = Row(row.line, row.custom_id, row.path, refusal(error))
            encoded = row.encode(job)
        output.add(row.line.position, encoded, row.error)
        output.flush()
        return Usage(row.tokens, row.cut_short)

    for line in islice(lines, output.rows, None):
        runner.start(line, job.label(line.position))
        while runner.has_row or runner.is_full or output.is_backed_up:
            yield write_next_row()
    while runner.pending_lines:
        yield write_next_row()
