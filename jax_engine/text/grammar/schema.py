"""Resolves a JSON schema's references and combinators into a flat list of alternatives, called shapes.

$ref and allOf intersect shapes, anyOf and oneOf list them, and const and enum limit them to constants. Only one value
is resolved at a time: the schemas of its items and properties stay as they are until someone asks for their shapes, so
a schema may be recursive. `derived.py` rewrites negations and conditions. A keyword that a grammar cannot enforce is
refused, never ignored.
"""

import json
import re
from collections.abc import Iterable
from decimal import Decimal, InvalidOperation
from typing import Any
from urllib.parse import unquote

from jax_engine.text.grammar.derived import REWRITTEN, conditions, failures
from jax_engine.text.grammar.rules import GrammarError
from jax_engine.text.grammar.shapes import ANY, Derived, Scalar, Schema, Shape, checked, checked_number, type_names

MAX_SCHEMA_DEPTH = 100
MAX_SHAPES = 20_000  # for one value, since each allOf multiplies the branches of its parts

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependencies", "dependentSchemas")
_DATA = ("const", "enum", "default", "examples")
_ENFORCED = {
    *("type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format", "items", "prefixItems", "minItems", "maxItems"),
    *("properties", "patternProperties", "additionalProperties", "required", "minProperties", "maxProperties"),
    *("uniqueItems", "propertyNames"),
}
_UNSUPPORTED = {
    *("contains", "unevaluatedItems", "$dynamicRef", "$recursiveRef", "x-guidance", "divisibleBy", "disallow"),
    *("extends", "formatMinimum", "formatMaximum", "formatExclusiveMinimum", "formatExclusiveMaximum"),
}


def read_json(text: str, start: int) -> tuple[Any, int]:
    """Parses the JSON value at `start`, keeping its numbers exact. Returns it and the position after it.

    Infinity and NaN are read too, since pydantic writes them as defaults.
    """
    try:
        return json.JSONDecoder(parse_float=Decimal, parse_constant=Decimal).raw_decode(text, start)
    except InvalidOperation:
        raise GrammarError("a number's exponent is too large") from None
    except ValueError as error:
        raise GrammarError(str(error)) from None


def _scalar(value: Any) -> Scalar:
    if value is None or isinstance(value, bool):
        return "null" if value is None else "boolean", value
    return ("string", value) if isinstance(value, str) else ("number", checked_number("const or enum", value))


def product(left: list[Shape], right: list[Shape]) -> list[Shape]:
    """Returns the intersections of each pair of shapes, without those that have no type left."""
    if left == [ANY]:
        return right
    if len(left) * len(right) > MAX_SHAPES:
        raise GrammarError(f"it is too complex: its branches combine in more than {MAX_SHAPES} ways")
    return [shape for one in left for other in right if (shape := one.intersection(other)).types]


def _constants(values: list[Any]) -> list[Shape]:
    """Returns the shapes for const or enum.

    An array or an object becomes a schema that only it satisfies, so that the keywords beside it can still apply.
    """
    shapes = []
    if scalars := dict.fromkeys(_scalar(value) for value in values if not isinstance(value, list | dict)):
        shapes.append(Shape(types=tuple(dict.fromkeys(kind for kind, _ in scalars)), scalars=scalars))
    for value in values:
        if isinstance(value, list):
            part = {"prefixItems": [{"const": item} for item in value], "items": False, "minItems": len(value)}
            shapes.append(Shape((part,), ("array",)))
        elif isinstance(value, dict):
            properties = {name: {"const": item} for name, item in value.items()}
            part = {"properties": properties, "required": list(value), "additionalProperties": False}
            shapes.append(Shape((Derived(part),), ("object",)))
    return shapes


def _with_tag(shape: Shape, discriminator: object) -> Shape:
    """Requires the key that tells a union's branches apart. pydantic needs it even if it has a default."""
    name = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    if isinstance(name, str) and name in shape.names and name not in shape.required:
        return shape.narrowed(required=[name])
    return shape


def _with_unevaluated(shape: Shape, schema: Schema) -> Shape:
    """Enforces unevaluatedProperties, which is additionalProperties for all of a shape's parts together."""
    own = Shape(shape.own_parts)
    if own.values("additionalProperties"):
        return shape
    listed = {name: True for properties in own.values("properties", dict, "an object") for name in properties}
    patterns = dict.fromkeys(own.key_patterns, True)
    return shape.narrowed(properties=listed, patternProperties=patterns, additionalProperties=schema)


class SchemaDocument:
    """A whole schema, which resolves the references inside it.

    Only what is reached from the root is read as a schema, so a property's name or an example is never taken for a
    keyword.
    """

    def __init__(self, root: object) -> None:
        if not isinstance(root, dict):
            raise GrammarError("a schema must be a JSON object")
        self._resources: dict[int, dict[str, Any]] = {}  # what `#` means in each object that has a $ref
        self._anchors: dict[tuple[int, str], Schema] = {}
        self._paths: dict[int, str] = {}
        # An entry holds its schema, so that a derived one's id is not used again.
        self._shapes: dict[tuple[int, bool], tuple[Schema, list[Shape]]] = {}
        self._negations: dict[int, tuple[Schema, Schema]] = {}
        self.lost: list[GrammarError] = []  # the negations that left no value
        self._index(root, root, 1, "schema", "#")

    def located(self, error: GrammarError) -> str:
        """Returns an error's message, with the JSON pointer of the schema at fault."""
        path = self._paths.get(id(error.schema))
        return f"{error} (at {path[-200:]})" if path else str(error)

    def _index(self, value: object, resource: dict[str, Any], depth: int, role: str, path: str) -> None:
        """Records paths, anchors and reference bases. `role` says if the value is a "schema", a "map" or "data"."""
        if depth > MAX_SCHEMA_DEPTH:
            raise GrammarError(f"it is nested more than {MAX_SCHEMA_DEPTH} deep")
        if isinstance(value, list):
            for index, item in enumerate(value):
                if isinstance(item, list | dict):
                    self._index(item, resource, depth + 1, role, f"{path}/{index}")
        if not isinstance(value, dict):
            return
        self._paths[id(value)] = path
        if role == "schema":
            if isinstance(address := value.get("$id"), str) and address[:1] not in ("", "#"):
                resource = value
            if isinstance(anchor := value.get("$anchor"), str):
                self._anchors[id(resource), anchor] = value
            elif isinstance(address, str) and address.startswith("#"):
                self._anchors[id(resource), address[1:]] = value
        if "$ref" in value:
            self._resources[id(value)] = resource
        for key, item in value.items():
            inner = "schema" if role == "map" else role
            if role == "schema" and key in _SCHEMA_MAPS + _DATA:
                inner = "data" if key in _DATA else "map"
            if isinstance(item, list | dict):
                step = key[:100].replace("~", "~0").replace("/", "~1")
                self._index(item, resource, depth + 1, inner, f"{path}/{step}")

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

    def shapes(self, schemas: Iterable[Schema], wide: bool = False) -> list[Shape]:
        """Returns the shapes of the values that satisfy all of these schemas.

        For a oneOf, a value must also match no other branch, which `exclusion.py` sees to. Some keywords are enforced
        by allowing fewer values than they do. With `wide` those are ignored, so the shapes hold every valid value.
        """
        shapes = [ANY]
        for schema in schemas:
            if schema is True:
                continue
            if schema is False:
                return []
            checked("a schema", schema, dict, "an object or a boolean")
            key = (id(schema), wide)
            if key not in self._shapes:
                self._shapes[key] = (schema, [])  # A reference that leads straight back here adds no shape.
                try:
                    own = self._read(schema, wide)
                    self._shapes[key] = (schema, own if wide else self._narrowed(schema, own))
                except GrammarError as error:
                    if id(error.schema) not in self._paths:
                        error.schema = schema
                    raise
            shapes = product(shapes, self._shapes[key][1])
        return shapes

    def negation(self, schema: Schema) -> Schema:
        """Returns a schema whose values all fail this one."""
        if isinstance(checked("not", schema, dict | bool, "a schema"), bool):
            return not schema
        assert isinstance(schema, dict)
        if id(schema) not in self._negations:
            self._negations[id(schema)] = (schema, Derived(anyOf=list(failures(schema, self._target))))
        return self._negations[id(schema)][1]

    def _narrowed(self, schema: dict[str, Any], shapes: list[Shape]) -> list[Shape]:
        """Applies the keywords that we may enforce by allowing fewer values than they do."""
        for keyword in REWRITTEN:
            if keyword in schema and shapes:
                demands = [self.negation(schema["not"])] if keyword == "not" else conditions(keyword, schema)
                shapes = product(shapes, self.shapes(demands))
                if not shapes and not isinstance(schema, Derived):
                    self.lost.append(GrammarError(f"{keyword} leaves no value that can be written", schema))
        if "unevaluatedProperties" in schema:
            shapes = [_with_unevaluated(shape, schema["unevaluatedProperties"]) for shape in shapes]
        if "discriminator" in schema:
            shapes = [_with_tag(shape, schema["discriminator"]) for shape in shapes]
        return shapes

    def _read(self, schema: dict[str, Any], wide: bool) -> list[Shape]:
        """Returns one schema's shapes. The order of its keywords decides the order of an object's keys."""
        # The schema's own demands join the shapes once, at this keyword.
        main_keyword = next((key for key in schema if key in _ENFORCED), None)
        if "properties" in schema:
            main_keyword = "properties"
        shapes = [ANY]
        for keyword, value in schema.items():
            if keyword in _UNSUPPORTED:
                raise GrammarError(f"the keyword {keyword} cannot be enforced")
            if keyword in ("enum", "allOf", "anyOf", "oneOf"):
                checked(keyword, value, list, "a list")
            if keyword == main_keyword:
                names = ["number" if name == "integer" else name for name in type_names(schema)]
                options = [Shape((schema,), tuple(dict.fromkeys(names)))]
            elif keyword in ("const", "enum"):
                options = _constants(value if keyword == "enum" else [value])
            elif keyword in ("$ref", "allOf"):
                options = self.shapes(value if keyword == "allOf" else [self._target(schema)], wide)
            elif keyword == "anyOf":
                options = list(dict.fromkeys(shape for branch in value for shape in self.shapes([branch], wide)))
            elif keyword == "oneOf":
                options = [
                    shape.intersection(Shape(one_of_branches=((schema, index),)))
                    for index, branch in enumerate(value)
                    for shape in self.shapes([branch], wide)
                ]
            else:
                continue
            shapes = product(shapes, options)
        return shapes
