"""Answers with no grammar, as each family writes them and with the slips that models make."""

import json
import random

import pytest

from jax_engine.core.events import ToolCall
from jax_engine.text.authored import template_text
from jax_engine.text.tools import reader
from jax_engine.text.tools.formats import model_format
from tests.text.tools.answers import CALLS, FAMILIES, function, parse

each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
OBAN = [("tide", {"at": "Oban"})]
NOW = [("now", {})]
HERMES_NOW = '<tool_call>{"name": "now"}</tool_call>'


def short(value):
    return str(value)[:30]


def thinking(name="hermes", parser="qwen3"):
    return model_format(FAMILIES[name].sign, None, parser)


@each_family
def test_each_family_is_told_from_its_template_or_its_parsers_name(family):
    assert parse(family.format, [family.text]) == parse(family.format, family.text) == ("", "", CALLS)
    if family.parser:
        assert parse(model_format("</tool_call>", family.parser, None), [family.text]) == ("", "", CALLS)


@each_family
def test_what_a_syntax_writes_parses_back_whatever_its_strings_hold(family):
    hard = '\n é "\'}]\\ </parameter> </tool_call> <parameter=x> <|"|> [TOOL_CALLS] <|call|> 7\n'
    calls = [("tide", {"at": hard, "code": "", "days": None, "more": {"a b": [-1.5e-7, hard], "x:y": False}}), *NOW]
    text = family.format.tool_calls.write([ToolCall(name, json.dumps(arguments)) for name, arguments in calls])
    assert parse(family.format, text) == ("", "", calls)


@each_family
@pytest.mark.parametrize("arguments", ['{"<key>": "<value>"}', '{"<key>": "<value>'])
def test_only_the_markers_of_a_written_call_are_the_templates_text(family, arguments):
    text = family.format.tool_calls.write([ToolCall("<name>", arguments)])
    for word in ("<name>", "<key>", "<value>"):
        assert word in text and word not in template_text(text)
    assert all(marker in template_text(text) for marker in family.special if marker in text)


@each_family
def test_a_call_that_the_limit_cuts_off_is_content_or_else_whole(family):
    for end in range(family.text.index("tide"), len(family.text)):
        _, content, calls = parse(family.format, [family.text[:end]], is_cut_off=True)
        assert calls == CALLS[: len(calls)]
        assert calls or content == family.text[:end]


@each_family
def test_where_the_text_is_cut_changes_nothing_and_no_text_raises(family):
    rng = random.Random(0)
    scraps = ["<think>", "</think>", *family.special, "word", "\n", " ", '"""', "```", "\ud800", *"<[]{}()\"'\\;"]
    for _ in range(60):
        format = model_format(family.sign, None, rng.choice([None, "qwen3", "deepseek_r1"]))
        start, end = sorted(rng.choices(range(len(family.text)), k=2))
        damaged = [family.text[:start], family.text[end:], family.text[:start] + family.text[start + 1 :]]
        text = "".join(rng.choices([family.text, *damaged * 4, *scraps], k=rng.randrange(6)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, len(text)])))
        deltas = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert parse(format, deltas) == parse(format, [text]), deltas


@each_family
def test_text_that_is_held_is_not_read_again(family, monkeypatch):
    lengths = []
    add = reader.Reader.add

    def measuring_add(self, *arguments, **options):
        add(self, *arguments, **options)
        lengths.append(len(self._text))

    monkeypatch.setattr(reader.Reader, "add", measuring_add)
    long = "a<\\n [" * 200
    calls = parse(family.format, family.text.replace("Oban", long))[2]
    assert len(calls[0][1]["at"]) > 900
    assert max(lengths) < 64


@pytest.mark.parametrize(
    ("family", "text", "calls"),
    [
        ("hermes", '<tool_call>{"name": "tide", "arguments": "{\\"at\\": \\"Oban\\"}"}</tool_call>', OBAN),
        ("hermes", '<tool_call>{"name": "tide", "parameters": {"at": "Oban",}}', OBAN),
        ("hermes", '<tool_call>\n```json\n{"arguments": {"at": "Oban"}, "name": "tide"}\n```\n</tool_call>', OBAN),
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"at": "Oban"}}}</tool_call>', OBAN),
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"at": "Oban"}\n</tool_call>', OBAN),
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"at": "Oban"}', OBAN),
        ("hermes", "<tool_call>{'name': 'tide', 'arguments': {'at': 'O\\x62an'}}</tool_", OBAN),
        ("hermes", '<tool_call>{"function": {"name": "tide", "at": "Oban"}}</tool_call>', OBAN),
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"at": "a\nb\\d"}}', [("tide", {"at": "a\nb\\d"})]),
        ("hermes", '<tool_call>{"name": "now", "arguments": null}<tool_call>{"name": "now", "arguments": ""}', NOW * 2),
        ("hermes", '<tool_call>{"name": "now"}\n{"name": "now"}</tool_call>', NOW * 2),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": "\\ud800"}}', [("now", {"a": "\ud800"})]),
        ("granite", '<tool_call>[\n  {"name": "tide", "arguments": {"at": "Oban"}]', OBAN),
        ("granite", '<tool_call>\n{"name": "tide", "arguments": {"at": "Oban"}}\n</tool_call>', OBAN),
        ("granite", '<|tool_call|>[{"name": "tide", "arguments": {"at": "Oban"}}}]', OBAN),
        ("granite", '<|tool_call|>[{"name": "tide", "arguments": {"at": "Oban"}}', OBAN),
        ("llama", '<|python_tag|>{"type": "function", "name": "tide", "parameters": {"at": "Oban"}}', OBAN),
        ("phi", '<|tool_call|>[{"name": "now", "arguments": {}}]<|/tool_call|>', NOW),
        ("mistral", '[TOOL_CALLS]tide{"at": "Oban"}', OBAN),
        ("functionary", '<function=tide>{"at": "Oban"</function>', OBAN),
        ("deepseek v3", '<｜tool▁call▁begin｜>function<｜tool▁sep｜>tide\n{"at": "Oban"}', OBAN),
        ("qwen xml", "<function=tide>\n<parameter=at>\nOban\n</parameter>\n</function>\n</tool_call>", OBAN),
        ("qwen xml", "<tool_call><function=tide><parameter=at>Oban</parameter>", OBAN),
        ("qwen xml", "<tool_call>\n<function=tide>\n<parameter=at>\nOban\n</function>\n</tool_call>", OBAN),
        ("qwen xml", '<tool_call>\n{"name": "tide", "arguments": {"at": "Oban"}}\n</tool_call>', OBAN),
        (
            "qwen xml",
            "<function=tide>\n<parameter=at>\n\n a \n\n<parameter=days>\n2\n</parameter>\n</function>",
            [("tide", {"at": "\n a \n", "days": 2})],
        ),
        ("glm 4.7", "<tool_call>tide<arg_key>at</arg_key><arg_value>Oban</arg_value>", OBAN),
        ("glm 4.7", "<tool_call>now</tool_call><|observation|>", NOW),
        ("minimax", "<minimax:tool_call><invoke name=tide><parameter name='at'>Oban</parameter></invoke>", OBAN),
        ("gemma", '<|tool_call>call:tide{"at": "Oban"}<tool_call|><|tool_response>', OBAN),
        ("harmony", '<|channel|>analysis to=functions.tide code<|message|>{"at": "Oban"}', OBAN),
        ("pythonic", "[\n  tide(at='''Oban''',),\n  now()\n]", OBAN + NOW),
        ("lfm2", "<|tool_call_start|>tide(at='Oban')<|tool_call_end|>", OBAN),
    ],
    ids=short,
)
def test_a_slip_is_still_a_call(family, text, calls):
    assert parse(FAMILIES[family].format, text) == ("", "", calls)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", " a < b, and <tool_call> is a tag <tool_ \n"),
        ("hermes", '<tool_call>{"name": "now", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": 5, "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "\\ud800", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"x": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"x": 1e999}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"x": ' + "9" * 5000 + "}}</tool_call>"),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"x": ' + "[" * 200 + "]" * 200 + "}}</tool_call>"),
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"days": 4'),
        ("granite", "<|tool_call|>[]"),
        ("granite", "<|tool_call|>" + "[" * 20000 + "]" * 20000),
        ("mistral", "[TOOL_CALLS] I cannot [ARGS]"),
        ("mistral", '[TOOL_CALLS]tide[ARGS]{"days": 4'),
        ("llama", '\n{"name": "Ada", "parameters": {}}'),
        ("llama", '{"name": "now"} '),
        ("llama", 'Write {"name": "now", "parameters": {}}'),
        ("llama", 'Like this:\n```\n{"name": "now", "parameters": {}}\n```'),
        ("phi", "import functools\nfunctools[0]"),
        ("glm 4.7", "Use <tool_call> here"),
        ("qwen xml", "<tool_call>\n<function=tide>\n<parameter=days>\n2\n</parameter>"),
        ("qwen xml", "<tool_call>\n<function=tide>\n<parameter=at>\nOb"),
        ("pythonic", "[a link](there) and [now] too"),
        ("pythonic", "[tide(at=__import__('os').getcwd())]"),
        ("pythonic", "[tide('Oban')]"),
    ],
    ids=short,
)
def test_what_is_not_a_tool_call_is_content_as_it_was_written(family, text):
    assert parse(thinking(family), [text]) == ("", text, [])


@pytest.mark.parametrize(
    ("family", "bad", "good"),
    [
        ("hermes", '<tool_call>{"name": "tide", "arguments": {</tool_call>', HERMES_NOW),
        ("hermes", '<tool_call>{"name": "tide\n</tool_call>', HERMES_NOW),
        ("mistral", '[TOOL_CALLS]tide[ARGS]{"a": 1', "[TOOL_CALLS]now[ARGS]{}"),
        ("qwen xml", "<tool_call>\n<function=tide>?</tool_call>", "<tool_call><function=now></function>"),
    ],
)
def test_a_malformed_tool_call_does_not_swallow_the_next(family, bad, good):
    assert parse(FAMILIES[family].format, bad + good) == ("", bad, NOW)


def test_prose_around_a_tool_call_is_content():
    assert parse(thinking(), f"I will look.\n{HERMES_NOW} Wait.") == ("", "I will look. Wait.", NOW)
    assert parse(thinking("llama"), 'I will look.\n\n{"name": "now", "parameters": {}}') == ("", "I will look.", NOW)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, " 1 ", 1),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "3.5", "3.5"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "FALSE", False),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "array"}, "[NaN]", "[NaN]"),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}]}, "7", 7),
        ({"$ref": "#/properties/x"}, "7", 7),
        ({"$ref": "#/properties/x/items/1", "items": [{}, {"type": "string"}]}, "7", "7"),
        ({"type": [{}], "anyOf": 5}, "text", "text"),
        (None, "7", "7"),
    ],
    ids=str,
)
def test_a_bare_value_has_the_type_in_its_schema_or_stays_a_string(schema, text, value):
    parameters = {"properties": {"x" if schema else "other": schema}, "$defs": {"a/b": {"type": "number"}}}
    written = f"<function=f><parameter=x>{text}</parameter></function>"
    ((_, arguments),) = parse(FAMILIES["qwen xml"].format, [written], [function("f", parameters)])[2]
    assert json.dumps(arguments) == json.dumps({"x": value})


@pytest.mark.parametrize(
    ("template", "parser", "text", "reasoning", "content"),
    [
        ("</think>", None, "\n<think>\na\n\nb\n</think>\n\nc \n", "a\n\nb", "c \n"),
        ("</think>", None, " no <think>thought", "", " no <think>thought"),
        ("</think>", None, "<think>cut off </th", "cut off </th", ""),
        ("", None, "<think>a</think>b", "", "<think>a</think>b"),
        ("", "deepseek_r1", "a</think>b", "a", "b"),
        ("", "deepseek_r1", "<think>a</think>b", "a", "b"),
        ("[THINK]", None, "[THINK]a[/THINK]b", "a", "b"),
        ("<|channel>", None, "<|channel>thought\na\n<channel|>b", "a", "b"),
        (
            "",
            "openai_gptoss",
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b<|return|>",
            "a",
            "b",
        ),
        ("<|channel|>", None, "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>fin", "a", ""),
        ("<|channel|>", None, "b, with no header", "", "b, with no header"),
    ],
)
def test_reasoning_is_split_from_the_answer(template, parser, text, reasoning, content):
    assert parse(model_format(template, None, parser), text) == (reasoning, content, [])


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"llama", "pythonic", "harmony"}))
def test_a_call_in_the_reasoning_is_a_draft_unless_it_ends_the_answer(name):
    text = FAMILIES[name].text
    assert parse(thinking(name), f"<think>So {text}</think>Yes") == (f"So {text}", "Yes", [])
    assert parse(thinking(name), f"<think>So {text} or not") == (f"So {text} or not", "", [])
    assert parse(thinking(name), f"<think>So {text}", is_cut_off=True) == (f"So {text}", "", [])
    assert parse(thinking(name), f"<think>So {text} or\n{text}\n") == (f"So {text} or", "", CALLS)


@pytest.mark.parametrize(
    ("prompt", "begun", "expected"),
    [
        ("assistant\n<think>\n", "", ("a", "b")),
        ("assistant\n<think>\n\n</think>\n\n", "", ("", "a</think>b")),
        ("user\nWhat is <think>?\nassistant\n", "", ("", "a</think>b")),
        ("assistant\nThe tag <think>", "The tag <think>", ("", "a</think>b")),
        ("assistant\n<think>Well,", "<think>Well,", ("a", "b")),
        ("assistant\n<think>\nWell,", "Well, ", ("a", "b")),
        ("assistant\n<think></think>Well,", "Well,", ("", "a</think>b")),
        ("assistant\n<think>Well.</think>It", "<think>Well.</think>It", ("", "a</think>b")),
    ],
)
def test_the_prompt_may_have_opened_or_closed_the_reasoning(prompt, begun, expected):
    assert parse(thinking().after(prompt, begun), "a</think>b")[:2] == expected


def test_gemma_may_open_its_channel_again_after_the_prompt_closed_it():
    format = FAMILIES["gemma"].format.after("<|channel>thought\n<channel|>", "")
    assert parse(format, "<|channel>thought\n<channel|>Yes") == parse(format, "Yes") == ("", "Yes", [])


def test_a_template_that_explains_phis_syntax_is_taken_at_its_word():
    assert parse(model_format("Reply with functools[...]", None, None), FAMILIES["phi"].text) == ("", "", CALLS)


def test_granites_tags_around_the_content_are_dropped_only_after_its_reasoning():
    def parts(text, template="Use <think></think> and <response></response>."):
        return parse(model_format(template, None, None), text, offered=[])[:2]

    assert parts("<think>a</think>\n<response>b </response> c</response>\n") == ("a", "b </response> c")
    assert parts("<think>a</think><response>cut off") == ("a", "cut off")
    assert parts("<response>XML</response>") == ("", "<response>XML</response>")
    assert parts("<think>a</think><response>XML</response>", "<think> <response>") == ("a", "<response>XML</response>")
