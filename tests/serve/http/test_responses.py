"""The replies and streams of /v1/responses."""

import json

import pytest

from tests.serve.http.chatter import SMALL
from tests.serve.http.scripted import RESPONSES, UNTHINKING, call, events_of, hello
from tests.serve.http.web import openai_client

TOOLS = [
    {"type": "function", "name": "add", "parameters": SMALL, "strict": False},
    {"type": "namespace", "name": "sea", "description": "", "tools": [{"type": "function", "name": "now"}]},
    {"type": "web_search", "external_web_access": False},
]
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
CODEX = {
    "instructions": "Be brief.",
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": None,
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "0199",
    "client_metadata": {"x-codex-installation-id": "1"},
}


def without_ids(items):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in items]


def output(scripted, **fields):
    """The items, which must be the same whole, in the stream's last event, in its items and in its deltas."""
    whole = scripted.reply(RESPONSES, hello(RESPONSES, **fields))
    *events, last = scripted.events(RESPONSES, hello(RESPONSES, **fields))
    items = last["response"]["output"]
    assert (last["type"], without_ids(items)) == (f"response.{whole['status']}", without_ids(whole["output"]))
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == items
    for index, item in enumerate(items):
        own = [event for event in events if event.get("item_id") == item["id"] and event["output_index"] == index]
        written = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert "".join(event.get("delta", "") for event in own) == written
    return without_ids(items)


def test_reasoning_text_and_calls_are_items_in_the_order_written(scripted):
    scripted.says(f"<think>Hm.</think>Wait.\n{call('add', n=1)}\n{call('sea__now')}")
    reasoning, message, add, now = output(scripted, tools=TOOLS)
    assert (reasoning["content"][0]["text"], message["content"][0]["text"]) == ("Hm.", "Wait.")
    assert (add["name"], json.loads(add["arguments"]), "namespace" in add) == ("add", {"n": 1}, False)
    assert (now["namespace"], now["name"], now["arguments"]) == ("sea", "now", "{}")


def test_the_events_come_in_openais_order(scripted):
    scripted.says(f"<think>H</think>W{call('add', n=1)}")
    names = [
        event["type"].removeprefix("response.") for event in scripted.events(RESPONSES, hello(RESPONSES, tools=TOOLS))
    ]

    def item(name, has_part=True):
        inner = [f"{name}.delta", f"{name}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    items = [*item("reasoning_text"), *item("output_text"), *item("function_call_arguments", has_part=False)]
    assert names == ["created", "in_progress", *items, "completed"]


def test_a_custom_tool_gets_free_text_and_its_call_is_taken_back_as_written(scripted):
    written = call("patch", input='*** Begin\n+"x"')
    scripted.says(written)
    (item,) = output(scripted, tools=[PATCH, *TOOLS], **CODEX)
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "patch", '*** Begin\n+"x"')
    result = {"type": "custom_tool_call_output", "call_id": "a", "output": "Done"}
    scripted.reply(RESPONSES, {"input": [item | {"call_id": "a"}, result], "tools": [PATCH]})
    assert f"{written}|tool:Done" in scripted.prompts[-1]


def test_a_custom_tools_regex_is_obeyed(scripted):
    scripted.says()
    tool = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "up|down"}}
    (item,) = output(scripted, tools=[tool], tool_choice={"type": "custom", "name": "patch"}, **UNTHINKING)
    assert item["input"] in ("up", "down")


def test_reasoning_returns_to_the_prompt_from_its_encrypted_content_alone(scripted):
    scripted.says("<think>Hmé.</think>Yes")
    assert "encrypted_content" not in output(scripted)[0]
    reasoning, message = output(scripted, **CODEX)
    del reasoning["content"]
    scripted.reply(RESPONSES, {"input": [{"role": "user", "content": "Hi"}, reasoning, message]})
    assert "|assistant:Hmé.Yes" in scripted.prompts[-1]


def test_usage_counts_the_prompt_the_answer_and_its_reasoning(scripted):
    scripted.says("<think>abc</think>Yes")
    usage = scripted.reply(RESPONSES, hello(RESPONSES))["usage"]
    chat = scripted.web.ask("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]})["usage"]
    assert scripted.events(RESPONSES, hello(RESPONSES))[-1]["response"]["usage"] == usage
    assert (usage["input_tokens"], usage["output_tokens"]) == (chat["prompt_tokens"], chat["completion_tokens"])
    assert usage["output_tokens_details"] == chat["completion_tokens_details"] != {"reasoning_tokens": 0}


def test_an_answer_that_is_cut_off_is_incomplete(scripted):
    scripted.says("One two")
    (item,) = output(scripted, max_output_tokens=3)
    assert (item["status"], item["content"][0]["text"]) == ("incomplete", "One")
    reply = scripted.reply(RESPONSES, hello(RESPONSES, max_output_tokens=3))
    assert (reply["status"], reply["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})


def test_text_format_constrains_the_answer(scripted):
    format = {"format": {"type": "json_schema", "name": "small", "schema": SMALL, "strict": True}}
    scripted.says('{"n": 2}')
    with openai_client(scripted.url) as client:
        assert client.responses.create(model="tiny", input="Hi", text=format).output_text == '{"n": 2}'
    format["format"]["schema"] = {"type": "no such type"}
    assert scripted.web.send_json(RESPONSES, hello(RESPONSES, text=format)).json()["error"]["param"] == "text"


@pytest.mark.parametrize("length", [512 - len("|user:|assistant:"), 600, 2**21], ids=["full", "tokens", "characters"])
def test_an_overlong_prompt_has_the_code_that_codex_knows(scripted, length):
    refused = scripted.web.send_json(RESPONSES, hello(RESPONSES, "a" * length))
    error = refused.json()["error"]
    assert (refused.status_code, error["code"], error["param"]) == (400, "context_length_exceeded", "input")
    events = events_of(scripted.web.send_json(RESPONSES, hello(RESPONSES, "a" * length, stream=True)).text)
    assert [event["type"] for event in events] == ["response.created", "response.in_progress", "response.failed"]
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("field", ["metadata", "tools", "temperature"])
def test_a_value_that_the_reply_could_not_repeat_is_refused(scripted, field):
    nan = float("nan")
    values = {"metadata": {"a": nan}, "tools": [TOOLS[0] | {"parameters": {"default": nan}}], "temperature": nan}
    refused = scripted.web.send_json(RESPONSES, hello(RESPONSES, "a" * 600, stream=True, **{field: values[field]}))
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, field)
