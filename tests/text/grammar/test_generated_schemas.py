"""The schemas that pydantic writes, judged by the class that they came from."""

import datetime
import json
import random
from enum import Enum
from fractions import Fraction
from ipaddress import IPv6Address
from pathlib import Path
from typing import Annotated, Literal
from uuid import uuid4

import pydantic
import pytest
from pydantic import BaseModel, Field

from tests.text.grammar.languages import Language
from tests.text.grammar.schemas import text


class Colour(Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Litter(BaseModel):
    kind: Literal["litter", "pack"] = "litter"
    young: list[Annotated["Cat | Litter", Field(discriminator="kind")]] = Field([], max_length=2)


class Limit(BaseModel):
    most: float = float("inf")


FIELDS = {
    "tagged union": (Annotated[Cat | Litter, Field(discriminator="kind")], Litter(young=[Cat(lives=9), Litter()])),
    "set": (set[Colour], {Colour.GREEN, Colour.RED}),
    "enum keys": (dict[Colour, bool], {Colour.GREEN: True}),
    "pattern keys": (dict[Annotated[str, Field(max_length=3)], bool], {"abc": True}),
    "uuid keys": (dict[pydantic.UUID4, bool], {uuid4(): True}),
    "path": (Path, Path("/tmp/a b")),
    "secret": (pydantic.SecretStr, pydantic.SecretStr("a")),
    "base64": (pydantic.Base64Bytes, b"abcd"),
    "address": (pydantic.IPvAnyAddress, IPv6Address("2001:db8::1")),
    "duration": (datetime.timedelta, datetime.timedelta(days=2, minutes=90)),
    "fraction": (Fraction, Fraction(-1, 3)),
    "infinite default": (Limit, Limit(most=2.5)),
}


@pytest.mark.parametrize("name", FIELDS)
def test_a_class_parses_whatever_its_schema_lets_through_and_can_write_its_own_values(name):
    annotation, value = FIELDS[name]
    model = pydantic.create_model("Answer", value=annotation)
    language = Language(json=model.model_json_schema())
    assert json.dumps(model.model_construct(value=value).model_dump(mode="json")) in language
    samples = language.samples(random.Random(0), 8, b"019:", longest=200)
    assert samples
    for written in samples:
        model.model_validate_json(written)


def test_a_tag_with_a_default_is_written_even_if_no_discriminator_is_declared():
    branches = [{"properties": {"kind": {"const": kind}}, "type": "object"} for kind in "ab"]
    language = Language(json={"oneOf": branches})
    assert [written in language for written in ('{"kind": "a"}', '{"kind": "b"}', "{}")] == [True, True, False]


def test_a_pattern_overrules_a_format_that_contradicts_it():
    assert '"12:30"' in Language(json=text(format="time", pattern=r"^\d\d:\d\d$"))


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("uri", ["https://u:p@a.org:80/b%20c/?d=e#f", "mailto:a@b.c", "file:///a", "x://[::1]"], ["a.org", "a:b c"]),
        ("ipv6", ["::", "1::", "::ffff:1", "1:2:3:4:5:6:7:8", "1:2:3:4:5:6::8"], [":", "1::2::3", "1:2:3:4::5:6:7:8"]),
        ("email", ["a.b@mail.example.org"], ["a@b", "a@b.c1"]),
    ],
)
def test_a_format_takes_its_ordinary_values(name, good, bad):
    language = Language(json=text(format=name))
    assert [value for value in good + bad if json.dumps(value) in language] == good
