"""The spellings here are those that each family's chat template writes."""

import json
import random

import pytest

from jax_engine.core.events import content_of, reasoning_of, tool_calls_of
from jax_engine.text.event_writer import EventWriter
from jax_engine.text.tools import reader
from jax_engine.text.tools.formats import REASONING_PARSERS, TOOL_PARSERS, tool_format_of
from jax_engine.text.tools.splitter import Splitter

HARD = {"q": 'é "}]\\ </tool_call> [TOOL_CALLS] <|tool_call|>\n', "deep": [{"n": -1.5e-7}, None, True]}
CALLS = [("find", HARD), ("now", {})]


def objects(key="arguments", **more):
    return [json.dumps({"name": name, key: arguments, **more}) for name, arguments in CALLS]


def named(between):
    return "".join(f"[TOOL_CALLS]{name}{between}{json.dumps(arguments)}" for name, arguments in CALLS)


SPELLINGS = [
    ("hermes", "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in objects())),
    ("qwen3_json", "".join(f"<tool_call>{call}" for call in objects())),
    ("llama3_json", "; ".join(objects("parameters"))),
    ("llama4_json", "<|python_tag|>" + "\n".join(objects())),
    ("mistral", f"[TOOL_CALLS] [{', '.join(objects(id='a1b2c3d4e'))}]"),
    ("mistral", named("")),
    ("mistral", named("[ARGS]")),
    ("mistral", named("[CALL_ID]a1b2c3d4e[ARGS]")),
    ("granite", f"<|tool_call|>[{', '.join(objects())}]"),
    ("granite", "<tool_call>" + json.dumps([json.loads(call) for call in objects()], indent=4)),
]


def split(deltas, tools=None, reasoning=None):
    writer = EventWriter(max_tool_calls=100 if tools else 0)
    splitter = Splitter(REASONING_PARSERS.get(reasoning), TOOL_PARSERS.get(tools), dict(CALLS), writer)
    for delta in deltas:
        splitter.push(delta, last=False)
    splitter.push("", last=True)
    writer.finish()
    events = writer.take_events()
    calls = [(call.name, json.loads(call.arguments.encode())) for call in tool_calls_of(events)]
    return reasoning_of(events), content_of(events), calls


@pytest.mark.parametrize(("tools", "text"), SPELLINGS)
def test_each_spelling_gives_its_tool_calls_and_no_marker_is_left(tools, text):
    assert split([text], tools) == split(text, tools) == ("", "", CALLS)
    assert split(f"<think>\nSo.\n</think>\n\n{text}\n", tools, "qwen3") == ("So.", "", CALLS)


def test_prose_around_a_tool_call_is_content():
    assert split(f"I will look.\n{SPELLINGS[0][1]} Wait.", "hermes")[1:] == ("I will look. Wait.", CALLS)


@pytest.mark.parametrize(
    ("tools", "text"),
    [
        ("hermes", " a < b, and <tool_call> is a tag <tool_ \n"),
        ("hermes", '<tool_call>{"name": "now", "arguments": {}}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": 5, "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "\\ud800", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"x": NaN}}</tool_call>'),
        ("granite", "<|tool_call|>[]"),
        ("granite", "<|tool_call|>" + "[" * 2000 + "]" * 2000),
        ("mistral", "[TOOL_CALLS] I cannot [ARGS]"),
        ("llama3_json", '\n{"name": "Ada", "parameters": {}}'),
        ("llama3_json", '{"name": "now"} '),
        ("llama3_json", 'Write {"name": "now", "parameters": {}}'),
        (None, SPELLINGS[0][1]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_is_not_a_tool_call_is_content_as_it_was_written(tools, text):
    assert split(text, tools, "qwen3") == ("", text, [])


@pytest.mark.parametrize(("tools", "text"), SPELLINGS)
def test_a_tool_call_that_is_cut_off_is_content(tools, text):
    for end in range(text.index("true")):
        assert split([text[:end]], tools) == ("", text[:end], [])


def test_a_tool_call_whose_closer_is_cut_off_still_counts():
    assert split(SPELLINGS[0][1][:-4], "hermes") == ("", "", CALLS)


@pytest.mark.parametrize(
    ("tools", "bad", "good"),
    [
        ("hermes", '<tool_call>{"name": "find", "arguments": {</tool_call>', '<tool_call>{"name": "now"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "find\n</tool_call>', '<tool_call>{"name": "now"}</tool_call>'),
        ("mistral", '[TOOL_CALLS]find[ARGS]{"a": 1', "[TOOL_CALLS]now[ARGS]{}"),
    ],
)
def test_a_malformed_tool_call_does_not_swallow_the_next(tools, bad, good):
    assert split(bad + good, tools) == ("", bad, [("now", {})])


def test_half_a_character_in_the_arguments_can_still_be_sent():
    assert split('[TOOL_CALLS]now{"a": "\\ud800"}', "mistral")[2] == [("now", {"a": "\ud800"})]


@pytest.mark.parametrize(
    ("parser", "text", "reasoning", "content"),
    [
        ("qwen3", "\n<think>\na\n\nb\n</think>\n\nc \n", "a\n\nb", "c \n"),
        ("qwen3", " no <think>thought", "", " no <think>thought"),
        ("qwen3", "<think>cut off </th", "cut off </th", ""),
        ("deepseek_r1", "a</think>b", "a", "b"),
        ("deepseek_r1", "<think>a</think>b", "a", "b"),
        ("deepseek_r1", '<tool_call>{"name": "now"}', '<tool_call>{"name": "now"}', ""),
    ],
)
def test_reasoning_is_split_from_the_answer(parser, text, reasoning, content):
    assert split(text, "hermes", parser) == (reasoning, content, [])


@pytest.mark.parametrize(
    ("prompt", "answer_start", "expected"),
    [
        ("assistant\n<think>\n", "", ("a", "b")),
        ("assistant\n<think>\n\n</think>\n\n", "", ("", "a</think>b")),
        ("user\nWhat is <think>?\nassistant\n", "", ("", "a</think>b")),
        ("assistant\nThe tag <think>", "The tag <think>", ("", "a</think>b")),
        ("assistant\n<think>Well,", "<think>Well,", ("a", "b")),
        ("assistant\n<think>Well.</think>It", "<think>Well.</think>It", ("", "a</think>b")),
    ],
)
def test_the_prompt_may_have_opened_or_closed_the_reasoning(prompt, answer_start, expected):
    writer = EventWriter()
    Splitter(REASONING_PARSERS["qwen3"].after(prompt, answer_start), None, (), writer).push("a</think>b", last=True)
    events = writer.take_events()
    assert (reasoning_of(events), content_of(events)) == expected


def test_where_the_text_is_cut_changes_nothing():
    rng = random.Random(0)
    scraps = ["<think>", "</think>", "</tool_call>", "[ARGS]", "word", "\n", " ", *'<[]{}"\\;']
    for _ in range(600):
        (tools, whole) = rng.choice(SPELLINGS)
        reasoning = rng.choice([None, *REASONING_PARSERS])
        damaged = whole[: rng.randrange(len(whole))]
        text = "".join(rng.choices([whole, whole, damaged, damaged, *scraps], k=rng.randrange(8)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, len(text)])))
        deltas = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        _, content, calls = result = split(deltas, tools, reasoning)
        assert result == split([text], tools, reasoning), deltas
        assert calls or reasoning or content == text


@pytest.mark.parametrize(("head", "delta"), [("", " "), ("", "<tool_call>["), ('<tool_call>{"a": "', "x"), ("", "<")])
def test_text_that_is_held_is_not_read_again(monkeypatch, head, delta):
    lengths = []
    add = reader.Reader.add

    def measuring_add(self, text, last):
        add(self, text, last)
        lengths.append(len(self._text))

    monkeypatch.setattr(reader.Reader, "add", measuring_add)
    assert split([head, *[delta] * 1000], "hermes", "qwen3")[1] == head + delta * 1000
    assert max(lengths) < 30


@pytest.mark.parametrize(
    ("template", "name"),
    [
        (r"""{{ "<|im_start|><tool_call>\n{\"name\": <function-name>}\n</tool_call>" }}""", "hermes"),
        ("""<|start_of_role|>{{ tools }}<tool_call>{"name": f}</tool_call>""", "hermes"),
        ("""<|start_of_role|>{{ tools }}""", "granite"),
        ("""<|start_header_id|>{"name": f, "parameters": {}}""", "llama3_json"),
        ("""[INST][TOOL_CALLS]""", "mistral"),
        ("""<|start_header_id|>{{ messages }}""", None),
        ("""<tool_call><function=f></function></tool_call>""", None),
    ],
)
def test_the_format_is_detected_from_the_chat_template(template, name):
    assert tool_format_of(template) is TOOL_PARSERS.get(name)
