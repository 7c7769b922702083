"""Temporary folders that last as long as an object, and that a later process removes if their own was killed.

Ctrl-C kills our commands outright, and Ray does the same to its actors. So a folder in use is told by a lock.
"""

import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

_PREFIX = "jax-engine-gguf-"
_LOCK = ".lock"
_NOT_LOCKED = (ImportError, OSError)  # Windows and some network file systems have no locks.


def _lock(descriptor: int) -> None:
    """Raises if another holds the lock. The system frees a lock when its holder dies."""
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(*_NOT_LOCKED):  # The folder is in use, or is another user's.
            if (folder / _LOCK).is_file():
                with (folder / _LOCK).open("r+b") as lock:
                    _lock(lock.fileno())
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
    with suppress(*_NOT_LOCKED):
        _lock(lock)
        os.rename(name, folder / _LOCK)  # The file gets its name only once it is locked.
    return folder
