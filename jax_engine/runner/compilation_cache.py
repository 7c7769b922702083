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
    """Deletes an unreadable entry. JAX writes an entry in place and only once, so a kill could spoil one for good."""
    try:
        return _read_entry(key, *arguments, **options)
    except Exception as error:  # Each decompressor, and XLA, has a type of its own.
        logger.info("A compiled step in compilation_cache_dir is unreadable, and is compiled again: %s", error)
        with suppress(OSError):
            (jax_cache._cache._path / f"{key}-cache").unlink()  # type: ignore[union-attr]
        return None, None


def _prepare(setting: str) -> tuple[str | None, bool]:
    """Creates the folder. Returns its path, or None if it could not be made, and whether it can be written."""
    if "://" in setting:  # JAX also takes a bucket's address.
        return setting, True
    folder = None
    try:
        path = Path(setting).expanduser().resolve()  # The program may change its working folder later.
        os.makedirs(path, exist_ok=True)
        folder = str(path)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:  # `expanduser` raises the second if the user has no home folder.
        logger.warning("Compiled steps will not be kept, since compilation_cache_dir cannot be written: %s", error)
        return folder, False
    return folder, True


def use_compilation_cache(setting: str) -> None:
    """A folder that cannot be written is still read, as when an image or a volume holds one that is ready."""
    folder, is_writable = _prepare(setting)
    current = jax.config.values["jax_compilation_cache_dir"]
    # If JAX took the same unusable name from its environment variable, its cache must still be turned off.
    if folder is None and current != setting:
        return
    if folder != current:
        jax.config.update("jax_compilation_cache_dir", folder)
        jax_cache.reset_cache()  # Otherwise JAX keeps to the first folder that it used.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0 if is_writable else math.inf)
    jax_cache.get_executable_and_time = _read_or_drop  # type: ignore[assignment]
