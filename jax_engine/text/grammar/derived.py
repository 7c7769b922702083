"""Rewrites `not`, `if` and the dependency keywords as schemas that use only the keywords that we enforce.

A value fails a schema if it fails any one keyword, so a negation is an anyOf with a branch for each way to fail. Some
ways cannot be written, such as not being a multiple. Leaving those out is safe, since it only allows fewer values.
"""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from jax_engine.text.grammar.shapes import TYPES, Derived, Negated, Schema, Shape, checked, checked_number, type_names

REWRITTEN = ("not", "if", "dependencies", "dependentRequired", "dependentSchemas")
_SIZED = {"Length": "string", "Items": "array", "Properties": "object"}


def _without_match(pattern: str) -> Derived:
    return Derived(type="string", pattern=rf"^(?![\s\S]*(?:{pattern}))")


def _other_than(values: list[Any]) -> Iterator[Schema]:
    """If there is an array or an object among the values, no other of that type is allowed."""
    for kind, python_type in ("array", list), ("object", dict), ("null", type(None)):
        if not any(isinstance(value, python_type) for value in values):
            yield Derived(type=kind)
    yield Derived(enum=[flag for flag in (True, False) if not any(value is flag for value in values)])
    texts = [re.escape(value) for value in values if isinstance(value, str)]
    yield Derived(type="string", pattern=f"^(?!(?:{'|'.join(texts)})$)") if texts else Derived(type="string")
    numbers = [value for value in values if not isinstance(value, str | bool | list | dict | None)]
    for low, high in pairwise([None, *sorted(checked_number("const or enum", number) for number in numbers), None]):
        bounds = {"exclusiveMinimum": low, "exclusiveMaximum": high}
        yield Derived(type="number", **{keyword: bound for keyword, bound in bounds.items() if bound is not None})


def _out_of_bounds(shape: Shape) -> Iterator[Schema]:
    for value, is_exclusive in shape.bounds("minimum", "exclusiveMinimum"):
        yield Derived({"type": "number", "maximum" if is_exclusive else "exclusiveMaximum": value})
    for value, is_exclusive in shape.bounds("maximum", "exclusiveMaximum"):
        yield Derived({"type": "number", "minimum" if is_exclusive else "exclusiveMinimum": value})
    for noun, kind in _SIZED.items():
        least, most = shape.sizes(noun)
        if least:
            yield Derived({"type": kind, f"max{noun}": least - 1})
        if most is not None and kind != "object":  # A grammar cannot count keys that it does not list.
            yield Derived({"type": kind, f"min{noun}": most + 1})


def failures(schema: dict[str, Any], target: Callable[[dict[str, Any]], Schema]) -> Iterator[Schema]:
    """Yields schemas, each of whose values fails this schema. `target` finds what a `$ref` refers to."""
    shape = Shape((schema,))
    names = type_names(schema)
    if other_types := [kind for kind in TYPES if kind not in names and not (kind == "number" and "integer" in names)]:
        yield Derived(type=other_types)
    for values in shape.values("enum", list, "a list") + [[value] for value in shape.values("const")]:
        yield from _other_than(values)
    yield from _out_of_bounds(shape)
    yield from map(_without_match, shape.values("pattern", str, "a string"))
    for name in shape.required:
        yield Negated(type="object", properties={name: False})
    for properties in shape.values("properties", dict, "an object"):
        for name, member in properties.items():
            yield Negated(type="object", properties={name: negation(member)}, required=[name])
    if "items" in schema or "prefixItems" in schema:
        for index in range(shape.prefix_length + 1):
            items = [*[True] * index, negation(Derived(allOf=shape.item(index)))]
            yield Derived(type="array", prefixItems=items, minItems=index + 1)
    if "$ref" in schema:
        yield negation(target(schema))
    for parts in shape.values("allOf", list, "a list"):
        yield from map(negation, parts)
    for branches in shape.values("anyOf", list, "a list") + shape.values("oneOf", list, "a list"):
        yield Derived(allOf=[negation(branch) for branch in branches])


def negation(schema: Schema) -> Derived:
    """The document works out its failures only when it is read, so the schema may be recursive."""
    return Derived({"not": schema})


def conditions(keyword: str, schema: dict[str, Any]) -> Iterator[Schema]:
    """Yields schemas that together enforce `if` or one of the dependency keywords."""
    value = schema[keyword]
    if keyword == "if":
        if "then" in schema or "else" in schema:
            holds = Derived(allOf=[value, schema.get("then", True)])
            fails = Derived(allOf=[negation(value), schema.get("else", True)])
            yield Derived(anyOf=[holds, fails])
        return
    for name, needed in checked(keyword, value, dict, "an object").items():
        demand = Derived(required=needed) if isinstance(needed, list) else needed
        present = Derived(type="object", required=[name], allOf=[demand])
        yield Derived(anyOf=[Derived(properties={name: False}), present])
