"""Reads a JSON schema. References and combinators are resolved into shapes, which say what one value must be."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import cached_property
from typing import Any, NoReturn
from urllib.parse import unquote

from jax_engine.text.grammar.numbers import Bound, Number, Range, negated
from jax_engine.text.grammar.rules import GrammarError

MAX_SCHEMA_DEPTH = 100
MAX_SHAPES = 20_000  # for one value, since each allOf multiplies the branches of its parts
_MAX_EXPONENT = 400  # of a number that a keyword holds; a double's is smaller

Schema = dict[str, Any] | bool
Scalar = tuple[str, Any]  # a type and a value, since Python takes True for 1

TYPES = ("null", "boolean", "number", "string", "array", "object")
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


def _checked(keyword: str, value: Any, kind: Any, expected: str) -> Any:
    if not isinstance(value, kind):
        raise GrammarError(f"{keyword} must be {expected}, not {str(value)[:100]}")
    return value


def _number(keyword: str, value: Any) -> Number:
    number: Number = _checked(keyword, value, () if isinstance(value, bool) else Number, "a number")
    if abs(Decimal(number).adjusted()) > _MAX_EXPONENT or len(str(number)) > 2 * _MAX_EXPONENT:
        raise GrammarError(f"{keyword} holds a number that is far beyond a double's range or precision")
    return number


def _scalar(value: Any) -> Scalar:
    if value is None or isinstance(value, bool):
        return "null" if value is None else "boolean", value
    return ("string", value) if isinstance(value, str) else ("number", _number("const or enum", value))


@dataclass(frozen=True, eq=False)
class Shape:
    """One way through a schema's branches. A value of this shape satisfies every one of its parts."""

    parts: tuple[dict[str, Any], ...] = ()  # Their references, combinators and constants have been dealt with.
    types: tuple[str, ...] = TYPES
    scalars: dict[Scalar, None] | None = None  # if the value must be one of these
    choices: tuple[tuple[list[Schema], int], ...] = ()  # each oneOf on the way, and the branch that was taken

    def both(self, other: "Shape") -> "Shape":
        if self is _ANY or other is _ANY:
            return other if self is _ANY else self
        parts = tuple({id(part): part for part in self.parts + other.parts}.values())
        types = tuple(kind for kind in self.types if kind in other.types)
        scalars = other.scalars if self.scalars is None else self.scalars
        if self.scalars is not None and other.scalars is not None:
            scalars = {scalar: None for scalar in self.scalars if scalar in other.scalars}
        return Shape(parts, () if scalars == {} else types, scalars, self.choices + other.choices)

    def values(self, keyword: str, kind: Any = object, expected: str = "") -> list[Any]:
        return [_checked(keyword, part[keyword], kind, expected) for part in self.parts if keyword in part]

    def sizes(self, noun: str) -> tuple[int, int | None]:
        """The least and the most of `Length`, `Items` or `Properties`."""
        return max(self._counts(f"min{noun}"), default=0), min(self._counts(f"max{noun}"), default=None)

    def _counts(self, keyword: str) -> list[int]:
        counts = []
        for part in self.parts:
            if keyword in part:
                count = _number(keyword, part[keyword])
                if count < 0 or count != int(count):
                    raise GrammarError(f"{keyword} must be a whole number, not {count}")
                counts.append(int(count))
        return counts

    @cached_property
    def numbers(self) -> Range:
        steps = tuple(_number("multipleOf", step) for step in self.values("multipleOf"))
        if any(step <= 0 for step in steps):
            raise GrammarError("multipleOf must be above 0")
        upper = (Bound(negated(value), exclusive) for value, exclusive in self._bounds("maximum", "exclusiveMaximum"))
        integer = any("number" not in _type_names(part) for part in self.parts)
        return Range(tuple(self._bounds("minimum", "exclusiveMinimum")), tuple(upper), steps, integer)

    def _bounds(self, inclusive: str, exclusive: str) -> Iterator[Bound]:
        for part in self.parts:
            if inclusive in part:  # In draft 4 the other keyword is a flag on this one.
                yield Bound(_number(inclusive, part[inclusive]), part.get(exclusive) is True)
            if not isinstance(part.get(exclusive, False), bool):
                yield Bound(_number(exclusive, part[exclusive]), True)

    @cached_property
    def prefix_length(self) -> int:
        tuples = self.values("prefixItems", list, "a list") + self.values("items")
        return max((len(each) for each in tuples if isinstance(each, list)), default=0)

    def item(self, index: int) -> list[Schema]:
        schemas = []
        for part in self.parts:
            prefix = _checked("prefixItems", part.get("prefixItems", []), list, "a list")
            items = part.get("items", True)
            if isinstance(items, list):  # the spelling of a tuple before draft 2020-12
                schemas += prefix[index : index + 1]
                prefix = items
                items = part.get("additionalItems", True)
            schemas.append(prefix[index] if index < len(prefix) else items)
        return schemas

    @cached_property
    def required(self) -> dict[str, None]:
        """Draft 3 has `required` as a flag in the property itself."""
        names = [
            name for each in self.values("required", list | bool, "a list") if each is not True for name in each or ()
        ]
        for properties in self.values("properties", dict, "an object"):
            names += [
                name for name, each in properties.items() if isinstance(each, dict) and each.get("required") is True
            ]
        return dict.fromkeys(_checked("each name in required", name, str, "a string") for name in names)

    @cached_property
    def names(self) -> dict[str, None]:
        listed = [name for properties in self.values("properties", dict, "an object") for name in properties]
        return dict.fromkeys(listed) | self.required

    @cached_property
    def key_patterns(self) -> list[str]:
        return list({pattern: None for each in self.values("patternProperties", dict, "an object") for pattern in each})

    @cached_property
    def is_closed(self) -> bool:
        """Whether unlisted keys go unwritten: some part lists keys, and none allows others or needs more of them."""
        lists_keys = self.values("properties") or self.values("patternProperties")
        if not lists_keys or self.values("additionalProperties"):
            return False
        forbidden = {name for each in self.values("properties") for name, schema in each.items() if schema is False}
        return bool(self.key_patterns) or self.sizes("Properties")[0] <= len(self.names) - len(forbidden)

    def member(self, name: str | None, surely: Iterable[str], maybe: Iterable[str]) -> list[Schema]:
        """The schemas for the value of a key, given the key patterns that it surely matches and those that it may."""
        schemas = []
        for part in self.parts:
            listed = part.get("properties", {})
            patterns = part.get("patternProperties", {})
            schemas += [patterns[pattern] for pattern in maybe if pattern in patterns]
            if name in listed:
                schemas.append(listed[name])
            elif not any(pattern in patterns for pattern in surely):
                schemas.append(part.get("additionalProperties", True))
        return schemas


_ANY = Shape()


def _type_names(part: dict[str, Any]) -> Sequence[str]:
    given = part.get("type", list(TYPES))
    names = given if isinstance(given, list) else [given]
    for name in names:
        if name not in (*TYPES, "integer"):
            raise GrammarError(f"Invalid type: {name}")
    return names


def _product(left: list[Shape], right: list[Shape]) -> list[Shape]:
    if left == [_ANY]:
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
        reference = _checked("$ref", schema["$ref"], str, "a string")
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
        shapes = [_ANY]
        for schema in schemas:
            if schema is True:
                continue
            if schema is False:
                return []
            if id(_checked("a schema", schema, dict, "an object or a boolean")) not in self._shapes:
                self._shapes[id(schema)] = []  # A reference that leads straight back here adds no shape.
                self._shapes[id(schema)] = self._read(schema)
            shapes = _product(shapes, self._shapes[id(schema)])
        return shapes

    def _read(self, schema: dict[str, Any]) -> list[Shape]:
        """Keys are written in the order in which the keywords bring them."""
        own = "properties" if "properties" in schema else next((key for key in schema if key in _ENFORCED), None)
        shapes = [_ANY]
        for keyword, value in schema.items():
            if keyword in _UNSUPPORTED and (keyword, value) not in _ASKING_NOTHING:
                raise GrammarError(f"the keyword {keyword} cannot be enforced")
            if keyword in ("enum", "allOf", "anyOf", "oneOf"):
                _checked(keyword, value, list, "a list")
            if keyword == own:
                names = ["number" if name == "integer" else name for name in _type_names(schema)]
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
