"""Reads the keys of quantization_config that several schemes spell alike."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from jax_engine.model.config_fields import ConfigFields

EVERY_MODULE = re.compile("")
Setting = TypeVar("Setting")


def read_bits(fields: ConfigFields, key: str, supported: tuple[int, ...] = (4, 8)) -> int:
    if (bits := fields.size(key)) not in supported:
        raise ValueError(
            f"{key} {bits} in {fields.place} is not supported; it must be {' or '.join(map(str, supported))}"
        )
    return bits


def read_group(fields: ConfigFields) -> int | None:
    if fields.values.get("group_size") == -1:
        return None
    # Smaller groups would be mostly padding.
    if (group := fields.size("group_size")) % 16:
        raise ValueError(f"group_size {group} in {fields.place} is not supported; it must be -1 or a multiple of 16")
    return group


def read_pattern(pattern: str, place: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(f"{pattern!r} in {place} is no regular expression: {error}") from error


def refuse(fields: ConfigFields, *keys: str) -> None:
    """Refuses features that are turned on. Writers spell "off" as null, false or an empty object."""
    for key in keys:
        if fields.values.get(key):
            raise ValueError(f"{key} {fields.values[key]!r:.200} in {fields.place} is not supported")


def read_layout(fields: ConfigFields, keys: tuple[str, ...], layouts: tuple[str, ...]) -> str:
    """The one layout that the synonyms in `keys` name, in either case, or else the first of `layouts`."""
    named = {key: str(fields.values[key]).lower() for key in keys if fields.values.get(key) is not None}
    for key in named:
        ConfigFields(named, fields.place).choice(key, dict.fromkeys(layouts))
    if len(set(named.values())) > 1:
        raise ValueError(f"{fields.place} contradicts itself: {named}")
    return next(iter(named.values()), layouts[0])


@dataclass(frozen=True)
class Rules(Generic[Setting]):
    """A module takes the setting of the first pattern that matches the start of its name."""

    rules: tuple[tuple[re.Pattern[str], Setting], ...]

    def find(self, module: str) -> Setting:
        for pattern, setting in self.rules:
            if pattern.match(module):
                return setting
        raise ValueError(f"{module} is stored quantised, but nothing in quantization_config targets it")


def read_dynamic(fields: ConfigFields, read: Callable[[ConfigFields], Setting]) -> Rules[Setting]:
    """GPTQModel's `dynamic` overrides keys for the modules that match a pattern, or skips them if it starts `-:`."""
    default = read(fields)
    dynamic = ConfigFields(fields.values.get("dynamic") or {}, f"{fields.place}.dynamic")
    rules = []
    for pattern, overrides in dynamic.values.items():
        if not pattern.startswith("-:"):
            place = f"{dynamic.place}[{pattern!r}]"
            merged = ConfigFields({**fields.values, **ConfigFields(overrides, place).values}, place)
            rules.append((read_pattern(pattern.removeprefix("+:"), dynamic.place), read(merged)))
    return Rules((*rules, (EVERY_MODULE, default)))
