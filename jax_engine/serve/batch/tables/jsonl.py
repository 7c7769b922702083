"""Reads and writes a table as JSONL, with an object for each row."""

from collections.abc import Collection, Iterable, Iterator
from typing import IO

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.serve.batch.input import InputFile
from jax_engine.serve.batch.lines import Lines
from jax_engine.serve.batch.tables.cells import Cells, Kind, as_json, json_value
from jax_engine.serve.batch.tables.table import MAX_COLUMNS, Table


def _sort(value: object) -> str:
    """A long integer fits a column of integers, but would lose digits in a column of floats."""
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, int) and abs(value) <= checks.INT64_MAX:
        return "integer" if abs(value) <= 2**53 else "long"
    return "number" if isinstance(value, float) else "text"


def _kind(sorts: set[str]) -> Kind:
    if sorts == {"boolean"}:
        return "boolean"
    if sorts and sorts <= {"integer", "long"}:
        return "integer"
    return "number" if sorts and sorts <= {"integer", "number"} else "text"


class JsonlTable(Table):
    """Its columns are the keys of all its rows, in the order in which they first appear."""

    def __init__(self, input: InputFile, encoding: str) -> None:
        super().__init__(input)
        self.lines = Lines(input, encoding)
        self.count = self.lines.count
        sorts: dict[str, set[str]] = {}
        for _, cells in self.rows():
            for name, value in cells.items():
                sorts.setdefault(name, set()).update(() if value is None else [_sort(value)])
            if len(sorts) > MAX_COLUMNS:
                break
        self._check_names(list(sorts))
        self.columns = {name: _kind(seen) for name, seen in sorts.items()}

    def rows(self, needed: Collection[str] | None = None) -> Iterator[tuple[int, Cells]]:
        for line in self.lines:
            try:
                cells = line.fields()
            except InvalidRequestError as error:
                raise ValueError(f"line {line.number} of {self.path}: {error.message}") from None
            yield line.number, {name: json_value(cell) for name, cell in cells.items()}


def _encoded(cells: Cells) -> bytes:
    """JSON allows these three characters in a string, but some readers take them for the end of a line."""
    text = as_json(cells).replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
    return text.encode(errors="backslashreplace")


def write_jsonl(file: IO[bytes], table: Table, answers: Iterable[Cells]) -> None:
    """A row that was JSON keeps its own text, and so every digit of its numbers."""
    if isinstance(table, JsonlTable):
        objects = (line.raw for line in table.lines)
    else:
        objects = (_encoded(cells) for _, cells in table.rows())
    for raw, answer in zip(objects, answers, strict=True):
        start = raw[:-1].rstrip()
        file.write(start + (b"" if start == b"{" else b", ") + _encoded(answer)[1:] + b"\n")
