"""The rows of a table's progress file, which holds each answer's cells until the output is written."""

import base64
import io
import json
from collections.abc import Iterator
from typing import IO

import numpy as np

from jax_engine.serve.batch.identity import JobIdentity
from jax_engine.serve.batch.rows import row_prefix
from jax_engine.serve.batch.tables.cells import Cells, Kind

_as_json = json.JSONEncoder(default=lambda vector: base64.b64encode(vector.astype("<f4")).decode()).encode


def encode_row(job: JobIdentity, position: int, cells: list[object], error: object) -> IO[bytes]:
    """`cells` are those of the new columns, in order. The result is positioned at its end."""
    row = {"cells": cells, "error": error} if position else {"cells": cells, "error": error, "job": job.as_json()}
    file = io.BytesIO()
    file.write(row_prefix(job, position) + _as_json(row)[1:].encode() + b"\n")
    return file


def stored_answers(path: str, kinds: dict[str, Kind]) -> Iterator[Cells]:
    """Each row's cells in the new columns, which `kinds` names."""
    vectors = [name for name, kind in kinds.items() if kind == "vector"]
    with open(path, encoding="ascii") as file:
        for line in file:
            cells = dict(zip(kinds, json.loads(line)["cells"], strict=True))
            for name in vectors:
                cells[name] = cells[name] and np.frombuffer(base64.b64decode(cells[name]), "<f4")
            yield cells
