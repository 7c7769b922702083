"""The output file, which is all the state that a job has.

Rows are only appended, and in the input's order. So whenever a run stops, the file is the start of the finished one.
"""

import fcntl
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from typing import NoReturn

from jax_engine.serve.batch.identity import Identity
from jax_engine.serve.batch.rows import Row, opening
from jax_engine.serve.openai.bodies import Json

MAX_WAITING_BYTES = 2**26  # of rows that are ready before an earlier one is
_LONGEST_FOREIGN_LINE = 2**26  # What is read of a first line that does not begin like a row.


def _parsed(raw: bytes) -> Json:
    with suppress(ValueError, RecursionError):
        if isinstance(row := json.loads(raw), dict):
            return row
    return {}


class Output:
    def __init__(self, file: FileIO, path: str, job: Identity) -> None:
        self.rows = self.errors = 0  # Both count earlier runs too.
        self.first_error: str | None = None
        self._file, self._path, self._job = file, path, job
        self._waiting: dict[int, tuple[bytes, Json | None]] = {}  # by place, with its error
        self._waiting_bytes = 0
        self._is_stored = stat.S_ISREG(os.fstat(file.fileno()).st_mode)  # A pipe or a terminal cannot be resumed.
        if self._is_stored:
            self._lock()
            self._resume()

    @property
    def is_backed_up(self) -> bool:
        return self._waiting_bytes > MAX_WAITING_BYTES

    def add(self, row: Row) -> None:
        raw = row.encode(self._job)
        self._waiting[row.line.place] = raw, row.error
        self._waiting_bytes += len(raw)
        while self.rows in self._waiting:
            raw, error = self._waiting.pop(self.rows)
            self._waiting_bytes -= len(raw)
            with self._writing():
                while raw:
                    raw = raw[os.write(self._file.fileno(), raw) :]
            self._count(error)

    def sync(self) -> None:
        if self._is_stored:
            with self._writing():
                os.fsync(self._file)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = "; once it can be, the same command finishes the job" if self._is_stored else ""
            raise type(error)(f"{self._path} cannot be written ({error.strerror}){advice}") from None

    def _count(self, error: Json | None) -> None:
        self.rows += 1
        if error:
            self.errors += 1
            self.first_error = self.first_error or error["message"]

    def _lock(self) -> None:
        """The system frees the lock however its holder ends, so none is ever stale."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"{self._path} is being written by a run that is still alive") from None

    def _resume(self) -> None:
        """Changes nothing unless every row is this job's."""
        with open(self._path, "rb") as stored:
            while start := stored.read(len(expected := opening(self._job, self.rows))):
                if not expected.startswith(start):
                    self._refuse(start + stored.readline(_LONGEST_FOREIGN_LINE))
                raw = start + stored.readline()
                if not raw.endswith(b"\n"):
                    self._file.truncate(stored.tell() - len(raw))
                    return
                if "error" not in (row := _parsed(raw)):
                    self._refuse(raw)
                self._count(row["error"])

    def _refuse(self, raw: bytes) -> NoReturn:
        if not self.rows and (objection := self._job.objection(_parsed(raw).get("job"))):
            raise ValueError(f"{self._path} {objection}. It is left as it is; name another output, or delete it")
        raise ValueError(
            f"row {self.rows + 1} of {self._path} is damaged, or is not the one that this job wrote there. "
            f"The file is left as it is; keep only its first {self.rows} rows, and the same command does the rest"
        )


@contextmanager
def open_output(path: str, job: Identity) -> Iterator[Output]:
    with open(path, "ab", buffering=0) as file:
        yield Output(file, path, job)
