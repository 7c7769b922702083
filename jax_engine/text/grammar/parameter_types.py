"""Finds which types a tool's parameters may have.

Some models write values bare, so that only the schema tells the string "7" from the number 7. Their parser and their
grammar both ask here, and so they agree. The schema may be anything, and what cannot be understood allows every type.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

Types = frozenset[str]

ALL_TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
# Where a string is allowed too, these are the only bare texts of the other types, besides those in brackets.
BARE_WORDS: dict[str, dict[str, bool | None]] = {
    "null": {"null": None, "None": None},
    "boolean": {"true": True, "True": True, "false": False, "False": False},
}
BARE_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
BRACKETS = {"array": "[", "object": "{"}

_MAX_DEPTH = 64


def _listed(value: object) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else ()


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _type_of(value: object) -> str:
    if value is None or isinstance(value, bool):
        return "null" if value is None else "boolean"
    if isinstance(value, str | Mapping):
        return "string" if isinstance(value, str) else "object"
    return "array" if isinstance(value, list | tuple) else "number"


def _named(names: Sequence[object]) -> Types:
    known = {name for name in names if isinstance(name, str) and name in ALL_TYPES}
    return frozenset(known | ({"integer"} if "number" in known else set())) or ALL_TYPES


class ParameterTypes:
    """The types of one tool's parameters. They are all found at once, in one pass over the schema."""

    def __init__(self, schema: object) -> None:
        self._root = _mapping(schema)
        self._parts = [self._root]  # each schema that may apply to the arguments as a whole
        seen = {id(self._root)}
        for part in self._parts:
            branches = [branch for keyword in ("allOf", "anyOf", "oneOf") for branch in _listed(part.get(keyword))]
            for other in (self._target(part), *branches):
                if isinstance(other, Mapping) and id(other) not in seen:
                    seen.add(id(other))
                    self._parts.append(other)
        known: dict[int, Types] = {}
        self.listed: dict[str, Types] = {}
        for part in self._parts:
            for name, value in _mapping(part.get("properties")).items():
                self.listed[name] = self.listed.get(name, frozenset()) | self._types(value, known, 0)
        self._unlisted = self._unlisted_types(known)
        self.required = {name for name in _listed(self._root.get("required")) if isinstance(name, str)}

    def of(self, name: str | None) -> Types:
        return self._unlisted if name is None else self.listed.get(name, self._unlisted)

    def _unlisted_types(self, known: dict[int, Types]) -> Types:
        """A parameter that no schema describes is a string, unless the tool lists no parameters at all."""
        patterned = [schema for part in self._parts for schema in _mapping(part.get("patternProperties")).values()]
        others = [part.get("additionalProperties", False) for part in self._parts]
        if schemas := patterned + [schema for schema in others if schema is not False]:
            return frozenset().union(*(self._types(schema, known, 0) for schema in schemas))
        return frozenset({"string"}) if self.listed else ALL_TYPES

    def _target(self, schema: Mapping[str, Any]) -> object:
        reference = schema.get("$ref")
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        target: object = self._root
        for step in unquote(reference).split("/")[1:]:
            if re.fullmatch("[0-9]{1,9}", step) and int(step) < len(items := _listed(target)):
                target = items[int(step)]
            else:
                target = _mapping(target).get(step.replace("~1", "/").replace("~0", "~"))
        return target

    def _types(self, schema: object, known: dict[int, Types], depth: int) -> Types:
        if not isinstance(schema, Mapping) or depth > _MAX_DEPTH:
            return ALL_TYPES
        if id(schema) in known:
            return known[id(schema)]
        known[id(schema)] = ALL_TYPES  # for a reference that leads back here
        types = _named(_listed(schema.get("type")) or [schema.get("type")])
        constants = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
        types &= _named([_type_of(value) for value in constants])
        for other in (self._target(schema), *_listed(schema.get("allOf"))):
            types &= self._types(other, known, depth + 1)
        for keyword in ("anyOf", "oneOf"):
            if branches := _listed(schema.get(keyword)):
                types &= frozenset().union(*(self._types(branch, known, depth + 1) for branch in branches))
        if schema.get("nullable") is True:
            types |= {"null"}
        known[id(schema)] = types
        return types
