"""Where a table's output goes. It appears whole or not at all, since a Parquet file cannot be appended to.

Until then the answers are in OUTPUT.progress. Afterwards a small receipt, .OUTPUT.done, tells which job wrote it.
"""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from jax_engine.core import checks
from jax_engine.serve.batch.identity import JobIdentity
from jax_engine.serve.batch.job import Summary
from jax_engine.serve.batch.output import OutputFile, holds_no_answer, open_output, refused_output
from jax_engine.serve.protocols.bodies import Json
from jax_engine.weights.fingerprint import whole_digest

Write = Callable[[IO[bytes]], None]


class PipeDestination:
    """A pipe or a terminal, which cannot be resumed."""

    def __init__(self, file: IO[bytes], progress: OutputFile) -> None:
        self._file = file
        self.progress = progress

    def earlier_summary(self, job: JobIdentity) -> Summary | None:
        return None

    def finish(self, write: Write, summary: Summary) -> None:
        write(self._file)


class FileDestination:
    """The lock on the progress file also guards the others."""

    def __init__(self, path: Path, progress: OutputFile) -> None:
        self.progress = progress
        self._path = path
        self._receipt = path.with_name(f".{path.name}.done")

    def earlier_summary(self, job: JobIdentity) -> Summary | None:
        """If this job has written the output already, it returns a summary. Another job's answers are refused."""
        if not self._path.exists() or holds_no_answer(str(self._path)):
            return None
        receipt: Json = {}
        with suppress(ValueError):
            receipt = checks.json_object(self._receipt)
        if receipt.get("output") != whole_digest(self._path).hex():
            raise refused_output(str(self._path), "exists, and is not as jax-engine batch wrote it for a table")
        if receipt["errors"] == receipt["rows"]:
            return None
        if mismatch := job.mismatch(receipt["job"]):
            raise refused_output(str(self._path), mismatch)
        os.unlink(self.progress.path)
        return Summary("row", receipt["rows"], receipt["rows"], receipt["errors"], receipt["first_error"])

    def finish(self, write: Write, summary: Summary) -> None:
        """The next run can go on from a kill between any two of these steps."""
        unfinished = self._path.with_name(f".{self._path.name}.part")
        try:
            with unfinished.open("wb") as file:
                write(file)
                _sync(file)
            counts = {"rows": summary.total, "errors": summary.errors, "first_error": summary.first_error}
            receipt = {"job": self.progress.stored_job, "output": whole_digest(unfinished).hex(), **counts}
            self._path.unlink(missing_ok=True)  # It holds no answer, but only the old receipt says so.
            with self._receipt.open("wb") as file:
                file.write(json.dumps(receipt).encode())
                _sync(file)
            unfinished.replace(self._path)
        except OSError as error:
            advice = "once it can be, the same command finishes the job"
            raise type(error)(f"{self._path} cannot be written ({error.strerror or error}); {advice}") from None
        finally:
            unfinished.unlink(missing_ok=True)
        os.unlink(self.progress.path)


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file)


@contextmanager
def open_destination(output: str) -> Iterator[PipeDestination | FileDestination]:
    """A run that ends with no answer leaves no progress file."""
    if output.startswith(("/dev/stdout", "/dev/fd/")) or (os.path.exists(output) and not os.path.isfile(output)):
        with (
            open(output, "ab") as file,
            tempfile.NamedTemporaryFile() as scratch,
            open_output(scratch.name) as progress,
        ):
            yield PipeDestination(file, progress)
        return
    path = Path(os.path.realpath(output) if os.path.islink(output) else output)
    if not path.parent.is_dir():
        raise ValueError(f"the folder {path.parent} of the output does not exist")
    with open_output(f"{path}.progress") as progress:
        try:
            yield FileDestination(path, progress)
        finally:
            with suppress(FileNotFoundError):
                if holds_no_answer(progress.path):
                    os.unlink(progress.path)
