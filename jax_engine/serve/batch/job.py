"""One run of a job: find what is left, answer it, and say how it went."""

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
from jax_engine.serve.batch.identity import Identity
from jax_engine.serve.batch.lines import Lines, open_lines
from jax_engine.serve.batch.output import Output, open_output
from jax_engine.serve.batch.rows import Row, opening
from jax_engine.serve.batch.sources import Sources
from jax_engine.serve.batch.window import Window
from jax_engine.serve.config import ServerConfig
from jax_engine.serve.protocols.refusals import refusal

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOGS = 10  # for progress that goes to a file


@dataclass
class Summary:
    lines: int
    earlier: int  # the lines that earlier runs did
    errors: int = 0  # in the whole file
    first_error: str | None = None
    tokens: Counter[str] = field(default_factory=Counter)  # The rest is of this run alone.
    cut_short: int = 0
    seconds: float = 0.0

    def count(self, row: Row) -> None:
        self.tokens.update(row.body.get("usage"))
        self.cut_short += row.cut_short


def run_job(
    input: str, output: str, engine: EngineConfig, server: ServerConfig, defaults: Mapping[str, Any]
) -> Summary:
    """`defaults` are fields of a body, for the lines that leave them out. A finished job loads no model."""
    if os.path.isfile(output) and os.path.samefile(input, output):
        raise ValueError(f"the input and the output are the same file, {output}")
    with ExitStack() as files:
        lines = files.enter_context(open_lines(input))
        sources = Sources.open(engine)  # A mistake in either leaves no empty output behind.
        rows = files.enter_context(open_output(output))
        job = _identify(rows, lines.digest, sources, engine, server, defaults)
        rows.resume(job)
        summary = Summary(lines.count, rows.rows)
        if rows.rows < lines.count:
            with closing(ModelInstance(engine)) as instance:
                sources.check_unchanged(engine)
                job = job.on_engine(instance)
                rows.begin(job)
                _answer(job, lines, Window(instance, server, defaults, engine.seed, job.date), rows, summary)
        rows.sync()
    summary.errors, summary.first_error = rows.errors, rows.first_error
    return summary


def _identify(output: Output, *facts: Any) -> Identity:
    """A job keeps the format and the date that it began with. `facts` are the arguments of `Identity.of`."""
    if output.stored_job.get("format") == 1:
        logger.warning(
            "jax-engine 0.1.0 began this output. It recorded neither its kernels nor the contents of --tokenizer, so "
            "those cannot be checked, and CHANGELOG.md lists the lines that this version answers differently"
        )
        return Identity.of_format_1(*facts)
    job = Identity.of(*facts)
    if output.stored_job:
        return replace(job, date=output.stored_job.get("date"))
    if _begins(output, job):
        return job
    earlier = Identity.of_format_1(*facts)  # A first row that is torn tells its format only by its label.
    return earlier if _begins(output, earlier) else job


def _begins(output: Output, job: Identity) -> bool:
    expected = opening(job, 0)
    return expected.startswith(output.first_row[: len(expected)])


def _answer(job: Identity, lines: Lines, window: Window, output: Output, summary: Summary) -> None:
    def write_one() -> None:
        row = window.next_row()
        try:
            encoded = row.encode(job)
        except OSError:  # The temporary folder is full. The line has no row yet, so a later run answers it.
            raise
        except Exception as error:  # Parts of a response are made only as they are written.
            row = Row(row.line, row.custom_id, refusal(error))
            encoded = row.encode(job)
        output.add(row, encoded)
        summary.count(row)
        progress.update()

    start = time.perf_counter()
    pace: dict[str, Any] = {} if sys.stderr.isatty() else {"mininterval": _SECONDS_BETWEEN_LOGS}
    # Lines end in bursts, so only the mean rate of the whole run foretells the time left.
    with tqdm(total=lines.count, initial=output.rows, unit="line", smoothing=0, miniters=1, **pace) as progress:
        for line in islice(lines, output.rows, None):
            window.start(line, job.label(line.place))
            while window.has_row or window.is_full or output.is_backed_up:
                write_one()
        while window.lines:
            write_one()
    summary.seconds = time.perf_counter() - start
