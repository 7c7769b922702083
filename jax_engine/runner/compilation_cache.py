"""Turns on JAX's persistent cache of compiled programs, which is one setting for the whole process."""

import logging
import math
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache as jax_cache  # JAX has no public way to learn which entry it could not read.

logger = logging.getLogger(__name__)

_read_entry = jax_cache.get_executable_and_time


def _read_or_drop(key: str, *arguments: Any, **options: Any) -> Any:
    """JAX writes an entry in place and never again, so a kill or a full disk would spoil one for good."""
    try:
        return _read_entry(key, *arguments, **options)
    except Exception as error:  # Each decompressor, and XLA, has a type of its own.
        logger.info("A compiled step in compilation_cache_dir is unreadable, and is compiled again: %s", error)
        with suppress(OSError):
            (jax_cache._cache._path / f"{key}-cache").unlink()  # type: ignore[union-attr]
        return None, None


def _prepare(given: str) -> tuple[str | None, bool]:
    """The folder, if there is one to read, and whether it can be written."""
    if "://" in given:  # JAX also takes a bucket's address.
        return given, True
    folder = None
    try:
        path = Path(given).expanduser().resolve()  # The program may change its working folder later.
        os.makedirs(path, exist_ok=True)
        folder = str(path)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:  # The second is for a user who has no home.
        logger.warning("Compiled steps will not be kept, since compilation_cache_dir cannot be written: %s", error)
        return folder, False
    return folder, True


def use_compilation_cache(given: str) -> None:
    """A folder that cannot be written is still read, as when an image or a volume holds one that is ready."""
    folder, is_writable = _prepare(given)
    current = jax.config.values["jax_compilation_cache_dir"]
    if folder is None and current != given:  # They are equal when JAX has taken the same name from its variable.
        return
    if folder != current:
        jax.config.update("jax_compilation_cache_dir", folder)
        jax_cache.reset_cache()  # Or JAX keeps to the first folder that it used.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0 if is_writable else math.inf)
    jax_cache.get_executable_and_time = _read_or_drop  # type: ignore[assignment]
