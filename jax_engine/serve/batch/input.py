"""The input file, which is read several times and must not change meanwhile."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


class InputFile:
    """An open file of bytes that can be read again from its start."""

    def __init__(self, file: Any, path: str) -> None:
        self.file = file
        self.path = path
        self._stamp = self._current_stamp()

    def digest(self) -> str:
        self.file.seek(0)
        return hashlib.file_digest(self.file, "sha256").hexdigest()

    def check_unchanged(self) -> None:
        """If the file changed, the output would hold answers to other lines than its digest says."""
        if self._current_stamp() != self._stamp:
            raise ValueError(f"{self.path} changed while it was being read")

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.file.fileno())
        return status.st_size, status.st_mtime_ns


@contextmanager
def open_input(path: str, output: str) -> Iterator[InputFile]:
    """A pipe can be read only once, so it is copied to a temporary file."""
    if os.path.isfile(output) and os.path.samefile(path, output):
        raise ValueError(f"the input and the output are the same file, {output}")
    with ExitStack() as stack:
        file: Any = stack.enter_context(open(path, "rb"))
        if not file.seekable():
            pipe = file
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.flush()
        yield InputFile(file, path)
