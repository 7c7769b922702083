"""Reads and writes Parquet, a few thousand rows at a time."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from jax_engine.serve.batch.input import InputFile
from jax_engine.serve.batch.tables.cells import Cells, Kind, as_text, json_value
from jax_engine.serve.batch.tables.table import Table

_MAX_BATCH_ROWS = 2048
_BATCH_BYTES = 2**24
_READ_BYTES = 2**16  # Without a buffer, pyarrow reads a row group's whole column at once.
_TYPES: dict[Kind, Any] = {
    "text": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "texts": pa.list_(pa.string()),
    "integers": pa.list_(pa.int64()),
    "numbers": pa.list_(pa.float64()),
    "booleans": pa.list_(pa.bool_()),
    "vector": pa.list_(pa.float32()),
}


def _json_values(column: Any) -> list[Any]:
    """An Arrow array as JSON's values."""
    if pa.types.is_float32(column.type):  # Python would show 0.1 as 0.10000000149011612.
        column = column.cast(pa.string()).cast(pa.float64())
    elif getattr(column.type, "unit", None) == "ns" and not pa.types.is_duration(column.type):
        # Python's times have no nanoseconds. Arrow's text has nine places, even if they are all zero.
        return [text and text.replace(".000000000", "") for text in column.cast(pa.string()).to_pylist()]
    return list(map(json_value, column.to_pylist()))


class ParquetTable(Table):
    """Its columns go to a Parquet output as they are, and become Python's values only for a prompt or a text file."""

    unit = "row"

    def __init__(self, input: InputFile, as_values: bool) -> None:
        """`as_values` says that all the cells will be needed as Python's values."""
        super().__init__(input)
        with self._reading():
            self._file = pq.ParquetFile(input.file, buffer_size=_READ_BYTES, pre_buffer=False)
            self.schema = self._file.schema_arrow
        self._check_names(self.schema.names)
        self.columns = dict.fromkeys(self.schema.names, "text")  # No writer asks, since `schema` has their types.
        metadata = self._file.metadata
        self.count = metadata.num_rows
        size = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
        self._batch_rows = min(_MAX_BATCH_ROWS, _BATCH_BYTES * self.count // max(size, 1) + 1)
        for _ in self.rows() if as_values else self.batches():
            pass

    def batches(self, names: Sequence[str] | None = None) -> Iterator[Any]:
        with self._reading():
            yield from self._file.iter_batches(self._batch_rows, columns=names, use_threads=False)

    def rows(self, needed: Collection[str] | None = None) -> Iterator[tuple[int, Cells]]:
        names = [name for name in self.columns if needed is None or name in needed]
        number = 0
        for batch in self.batches(names):
            with self._reading():
                columns = [_json_values(batch.column(name)) for name in names]
            for values in zip(*columns, strict=True):
                number += 1
                yield number, dict(zip(names, values, strict=True))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise ValueError(f"{self.path} cannot be read as Parquet: {error}") from None


def _text(value: object) -> str | None:
    """JSON can escape half of a character, which UTF-8 cannot hold."""
    return None if value is None else as_text(value).encode(errors="backslashreplace").decode()


def arrow_columns(rows: Sequence[Cells], kinds: dict[str, Kind]) -> list[Any]:
    arrays = []
    for name, kind in kinds.items():
        values = [row.get(name) for row in rows]
        arrays.append(pa.array(list(map(_text, values)) if kind == "text" else values, _TYPES[kind]))
    return arrays


def _fields(kinds: dict[str, Kind]) -> list[Any]:
    return [pa.field(name, _TYPES[kind]) for name, kind in kinds.items()]


def _input_arrays(table: Table) -> Iterator[list[Any]]:
    """The input's columns, a batch of rows at a time."""
    if isinstance(table, ParquetTable):
        yield from (batch.columns for batch in table.batches())
        return
    rows: list[Cells] = []
    size = 0
    for _, cells in table.rows():
        rows.append(cells)
        size += sum(len(as_text(value)) for value in cells.values())
        if len(rows) == _MAX_BATCH_ROWS or size >= _BATCH_BYTES:
            yield arrow_columns(rows, table.columns)
            rows = []
            size = 0
    if rows:
        yield arrow_columns(rows, table.columns)


def write_parquet(file: IO[bytes], table: Table, added: dict[str, Kind], answers: Iterable[Cells]) -> None:
    source = table.schema if isinstance(table, ParquetTable) else pa.schema(_fields(table.columns))
    schema = pa.schema([*source, *_fields(added)], source.metadata)
    remaining = iter(answers)
    with pq.ParquetWriter(file, schema) as writer:
        for arrays in _input_arrays(table):
            new_arrays = arrow_columns(list(islice(remaining, len(arrays[0]))), added)
            writer.write_batch(pa.RecordBatch.from_arrays([*arrays, *new_arrays], schema=schema))
