"""All of a conversation reaches the prompt. The oracles are the words that were sent, and plain Jinja."""

import copy
import json
import random
import re

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from openai.types.chat import ChatCompletionMessage

from jax_engine.core.checks import InvalidRequestError
from jax_engine.serve.protocols.openai.chat_bodies import ChatBody
from jax_engine.text import chat_template
from jax_engine.text.chat import ChatEncoder, ChatSettings
from jax_engine.text.conversation import Conversation, NamedTool
from jax_engine.text.prompt import PromptEncoder
from tests.text.families import byte_level
from tests.text.history.templates import COMPLETE, TEMPLATES

MARKERS = ["<|start|>", "<|end|>", "<|tool|>", "[CALL]", "<tool_call>", "</tool_call>"]
each_template = pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(id, arguments="{}", name="tide"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def asking(*calls, content=None, **fields):
    return said("assistant", content, tool_calls=list(calls), **fields)


def result(id, content):
    return said("tool", content, tool_call_id=id)


USER = said("user", "Hi")
TOOLS = [tool("tide", at={"type": "string"})]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    family = byte_level()
    family.library.add_special_tokens(MARKERS)
    return family.load(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def render(tokenizer):
    def render(template, messages, tools=TOOLS, **fields):
        settings = ChatSettings(template=TEMPLATES.get(template, template), tool_call_parser="hermes")
        encoder = ChatEncoder(tokenizer, PromptEncoder(tokenizer, 10_000), settings)
        return encoder.render(Conversation(messages=messages, tools=tools, **fields))

    return render


def any_history(seed, suffix=""):
    """Messages in any order, with any ids. Each text is a word of its own, such as W12W."""
    chance = random.Random(seed)
    words = (f"W{number}W{suffix}" for number in range(1000))
    ids = ["", "call_0", "abcdefghi", *(f"call_{digit * 35}" for digit in "123")]

    def any_call():
        arguments = json.dumps({"at": next(words)})
        forms = [arguments, json.loads(arguments), json.dumps(arguments), arguments[:-2], f"[{arguments}]"]
        return call(chance.choice(ids), chance.choice(forms), next(words))

    def any_message():
        role = chance.choice(["system", "developer", "user", "user", "assistant", "calls", "calls", "tool", "tool"])
        if role == "calls":
            return asking(*(any_call() for _ in range(chance.randrange(4))), content=chance.choice([None, next(words)]))
        return result(chance.choice(ids), next(words)) if role == "tool" else said(role, next(words))

    return [any_message() for _ in range(chance.randrange(1, 12))]


@each_template
def test_every_word_of_any_history_reaches_the_prompt(render, template):
    for seed in range(60):
        messages = any_history(seed)
        sent = copy.deepcopy(messages)
        text = render(template, messages, tool_choice="none" if seed % 4 == 0 else "auto").text
        assert set(re.findall(r"W\d+W", text)) == set(re.findall(r"W\d+W", json.dumps(sent))), seed
        assert ("tide" in text) == bool(seed % 4)
        assert messages == sent


@each_template
def test_a_turns_prompt_is_a_prefix_of_the_next(render, template):
    for seed in range(30):
        earlier = [*any_history(seed), USER]
        later = [*earlier, asking(call("a"), call("b"), content="Wait."), result("a", "1"), result("b", "2")]
        latest = [*later, said("assistant", "Done."), said("system", "Hurry."), USER]
        prompts = [render(template, messages).text for messages in (earlier, later, latest)]
        assert prompts[1].startswith(prompts[0]) and prompts[2].startswith(prompts[1]), seed


@each_template
def test_what_we_write_for_a_template_lets_no_text_forge_a_marker(render, tokenizer, template):
    encoder = PromptEncoder(tokenizer, 100_000)
    special = tokenizer.special_token_ids()

    def markers(seed, suffix):
        prompt = render(template, any_history(seed, suffix), [tool(f"tide{suffix}", **{f"at{suffix}": {}})])
        return [id for id in encoder.encode(prompt, "messages", add_special_tokens=False) if id in special]

    for seed in range(10):
        assert markers(seed, "".join(MARKERS)) == markers(seed, "") != []


@pytest.mark.parametrize("name", ["complete", "one leading system", "arguments as items", "one call", "short ids"])
def test_a_conversation_that_the_template_handles_renders_as_in_plain_jinja(render, name):
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = json.dumps
    exchange = [asking(call("abcdefghi", {"at": "Oban"}), content=""), result("abcdefghi", "High")]
    messages = [said("system", "Be brief."), USER, *exchange, said("assistant", "High."), USER]
    plain = environment.from_string(TEMPLATES[name]).render(messages=messages, tools=TOOLS, add_generation_prompt=True)
    assert render(name, messages).text == plain


def test_calls_that_the_template_skips_are_written_in_the_models_syntax(render, tokenizer):
    prompt = render("alternating", [USER, asking(call("a", '{"at":"Oban"}')), result("a", "High")], tools=None)
    assert prompt.text == (
        '<|start|>user:Hi<|end|><|start|>assistant:<tool_call>\n{"name": "tide", "arguments": {"at": "Oban"}}\n'
        "</tool_call><|end|><|start|>user:The tool tide returned:\nHigh<|end|><|start|>assistant:"
    )
    ids = PromptEncoder(tokenizer, 1000).encode(prompt, "messages", add_special_tokens=False)
    assert tokenizer.get_vocab()["<tool_call>"] in ids


def test_content_that_the_template_drops_goes_before_its_calls(render):
    text = render("short ids", [USER, asking(call("abcdefghi"), content="Wait."), result("abcdefghi", "1")]).text
    assert "<|start|>assistant:Wait.[CALL]tide{}#abcdefghi<|end|>" in text


def test_each_call_is_followed_by_its_own_result_where_a_message_holds_one_call(render):
    calls = asking(call("a", name="first"), call("b", name="second"), content="Wait.", reasoning="Hm.")
    text = render("one call", [USER, calls, result("b", "two"), result("a", "one")], tools=None).text
    expected = ["user:Hi", "assistant:Hm.\n\nWait.[CALL]first{}", "tool:one", "assistant:[CALL]second{}", "tool:two"]
    assert re.findall(r"<\|start\|>(.*?)<\|end\|>", text, re.DOTALL) == expected


def test_reasoning_keeps_its_place_beside_content_and_calls_where_the_template_reads_thinking(render):
    template = COMPLETE.replace("{{ m.reasoning_content }}", "{{ '(' + m.thinking + ')' if m.thinking }}")
    text = render(template, [USER, asking(call("a"), content="Wait.", reasoning="Hm."), result("a", "1")]).text
    assert "assistant:(Hm.)Wait.[CALL]tide{}" in text


def test_results_take_their_calls_order_where_no_id_is_shown(render):
    text = render(COMPLETE, [USER, asking(call("a"), call("b")), result("b", "two"), result("a", "one")]).text
    assert text.index("one") < text.index("two")


def test_replaced_ids_are_distinct_and_still_join_calls_to_results(render):
    def ids(*given):
        exchange = [asking(*map(call, given)), *(result(id, "1") for id in given)]
        return re.findall(r"#(\w+)", render("short ids", [USER, *exchange]).text)

    replaced = ids("toolu_" + "x" * 24)[0]
    # The second is what the first is replaced by, and the last four are missing or repeated.
    shown = ids("toolu_" + "x" * 24, replaced, "", "", "call_0", "call_0")
    assert shown[:6] == shown[6:] and len(set(shown)) == 6 and shown[0] == replaced
    assert all(re.fullmatch("[A-Za-z0-9]{9}", id) for id in shown)


def test_a_later_system_message_is_user_text_where_it_stands(render):
    messages = [said("system", "A"), said("developer", "B"), USER, said("assistant", "Yes"), said("system", "C")]
    turns = re.findall(r"<\|start\|>(.*?)<\|end\|>", render("one leading system", messages, None).text, re.DOTALL)
    assert turns == ["system:A\n\nB", "user:Hi", "assistant:Yes", "user:C"]


def test_a_system_message_that_only_a_final_user_message_carries_survives_a_tool_call(render):
    template = COMPLETE.replace("m in messages", "m in messages if m.role != 'system'").replace(
        "{{ m.content }}",
        "{{ messages[0].content + '\\n\\n' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
        "{{ m.content }}",
    )
    first = [said("system", "Be brief."), USER]
    assert render(template, [*first, asking(call("a")), result("a", "1")]).text.startswith(render(template, first).text)


@each_template
def test_every_tool_is_shown_whatever_its_schema_and_the_choice(render, template):
    referring = tool("W1W", place={"$ref": "#/$defs/Place"})
    referring["function"]["parameters"]["$defs"] = {"Place": {"type": "object", "properties": {"W2W": {}}}}
    tools = [
        {"type": "function", "function": {"name": "W0W", "strict": True}},
        referring,
        tool("W3W", W4W={"type": ["string", "null"]}, W5W=True, W6W={"type": "array"}),
        tool("W7W", description={"type": "string", "description": "W8W"}),
        {"name": "W9W", "parameters": {}},
    ]
    text = render(template, [USER], tools, tool_choice=NamedTool("W0W")).text
    assert set(re.findall(r"W\dW", text)) == {f"W{number}W" for number in range(10)}
    assert "strict" not in text


def test_only_the_tool_that_a_template_fails_on_is_simplified(render):
    text = render("walks schemas", [USER], [*TOOLS, tool("odd", n={"type": ["integer", "null"]})]).text
    assert text.startswith("tide A tool.at:stringodd A tool. The JSON schema of its arguments is: {")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"id": 4', '"{\\"id\\": 4"'),
        ('"{\\"id\\": 4}"', '{"id": 4}'),
        ({"id": 4}, '{"id": 4}'),
        ('{"id": "\\ud83d"}', '"{\\"id\\": \\"\\\\ud83d\\"}"'),
        *((empty, "{}") for empty in ("", " ", "null", None)),
    ],
)
def test_any_past_arguments_are_accepted_over_http(render, arguments, expected):
    body = ChatBody.read({"messages": [USER, asking({**call("a", arguments), "index": 0})]})
    assert f"[CALL]tide{expected}<|end|>" in render(COMPLETE, body.conversation(()).messages).text


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "Hm."},
        {"reasoning_content": "Hm.", "reasoning": "", "tool_calls": [], "function_call": None, "audio": None},
        {"thinking": "Hm.", "annotations": []},
        {
            "reasoning_details": [
                {"type": "reasoning.encrypted", "data": "x"},
                {"type": "reasoning.text", "text": "Hm."},
            ]
        },
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "redacted_thinking", "data": "x"}, "Yes"]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "Yes"]},
        {"content": [{"type": "reasoning", "text": "Hm."}, {"type": "output_text", "text": "Yes"}]},
    ],
)
def test_reasoning_is_found_wherever_another_server_put_it(render, fields):
    messages = [USER, said("assistant", "Yes") | fields]
    for each in (messages, ChatBody.read({"messages": messages}).conversation(()).messages):
        assert "<|start|>assistant:Hm.Yes<|end|>" in render(COMPLETE, each).text


def test_reasoning_becomes_a_part_for_a_template_that_reads_only_parts(render):
    parts = "{% for part in m.content %}{{ part if part is string else part[part.type] + ';' }}{% endfor %}"
    template = TEMPLATES["no tools or calls"].replace("{{ m.content }}", parts)
    assert "assistant:Hm.;Yes;<|end|>" in render(template, [USER, said("assistant", "Yes", reasoning="Hm.")]).text


def test_a_message_object_from_openais_client_is_history(render):
    fields = asking(call("a"))
    assert render(COMPLETE, [USER, ChatCompletionMessage(**fields)]) == render(COMPLETE, [USER, fields])


@each_template
def test_the_final_message_is_continued_after_any_history(render, template):
    for seed in range(10):
        messages = [*any_history(seed), said("assistant", "It is")]
        prompt = render(template, messages, add_generation_prompt=False, continue_final_message=True)
        assert prompt.text.endswith("It is")


@pytest.mark.parametrize(
    ("template", "last", "expected"),
    [
        (COMPLETE, said("user", None), r"messages\[3\].content"),
        (COMPLETE, said("user", [{"type": "thinking", "thinking": "Hm."}]), r"messages\[3\].content"),
        (COMPLETE, result("a", [{"type": "image_url"}]), r"messages\[3\].content"),
        (COMPLETE, asking(call("a"), 5), r"messages\[3\].tool_calls\[1\]"),
        ("no results or system", said("critic", "Bad."), r"messages\[3\].role"),
        (
            TEMPLATES["one leading system"].replace("m.content", "m.content if m.content != '0' else 1 / 0"),
            said("user", "0"),
            r"messages\[3\]: division",
        ),
    ],
)
def test_an_error_names_the_callers_message(render, template, last, expected):
    with pytest.raises(InvalidRequestError, match=expected):
        render(template, [said("system", "A"), said("system", "B"), USER, last])


def test_a_template_is_probed_once_and_then_rendered_once_a_request(render, monkeypatch):
    messages = [USER, asking(call("a")), result("a", "1")]
    render("alternating", messages)
    runs = []
    run = chat_template.run_template
    monkeypatch.setattr(chat_template, "run_template", lambda *arguments: runs.append(1) or run(*arguments))
    render("alternating", messages)
    assert len(runs) == 1


def test_more_messages_than_the_context_has_tokens_are_refused_unread(render):
    with pytest.raises(InvalidRequestError, match="cannot hold 10001 messages"):
        render(COMPLETE, [None] * 10_001)
