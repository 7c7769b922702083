"""How a setting is declared and checked. Its Python argument, its flag and its help all come from one declaration."""

import difflib
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from decimal import Decimal
from functools import partial
from typing import Any

from jax_engine.core import checks

INT32_MAX = 2**31 - 1
Check = Callable[[str, Any], Any]  # It takes the name that errors use and a value, and returns the value to keep.

_DECIMAL_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_BINARY_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def setting(
    default: Any, help: str, kind: Callable[[str], Any], check: Check | None = None, is_secret: bool = False
) -> Any:
    """Declares a field of `Settings`.

    `kind` parses the flag's text. `check` validates a value and returns the one to keep; it is skipped for None if None
    is the default.
    """
    metadata = {"help": help, "kind": kind, "check": check or _CHECKS[kind]}
    return field(default=default, repr=not is_secret, metadata=metadata)


def between(lowest: int, highest: int) -> Callable[[str, Any], int]:
    return partial(checks.integer, lowest=lowest, highest=highest)


def one_of(*choices: str, **aliases: str) -> Callable[[str, Any], str]:
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or aliases.get(value, value) not in choices:
            raise ValueError(f"{name} {checks.shown(value)} is not supported; use one of: {', '.join(choices)}")
        return aliases.get(value, value)

    return check


def read_size(value: object) -> object:
    """Reads text as vLLM does, where 8k is 8,000, 25.6k is 25,600 and 8K is 8,192. Anything else stays as it is."""
    text = value.strip() if isinstance(value, str) else ""
    if re.fullmatch(r"[+-]?\d(_?\d){0,30}", text):
        return int(text)
    if re.fullmatch(r"\d{1,30}(\.\d{1,30})?[kmgt]", text):
        return int(Decimal(text[:-1]) * _DECIMAL_UNITS[text[-1]])
    if re.fullmatch(r"\d{1,30}[KMGT]", text):
        return int(text[:-1]) * _BINARY_UNITS[text[-1]]
    return value


def size_between(lowest: int, highest: int) -> Callable[[str, Any], int]:
    def check(name: str, value: Any) -> int:
        if isinstance(size := read_size(value), str):
            examples = "8000, 8k or 25.6k (thousands), or 8K (8,192)"
            raise ValueError(f"{name} must be a size such as {examples}, not {checks.shown(value)}")
        return checks.integer(name, size, lowest, highest)

    return check


def json_mapping(name: str, value: Any) -> dict[str, Any] | None:
    """Returns a copy that holds only JSON's types, or None for an empty mapping, which sets nothing."""
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a JSON object, not {checks.shown(value)}")
    try:
        return json.loads(json.dumps(dict(value))) or None
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} may hold only what JSON can: {error}") from None


def path_or_name(name: str, value: Any) -> str:
    return checks.text(name, os.fspath(value) if isinstance(value, os.PathLike) else value, 4096)


_CHECKS: dict[object, Check] = {
    int: between(1, INT32_MAX),
    bool: checks.flag,
    str: path_or_name,
    json.loads: json_mapping,
}


def _edits(typed: str, meant: str) -> int:
    changes = difflib.SequenceMatcher(None, typed, meant).get_opcodes()
    return sum(max(end - start, stop - begin) for tag, start, end, begin, stop in changes if tag != "equal")


def likely_meant(typed: str, names: Iterable[str]) -> str | None:
    """The name that `typed` is a typing slip of: one with two letters swapped, few wrong, or a short ending added."""

    def is_slip(name: str) -> bool:
        allowed = 2 if len(name) >= 8 else 1 if len(name) >= 4 else 0
        has_ending = len(name) >= 8 and typed.startswith(name) and typed[len(name) :].isalpha()
        is_swap = len(name) >= 4 and sorted(typed) == sorted(name)
        return _edits(typed, name) <= allowed + (has_ending or is_swap)

    return min(filter(is_slip, names), key=partial(_edits, typed), default=None)


def joined(problems: Sequence[str]) -> str:
    """One line that reports all the problems, so that a user need not find them one start at a time."""
    if len(problems) == 1:
        return problems[0]
    numbered = " ".join(f"({number}) {problem}." for number, problem in enumerate(problems, 1))
    return f"{len(problems)} problems: {numbered}".removesuffix(".")


@dataclass(frozen=True)
class Settings:
    """A frozen dataclass of `setting` fields, checked as it is made."""

    def __post_init__(self) -> None:
        values, problems = self.check_each(vars(self))
        if problems:
            raise ValueError(joined(problems))
        vars(self).update(values)

    @classmethod
    def names(cls) -> Collection[str]:
        return [declared.name for declared in fields(cls)]

    @classmethod
    def check_each(
        cls, values: Mapping[str, Any], label: Callable[[str], str] = str
    ) -> tuple[dict[str, Any], list[str]]:
        """Checks those values that are settings of this class. Returns the good ones, and a message for each bad one.

        `label` gives the name by which a message calls a setting.
        """
        checked = {}
        problems = []
        for declared in fields(cls):
            if declared.name not in values or (values[declared.name] is None and declared.default is None):
                continue
            try:
                checked[declared.name] = declared.metadata["check"](label(declared.name), values[declared.name])
            except ValueError as error:
                problems.append(str(error))
        return checked, problems
