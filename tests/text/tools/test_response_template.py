"""A checkpoint's own `response_template`. transformers reads each of these answers in the same way."""

import json

import pytest

from jax_engine import InvalidRequestError
from jax_engine.text.tools.formats import model_format
from tests.text import families
from tests.text.tools.answers import CALLS, FAMILIES, parse, tools
from tests.text.tools.constrained import Constrained, tokenizer_with

NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
WHOLE = {"type": "function", "function": "{content}"}
THOUGHT = {"open": "<ponder>", "close": "</ponder>"}
TIDE = [("tide", {"at": "7", "days": 2})]
JSON_CALL = '<act>{"name": "tide", "arguments": {"at": "7", "days": 2}}</act>'
JSON_FIELD = {"open": "<act>", "close": "</act>", "content": "json", "transform": WHOLE}
# The field of the tool calls, and an answer that has `TIDE` in it.
CASES = {
    "objects": (JSON_FIELD, JSON_CALL),
    "named": (
        {"open_pattern": r"\s*<act (?P<name>\w+)>", "close": ["</act>", "</>"], "content": "json", "transform": NAMED},
        '<act tide>{"at": "7", "days": 2}</act>',
    ),
    "tags": (
        {
            "open_pattern": r"<act=(?P<name>[^>]+)>",
            "close_pattern": r"\s*</act>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<k=(?P<key>\w+)>\s*(?P<value>.*?)\s*</k>"},
            "transform": NAMED,
        },
        "<act=tide><k=at>7</k>\n<k=days>2</k>\n</act>",
    ),
    "python": (
        {
            "open": "<act>",
            "close": "</act>",
            "content": "python-call-list",
            "transform_each": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
        },
        '<act>[tide(at="7", days=2)]</act>',
    ),
    "lines": (
        {"open_pattern": r"@(?P<name>\w+)\n", "close": "@@", "content": "kv-lines", "transform": NAMED},
        "@tide\nat: 7\ndays: 2\n@@",
    ),
    "delimited": (
        {
            "open": "<act>",
            "close": "</act>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [["«", "»"]]},
            "transform": {"type": "function", "function": {"name": "{content.f}", "arguments": "{content.with}"}},
        },
        "<act>{f:«tide»,with:{at:«7»,days:2}}</act>",
    ),
}


def described(calls, **fields):
    fields = {"reasoning_content": THOUGHT, "content": {"close": "</s>"}, "tool_calls": calls, **fields}
    return {"start_anchor": "BOT:", "fields": fields}


def format_of(settings, *parsers):
    return model_format("{{ messages }}", *(parsers or (None, None)), json.dumps(settings))


@pytest.mark.parametrize(("field", "call"), CASES.values(), ids=CASES)
def test_an_answer_is_read_as_the_checkpoint_describes_it(field, call):
    format = format_of(described(field))
    text = f"<ponder>\nHm.\n</ponder>\n\nWait.\n{call}"
    assert parse(format, text) == parse(format, [text]) == ("Hm.", "Wait.", TIDE)
    assert parse(format, call[:-9], is_cut_off=True) == ("", call[:-9], [])
    assert parse(format, call, offered=[]) == ("", call, [])


def test_the_prompt_after_its_last_anchor_may_open_a_field():
    format = format_of(described(JSON_FIELD, content={"open": "<say>", "close": "</say>"}))
    assert parse(format.after("BOT:<ponder>", ""), "a</ponder> lost <say>b</say>") == ("a", "b", [])
    assert parse(format.after("BOT:<ponder> BOT:<say>", ""), "b</say>") == ("", "b", [])


@pytest.mark.parametrize("name", ["objects", "named", "tags", "python"])
def test_strict_tools_hold_in_a_syntax_that_can_be_told_from_the_description(tmp_path, name):
    field, call = CASES[name]
    model = Constrained(format_of(described(field)), tokenizer_with(["</act>"], tmp_path), tools=tools(strict=True))
    assert model.says(f"<ponder>Hm.</ponder>Wait.{call}") == ("Hm.", "Wait.", TIDE)
    assert model.says(call.replace("2", '"x"')) is None


def test_in_any_other_syntax_a_call_can_be_forced_but_not_be_strict(tmp_path):
    format = format_of(described(CASES["lines"][0]))
    tokenizer = tokenizer_with((), tmp_path)
    forced = Constrained(format, tokenizer, tools=tools(), tool_choice="required")
    assert forced.says("<ponder>Hm.</ponder>" + FAMILIES["hermes"].text) == ("Hm.", "", CALLS)
    with pytest.raises(InvalidRequestError, match="response_template"):
        Constrained(format, tokenizer, tools=tools(strict=True))


def test_a_description_of_a_known_syntax_gets_that_syntaxs_slips():
    format = format_of(described(JSON_FIELD | {"open": "<tool_call>", "close": "</tool_call>"}))
    assert parse(format, '<tool_call>```{"name": "now"}```') == ("", "", [("now", {})])


def test_a_parsers_name_overrules_the_description_and_hf_chooses_it(tmp_path):
    tokenizer = families.byte_level().load(tmp_path, response_template=described(JSON_FIELD))
    for parser, calls in [(None, TIDE), ("hf", TIDE), ("hermes", [])]:
        assert parse(model_format("", parser, "hf", tokenizer.response_template), JSON_CALL)[2] == calls


@pytest.mark.parametrize("settings", [5, {"fields": {}}, described({"open_pattern": "("}), described({"content": "x"})])
def test_a_malformed_description_is_reported_and_the_chat_template_decides(settings, caplog):
    assert parse(format_of(settings), FAMILIES["hermes"].text)[2] == CALLS
    assert "response_template" in caplog.text
