"""A shape: everything that one path through a schema's branches demands of a value.

A shape holds the sub-schemas that all apply to the value, and merges their keywords on request into one range of
numbers, one list of required keys, and so on. Each keyword is validated when it is first read.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

from jax_engine.text.grammar.numbers import Bound, Number, Range, negated
from jax_engine.text.grammar.rules import GrammarError

_MAX_EXPONENT = 400  # of a number that a keyword holds; a double's is smaller

Schema = dict[str, Any] | bool
Scalar = tuple[str, Any]  # a JSON type and a value; the type is needed because True == 1 in Python

TYPES = ("null", "boolean", "number", "string", "array", "object")


class Derived(dict[str, Any]):
    """A schema that we made from the caller's. The keys that it names do not close an object."""


class Negated(Derived):
    """One way to fail a schema. It never opens a closed object to more keys, since a oneOf's proof may rely on that."""


def checked(keyword: str, value: Any, kind: Any, expected: str) -> Any:
    if not isinstance(value, kind):
        raise GrammarError(f"{keyword} must be {expected}, not {str(value)[:100]}")
    return value


def checked_number(keyword: str, value: Any) -> Number:
    number: Number = checked(keyword, value, () if isinstance(value, bool) else Number, "a number")
    if not Decimal(number).is_finite():
        raise GrammarError(f"{keyword} must be a finite number, not {number}")
    if abs(Decimal(number).adjusted()) > _MAX_EXPONENT or len(str(number)) > 2 * _MAX_EXPONENT:
        raise GrammarError(f"{keyword} holds a number that is far beyond a double's range or precision")
    return number


@dataclass(frozen=True, eq=False)
class Shape:
    """One path through a schema's branches. A value of this shape satisfies every schema in `parts`."""

    parts: tuple[dict[str, Any], ...] = ()  # Their references, combinators and constants are already resolved.
    types: tuple[str, ...] = TYPES
    scalars: dict[Scalar, None] | None = None  # if the value must be one of these
    one_of_branches: tuple[tuple[dict[str, Any], int], ...] = ()  # each schema with a oneOf, and the branch taken

    def intersection(self, other: "Shape") -> "Shape":
        if self is ANY or other is ANY:
            return other if self is ANY else self
        parts = tuple({id(part): part for part in self.parts + other.parts}.values())
        types = tuple(kind for kind in self.types if kind in other.types)
        scalars = other.scalars if self.scalars is None else self.scalars
        if self.scalars is not None and other.scalars is not None:
            scalars = {scalar: None for scalar in self.scalars if scalar in other.scalars}
        return Shape(parts, () if scalars == {} else types, scalars, self.one_of_branches + other.one_of_branches)

    def values(self, keyword: str, kind: Any = object, expected: str = "") -> list[Any]:
        """Returns this keyword's value in each part that has it, after checking that it is of type `kind`."""
        return [checked(keyword, part[keyword], kind, expected) for part in self.parts if keyword in part]

    def narrowed(self, **keywords: Any) -> "Shape":
        return self.intersection(Shape((Derived(keywords),)))

    @property
    def own_parts(self) -> tuple[dict[str, Any], ...]:
        """The parts that the caller wrote."""
        return tuple(part for part in self.parts if not isinstance(part, Derived))

    @cached_property
    def unnegated(self) -> "Shape":
        return Shape(tuple(part for part in self.parts if not isinstance(part, Negated)))

    def part_with(self, *keywords: str) -> dict[str, Any] | None:
        """Returns the caller's part that an error about these keywords should point to."""
        parts = self.own_parts
        return next((part for part in parts if part.keys() & keywords), parts[0] if parts else None)

    def sizes(self, noun: str) -> tuple[int, int | None]:
        """Returns the minimum and maximum for `noun`, which is "Length", "Items" or "Properties"."""
        return max(self._counts(f"min{noun}"), default=0), min(self._counts(f"max{noun}"), default=None)

    def _counts(self, keyword: str) -> list[int]:
        counts = []
        for part in self.parts:
            if keyword in part:
                count = checked_number(keyword, part[keyword])
                if count < 0 or count != int(count):
                    raise GrammarError(f"{keyword} must be a whole number, not {count}")
                counts.append(int(count))
        return counts

    @cached_property
    def numbers(self) -> Range:
        steps = tuple(checked_number("multipleOf", step) for step in self.values("multipleOf"))
        if any(step <= 0 for step in steps):
            raise GrammarError("multipleOf must be above 0")
        upper = (Bound(negated(value), exclusive) for value, exclusive in self.bounds("maximum", "exclusiveMaximum"))
        integer = any("number" not in type_names(part) for part in self.parts)
        return Range(tuple(self.bounds("minimum", "exclusiveMinimum")), tuple(upper), steps, integer)

    def bounds(self, inclusive: str, exclusive: str) -> Iterator[Bound]:
        for part in self.parts:
            if inclusive in part:  # In JSON Schema draft 4, the exclusive keyword is a flag on this one.
                yield Bound(checked_number(inclusive, part[inclusive]), part.get(exclusive) is True)
            if not isinstance(part.get(exclusive, False), bool):
                yield Bound(checked_number(exclusive, part[exclusive]), True)

    @cached_property
    def prefix_length(self) -> int:
        """How many of an array's first items have schemas of their own."""
        tuples = self.values("prefixItems", list, "a list") + self.values("items")
        return max((len(schemas) for schemas in tuples if isinstance(schemas, list)), default=0)

    def item(self, index: int) -> list[Schema]:
        """Returns the schemas for an array's item at this index."""
        schemas = []
        for part in self.parts:
            prefix = checked("prefixItems", part.get("prefixItems", []), list, "a list")
            items = part.get("items", True)
            if isinstance(items, list):  # the spelling of a tuple before draft 2020-12
                schemas += prefix[index : index + 1]
                prefix = items
                items = part.get("additionalItems", True)
            schemas.append(prefix[index] if index < len(prefix) else items)
        return schemas

    @cached_property
    def required(self) -> dict[str, None]:
        """The required keys, in order. JSON Schema draft 3 has `required` as a flag inside the property."""
        names = []
        for required in self.values("required", list | bool, "a list"):
            if isinstance(required, list):
                names += required
        for properties in self.values("properties", dict, "an object"):
            for name, schema in properties.items():
                if isinstance(schema, dict) and schema.get("required") is True:
                    names.append(name)
        return dict.fromkeys(checked("each name in required", name, str, "a string") for name in names)

    @cached_property
    def names(self) -> dict[str, None]:
        """The listed keys, in order: those in `properties`, and then any others that are required."""
        listed = [name for properties in self.values("properties", dict, "an object") for name in properties]
        return dict.fromkeys(listed) | self.required

    @cached_property
    def key_patterns(self) -> list[str]:
        maps = self.values("patternProperties", dict, "an object")
        return list(dict.fromkeys(pattern for patterns in maps for pattern in patterns))

    @cached_property
    def is_closed(self) -> bool:
        """Whether we write only the keys that the schema lists or that match its patterns.

        JSON Schema allows other keys by default, but we do not write them if a part lists keys, no part has
        additionalProperties, and minProperties can be met without them.
        """
        own = Shape(self.own_parts)
        lists_keys = own.values("properties", dict, "an object") + own.values("patternProperties", dict, "an object")
        if not lists_keys or own.values("additionalProperties"):
            return False
        properties = [item for listed in self.unnegated.values("properties") for item in listed.items()]
        forbidden = {name for name, schema in properties if schema is False}
        if any(schema is not False for patterns in own.values("patternProperties") for schema in patterns.values()):
            return True
        return self.sizes("Properties")[0] <= len(self.unnegated.names) - len(forbidden)

    def member(self, name: str | None, surely: Iterable[str], maybe: Iterable[str]) -> list[Schema]:
        """Returns the schemas for a key's value, given the patterns that the key surely matches and that it may."""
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


ANY = Shape()


def type_names(part: dict[str, Any]) -> Sequence[str]:
    declared = part.get("type", list(TYPES))
    names = declared if isinstance(declared, list) else [declared]
    for name in names:
        if name not in (*TYPES, "integer"):
            raise GrammarError(f"Invalid type: {name}")
    return names
