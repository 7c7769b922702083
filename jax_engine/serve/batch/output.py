"""The file of a job's rows, which is all its state: the output of a file of requests, or a table's progress.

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
from jax_engine.serve.batch.rows import ROW_START, row_prefix
from jax_engine.serve.protocols.bodies import Json

MAX_WAITING_BYTES = 2**26  # of finished rows that wait for an earlier one
_PIECE_BYTES = 2**20
_FOREIGN = "was not written by jax-engine batch"


def _parse_row(raw: bytes) -> Json:
    with suppress(ValueError, RecursionError):
        if isinstance(row := json.loads(raw), dict):
            return row
    return {}


def refused_output(path: str, reason: str) -> ValueError:
    return ValueError(f"{path} {reason}. It is left as it is; to start again, delete it or name another output")


def holds_no_answer(path: str) -> bool:
    """Whether the file is empty, or has only a job's error rows. Then it is no loss, and must not block another job."""
    with open(path, "rb") as stored:
        while start := stored.read(len(ROW_START)):
            if start != ROW_START or not _parse_row(start + stored.readline()).get("error"):
                return False
    return True


class OutputFile:
    """Checks the rows of earlier runs, and appends new ones in order. Nothing in the file changes until `begin`."""

    def __init__(self, file: FileIO, path: str) -> None:
        self.rows = self.errors = 0  # Both count earlier runs too.
        self.first_error: str | None = None
        self.first_row = b""  # An earlier run wrote it, and may have stopped part of the way through.
        self.stored_job: Json = {}  # from that row, if it is whole
        self._file = file
        self.path = path
        self._waiting: dict[int, tuple[IO[bytes], Json | None]] = {}  # rows and their errors, by position
        self._waiting_bytes = 0
        self._ready = bytearray()  # the next bytes of the file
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
        with open(self.path, "rb") as stored:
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
        self.stored_job = self.stored_job or job.as_json()
        if self._is_regular_file:
            self._file.truncate(self._whole_bytes)

    @property
    def is_backed_up(self) -> bool:
        return self._waiting_bytes > MAX_WAITING_BYTES

    def add(self, position: int, encoded: IO[bytes], error: Json | None) -> None:
        """Takes a row, which `flush` writes once it has all the rows before it. `encoded` is positioned at its end."""
        self._waiting[position] = encoded, error
        self._waiting_bytes += encoded.tell()
        while self.rows in self._waiting:
            encoded, error = self._waiting.pop(self.rows)
            self._waiting_bytes -= encoded.tell()
            encoded.seek(0)
            with encoded:
                while raw := encoded.read(_PIECE_BYTES):
                    self._ready += raw
                    if len(self._ready) >= _PIECE_BYTES:
                        self.flush()
            self._count(error)

    def flush(self) -> None:
        with self._writing():
            while self._ready:
                del self._ready[: os.write(self._file.fileno(), self._ready)]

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
            raise type(error)(f"{self.path} cannot be written ({error.strerror}){advice}") from None

    def _count(self, error: Json | None) -> None:
        self.rows += 1
        if error:
            self.errors += 1
            self.first_error = self.first_error or error["message"]

    def _read_first_row(self) -> None:
        with open(self.path, "rb") as stored:
            start = stored.read(len(ROW_START))
            if not ROW_START.startswith(start):
                self._refuse(_FOREIGN)
            self.first_row = start + stored.readline()
        job = _parse_row(self.first_row).get("job")
        if isinstance(job, dict) and type(job.get("format")) is int:
            self.stored_job = job
        if (format := self.stored_job.get("format", FORMAT)) > FORMAT:
            self._refuse(f"has format {format}, which needs a newer jax-engine than this one, of format {FORMAT}")
        if self.stored_job and holds_no_answer(self.path):
            self.first_row = b""
            self.stored_job = {}

    def _check(self, job: JobIdentity) -> None:
        if self.stored_job and (mismatch := job.mismatch(self.stored_job)):
            self._refuse(mismatch)

    def _refuse(self, reason: str) -> NoReturn:
        raise refused_output(self.path, reason)

    def _refuse_row(self) -> NoReturn:
        if not self.stored_job:
            self._refuse(_FOREIGN)
        raise ValueError(
            f"row {self.rows + 1} of {self.path} is damaged, or is not the one that this job wrote there. "
            f"The file is left as it is; keep only its first {self.rows} rows, and the same command does the rest"
        )


@contextmanager
def open_output(path: str) -> Iterator[OutputFile]:
    with open(path, "ab", buffering=0) as file:
        yield OutputFile(file, path)
