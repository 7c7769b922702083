"""Reads a JSON schema. References and combinators are resolved into shapes, which say what one value must be."""

import json
import re
from collections.abc import Iterable
from decimal import Decimal, InvalidOperation
from typing import Any, NoReturn
from urllib.parse import unquote

from jax_engine.text.grammar.rules import GrammarError
from jax_engine.text.grammar.shapes import ANY, Scalar, Schema, Shape, checked, checked_number, type_names

MAX_SCHEMA_DEPTH = 100
MAX_SHAPES = 20_000  # for one value, since each allOf multiplies the branches of its parts

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
_ENFORCED = {
    *("type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format", "items", "prefixItems", "minItems", "maxItems"),
    *("properties", "patternProperties", "additionalProperties", "required", "minProperties", "maxProperties"),
}
_UNSUPPORTED = {
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef", "x-guidance"),
    *("divisibleBy", "disallow", "extends", "formatMinimum", "formatMaximum"),
    *("formatExclusiveMinimum", "formatExclusiveMaximum"),
}
_ASKING_NOTHING = [("uniqueItems", False), ("propertyNames", {"type": "string"}), ("dependencies", {})]


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def read_json(text: str, start: int) -> tuple[Any, int]:
    """The value that begins there, with its numbers exact, and where it ends."""
    try:
        return json.JSONDecoder(parse_float=Decimal, parse_constant=_no_constant).raw_decode(text, start)
    except InvalidOperation:
        raise GrammarError("a number's exponent is too large") from None
    except ValueError as error:
        raise GrammarError(str(error)) from None


def _scalar(value: Any) -> Scalar:
    if value is None or isinstance(value, bool):
        return "null" if value is None else "boolean", value
    return ("string", value) if isinstance(value, str) else ("number", checked_number("const or enum", value))


def _product(left: list[Shape], right: list[Shape]) -> list[Shape]:
    if left == [ANY]:
        return right
    if len(left) * len(right) > MAX_SHAPES:
        raise GrammarError(f"it is too complex: its branches combine in more than {MAX_SHAPES} ways")
    return [shape for one in left for other in right if (shape := one.both(other)).types]


def _constants(values: list[Any]) -> list[Shape]:
    """An array or an object is spelt as the schema that only it satisfies, so that other keywords apply to it."""
    shapes = []
    if scalars := dict.fromkeys(_scalar(value) for value in values if not isinstance(value, list | dict)):
        shapes.append(Shape(types=tuple(dict.fromkeys(kind for kind, _ in scalars)), scalars=scalars))
    for value in values:
        if isinstance(value, list):
            part = {"prefixItems": [{"const": each} for each in value], "items": False, "minItems": len(value)}
            shapes.append(Shape((part,), ("array",)))
        elif isinstance(value, dict):
            properties = {name: {"const": each} for name, each in value.items()}
            part = {"properties": properties, "required": list(value), "additionalProperties": False}
            shapes.append(Shape((part,), ("object",)))
    return shapes


class Document:
    """A whole schema. Only what its root leads to is read as a schema, so a name or an example is never a keyword."""

    def __init__(self, root: object) -> None:
        if not isinstance(root, dict):
            raise GrammarError("a schema must be a JSON object")
        self._resources: dict[int, dict[str, Any]] = {}  # what `#` means in each object that has a $ref
        self._anchors: dict[tuple[int, str], Schema] = {}
        self._shapes: dict[int, list[Shape]] = {}
        self._index(root, root, 1, "schema")

    def _index(self, value: object, resource: dict[str, Any], depth: int, role: str) -> None:
        """`role` says whether the value is a `schema`, a `map` of them by name, or `data`."""
        if depth > MAX_SCHEMA_DEPTH:
            raise GrammarError(f"it is nested more than {MAX_SCHEMA_DEPTH} deep")
        if isinstance(value, list):
            for each in value:
                self._index(each, resource, depth + 1, role)
        if not isinstance(value, dict):
            return
        if role == "schema":
            if isinstance(address := value.get("$id"), str) and address[:1] not in ("", "#"):
                resource = value
            if isinstance(anchor := value.get("$anchor"), str):
                self._anchors[id(resource), anchor] = value
            elif isinstance(address, str) and address.startswith("#"):
                self._anchors[id(resource), address[1:]] = value
        if "$ref" in value:
            self._resources[id(value)] = resource
        for key, each in value.items():
            inner = "schema" if role == "map" else role
            if role == "schema" and key in _SCHEMA_MAPS + _DATA:
                inner = "data" if key in _DATA else "map"
            self._index(each, resource, depth + 1, inner)

    def _target(self, schema: dict[str, Any]) -> Any:
        reference = checked("$ref", schema["$ref"], str, "a string")
        if not reference.startswith("#"):
            raise GrammarError("$ref must begin with #, since nothing is fetched")
        target: Any = self._resources[id(schema)]
        anchor, *steps = unquote(reference[1:]).split("/")
        if anchor:
            target = self._anchors.get((id(target), "/".join([anchor, *steps])))
        for step in [] if anchor else steps:
            if isinstance(target, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(target):
                target = target[int(step)]
            else:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        if target is None:
            raise GrammarError(f"the target of the $ref {reference[:100]} does not exist")
        return target

    def shapes(self, schemas: Iterable[Schema]) -> list[Shape]:
        """A value satisfies all these schemas if it has one of the shapes, and matches no other branch of a oneOf."""
        shapes = [ANY]
        for schema in schemas:
            if schema is True:
                continue
            if schema is False:
                return []
            if id(checked("a schema", schema, dict, "an object or a boolean")) not in self._shapes:
                self._shapes[id(schema)] = []  # A reference that leads straight back here adds no shape.
                self._shapes[id(schema)] = self._read(schema)
            shapes = _product(shapes, self._shapes[id(schema)])
        return shapes

    def _read(self, schema: dict[str, Any]) -> list[Shape]:
        """Keys are written in the order in which the keywords bring them."""
        own = "properties" if "properties" in schema else next((key for key in schema if key in _ENFORCED), None)
        shapes = [ANY]
        for keyword, value in schema.items():
            if keyword in _UNSUPPORTED and (keyword, value) not in _ASKING_NOTHING:
                raise GrammarError(f"the keyword {keyword} cannot be enforced")
            if keyword in ("enum", "allOf", "anyOf", "oneOf"):
                checked(keyword, value, list, "a list")
            if keyword == own:
                names = ["number" if name == "integer" else name for name in type_names(schema)]
                options = [Shape((schema,), tuple(dict.fromkeys(names)))]
            elif keyword in ("const", "enum"):
                options = _constants(value if keyword == "enum" else [value])
            elif keyword in ("$ref", "allOf"):
                options = self.shapes(value if keyword == "allOf" else [self._target(schema)])
            elif keyword == "anyOf":
                options = list(dict.fromkeys(shape for branch in value for shape in self.shapes([branch])))
            elif keyword == "oneOf":
                options = [
                    shape.both(Shape(choices=((value, index),)))
                    for index, branch in enumerate(value)
                    for shape in self.shapes([branch])
                ]
            else:
                continue
            shapes = _product(shapes, options)
        return shapes
