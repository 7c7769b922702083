"""Saves a running model as a checkpoint that `LLM` and every command can open.

Each save has a folder of its own, and becomes the checkpoint when the marker file that names it replaces the last one.
Renaming a file is atomic on network file systems too, which cannot swap two folders.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jax_engine.instance import Instance
from jax_engine.model.folder import FORMAT_VERSION, MARKER, last_save, save_folder


def destination(given: str | os.PathLike[str]) -> Path:
    """Refuses a place that holds anything but a checkpoint that this release can read."""
    if not (name := os.fspath(given)) or "://" in name:
        raise ValueError(f"a checkpoint is saved to a local or mounted folder, and {name!r} does not name one")
    path = Path(name).expanduser()
    if (path / MARKER).exists():
        last_save(path)
    elif os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
        raise ValueError(f"{path} holds something other than a jax-engine checkpoint; give a new or empty folder")
    return path


@contextmanager
def _descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _flush(*paths: Path) -> None:
    for path in paths:
        with _descriptor(path) as descriptor:
            os.fsync(descriptor)


def _remove_other_saves(path: Path) -> None:
    """A save that was killed leaves either its own folder or the one that it replaced."""
    last, _ = last_save(path)
    for number in (last - 1, last + 1):
        shutil.rmtree(save_folder(path, number), ignore_errors=True)


def _publish(path: Path, files: Mapping[str, bytes], write_weights: Callable[[Path], None]) -> None:
    path.mkdir(parents=True, exist_ok=True)
    with _descriptor(path) as lock, ExitStack() as afterwards:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The system releases it if this process is killed.
        except BlockingIOError:
            raise ValueError(f"another save is writing to {path}") from None
        (path / MARKER).touch()
        _remove_other_saves(path)
        afterwards.callback(_remove_other_saves, path)
        number = last_save(path)[0] + 1
        folder = save_folder(path, number)
        folder.mkdir()
        marker = {"format_version": FORMAT_VERSION, "save": number, "files": list(files)}
        for name, content in {**files, MARKER: _as_json(marker)}.items():
            (folder / name).write_bytes(content)
        write_weights(folder)
        _flush(*folder.rglob("*"), folder, path)
        (folder / MARKER).replace(path / MARKER)
        _flush(path)


def _as_json(values: object) -> bytes:
    return f"{json.dumps(values, indent=2)}\n".encode()


def _config(instance: Instance) -> bytes:
    """The model's own, but with the type that the engine runs in, and nothing about how the source was packed."""
    described = json.loads(instance.files["config.json"])
    kept = {key: value for key, value in described.items() if key not in ("torch_dtype", "quantization_config")}
    return _as_json(kept | {"dtype": instance.config.dtype})


def save(instance: Instance, path: str | os.PathLike[str]) -> None:
    from jax_engine.model.loading import modules_of, weight_bytes  # The command line checks a path before JAX loads.
    from jax_engine.model.saved import write_weights

    def write(folder: Path) -> None:
        store = instance.runner.store
        modules = modules_of(store.unfilled)
        paths = sorted(modules, key=lambda path: -weight_bytes(modules[path]))  # as they will be loaded
        write_weights(folder, ((path, store.canonical(path)) for path in paths), instance.config.quantization)

    target, files = destination(path), instance.files | {"config.json": _config(instance)}
    # On the engine's thread, no update of the weights can land between two modules.
    instance.engine.call(lambda: _publish(target, files, write)).result()
