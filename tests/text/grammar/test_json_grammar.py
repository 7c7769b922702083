"""What a schema lets through, in both directions, judged by jsonschema with numbers read exactly and as doubles."""

import json
import math
import random
from decimal import Decimal, localcontext
from fractions import Fraction
from itertools import product

import pytest
from jsonschema import Draft4Validator, Draft202012Validator, validators

from jax_engine.core.checks import InvalidRequestError
from tests.text.grammar.languages import Language
from tests.text.grammar.schemas import BOOLEAN, INTEGER, NULL, NUMBER, STRING, many, record, ref, text

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
ExactValidator = validators.extend(
    Draft202012Validator,
    type_checker=Draft202012Validator.TYPE_CHECKER.redefine(
        "integer", lambda _, value: type(value) in (int, Fraction) and value.denominator == 1
    ),
)


def exactly(written):
    return json.loads(written, parse_float=lambda number: Fraction(Decimal(number)))


def is_valid(schema, written):
    """jsonschema divides doubles for a fractional multipleOf, and then takes 0.07 for no multiple of 0.01."""
    source = json.dumps(schema)
    as_doubles = json.loads(source.replace('"multipleOf": 0.', '"$comment": 0.'))
    return ExactValidator(exactly(source)).is_valid(exactly(written)) and (
        Draft202012Validator(as_doubles).is_valid(json.loads(written))
    )


def language_or_none(schema, causes="no text satisfies it"):
    try:
        return Language(json=schema)
    except InvalidRequestError as error:
        if not any(cause in str(error) for cause in causes.split("|")):
            raise AssertionError(schema) from error
        return None


def accepted(schema, *texts):
    """Returns the texts that a schema accepts. It must accept the same inside Lark, which tool calls use."""
    alone = Language(json=schema)
    nested = Language(grammar=f'start: "<" %json {json.dumps(schema)} ">"')
    assert [written in alone for written in texts] == [f"<{written}>" in nested for written in texts]
    return [written for written in texts if written in alone]


def test_an_excluded_bound_is_not_written_in_any_spelling():
    above_two = NUMBER | {"exclusiveMinimum": 2, "maximum": 2.75}
    good = ["2.1", "2.7", "2.75", "2.750", "2.000001"]
    assert accepted(above_two, *good, "2", "2.0", "2e0", "2.00000000000000000001", "2.751", "2.5e1") == good
    positive = NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 0.9}
    good = ["0.5", "0.0000001", "0." + "0" * 323 + "5", "0.899"]
    zeros = ["0", "0.0", "-0", "-0.0", "1e-400", "0." + "0" * 400 + "1"]
    assert accepted(positive, *good, *zeros, "0.9", "0.89999999999999999999") == good


def test_a_number_cannot_begin_outside_its_range_in_hope_of_an_exponent():
    assert accepted(NUMBER | {"minimum": 0, "maximum": 1}, "0.8", "8e-1", "8.0e-1") == ["0.8"]
    assert accepted(NUMBER | {"minimum": 1e20}, "8e20", "8e19") == ["8e20"]
    assert accepted(NUMBER | {"minimum": 0, "maximum": 1e-20}, "8e-21", "8e-20") == ["8e-21"]


def test_draft_4_excludes_a_bound_with_a_flag():
    schema = NUMBER | {"minimum": 2, "exclusiveMinimum": True, "maximum": 2.5, "exclusiveMaximum": False}
    texts = ["1.9", "2", "2.0", "2.1", "2.5", "2.6"]
    assert accepted(schema, *texts) == [
        written for written in texts if Draft4Validator(schema).is_valid(float(written))
    ]


def test_no_number_is_so_large_that_it_reads_as_infinite():
    good = ["9.9e307", "-12.5E+3", "1" + "0" * 300]
    assert accepted(NUMBER, *good, "2e308", "1e999", "-1e309", "9" * 309, "9" * 5000) == good


def random_number(rng):
    magnitude = rng.choice(
        [
            rng.randint(0, 12),
            round(rng.uniform(0, 3), rng.randint(1, 3)),
            rng.uniform(0, 1000),
            rng.randint(0, 10 ** rng.randint(1, 20)),
            float(f"{rng.randint(1, 99)}e{rng.randint(-25, 25)}"),
        ]
    )
    return magnitude * rng.choice([1, 1, -1])


def check_a_range(rng):
    schema = {"type": rng.choice(["number", "number", "integer"])}
    low, high = sorted([random_number(rng), random_number(rng)])
    if rng.random() < 0.2:
        high = low + rng.choice([0, 1, 0.001, 0.75])
    schema |= {key: low if "inimum" in key else high for key in BOUNDS if rng.random() < 0.45}
    if rng.random() < 0.3:
        schema["multipleOf"] = rng.choice([2, 3, 7, 100, 7919, 10**9, 0.5, 0.25, 0.01, 0.07, 0.3, 0.001, 0.173])
    language = language_or_none(schema)
    for written in language.samples(rng, 8, b"0099.") if language else []:
        assert is_valid(schema, written) and math.isfinite(float(written)), (schema, written)

    step = schema.get("multipleOf", 1)
    near = [end + change for end in (low, high, 0) for change in (0, 1, -1, 0.05, -0.05, 1e-7, -1e-7)]
    near += [math.nextafter(end, towards) for end in (low, high) for towards in (-math.inf, math.inf)]
    near += [round((end // step + more) * step, 3) for end in (low, high, (low + high) / 2) for more in (0, 1)]
    for number in near:
        written = json.dumps(int(number) if number == int(number) and rng.random() < 0.8 else number + 0)
        if schema.keys() & set(BOUNDS):
            written = f"{Decimal(written):f}"
        is_plain = "integer" not in schema.values() and "multipleOf" not in schema
        is_laid_out = is_plain or ("e" not in written and ("." not in written or schema["type"] == "number"))
        if language and written in language:
            assert is_valid(schema, written), (schema, written)
        elif is_laid_out and abs(number) < 1e15 and written != "-0.0" and step != 0.173:
            assert not is_valid(schema, written), (schema, written)
    with localcontext(prec=60):
        for end in low, high:
            for written in (f"{Decimal(repr(end)) + Decimal(change):f}" for change in ("1e-30", "-1e-30")):
                assert not (language and written in language) or is_valid(schema, written), (schema, written)


def test_a_range_accepts_exactly_its_numbers():
    for seed in range(120):
        check_a_range(random.Random(seed))


def test_a_constant_is_that_very_number():
    rng = random.Random(0)
    numbers = [92.00864349327219, 2**53 + 1, -(10**30), 1e23, 5e-324, 1.0, -0.0]
    numbers += [rng.uniform(0, 100) * 10 ** rng.choice([0, 0, 30, -30]) for _ in range(40)]
    for number in numbers:
        for schema, value in ({"const": number}, number), ({"enum": [{"a": [number]}]}, {"a": [number]}):
            language = Language(json=schema)
            assert json.dumps(value) in language
            assert [json.loads(written) for written in language.samples(rng, 2)] == [value] * 2


def test_constants_are_held_to_the_keywords_beside_them():
    schema = {"enum": [1, 2.5, 3.0, 4, True, "ab", "abc", "b"], "type": ["integer", "string"]}
    schema |= {"exclusiveMaximum": 4, "pattern": "^a", "maxLength": 2}
    assert accepted(schema, "1", "2.5", "3", "4", "true", '"ab"', '"abc"', '"b"') == ["1", "3", '"ab"']


@pytest.mark.parametrize("name", ["const", "enum", "default", "$ref", "$id", "not", "x-guidance", "properties"])
def test_a_property_name_or_an_example_is_not_read_as_a_keyword(name):
    huge = INTEGER | {"exclusiveMinimum": 0, "maximum": 2**63 - 1}
    data = {name: {"not": 2**64, "$ref": "other.json"}}
    schema = {"properties": {name: ref(name)}, "required": [name], "$defs": {name: huge}}
    schema |= {"default": data, "examples": [data], "x-note": data}
    texts = [json.dumps({name: number}) for number in (2**63 - 1, 2**63, 0)]
    assert accepted(schema, *texts, "{}") == texts[:1]


@pytest.mark.parametrize(
    ("reference", "rest"),
    [
        ("#/default", lambda target: {"default": target}),
        ("#/examples/1", lambda target: {"examples": [1, target]}),
        ("#/$defs/a~1b~0c%20d", lambda target: {"$defs": {"a/b~c d": target}}),
        ("#/components/schemas/enum", lambda target: {"components": {"schemas": {"enum": target}}}),
        ("#here", lambda target: {"$defs": {"a": target | {"$anchor": "here"}}}),
        ("#/$defs/a", lambda target: {"$defs": {"b": NULL, "a": ref("b") | {"$id": "x:a", "$defs": {"b": target}}}}),
    ],
)
def test_a_schema_is_enforced_wherever_a_reference_finds_it(reference, rest):
    target = {"type": "object", "properties": {"a": NUMBER | {"exclusiveMinimum": 2, "maximum": 2.75}}}
    texts = ['{"a": 2.5}', '{"a": 2}', '{"a": 2.5, "b": 1}', "null"]
    assert accepted({"$ref": reference} | rest(target), *texts) == texts[:1]


def listing(*names, **keywords):
    return {"type": "object", "properties": dict.fromkeys(names, INTEGER), **keywords}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (listing("a"), ["", "a"], ["z", "az"]),
        (listing(), [""], ["z"]),
        ({"type": "object"}, ["", "z", "az"], []),
        (listing("a", additionalProperties=True), ["a", "az"], []),
        (listing("a", additionalProperties={}), ["az"], []),
        (listing("a", additionalProperties=INTEGER), ["az"], ["aa"]),
        (listing("a", required=["b"]), ["b", "ab"], ["a", "abz"]),
        ({"allOf": [listing("a", required=["a"]), listing("b", required=["b"])]}, ["ab"], ["a", "abz"]),
        ({"allOf": [listing("a", additionalProperties=True), listing("b")]}, ["abz"], []),
        ({"allOf": [listing("a", additionalProperties=False), listing("b")]}, ["a"], ["ab"]),
        (ref("base") | listing("b", required=["a", "b"]) | {"$defs": {"base": listing("a")}}, ["ab"], ["abz"]),
        (listing("a", anyOf=[listing("b", required=["b"]), {"required": ["c"]}]), ["ab", "ac", "b"], ["a", "abz"]),
        (listing("a", oneOf=[listing("b", required=["b"]), listing("c", required=["c"])]), ["ab", "c"], ["bc"]),
        (listing("a", "b", "c", minProperties=2, maxProperties=2), ["ab", "ac", "bc"], ["a", "abc", "az"]),
        (listing("a", minProperties=2), ["az"], ["a", "zz"]),
        ({"type": "object", "patternProperties": {"a": False}, "minProperties": 1}, ["z"], ["", "a"]),
        (listing("a", patternProperties={"^[b-c]$": INTEGER}), ["abc"], ["az"]),
        ({"patternProperties": {"^b": STRING, "c$": INTEGER}, "additionalProperties": True}, ["cz"], ["b"]),
        ({"propertyNames": {"enum": ["a", "b"]}, "minProperties": 2}, ["ab"], ["a", "aa", "az"]),
        (listing("a", "z", propertyNames={"pattern": "[a-c]"}, additionalProperties=True), ["ab"], ["az", "ay"]),
        (listing("a", "b", oneOf=[{"required": ["a"]}, {"required": ["b"]}]), ["a", "b"], ["", "ab"]),
        (listing("a", "b", dependentRequired={"a": ["b"]}), ["", "b", "ab"], ["a"]),
        (listing("a", "b", dependencies={"b": {"required": ["a"]}}), ["", "a", "ab"], ["b"]),
        (listing("a", "b", **{"if": {"required": ["a"]}, "else": {"required": ["b"]}}), ["a", "b", "ab"], [""]),
        ({"type": "object", "not": {"required": ["a"]}}, ["", "z"], ["a"]),
        ({"allOf": [listing("a"), listing("b")], "unevaluatedProperties": False}, ["ab"], ["abz"]),
        ({"properties": {"a": INTEGER | {"required": True}}}, ["a"], [""]),
    ],
)
def test_an_object_has_only_listed_keys_unless_the_schema_allows_others(schema, good, bad):
    texts = ["{" + ", ".join(f'"{key}": 1' for key in keys) + "}" for keys in good + bad]
    assert accepted(schema, *texts) == texts[: len(good)]


def test_an_unlisted_key_cannot_spell_a_listed_one_and_replace_its_value():
    schema = listing("a", "\n", additionalProperties=True)
    texts = [f'{{"a": 1, "{key}": null}}' for key in ("b", r"\t", "a", r"\u0061", r"\n", r"\u000a", r"\u000A")]
    assert accepted(schema, *texts) == texts[:2]


def test_a_length_counts_characters_however_they_are_spelt():
    values = ["", "🐘", "é\n", '"🐘', "\x00\x7f", "🐘🐘🐘"]
    texts = [json.dumps(value, ensure_ascii=escaped) for value in values for escaped in (False, True)]
    good = [written for written in texts if len(json.loads(written)) == 2]
    assert accepted(text(minLength=2, maxLength=2), *texts, r'"\ud83da"', r'"\udc18\ud83d"') == good


def test_an_address_keeps_to_the_limits_of_its_format():
    hosts = ["a", "a-b", "ab-c", "a--b", "abc--d.example.org", "a" * 63, "a." * 126 + "a"]
    wrong = ["ab--c", "a-", "a" * 64, "a." * 127 + "a"]
    assert accepted(text(format="hostname"), *map(json.dumps, hosts + wrong)) == list(map(json.dumps, hosts))
    addresses = [f'"{name}@example.org"' for name in ("a.b+c", "a" * 64, "a" * 65, "a..b")]
    assert accepted(text(format="email"), *addresses) == addresses[:2]


def test_whitespace_is_only_ever_jsons_own():
    language = Language(json=many(INTEGER), whitespace_pattern=r"[\sx]{0,2}")
    texts = ["[ \n1\t,2]", "[  ]", "[   ]", "[1,x2]", "[1,\f2]", "[1,\u20032]"]
    assert [written for written in texts if written in language] == texts[:2]


@pytest.mark.parametrize(
    ("keyword", "schema", "path"),
    [
        ("contains", {"contains": INTEGER}, ""),
        ("divisibleBy", {"items": {"divisibleBy": 2}}, "/items"),
        ("uniqueItems", many(text(maxLength=9), uniqueItems=True), ""),
        ("uniqueItems", many(INTEGER, uniqueItems=True), ""),
        ("uniqueItems", many({"enum": list(range(65))}, uniqueItems=True), ""),
        ("uniqueItems", many(BOOLEAN, uniqueItems=True, minItems=3), ""),
        ("minProperties", {"allOf": [{"type": "object"}, {"minProperties": 2}]}, "/allOf/1"),
        ("oneOf", {"oneOf": [text(format="date"), text(format="time"), NULL]}, ""),
        ("pattern", {"anyOf": [NULL, text(pattern=r"(a)\1")]}, "/anyOf/1"),
        ("minLength", text(minLength="3"), ""),
        ("not", {"not": {}}, ""),
        ("additionalProperties", {"allOf": [listing("a", required=["a"]), record(b=NULL)]}, "/allOf/1"),
    ],
)
def test_a_refusal_names_the_keyword_and_its_path(keyword, schema, path):
    with pytest.raises(InvalidRequestError, match=rf"\b{keyword} .*\(at #/\$defs/a~1b{path}\)") as refusal:
        Language(json=record(v=ref("a~1b")) | {"$defs": {"a/b": schema}})
    assert refusal.value.field == "structured_outputs.json"


def test_a_branch_does_not_avoid_one_rival_by_matching_another():
    """The first branch could fail the third by holding a number as `k`, but would then match the second."""
    third = {"type": "object", "properties": {"k": STRING}, "required": ["a"]}
    branches = [listing("a", "z", required=["z"]), listing("k", required=["k"]), third]
    texts = ['{"z": 1}', '{"k": 1}', '{"a": 1}', '{"a": 1, "z": 1}', '{"a": 1, "z": 1, "k": 1}']
    assert accepted({"oneOf": branches}, *texts) == texts[:3]
    branches[0]["propertyNames"] = {"enum": ["a", "z", "k"]}
    assert accepted({"oneOf": branches}, *texts) == texts[:3]


def test_a_set_of_few_values_takes_any_order_and_no_repeat():
    schema = many({"anyOf": [{"enum": ["a", 1]}, INTEGER | {"minimum": 1, "maximum": 2}, NULL]}, uniqueItems=True)
    lists = [list(items) for length in range(5) for items in product(["a", 1, 2, None], repeat=length)]
    for bounds in {}, {"minItems": 2, "maxItems": 3}:
        texts = list(map(json.dumps, lists))
        assert accepted(schema | bounds, *texts) == [each for each in texts if is_valid(schema | bounds, each)]
    widest = many(INTEGER | {"minimum": 0, "maximum": 63}, uniqueItems=True)
    assert accepted(widest, "[63, 0, 6]", "[63, 6, 63]") == ["[63, 0, 6]"]


KEYS = ["a", "b", "const"]
SCALARS = [None, True, False, 0, 1, 2, -3, 2.5, "", "a", "ab", "b\n", "é🐘"]


def random_value(rng, depth=2):
    kind = rng.randrange(4) if depth else 0
    if kind == 2:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind == 3:
        return {key: random_value(rng, depth - 1) for key in KEYS if rng.random() < 0.4}
    return rng.choice(SCALARS)


def random_schema(rng, depth, open_objects, top=False, narrowed=False):
    """With `narrowed`, it also has the keywords that we may enforce by allowing fewer values than they do."""
    if not depth or (not top and rng.random() < 0.25):
        return rng.choice([INTEGER, NUMBER, STRING, BOOLEAN, NULL, True, False, {"const": rng.choice(SCALARS)}])

    def inner():
        return random_schema(rng, depth - 1, open_objects, narrowed=narrowed)

    def member():
        return rng.choice([inner(), inner(), inner(), {"$ref": "#"}, ref("shared")])

    keywords = {
        "type": lambda: rng.sample(["object", "array", "string", "integer", "number", "null"], rng.randint(1, 2)),
        "enum": lambda: [random_value(rng, 1) for _ in range(6)],
        "properties": lambda: {key: member() for key in KEYS if rng.random() < 0.6},
        "required": lambda: rng.sample(KEYS, rng.randint(1, 2)),
        "additionalProperties": inner,
        "patternProperties": lambda: {pattern: inner() for pattern in rng.sample(["^a", "b$", "^.$", "(^c|x)"], 2)},
        "items": member,
        "prefixItems": lambda: [inner() for _ in range(rng.randint(1, 2))],
        "pattern": lambda: rng.choice(["^a", "b", r"^\w*$", "^..$"]),
        "multipleOf": lambda: rng.choice([2, 0.5]),
        **dict.fromkeys(BOUNDS, lambda: rng.choice([0, 1, 2, 2.5])),
        **{
            end + noun: lambda: rng.randrange(3) for end in ("min", "max") for noun in ("Items", "Length", "Properties")
        },
        **dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [inner(), inner()]),
    }
    names = rng.sample(sorted(keywords), rng.randint(1, 4)) + rng.sample(["type", "properties", "anyOf"], 1)
    schema = {name: keywords[name]() for name in names}
    if narrowed:
        extras = [
            {"not": inner()},
            {"if": inner(), "then": inner(), "else": inner()},
            {"dependentSchemas": {"a": inner()}, "dependentRequired": {"b": ["a"]}},
            {"propertyNames": inner()},
            {"unevaluatedProperties": inner()},
            {"uniqueItems": True, "items": {"enum": SCALARS}},
        ]
        schema |= rng.choice(extras)
    if open_objects and schema.keys() & {"properties", "patternProperties"}:
        schema.setdefault("additionalProperties", True)
    return schema


def has_one_key_at_most(value):
    """For such a value, the order of keys, which our grammar fixes, does not matter."""
    if isinstance(value, dict):
        return len(value) < 2 and all(map(has_one_key_at_most, value.values()))
    return not isinstance(value, list) or all(map(has_one_key_at_most, value))


def check_a_schema(rng, narrowed=False):
    open_objects = rng.random() < 0.5
    schema = random_schema(rng, 2 if narrowed else 3, open_objects, top=True, narrowed=narrowed)
    schema["$defs"] = {"shared": random_schema(rng, 1, open_objects)}
    is_exact = open_objects and not narrowed
    language = language_or_none(schema, "no text satisfies it|oneOf cannot|minProperties cannot|uniqueItems can")
    if language is None:
        return 0
    samples = language.samples(rng, 6, b'ab012{["', longest=120)
    for written in samples:
        assert is_valid(schema, written), (schema, written)
    for value in (random_value(rng) for _ in range(30)):
        written = json.dumps(value, ensure_ascii=False)
        if written in language:
            assert is_valid(schema, written), (schema, written)
        elif is_exact and has_one_key_at_most(value) and r"b\n" not in written and "é" not in written:
            assert not is_valid(schema, written), (schema, written)
    return len(samples)


def test_random_schemas_accept_exactly_their_values():
    assert sum(check_a_schema(random.Random(seed)) for seed in range(120)) > 300


def test_random_negations_and_conditions_accept_only_valid_values():
    assert sum(check_a_schema(random.Random(seed), narrowed=True) for seed in range(80)) > 150
