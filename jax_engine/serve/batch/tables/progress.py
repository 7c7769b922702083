"""The rows of a table's progress file, which holds each answer's cells until the output is written."""

import io
import json
from collections.abc import Collection, Iterator
from typing import IO

from jax_engine.serve.batch.identity import JobIdentity
from jax_engine.serve.batch.rows import row_prefix
from jax_engine.serve.batch.tables.cells import Cells


def encode_row(job: JobIdentity, position: int, cells: list[object], error: object) -> IO[bytes]:
    """`cells` are those of the new columns, in order. The result is positioned at its end."""
    row = {"cells": cells, "error": error} if position else {"cells": cells, "error": error, "job": job.as_json()}
    file = io.BytesIO()
    file.write(row_prefix(job, position) + json.dumps(row)[1:].encode() + b"\n")
    return file


def stored_answers(path: str, names: Collection[str]) -> Iterator[Cells]:
    """Each row's cells in the new columns, which have these `names`."""
    with open(path, encoding="ascii") as file:
        for line in file:
            yield dict(zip(names, json.loads(line)["cells"], strict=True))
