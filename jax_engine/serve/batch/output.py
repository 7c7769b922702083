"""The output file, which is all the state that a job has.

Rows are only appended, and in the input's order. So whenever a run stops, the file is a prefix of the finished one.
"""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from typing import IO, NoReturn

from jax_engine.core.posix import try_lock
from jax_engine.serve.batch.identity import FORMAT, JobIdentity
from jax_engine.serve.batch.rows import ROW_START, Row, row_prefix
from jax_engine.serve.protocols.bodies import Json

MAX_WAITING_BYTES = 2**26  # of finished rows that wait for an earlier one
_PIECE_BYTES = 2**20
_FOREIGN = "was not written by jax-engine batch"


def _parse_row(raw: bytes) -> Json:
    with suppress(ValueError, RecursionError):
        if isinstance(row := json.loads(raw), dict):
            return row
    return {}


class OutputFile:
    """Checks the rows of earlier runs, and appends new ones in order. Nothing in the file changes until `begin`."""

    def __init__(self, file: FileIO, path: str) -> None:
        self.rows = self.errors = 0  # Both count earlier runs too.
        self.first_error: str | None = None
        self.first_row = b""  # An earlier run wrote it, and may have stopped part of the way through.
        self.stored_job: Json = {}  # from that row, if it is whole
        self._file = file
        self._path = path
        self._waiting: dict[int, tuple[IO[bytes], Json | None]] = {}  # rows and their errors, by position
        self._waiting_bytes = 0
        self._whole_bytes = 0  # of the rows that earlier runs finished
        self._is_regular_file = stat.S_ISREG(os.fstat(file.fileno()).st_mode)  # A pipe or a terminal cannot be resumed.
        if self._is_regular_file:
            if not try_lock(file.fileno()):
                raise ValueError(f"{path} is being written by a run that is still alive")
            self._read_first_row()

    def resume(self, job: JobIdentity) -> None:
        """Counts the rows that are there, which must all be this job's."""
        if not self.first_row:
            return
        self._check(job)
        with open(self._path, "rb") as stored:
            while start := stored.read(len(expected := row_prefix(job, self.rows))):
                if not expected.startswith(start):
                    self._refuse_row()
                raw = start + stored.readline()
                if not raw.endswith(b"\n"):
                    return
                if not self.stored_job or "error" not in (row := _parse_row(raw)):
                    self._refuse_row()
                self._count(row["error"])
                self._whole_bytes += len(raw)

    def begin(self, job: JobIdentity) -> None:
        """Drops a partial last row. By now `job` describes the loaded engine, which must match the stored one too."""
        self._check(job)
        if self._is_regular_file:
            self._file.truncate(self._whole_bytes)

    @property
    def is_backed_up(self) -> bool:
        return self._waiting_bytes > MAX_WAITING_BYTES

    def add(self, row: Row, encoded: IO[bytes]) -> None:
        """Writes the row as soon as all the rows before it have been written."""
        self._waiting[row.line.position] = encoded, row.error
        self._waiting_bytes += encoded.tell()
        while self.rows in self._waiting:
            encoded, error = self._waiting.pop(self.rows)
            self._waiting_bytes -= encoded.tell()
            encoded.seek(0)
            with encoded, self._writing():
                while raw := encoded.read(_PIECE_BYTES):
                    while raw:
                        raw = raw[os.write(self._file.fileno(), raw) :]
            self._count(error)

    def sync(self) -> None:
        if self._is_regular_file:
            with self._writing():
                os.fsync(self._file)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = "; once it can be, the same command finishes the job" if self._is_regular_file else ""
            raise type(error)(f"{self._path} cannot be written ({error.strerror}){advice}") from None

    def _count(self, error: Json | None) -> None:
        self.rows += 1
        if error:
            self.errors += 1
            self.first_error = self.first_error or error["message"]

    def _read_first_row(self) -> None:
        with open(self._path, "rb") as stored:
            start = stored.read(len(ROW_START))
            if not ROW_START.startswith(start):
                self._refuse(_FOREIGN)
            self.first_row = start + stored.readline()
        job = _parse_row(self.first_row).get("job")
        if isinstance(job, dict) and type(job.get("format")) is int:
            self.stored_job = job
        if (format := self.stored_job.get("format", FORMAT)) > FORMAT:
            self._refuse(f"has format {format}, which needs a newer jax-engine than this one, of format {FORMAT}")

    def _check(self, job: JobIdentity) -> None:
        if self.stored_job and (mismatch := job.mismatch(self.stored_job)):
            self._refuse(mismatch)

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"{self._path} {reason}. It is left as it is; to start again, name another output")

    def _refuse_row(self) -> NoReturn:
        if not self.stored_job:
            self._refuse(_FOREIGN)
        raise ValueError(
            f"row {self.rows + 1} of {self._path} is damaged, or is not the one that this job wrote there. "
            f"The file is left as it is; keep only its first {self.rows} rows, and the same command does the rest"
        )


@contextmanager
def open_output(path: str) -> Iterator[OutputFile]:
    with open(path, "ab", buffering=0) as file:
        yield OutputFile(file, path)
