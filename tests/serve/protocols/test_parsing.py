"""The limits on a body's JSON, with no server."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_engine.serve.protocols import parsing
from jax_engine.serve.protocols.parsing import MAX_JSON_DEPTH, parse_object


def test_brackets_and_commas_in_strings_do_not_count_towards_the_limits():
    fields = {"a": '\\"[{,' * 2**21, "b": json.loads("[" * (MAX_JSON_DEPTH - 1) + "]" * (MAX_JSON_DEPTH - 1))}
    assert parse_object(json.dumps(fields).encode()) == fields
    with pytest.raises(ValueError, match=r"^b takes the JSON past its limits"):
        parse_object(json.dumps({"b": [fields["b"]]}).encode())


@given(st.recursive(st.text('"\\\\[]{},a'), lambda inner: st.lists(inner) | st.dictionaries(st.text('"\\\\['), inner)))
def test_depth_of_json_is_found_wherever_its_pieces_are_cut(value):
    def depth(value):
        inside = value.values() if isinstance(value, dict) else value
        return 0 if isinstance(value, str) else 1 + max(map(depth, inside), default=0)

    raw = json.dumps(body := {"a": value}).encode()
    for piece in (1, 2, 5):
        with patch.multiple(parsing, _PIECE_BYTES=piece, MAX_JSON_DEPTH=depth(body)):
            assert parse_object(raw) == body
        with patch.multiple(parsing, _PIECE_BYTES=piece, MAX_JSON_DEPTH=depth(body) - 1), pytest.raises(ValueError):
            parse_object(raw)


@pytest.mark.parametrize("item", [0.123456789, 123456, "a string"])
def test_parsing_a_long_list_gives_way_often(monkeypatch, item):
    pauses = []
    monkeypatch.setattr(parsing, "pause", lambda: pauses.append(1))
    body = {"ignored": [item] * 100_000}
    assert parse_object(json.dumps(body).encode()) == body
    assert len(pauses) >= (100 if isinstance(item, float) else 10)
