"""Temporary folders that last as long as an object, and that a later process removes if their own was killed.

Ctrl-C kills our commands outright, and Ray does the same to its actors. So a folder in use is told by a lock.
"""

import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from jax_engine.core.posix import try_lock

_PREFIX = "jax-engine-gguf-"
_LOCK = ".lock"
_NO_LOCKS = (ImportError, OSError)  # Windows and some network file systems have none.


def _remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(*_NO_LOCKS):  # This also passes over other users' folders.
            if (folder / _LOCK).is_file():
                with (folder / _LOCK).open("r+b") as lock:
                    if try_lock(lock.fileno()):
                        shutil.rmtree(folder)


def _release(folder: Path, lock: int, owner: int) -> None:
    os.close(lock)
    if os.getpid() == owner:  # A forked process must leave its parent's folder.
        shutil.rmtree(folder, ignore_errors=True)


def folder_for(holder: object) -> Path:
    """Makes a folder that is removed when `holder` is freed, or when Python exits."""
    _remove_abandoned()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    lock, name = tempfile.mkstemp(prefix=".", dir=folder)
    weakref.finalize(holder, _release, folder, lock, os.getpid())
    with suppress(*_NO_LOCKS):
        try_lock(lock)
        os.rename(name, folder / _LOCK)  # The file gets its name only once it is locked.
    return folder
