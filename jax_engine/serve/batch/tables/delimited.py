"""Reads CSV and TSV. Every cell is text, so a leading zero or a long id comes back as it was."""

import codecs
import csv
import io
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import IO, NamedTuple

from jax_engine.core import checks
from jax_engine.serve.batch.input import InputFile
from jax_engine.serve.batch.tables.cells import Cells
from jax_engine.serve.batch.tables.table import Table
from jax_engine.serve.listening import MAX_REQUEST_BYTES

logger = logging.getLogger(__name__)

DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}  # those that are tried, the likeliest first
_MAX_ROWS_ABOVE_HEADER = 100
_ENCODING_ADVICE = "name its encoding with --encoding, such as cp1252 for Excel's CSV or utf-16 for its Unicode text"


class _Header(NamedTuple):
    """A row that may be the header, and how the file was split to find it."""

    delimiter: str
    line: int
    cells: list[str]
    rows_above: int  # that are not empty
    next_cells: Sequence[str] = ()  # of the next row that is not empty

    @property
    def is_split(self) -> bool:
        """Whether the delimiter also splits the next row, which a comma in a title or in a lone cell does not."""
        return _filled(self.cells) > 1 and len(self.next_cells) > 1

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each delimiter, as people type it."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:] if cell)


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


class DelimitedTable(Table):
    """The header is the first row that names the columns that the job needs, which also tells the delimiter."""

    def __init__(
        self,
        input: InputFile,
        format: str,
        encoding: str,
        delimiter: str | None,
        check_header: Callable[[list[str]], object],
    ) -> None:
        """`check_header` raises a ValueError for names that lack a column that the job needs."""
        super().__init__(input)
        csv.field_size_limit(MAX_REQUEST_BYTES)
        self.format = format
        self._encoding = encoding
        self._text = io.TextIOWrapper(input.file, encoding, newline="")
        # Excel takes a file for UTF-8 only if it has this mark, so the output has one unless the input did without.
        self.needs_mark = codecs.lookup(encoding).name != "utf-8" or _has_mark(input.file)
        self._header = self._find_header(delimiter or DELIMITERS[format], check_header)
        self.delimiter = self._header.delimiter
        self._names = next(cells for line, cells in self._body_records() if line == self._header.line)
        self._survey()

    def rows(self, needed: Collection[str] | None = None) -> Iterator[tuple[int, Cells]]:
        kept = [(index, name) for index, name in self._kept.items() if needed is None or name in needed]
        for line, cells in self._body():
            yield line, {name: cells[index] if index < len(cells) else "" for index, name in kept}

    def _lines(self) -> Iterator[str]:
        self._text.seek(0)
        try:
            for text in iter(partial(self._text.readline, MAX_REQUEST_BYTES + 1), ""):
                if len(text) > MAX_REQUEST_BYTES:
                    raise csv.Error(f"a line may have at most {MAX_REQUEST_BYTES} characters")
                yield text.removeprefix("\ufeff")  # Files that were joined have a byte-order mark each.
        except UnicodeError as error:
            place = ""
            if isinstance(error, UnicodeDecodeError):
                place = f" at {error.object[max(error.start - 20, 0) : error.end + 20]!r}"
            raise ValueError(f"{self.path} is not {self._encoding} text{place}; {_ENCODING_ADVICE}") from None

    def _records(self, delimiter: str, is_spaced: bool = False, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        """Each row, with the line that it begins on."""
        reader = csv.reader(self._lines(), delimiter=delimiter, skipinitialspace=is_spaced, strict=strict)
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"line {line} of {self.path} cannot be read ({error}). A cell that begins with a quote must end with "
                "one, and each quote inside it must be doubled"
            ) from None

    def _body_records(self) -> Iterator[tuple[int, list[str]]]:
        return self._records(self._header.delimiter, self._header.is_spaced)

    def _body(self) -> Iterator[tuple[int, list[str]]]:
        """The rows under the header, without empty ones, and without the further headers of files that were joined."""
        for line, cells in self._body_records():
            is_header = cells == self._names and len(cells) > 1
            if line > self._header.line and not is_header and any(map(str.strip, cells)):
                yield line, cells

    def _candidates(self, delimiter: str) -> list[_Header]:
        """The rows above which there could be only a title: narrower rows, or any that an empty row sets apart."""
        headers: list[_Header] = []
        widest = 0
        rows_above = 0
        for line, cells in islice(self._records(delimiter, strict=False), _MAX_ROWS_ABOVE_HEADER + 1):
            filled = _filled(cells)
            if filled and headers and not headers[-1].next_cells:
                headers[-1] = headers[-1]._replace(next_cells=cells)
            if filled > widest:
                headers.append(_Header(delimiter, line, cells, rows_above))
            widest = max(widest, filled) if filled else 0
            rows_above += bool(filled)
        return headers

    def _find_header(self, delimiters: str, check_header: Callable[[list[str]], object]) -> _Header:
        candidates = [header for delimiter in delimiters for header in self._candidates(delimiter)]
        if not candidates:
            raise ValueError(f"{self.path} has no rows")
        if any("\0" in cell for cell in candidates[0].cells):
            raise ValueError(f"{self.path} is not {self._encoding} text, since it has zero bytes; {_ENCODING_ADVICE}")
        fitting = []
        # A title can be the name of a column, so a row that heads several columns comes first.
        for header in sorted(candidates, key=lambda header: (not header.is_split, header.line)):
            with suppress(ValueError):
                check_header([cell.strip(' "') if header.is_spaced else cell for cell in header.cells])
                fitting.append(header)
        if fitting:
            self._refuse_ambiguity(*fitting)
            return fitting[0]
        first_lines = [header for header in candidates if header.rows_above < 5]
        likeliest = max(first_lines, key=lambda header: (_filled(header.cells) > 1, -header.line, len(header.cells)))
        try:
            check_header(likeliest.cells)  # It says what is missing.
        except ValueError as error:
            raise ValueError(f"with line {likeliest.line} of {self.path} as the header, {error}") from None
        return likeliest

    def _refuse_ambiguity(self, header: _Header, *others: _Header) -> None:
        place = f"line {header.line} of {self.path}"
        if any(other.line == header.line and other.is_split for other in others):
            raise ValueError(f"{place} names the columns with either of two separators; choose one with --delimiter")
        if _filled(header.cells) == 1 and "".join(header.next_cells).casefold() == "".join(header.cells).casefold():
            raise ValueError(f"{place} and the row under it could each be the header; delete it if it is a title")

    def _survey(self) -> None:
        """Counts and checks the rows. A column with neither a name nor a value is a spreadsheet's padding."""
        width = len(self._names)
        padding = {index for index, name in enumerate(self._names) if not name.strip()}
        named_width = max(set(range(width)) - padding, default=-1) + 1
        short_rows = 0
        first_short = 0
        self.count = 0
        for line, cells in self._body():
            # A value past the last name more likely comes from a cell that was split than from a column with no name.
            if _filled(cells[named_width:]):
                raise ValueError(
                    f"line {line} of {self.path} has more cells than the {named_width} that line {self._header.line} "
                    f"names. Put quotes around a cell that holds {checks.shown(self.delimiter)}, name every column, "
                    "or give the file's own separator as --delimiter"
                )
            if len(cells) < named_width:
                short_rows += 1
                first_short = first_short or line
            padding -= {index for index in padding if index < len(cells) and cells[index].strip()}
            self.count += 1
        self._kept = {index: name for index, name in enumerate(self._names) if index not in padding}
        self._check_names(self._kept.values())
        self.columns = dict.fromkeys(self._kept.values(), "text")
        if self._header.rows_above:
            logger.warning("The header of %s is line %d. What is above it is left out", self.path, self._header.line)
        if short_rows:
            message = "%s has rows with fewer cells than its header: %d, from line %d. The missing cells are empty"
            logger.warning(message, self.path, short_rows, first_short)


def _has_mark(file: IO[bytes]) -> bool:
    file.seek(0)
    return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
