"""The replies and streams of /v1/messages, and the routes that Anthropic's client calls beside it."""

import copy
import dataclasses
import json

import anthropic
import pytest
from anthropic.types import ModelInfo
from openai.types import Model

from tests.serve.http.chatter import SMALL
from tests.serve.http.scripted import COUNT_TOKENS, MESSAGES, UNTHINKING, anthropic_client, call, hello
from tests.serve.http.web import openai_client

TOOLS = [{"name": "add", "input_schema": SMALL}, {"name": "now", "input_schema": {"type": "object"}}]
USER = {"role": "user", "content": "Hi"}


def without_ids(blocks):
    return [{key: value for key, value in block.items() if key not in ("id", "signature")} for block in blocks]


def answer(scripted, **fields):
    """The blocks and why they ended, which must be the same whole and as the SDK joins them from the stream."""
    body = hello(MESSAGES, **fields)
    whole = scripted.reply(MESSAGES, body)
    scripted.events(MESSAGES, body)
    with anthropic_client(scripted.url) as client, client.messages.stream(model="tiny", **body) as stream:
        joined = stream.get_final_message().to_dict(exclude_none=True)
    assert without_ids(joined["content"]) == without_ids(whole["content"])
    assert (joined["stop_reason"], joined["usage"]) == (whole["stop_reason"], whole["usage"])
    assert joined.get("stop_sequence") == whole["stop_sequence"]
    return without_ids(whole["content"]), whole["stop_reason"], whole["stop_sequence"]


def text(words):
    return [{"type": "text", "text": words}]


def test_thinking_text_and_calls_are_blocks_in_the_order_written(scripted):
    scripted.says(f"<think>Hm.</think>Wait.\n{call('add', n=1)}\n{call('now')}")
    uses = [{"type": "tool_use", "name": "add", "input": {"n": 1}}, {"type": "tool_use", "name": "now", "input": {}}]
    blocks = [{"type": "thinking", "thinking": "Hm."}, *text("Wait."), *uses]
    assert answer(scripted, tools=TOOLS, thinking={"type": "adaptive"}) == (blocks, "tool_use", None)


def test_the_events_come_in_anthropics_order(scripted):
    scripted.says(f"<think>H</think>W{call('now')}")
    events = scripted.events(MESSAGES, hello(MESSAGES, tools=TOOLS))
    names = [event.get("delta", {}).get("type", event["type"]).removeprefix("content_block_") for event in events]
    blocks = "start thinking_delta signature_delta stop start text_delta stop start input_json_delta stop"
    assert names == ["message_start", *blocks.split(), "message_delta", "message_stop"]
    assert (events[0]["message"]["content"], events[0]["message"]["stop_reason"]) == ([], None)


def test_the_stop_reason_says_why_the_answer_ended(scripted):
    scripted.says("One two")
    assert answer(scripted) == (text("One two"), "end_turn", None)
    assert answer(scripted, stop_sequences=[" t"]) == (text("One"), "stop_sequence", " t")
    assert answer(scripted, max_tokens=3) == (text("One"), "max_tokens", None)
    crowded = {"words": "a" * (512 - len("|user:|assistant:") - 3), "max_tokens": 128_000}
    assert answer(scripted, **crowded) == (text("One"), "model_context_window_exceeded", None)
    scripted.says()
    forced = hello(MESSAGES, tools=TOOLS, tool_choice={"type": "tool", "name": "add"}, **UNTHINKING)
    assert scripted.reply(MESSAGES, forced)["stop_reason"] == "tool_use"


def test_the_servers_own_limit_on_answers_is_not_taken_for_a_full_context(make_rig, connect, loaded):
    instance = copy.copy(loaded)
    instance.validator = dataclasses.replace(loaded.validator, longest_answer=2)
    reply = connect(make_rig(instance).url).ask(MESSAGES, hello(MESSAGES, ignore_eos=True))
    assert (reply["usage"]["output_tokens"], reply["stop_reason"]) == (2, "max_tokens")


def test_a_number_too_large_for_a_float_still_gives_a_reply(scripted):
    scripted.says(call("now", n=7).replace("7", "1e999"))
    assert scripted.reply(MESSAGES, hello(MESSAGES, tools=TOOLS))["content"]


def test_half_a_surrogate_pair_in_a_call_can_be_read_by_the_sdk_and_sent_back(scripted):
    scripted.says(call("now", at="\ud83d\\ud83d\N{WATER WAVE}"))
    (block,), _, _ = answer(scripted, tools=TOOLS)
    assert block["input"] == {"at": "\N{REPLACEMENT CHARACTER}\\ud83d\N{WATER WAVE}"}
    history = [USER, {"role": "assistant", "content": [block | {"id": "a"}]}, USER]
    assert scripted.reply(MESSAGES, hello(MESSAGES, messages=history))["content"]


def test_a_last_assistant_message_is_continued(scripted):
    scripted.says("ris")
    assert answer(scripted, messages=[USER, {"role": "assistant", "content": "Pa"}])[0] == text("ris")
    assert scripted.prompts[-1] == "|user:Hi|assistant:Pa"


def test_output_config_constrains_the_answer(scripted):
    scripted.says('{"n": 2}')
    format = {"type": "json_schema", "schema": SMALL}
    assert answer(scripted, output_config={"format": format})[0] == text('{"n": 2}')
    refused = scripted.web.send_json(
        MESSAGES, hello(MESSAGES, output_config={"format": format | {"schema": {"type": 1}}})
    )
    assert "output_config.format" in refused.json()["error"]["message"]


def test_the_counts_of_input_tokens_add_up_to_the_counted_prompt(scripted):
    scripted.says("Yes")
    fields = {"messages": [{"role": "user", "content": "A task. " * 9}], "tools": TOOLS, "metadata": {"user_id": "ann"}}
    with anthropic_client(scripted.url) as client:
        counted = client.messages.count_tokens(model="tiny", messages=fields["messages"], tools=TOOLS).input_tokens
    scripted.reply(MESSAGES, hello(MESSAGES, **fields))
    usage = scripted.events(MESSAGES, hello(MESSAGES, **fields))[0]["message"]["usage"]
    assert usage["cache_read_input_tokens"] > 0
    assert sum(count for name, count in usage.items() if "input" in name) == counted == len(scripted.prompts[0])


@pytest.mark.parametrize(("tokens", "maximum"), [(600, 512), (512, 511)])
@pytest.mark.parametrize("stream", [False, True])
def test_an_overlong_prompt_has_the_words_that_clients_parse_and_can_be_counted(scripted, tokens, maximum, stream):
    body = hello(MESSAGES, "a" * (tokens - len("|user:|assistant:")), stream=stream)
    refused = scripted.web.send_json(MESSAGES, body)
    error = {"type": "invalid_request_error", "message": f"prompt is too long: {tokens} tokens > {maximum} maximum"}
    assert (refused.status_code, refused.json()) == (400, {"type": "error", "error": error})
    assert scripted.web.send_json(f"{COUNT_TOKENS}?beta=true", body).json() == {"input_tokens": tokens}


@pytest.mark.parametrize("in_result", [False, True])
def test_an_image_is_refused_in_the_words_after_which_claude_code_goes_on_without_it(scripted, in_result):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    block = {"type": "tool_result", "tool_use_id": "a", "content": [image]} if in_result else image
    refused = scripted.web.send_json(MESSAGES, hello(MESSAGES, [block]))
    error = {"type": "invalid_request_error", "message": "jax-engine does not support image input."}
    assert (refused.status_code, refused.json()["error"]) == (400, error)
    other = scripted.web.send_json(MESSAGES, hello(MESSAGES, [{"type": "search_result"}]))
    assert "messages[0].content[0].type 'search_result'" in other.json()["error"]["message"]


def test_a_claude_model_is_not_found_and_the_error_says_what_to_set(scripted):
    with anthropic_client(scripted.url) as client, pytest.raises(anthropic.NotFoundError) as caught:
        client.messages.create(model="claude-haiku-9", **hello(MESSAGES))
    assert "use 'tiny'" in caught.value.body["error"]["message"] and "ANTHROPIC_MODEL" in caught.value.message
    assert "FABLE" in caught.value.message


def test_both_clients_list_the_models_and_fetch_one_whose_name_has_slashes(make_rig, connect):
    names = ["org/model", "alias"]
    rig = make_rig(served_model_name=tuple(names))
    with anthropic_client(rig.url) as claude, openai_client(rig.url) as openai:
        for client in (claude, openai):
            assert [model.id for model in client.models.list()] == names
            assert client.models.retrieve("org/model").id == "org/model"
        with pytest.raises(anthropic.NotFoundError) as caught:
            claude.models.retrieve("org/other")
    assert caught.value.body["error"]["type"] == "not_found_error"
    card = json.dumps(connect(rig.url).get("/v1/models/org/model").json())
    assert ModelInfo.model_validate_json(card, strict=True).id == Model.model_validate_json(card, strict=True).id
