"""Reads the YAML file of `--config`, which maps the names of flags to their values."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from jax_engine.cli.spelling import Flag

# A blank is often a variable that was never filled in. For these, taking it as unset would leave the server open.
_NEVER_BLANK = ("--api-key", "--ssl-certfile")


def _load(path: str) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The file's mapping twice: with YAML's types, and with each scalar as it was written.

    A flag needs the second, since YAML reads the key 0123 as the number 83, and the name 1.10 as 1.1.
    """
    import yaml  # Most command lines have no such file.

    try:
        content = Path(path).expanduser().read_bytes()  # Given bytes, YAML finds the encoding and skips a BOM.
        typed = yaml.safe_load(content)
        written = yaml.load(content, yaml.BaseLoader)
    except OSError as error:
        raise ValueError(f"--config {path} cannot be read: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:  # Its message would quote the file, keys included.
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise ValueError(f"--config {path} is not valid YAML{place}") from None
    if typed is None:
        return {}, {}
    if not isinstance(typed, dict):
        raise ValueError(f"--config {path} must hold lines of the form `name: value`")
    return typed, written


def _is_key_or_keys(value: object) -> bool:
    """YAML reads an unfilled {NAME} as a mapping, whose text would make a key that anyone could guess."""
    keys = value if isinstance(value, list) else [value]
    return bool(keys) and not any(key is None or isinstance(key, list | dict) for key in keys)


def file_flags(path: str, read: Callable[[str], Flag | None], takes_list: Callable[[str], bool]) -> Iterator[Flag]:
    """Yields the flags that the file stands for. A list gives one for each item, if its flag takes several."""
    typed, written = _load(path)
    for key, value in typed.items():
        word = str(key) if str(key).startswith("-") else f"--{key}"
        if not (flag := read(word)) or flag.value is not None:
            raise ValueError(f"--config {path} has a key that is not the name of a flag; write `name: value`")
        text = written.get(key, value)  # A key that `<<` merged in is found only among the typed ones.
        if value is None and (text != "" or flag.name not in _NEVER_BLANK):
            continue
        if flag.name == "--api-key" and not _is_key_or_keys(value):
            raise ValueError(f"--config {path} must give --api-key one key, or a list of one or more")
        if flag.name == "--admin-key" and isinstance(value, list | dict):
            raise ValueError(f"--config {path} must give --admin-key one key")
        if isinstance(value, list) and takes_list(flag.name) and not flag.keys:
            yield from (replace(flag, value=str(item)) for item in text)
        elif isinstance(value, list | dict):
            yield replace(flag, value=json.dumps(value, default=str))
        elif flag.keys and isinstance(value, bool):
            yield replace(flag, value=json.dumps(value))
        else:
            yield replace(flag, value=str(text))
