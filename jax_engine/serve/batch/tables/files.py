"""Chooses the reader and the writer of a format. Only a job on Parquet imports pyarrow."""

from collections.abc import Callable, Iterable
from typing import IO

from jax_engine.serve.batch.input import InputFile
from jax_engine.serve.batch.tables.cells import Cells, Kind
from jax_engine.serve.batch.tables.delimited import DelimitedTable
from jax_engine.serve.batch.tables.delimited_writer import write_delimited
from jax_engine.serve.batch.tables.jsonl import JsonlTable, write_jsonl
from jax_engine.serve.batch.tables.options import FileOptions
from jax_engine.serve.batch.tables.table import Table


def read_table(
    input: InputFile, formats: tuple[str, str], options: FileOptions, check_header: Callable[[list[str]], object]
) -> Table:
    """`formats` are the input's and the output's. `check_header` raises ValueError if a needed column is missing."""
    if formats[0] == "jsonl":
        return JsonlTable(input, options.encoding)
    if formats[0] == "parquet":
        from jax_engine.serve.batch.tables.parquet import ParquetTable

        return ParquetTable(input, as_values=formats[1] != "parquet")
    return DelimitedTable(input, formats[0], options.encoding, options.delimiter, check_header)


def write_table(file: IO[bytes], format: str, table: Table, added: dict[str, Kind], answers: Iterable[Cells]) -> None:
    """Writes the table's rows, each with its answer's cells in the `added` columns."""
    if format == "jsonl":
        write_jsonl(file, table, answers)
    elif format == "parquet":
        from jax_engine.serve.batch.tables.parquet import write_parquet

        write_parquet(file, table, added, answers)
    else:
        write_delimited(file, table, added, answers, format)
