"""Writes CSV and TSV that a spreadsheet can open without running any of the model's text."""

import codecs
import re
from collections.abc import Iterable
from typing import IO

from jax_engine.serve.batch.tables.cells import Cells, Kind, as_text
from jax_engine.serve.batch.tables.delimited import DELIMITERS, DelimitedTable
from jax_engine.serve.batch.tables.table import Table

# A spreadsheet may trim a cell before it looks at the first character. A plain number is no formula.
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\u200b\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


def _inert(value: object) -> str:
    """The value as a cell that a spreadsheet will not run. An apostrophe is how spreadsheets themselves mark text."""
    text = as_text(value)
    is_formula = isinstance(value, str) and _FORMULA.match(text) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def write_delimited(
    file: IO[bytes], table: Table, added: dict[str, Kind], answers: Iterable[Cells], format: str
) -> None:
    """Cells that came from such a file go back as they were. Any other text is kept from becoming a formula."""

    def write_row(cells: Iterable[str]) -> None:
        quoted = ('"' + cell.replace('"', '""') + '"' if needs_quotes(cell) else cell for cell in cells)
        file.write((delimiter.join(quoted) + "\r\n").encode(errors="backslashreplace"))

    source = table if isinstance(table, DelimitedTable) else None
    delimiter = source.delimiter if source and source.format == format else DELIMITERS[format][0]
    # `csv.writer` quotes only its own delimiter. A spreadsheet may split at any of these, and find a formula in "a;=1".
    needs_quotes = re.compile(f'[",;\t\r\n{re.escape(delimiter)}]').search
    copied = as_text if source else _inert
    if source and source.needs_mark:
        file.write(codecs.BOM_UTF8)
    write_row([*map(copied, table.columns), *map(_inert, added)])
    for (_, cells), answer in zip(table.rows(), answers, strict=True):
        write_row([*(copied(cells.get(name)) for name in table.columns), *map(_inert, answer.values())])
