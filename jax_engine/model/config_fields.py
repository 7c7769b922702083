"""Reads one object of a config.json, with errors that name the key."""

from collections.abc import Mapping
from typing import Any


class ConfigFields:
    """A JSON object whose values are checked as they are read. `place` names the object in error messages.

    A key that is missing or null takes the default, and is an error if there is none.
    """

    def __init__(self, values: object, place: str = "config.json") -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{place} must be a JSON object, not {values!r}")
        self.values: Mapping[str, Any] = values
        self.place = place

    def _get(self, key: str, default: object) -> Any:
        value = self.values.get(key)
        if value is None and default is None:
            raise ValueError(f"{self.place} has no {key}")
        return default if value is None else value

    def with_values(self, **values: object) -> "ConfigFields":
        return ConfigFields({**self.values, **values}, self.place)

    def size(self, key: str, default: int | None = None, lowest: int = 1) -> int:
        value = self._get(key, default)
        if type(value) is not int or not lowest <= value < 2**31:
            raise ValueError(f"{key} in {self.place} must be a positive integer, not {value!r}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 1e-30 < value < 1e30:
            raise ValueError(f"{key} in {self.place} must be a number from 1e-30 to 1e30, not {value!r}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if type(value) is not bool:
            raise ValueError(f"{key} in {self.place} must be true or false, not {value!r}")
        return value

    def choice(self, key: str, choices: Mapping[str, Any], default: str | None = None) -> Any:
        value = self._get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"{key} {value!r} in {self.place} is not supported; these are: {', '.join(choices)}")
        return choices[value]

    def require(self, **neutral: object) -> None:
        """Refuses a key that would change the arithmetic, unless it holds the value that changes nothing."""
        for key, value in neutral.items():
            if self.values.get(key) not in (None, value):
                raise ValueError(f"{key} {self.values[key]!r} in {self.place} is not supported")
