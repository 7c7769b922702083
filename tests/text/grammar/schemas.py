"""Schemas of the kinds that pydantic, zod, OpenAPI files and tool definitions give."""

STRING, INTEGER, NUMBER, BOOLEAN, NULL = ({"type": kind} for kind in ("string", "integer", "number", "boolean", "null"))


def record(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def many(items, **bounds):
    return {"type": "array", "items": items, **bounds}


def text(**keywords):
    return STRING | keywords


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


ADDRESS = record(street=text(maxLength=20), city=STRING, zip=text(pattern=r"^\d{5}(-\d{4})?$"))
PETS = {
    "Cat": record(kind={"const": "cat"}, lives=INTEGER | {"minimum": 1, "maximum": 9}),
    "Dog": record(kind={"const": "dog"}, good=BOOLEAN),
}
SCHEMAS = {
    "person": record(name=text(minLength=1), age=INTEGER | {"minimum": 0, "maximum": 120}),
    "sentiment": record(label={"enum": ["positive", "negative"]}, score=NUMBER | {"minimum": 0, "maximum": 1}),
    "shared definition": record(billing=ref("Address"), shipping=ref("Address")) | {"$defs": {"Address": ADDRESS}},
    "optional fields": record(["nickname", "height"], id=INTEGER, nickname=STRING, height=NUMBER),
    "nullable": record(note={"anyOf": [STRING, NULL], "default": None}, count={"type": ["integer", "null"]}),
    "tree": ref("Node") | {"$defs": {"Node": record(value=BOOLEAN, children=many(ref("Node"), maxItems=2))}},
    "linked list": record(head=INTEGER, tail={"anyOf": [{"$ref": "#"}, NULL]}),
    "discriminated": {"oneOf": [ref("Cat"), ref("Dog")], "discriminator": {"propertyName": "kind"}, "$defs": PETS},
    "tool call": {
        "anyOf": [
            record(name={"const": "weather"}, arguments=record(city=STRING, unit={"enum": ["°C", "°F"]})),
            record(name={"const": "search"}, arguments=record(query=STRING, limit=INTEGER | {"exclusiveMinimum": 0})),
        ]
    },
    "inheritance": {
        "allOf": [
            {"type": "object", "properties": {"id": INTEGER}, "required": ["id"]},
            {"properties": {"id": {"minimum": 10}, "ok": BOOLEAN}, "required": ["ok"]},
        ]
    },
    "unicode keys": record(名前=text(minLength=2, maxLength=4), größe={"enum": ["S", "Ü", "🐘"]}),
    "escapes": record(**{'say "hi"': {"const": "a\\b\n\t\u0001"}, "</s>": {"const": "<s>"}}),
    "cyrillic": text(pattern="^[\u0430-\u044f]{3,6}$"),
    "unanchored pattern": text(pattern="ab", maxLength=3),
    "uuid": record(id=text(format="uuid")),
    "date": record(born=text(format="date")),
    "timestamps": record(at=text(format="date-time"), daily=text(format="time")),
    "email": record(to=text(format="email", maxLength=30)),
    "addresses": record(v4=text(format="ipv4"), v6=text(format="ipv6")),
    "coordinates": record(lat=NUMBER | {"minimum": -90, "maximum": 90}, lon=NUMBER | {"exclusiveMaximum": 180.5}),
    "negative range": INTEGER | {"exclusiveMinimum": -1000, "maximum": -990},
    "int64": INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1, "format": "int64"},
    "multiple": INTEGER | {"multipleOf": 15, "minimum": 100, "maximum": 999},
    "tuple": {"type": "array", "prefixItems": [STRING, INTEGER, BOOLEAN], "items": False, "minItems": 3},
    "matrix": many(many(INTEGER | {"minimum": 0, "maximum": 9}, minItems=3, maxItems=3), minItems=2, maxItems=3),
    "tags": many({"enum": ["red", "green", "blue"]}, minItems=1, maxItems=4, uniqueItems=False),
    "map": {"type": "object", "propertyNames": STRING, "additionalProperties": BOOLEAN, "minProperties": 1},
    "headers": {"type": "object", "patternProperties": {"^x-[a-z]{2}$": INTEGER}, "additionalProperties": False},
    "mixed enum": {"enum": [1, 2.5, "one", None, True, [1, 2], {"a": {}}]},
    "steps": record(steps=many(record(why=text(maxLength=8), result=NUMBER), minItems=1, maxItems=2), answer=STRING),
    "deep": record(a=record(b=record(c=record(d=many(record(e=NULL), minItems=1, maxItems=2))))),
    "keywords as keys": record(type=STRING, enum=BOOLEAN, minimum=NULL, **{"$schema": NULL, "x-guidance": INTEGER}),
    "openapi": {"$ref": "#/components/schemas/Address", "components": {"schemas": {"Address": ADDRESS}}},
    "draft 7": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {"version": text(pattern=r"^\d\.\d\.\d$")},
        **record(version={"$ref": "#/definitions/version"}, pair=many([INTEGER, NULL], additionalItems=False)),
    },
}
