"""Works out which GGUF files a model's name means, in a local folder or in a repository on the Hub."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from jax_engine.weights.hub import Hub, Snapshot

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TYPE = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d(_[a-z0-9]+)*|(BF|FP?)(16|32)|(MX|NV)FP4(_MOE)?)(?![a-z0-9])", re.I)
_UNSUPPORTED_TYPE = re.compile(r"(UD-)?(IQ[123]|TQ\d)_.*", re.IGNORECASE)
# Projectors of images, importance matrices and draft heads are published beside the model.
_COMPANION = re.compile(r"mmproj|^mtp-|(^|[-_.])imatrix(_unsloth)?\.gguf$", re.IGNORECASE)
_ON_THE_HUB = re.compile(r"([\w.-]+/[\w.-]+)(?::(.+)|/(.+\.gguf))", re.IGNORECASE)


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _parts(name: str) -> list[str]:
    """The names of all the parts of the file that has a part of this name."""
    if not (match := _PART.search(name)):
        return [name]
    numbers = range(1, max(int(match[2]), 1) + 1)
    return [f"{name[: match.start(1)]}{number:05}{name[match.end(1) :]}" for number in numbers]


def _models(names: Iterable[str]) -> list[str]:
    """The name of the first part of each model among these files."""
    files = (name for name in names if _is_gguf(name) and not _COMPANION.search(PurePosixPath(name).name))
    return sorted({_PART.sub(r"-00001-of-\2", name) for name in files})


def _type_of(name: str) -> str:
    """The type that a file's name, or else its folder's, states last. With none, it is the name."""
    types = [match[0] for match in _TYPE.finditer(name)]
    return types[-1].upper() if types else name


def _choose(place: str, names: Collection[str], wanted: str) -> str:
    """The model that has this type or this file's name. Unsloth's UD- may be left out where no other would fit."""
    if _is_gguf(wanted) and wanted in names:
        return wanted
    models = _models(names)
    for spelling in (wanted.upper(), f"UD-{wanted.upper()}"):
        found = [model for model in models if spelling in (_type_of(model), PurePosixPath(model).name.upper())]
        # Some repositories hold a model both whole and split.
        found = [model for model in found if not _PART.search(model) or _PART.sub("", model) not in found]
        if len(found) > 1:
            raise ValueError(f"{place} has several files of type {wanted}; name one, as in {place}/{found[0]}")
        if found:
            return found[0]
    if not models:
        raise ValueError(f"{place} has no GGUF file")
    raise ValueError(f"{place} has no GGUF file for {wanted!r}; it has {_types(models)}")


def _types(models: Iterable[str]) -> str:
    return ", ".join(sorted(set(map(_type_of, models))))


def refuse_unnamed_type(place: str, names: Collection[str]) -> None:
    """Tells whoever named only a folder or a repository of GGUF files which types it has."""
    if models := _models(names):
        usual = "Q4_K_M" if "Q4_K_M" in map(_type_of, models) else _type_of(models[0])
        raise ValueError(f"{place} holds GGUF files, so name a type, as in {place}:{usual}; it has {_types(models)}")


def has_only_gguf(names: Collection[str]) -> bool:
    return bool(_models(names)) and not any(name.endswith(".safetensors") for name in names)


def _files_in(folder: Path) -> list[str]:
    """Repositories keep the parts of a large model in a folder of their own."""
    return [file.relative_to(folder).as_posix() for pattern in ("*", "*/*.gguf") for file in folder.glob(pattern)]


def _existing_parts(file: Path) -> list[Path]:
    parts = [file.with_name(name) for name in _parts(file.name)]
    if missing := [part for part in parts if not part.is_file()]:
        others = f", which is a part of {file.name}" if missing[0] != file else ""
        raise ValueError(f"the file {missing[0]} does not exist{others}")
    return parts


def _has_magic(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(4) == b"GGUF"


def local_files(name: str, preferred: bool) -> list[Path] | None:
    """The parts of the GGUF file on this disk that the name means, if it means one.

    A folder means its GGUF file if it has no safetensors weights, or if GGUF is `preferred`.
    """
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if path.is_file():
        return _existing_parts(path) if _is_gguf(name) or _has_magic(path) else None  # Ollama's files have no suffix.
    if path.is_dir():
        names = _files_in(path)
        models = _models(names)
        if not (models and (preferred or has_only_gguf(names))):
            return None
        if len(models) > 1:
            refuse_unnamed_type(name, names)
        return _existing_parts(path / models[0])
    folder, _, wanted = name.rpartition(":")
    if folder and (directory := Path(os.path.abspath(os.path.expanduser(folder)))).is_dir():
        return _existing_parts(directory / _choose(folder, _files_in(directory), wanted))
    is_local = name.startswith((".", "/", "~")) or (path.parent.is_dir() and not folder)
    return _existing_parts(path) if is_local and _is_gguf(name) else None


def hub_files(name: str, revision: str, hub: Hub) -> tuple[list[Path], Snapshot] | None:
    """Fetches the parts of the file that `repository:TYPE` or `repository/FILE.gguf` means, and nothing else."""
    if name.startswith((".", "/", "~")) or os.path.exists(name) or not (match := _ON_THE_HUB.fullmatch(name)):
        return None
    repository = match[1]

    def choose(names: Collection[str]) -> list[str]:
        chosen = _choose(repository, names, match[2] or match[3])
        if _UNSUPPORTED_TYPE.fullmatch(stated := _type_of(chosen)):  # It would be refused after a long download.
            others = _types(_models(names))
            raise ValueError(f"{repository}/{chosen} has type {stated}, which is not supported; there are {others}")
        if missing := [part for part in _parts(chosen) if part not in names]:
            raise ValueError(f"{repository} has no {missing[0]}, which is a part of {chosen}")
        return _parts(chosen)

    snapshot, parts = Snapshot.open_chosen(hub, repository, revision, choose)
    return [snapshot.path / part for part in parts], snapshot
