"""Tells a file of weights from the short text that a clone made without Git LFS has in its place."""

from pathlib import Path

_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(file: Path) -> None:
    with file.open("rb") as opened:
        if opened.read(len(_POINTER)) == _POINTER:
            raise ValueError(f"{file} is only a Git LFS pointer; fetch the file with `git lfs pull`")
