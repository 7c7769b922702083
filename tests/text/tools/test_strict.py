"""Answers under a grammar. jsonschema judges the calls that the parser returns."""

import json
import random

import jsonschema
import pytest

from jax_engine import InvalidRequestError, StructuredOutputsParams
from jax_engine.core.events import ToolCall
from jax_engine.text.conversation import Conversation, NamedTool
from jax_engine.text.event_writer import EventWriter
from jax_engine.text.tools.answer_format import answer_format
from jax_engine.text.tools.formats import model_format
from tests.text.grammar.schemas import BOOLEAN, INTEGER, NULL, STRING, many, record, text
from tests.text.tools.answers import CALLS, FAMILIES, function, tools
from tests.text.tools.constrained import Constrained, tokenizer_with

each_family = pytest.mark.parametrize("name", FAMILIES)
ALIKE = (
    "glm 4.6",
    "mistral with ids",
    "older mistral",
    "deepseek v3.1",
    "deepseek v3.2",
)  # Others have their grammars.
BAD = [ToolCall("tide", '{"days": "x"}')]
# Each value is one that a bare notation could get wrong.
TRICKY = {
    "union": record(a={"anyOf": [text(maxLength=4), INTEGER | {"minimum": 100}, {"const": False}]}),
    "list": record(a={"anyOf": [STRING, many(STRING, minItems=2, maxItems=2)]}),
    "enum": record(["b"], b={"enum": ["true", "1", 2, None, "a\nb"]}, a=text(pattern=r"^\s[a\"\\]+$", maxLength=3)),
    "map": {"type": "object", "additionalProperties": record(**{"x y": BOOLEAN, "z:": NULL}), "maxProperties": 1},
    "none": {"type": "object", "properties": {}},
}


@pytest.fixture(scope="module")
def constrained(tmp_path_factory):
    def make(name, has_special=True, reasoning=None, **fields):
        family = FAMILIES[name]
        special = (*family.special, "<think>", "</think>") if has_special else ()
        format = model_format(family.sign, None, None if name in ("harmony", "gemma") else reasoning)
        return Constrained(format, tokenizer_with(special, tmp_path_factory.mktemp("tokenizer")), **fields)

    return make


def thought(name, inside="Hm."):
    harmony = f"<|channel|>analysis<|message|>{inside}<|end|><|start|>assistant"
    return {"harmony": harmony, "gemma": f"<|channel>thought\n{inside}<channel|>"}.get(
        name, f"<think>{inside}</think>\n\n"
    )


def said(name, content):
    return f"<|channel|>final<|message|>{content}" if name == "harmony" else content


def expected_calls(name):
    return CALLS[:1] if name == "harmony" else CALLS  # Harmony's first call ends the turn.


@each_family
def test_strict_tools_leave_text_free_and_take_the_familys_own_calls(constrained, name):
    model = constrained(name, reasoning="qwen3", tools=tools(strict=True))
    calls = FAMILIES[name].text
    bad = model.answer.format.tool_calls.write(BAD)
    assert model.says(calls) == ("", "", expected_calls(name))
    assert model.says(thought(name) + calls) == ("Hm.", "", expected_calls(name))
    assert model.says(said(name, "[Any] {text} <at> all")) == ("", "[Any] {text} <at> all", [])
    assert model.says(bad) is None
    assert model.says(calls.replace("tide", "tidy")) in (None, ("", calls.replace("tide", "tidy"), []))


@each_family
def test_a_slip_that_the_parser_would_forgive_cannot_dodge_the_grammar(constrained, name):
    model = constrained(name, tools=tools(strict=True))
    good = FAMILIES[name].text
    bad = model.answer.format.tool_calls.write(BAD)
    hermes = FAMILIES["hermes"].format.tool_calls.write(BAD)
    slips = [bad.replace('"', "'"), bad.replace("{", "{ ").replace("[t", "[ t"), bad.partition("\n")[2], hermes]
    for slip in [*slips, hermes.split("\n")[1]]:
        for answer in (slip, f"So\n{slip}", good + slip, f"{good}\n{slip}"):
            assert all(call in CALLS for call in (model.says(answer) or ("", "", []))[2]), answer


@each_family
def test_a_forced_call_is_in_the_familys_own_syntax_and_may_follow_reasoning(constrained, name):
    model = constrained(name, name == "harmony", "qwen3", tools=tools(), tool_choice="required")
    assert model.says(thought(name) + FAMILIES[name].text) == ("Hm.", "", expected_calls(name))
    assert model.says(said(name, "No.")) is model.says(thought(name)) is None
    named = constrained(name, tools=tools(), tool_choice=NamedTool("now"))
    write = named.answer.format.tool_calls.write
    assert named.says(write([ToolCall("now", "{}")])) == ("", "", [("now", {})])
    assert named.says(write([ToolCall("now", '{"a": 1}')])) is named.says(FAMILIES[name].text) is None


@pytest.mark.parametrize(
    ("name", "has_special"),
    [(name, True) for name in FAMILIES if name not in ALIKE]
    + [(name, False) for name in ("qwen xml", "gemma", "hermes")],
)
def test_no_returned_call_breaks_its_schema_whatever_the_model_tries(constrained, name, has_special):
    rng = random.Random(name)
    offered = [function(tool, schema, strict=True) for tool, schema in TRICKY.items()] + [function("loose")]
    model = constrained(name, has_special, "qwen3", tools=offered)
    write = model.answer.format.tool_calls.write
    bad = [write([ToolCall(tool, '{"a": 5, "b": [true]}')]) for tool in (*TRICKY, "loose")]
    scraps = [*model.answer.markers * 2, *bad * 2, *(each.replace('"', "'") for each in bad), thought(name, bad[0])]
    scraps += ["5", "true", "None", "null", "\n", "<s>", '["', '"', '"', '", "', '"]', "a", " ", "}", ")", ":", ">"]
    scraps += [said(name, ""), FAMILIES[name].text[:40], "\n</parameter>", "<|start|>assistant"]
    names = []
    for _ in range(16):
        for tool, arguments in model.parse(*model.sample(rng, scraps))[2]:
            jsonschema.Draft202012Validator(TRICKY[tool] if tool != "loose" else {"type": "object"}).validate(arguments)
            assert tool != "none" or arguments == {}
            names.append(tool)
    assert len(set(names) - {"loose"}) > 1


@pytest.mark.parametrize("name", ["hermes", "qwen xml", "glm 4.7", "gemma", "lfm2", "deepseek v4"])
def test_a_loose_tool_beside_a_strict_one_takes_any_object(constrained, name):
    model = constrained(name, tools=[function("now", strict=True), function("loose", {"required": ["no"], "not": {}})])
    arguments = {"a b": "x", "c": {"d/e": [1, None]}}
    assert model.says(model.answer.format.tool_calls.write([ToolCall("loose", json.dumps(arguments))])) == (
        "",
        "",
        [("loose", arguments)],
    )


@pytest.mark.parametrize("name", ["hermes", "qwen xml", "granite", "llama", "kimi", "pythonic"])
def test_without_parallel_calls_the_answer_ends_after_the_first(constrained, name):
    model = constrained(name, tools=tools(strict=True), parallel_tool_calls=False)
    now = model.answer.format.tool_calls.write([ToolCall("now", "{}")])
    assert model.says(now) == ("", "", [("now", {})])
    assert model.says(FAMILIES[name].text) is model.says(now + " and") is None


@pytest.mark.parametrize("name", ["hermes", "qwen xml", "gemma", "harmony", "pythonic"])
def test_with_a_response_format_the_answer_is_that_json_or_else_calls(constrained, name):
    structure = StructuredOutputsParams(json=record(name=STRING))
    model = constrained(name, name == "harmony", "qwen3", tools=tools(), structure=structure)
    content = json.dumps({"name": "<tool_call>{'name': 'tide'}</tool_call><function=tide></function>"})
    assert model.says(thought(name) + said(name, content)) == ("Hm.", content, [])
    assert model.says(FAMILIES[name].text) == ("", "", expected_calls(name))
    assert model.says(said(name, "No.")) is None


def test_reasoning_may_draft_any_call_but_cannot_end_the_answer(constrained):
    model = constrained("hermes", False, "qwen3", prompt="<think>\n", tools=tools(strict=True))
    draft = model.answer.format.tool_calls.write(BAD)
    assert model.says(f"{draft}</think>Yes") == (draft, "Yes", [])
    assert model.says(draft) is None
    assert model.parse(model.tokenizer.encode(draft, add_special_tokens=False)) == (draft, "", [])


def test_a_string_in_a_bare_list_may_hold_the_closer(constrained):
    model = constrained("qwen xml", tools=[function("f", TRICKY["list"], strict=True)])
    arguments = {"a": ["\n</parameter>\n</function>", ""]}
    assert model.says(model.answer.format.tool_calls.write([ToolCall("f", json.dumps(arguments))]))[2] == [
        ("f", arguments)
    ]


def test_gemmas_keys_are_sorted(constrained):
    model = constrained("gemma", tools=[function("f", record(["a"], B=INTEGER, a=INTEGER), strict=True)])
    assert model.says("<|tool_call>call:f{a:1,B:2}<tool_call|>")[2] == [("f", {"a": 1, "B": 2})]


def test_loose_tools_under_automatic_choice_have_no_grammar(tmp_path):
    conversation = Conversation(messages=[], tools=tools())
    assert (
        answer_format(FAMILIES["hermes"].format, conversation, None, "", "", tokenizer_with((), tmp_path)).structure
        is None
    )


def test_a_name_that_the_syntax_cannot_hold_can_be_forced_but_not_be_strict(constrained):
    offered = [function("a<b", strict=True)]
    forced = constrained("qwen xml", False, tools=offered, tool_choice="required")
    assert forced.says('<tool_call>{"name": "a<b", "arguments": {}}</tool_call>')[2] == [("a<b", {})]
    with pytest.raises(InvalidRequestError, match="a name has"):
        constrained("qwen xml", tools=offered)


@pytest.mark.parametrize("name", ["hermes", "qwen xml", "gemma", "lfm2"])
def test_a_schema_that_cannot_be_enforced_is_refused_with_its_tool_and_path(constrained, name):
    with pytest.raises(InvalidRequestError, match=r'tool "f".*#/properties/a'):
        constrained(name, tools=[function("f", record(a={"type": "strung"}), strict=True)])


@pytest.mark.parametrize("has_special", [True, False])
def test_llamas_call_may_follow_prose_and_is_held_to_its_schema_there(constrained, has_special):
    model = constrained("llama", has_special, "qwen3", tools=tools(strict=True))
    bad = model.answer.format.tool_calls.write(BAD)
    for prose in ("So.\n", "So:\n\nfirst\n \n\n", '{"name": "Ada"}\n', 'A\n{"name": "tid\n', "So <|python_tag|>"):
        content = prose.removesuffix("<|python_tag|>").rstrip()
        assert model.says(prose + FAMILIES["llama"].text) == ("", content, CALLS)
        assert model.says(thought("llama") + prose + FAMILIES["llama"].text) == ("Hm.", content, CALLS)
        assert model.says(prose + bad) is model.says(f"\n{thought('llama')}{prose}{bad}") is None
    assert model.says(f"So\n {bad}") == ("", f"So\n {bad}", [])


def test_llama_may_answer_with_json_that_begins_as_a_call_does(constrained):
    model = constrained("llama", tools=tools(strict=True))
    for answer in ('{"name": "Ada", "age": 36}', 'Here:\n```json\n{"name": "tides"}\n```\n', '{"name": 5}\n\n'):
        assert model.says(answer) == ("", answer, [])


def test_a_pythonic_string_may_have_single_quotes(constrained):
    model = constrained("lfm2", tools=[function("f", record(a=STRING, b={"enum": ["x", "it's"]}), strict=True)])

    def says(arguments):
        return model.says(f"<|tool_call_start|>[f({arguments})]<|tool_call_end|>")

    assert says(r"""a='it\'s "so" \\ )]\n', b='x'""")[2] == [("f", {"a": 'it\'s "so" \\ )]\n', "b": "x"})]
    assert says("""a='', b="it's\"""")[2] == [("f", {"a": "", "b": "it's"})]
    assert says("a='', b='y'") is None


def test_a_tagged_call_with_no_arguments_may_have_an_empty_line(constrained):
    answer = FAMILIES["deepseek v4"].text.replace('"now">\n', '"now">\n\n')
    assert constrained("deepseek v4", tools=tools(strict=True)).says(answer) == ("", "", CALLS)


def test_a_parser_reads_no_schema_on_the_engines_thread(tmp_path):
    schema = record(a=INTEGER)
    conversation = Conversation(messages=[], tools=[function("f", schema)])
    answer = answer_format(FAMILIES["qwen xml"].format, conversation, None, "", "", tokenizer_with((), tmp_path))
    schema["properties"] = {"a": STRING}
    writer = EventWriter(max_tool_calls=1)
    answer.parser(writer).push("<function=f><parameter=a>7</parameter></function>", last=True)
    assert writer.take_events() == [ToolCall("f", '{"a": 7}')]
