"""Saves a running model as a checkpoint that `LLM` and every command can open.

Each save has a folder of its own, and becomes the checkpoint when the marker file that names it replaces the last one.
Renaming a file is atomic on network file systems too, which cannot swap two folders.

A save's folder holds a marker with its own number only while it is being written, or once it is about to be replaced.
A later save removes only a folder that has such a marker and is not the checkpoint. A copy that the user made has no
marker, or one with another folder's number, so it stays.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from jax_engine.api.instance import ModelInstance
from jax_engine.core import checks
from jax_engine.core.posix import require_posix, try_lock
from jax_engine.weights.folder import MARKER, last_save, save_folder


def local_path(target: str | os.PathLike[str]) -> Path:
    """It is absolute, since the working folder may change before the engine's thread writes."""
    require_posix("saving a checkpoint")
    if not (name := os.fspath(target)) or "://" in name:
        raise ValueError(f"a checkpoint is saved to a local or mounted folder, and {name!r} does not name one")
    return Path(os.path.realpath(os.path.expanduser(name)))


def destination(target: str | os.PathLike[str]) -> Path:
    """The path to save to. It must be new, empty, or a checkpoint that this release can read."""
    path = local_path(target)
    named = os.path.expanduser(target)
    if (path / MARKER).exists():
        last_save(path)
    elif (os.path.lexists(named) or path.exists()) and (not path.is_dir() or any(path.iterdir())):
        raise ValueError(f"{named} holds something other than a jax-engine checkpoint; give a new or empty folder")
    return path


@contextmanager
def _descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Makes the folder if it is new, and keeps other saves out of it."""
    path.mkdir(parents=True, exist_ok=True)
    with _descriptor(path) as lock:
        if not try_lock(lock):
            raise ValueError(f"another save is writing to {path}")
        yield


def flush(*paths: Path) -> None:
    for path in paths:
        with _descriptor(path) as descriptor:
            os.fsync(descriptor)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _disposal_marker(folder: Path) -> dict[str, Any] | None:
    """The marker in a save's folder, if it names that very folder."""
    if folder.is_symlink() or os.path.exists(folder / folder.name):  # A checkpoint may have been saved into another.
        return None
    try:
        marker = checks.json_object(folder / MARKER)
    except (OSError, ValueError):
        return None
    number = marker.get("save")
    return marker if isinstance(number, int) and save_folder(folder.parent, number) == folder else None


def _remove_save(folder: Path, marker: Mapping[str, Any], was_completed: bool) -> None:
    """Removes what a save wrote. Whatever the user added, edited or linked there stays, and then so does the folder."""
    from jax_engine.weights.sources.saved import is_weights_entry

    files = marker.get("files", [])
    digests = marker.get("sha256", {})  # Version 0.1.0 kept no digests.
    folders = {str(parent) for name in files for parent in PurePosixPath(name).parents}

    def is_from_the_save(entry: Path) -> bool:
        name = entry.relative_to(folder).as_posix()
        if entry.is_symlink():
            return False
        if was_completed and name in digests:
            return digests[name] == _digest(entry.read_bytes())
        return name in files or name in folders or is_weights_entry(name)

    for parent, subfolders, names in os.walk(folder, topdown=False):
        for entry in (Path(parent, name) for name in (*names, *subfolders)):
            with suppress(OSError):  # A folder that is not empty stays.
                if is_from_the_save(entry):
                    (os.rmdir if entry.is_dir() else os.unlink)(entry)
    with suppress(OSError):
        (folder / MARKER).unlink()  # It goes last, so that the next save finishes a removal that was killed.
        folder.rmdir()


def _remove_other_saves(path: Path) -> None:
    """Removes the save that was replaced, and whatever a save that failed or was killed left behind."""
    last, _ = last_save(path)
    for folder in list(path.iterdir()):
        if not (marker := _disposal_marker(folder)):
            continue
        if marker["save"] == last:
            (folder / MARKER).unlink()  # It was not replaced after all.
        else:
            _remove_save(folder, marker, was_completed=marker["save"] < last)


def _mark_as_replaced(path: Path, number: int) -> None:
    folder = save_folder(path, number)
    if number and folder.is_dir() and not folder.is_symlink():
        with suppress(PermissionError):  # A folder that the user made read-only stays.
            (folder / MARKER).write_bytes((path / MARKER).read_bytes())


def _publish(path: Path, files: Mapping[str, bytes], write_weights: Callable[[Path], None], version: int) -> None:
    with locked(path), ExitStack() as afterwards:
        (path / MARKER).touch()
        _remove_other_saves(path)
        afterwards.callback(_remove_other_saves, path)
        last, _ = last_save(path)
        number = next(free for free in count(last + 1) if not os.path.lexists(save_folder(path, free)))
        folder = save_folder(path, number)
        digests = {name: _digest(content) for name, content in files.items()}
        marker = {"format_version": version, "save": number, "files": list(files), "sha256": digests}
        # The marker is written first, so that the next save can remove this folder if this one is killed.
        write_files(folder, {MARKER: as_json(marker), **files})
        write_weights(folder)
        flush(*folder.rglob("*"), folder, path)
        _mark_as_replaced(path, last)
        (folder / MARKER).replace(path / MARKER)
        flush(path)


def as_json(values: object) -> bytes:
    return f"{json.dumps(values, indent=2)}\n".encode()


def saved_config(instance: ModelInstance) -> dict[str, Any]:
    """The model's config.json, with the engine's dtype and without the source's quantization_config."""

    def cleaned(config: Mapping[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in config.items() if key not in ("torch_dtype", "quantization_config")}
        if kept.get("text_config"):
            kept["text_config"] = cleaned(kept["text_config"])
        return kept | {"dtype": instance.config.dtype}

    return cleaned(json.loads(instance.files["config.json"]))


def save(instance: ModelInstance, path: str | os.PathLike[str]) -> None:
    # These import JAX, and the command line uses this module to check a path before that slow import.
    from jax_engine.weights.kv_scales import CONFIG_KEY
    from jax_engine.weights.loading import weight_bytes
    from jax_engine.weights.modules import modules_of
    from jax_engine.weights.sources.saved import write_weights
    from jax_engine.weights.sources.saved_matrix import format_version

    def write(folder: Path) -> None:
        store = instance.runner.store
        modules = modules_of(store.unfilled)
        paths = sorted(modules, key=lambda path: -weight_bytes(modules[path]))  # the order in which they will load
        write_weights(folder, ((path, store.canonical(path)) for path in paths), instance.config.quantization)

    target = destination(path)
    kv_scales = instance.runner.store.kv_scales
    config = saved_config(instance) | ({CONFIG_KEY: kv_scales} if kv_scales else {})
    files = instance.files | {"config.json": as_json(config)}
    version = format_version(instance.runner.store.quantized_shapes(), instance.limits.images is not None)
    # On the engine's thread, no update of the weights can land between two modules.
    instance.engine.call(lambda: _publish(target, files, write, version)).result()
