"""One run of a job: find what is left, answer it, and say how it went."""

import os
import sys
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from tqdm import tqdm

from jax_engine.core.config import EngineConfig
from jax_engine.instance import Instance
from jax_engine.serve.batch.identity import Identity
from jax_engine.serve.batch.lines import Lines, open_lines
from jax_engine.serve.batch.output import Output, open_output
from jax_engine.serve.batch.rows import Row
from jax_engine.serve.batch.window import Window
from jax_engine.serve.config import ServerConfig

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
        self.cut_short += sum(choice["finish_reason"] == "length" for choice in row.body.get("choices", ()))


def run_job(
    input: str, output: str, engine: EngineConfig, server: ServerConfig, defaults: Mapping[str, Any]
) -> Summary:
    """`defaults` are fields of a body, for the lines that leave them out. A finished job loads no model."""
    if os.path.isfile(output) and os.path.samefile(input, output):
        raise ValueError(f"the input and the output are the same file, {output}")
    with open_lines(input) as lines:
        job = Identity.of(lines.digest, engine, server, defaults)
        with open_output(output, job) as rows:
            summary = Summary(lines.count, rows.rows)
            if rows.rows < lines.count:
                with closing(Instance(engine)) as instance:
                    _answer(job, lines, Window(instance, server, defaults, engine.seed), rows, summary)
            rows.sync()
    summary.errors, summary.first_error = rows.errors, rows.first_error
    return summary


def _answer(job: Identity, lines: Lines, window: Window, output: Output, summary: Summary) -> None:
    def write_one() -> None:
        row = window.next_row()
        output.add(row)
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
