"""A body of /v1/responses or /v1/messages is the same conversation as its equivalent in chat completions."""

import json

import pytest

from jax_engine import InvalidRequestError
from jax_engine.serve.protocols.anthropic.body import MessagesBody
from jax_engine.serve.protocols.openai.chat_bodies import ChatBody
from jax_engine.serve.protocols.openai.responses_body import ResponsesBody
from jax_engine.serve.protocols.openai.responses_input import packed_reasoning
from jax_engine.text.conversation import MAX_MESSAGES, MAX_TOOLS, NamedTool

SCHEMA = {"type": "object", "properties": {"at": {"type": "string"}}}
USER = {"role": "user", "content": "Hi"}
TIDE = {"name": "tide", "description": "Tides.", "parameters": SCHEMA, "strict": True}
FUNCTION = {"type": "function", **TIDE}
CLIENT_TOOL = {"name": "tide", "description": "Tides.", "input_schema": SCHEMA, "strict": True}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
IMAGE = {"type": "image", "source": {"type": "url", "url": "file:///cat.png"}}


def translated(body_type, fields):
    body = body_type.read(fields)
    body.sampling_params({})
    conversation = body.conversation(body.transcript(), ("eos_token",))
    assert conversation.callable_tools is not None
    return conversation


def responses(**fields):
    return translated(ResponsesBody, {"input": "Hi"} | fields)


def messages(**fields):
    return translated(MessagesBody, {"messages": [USER], "max_tokens": 9} | fields)


def chat_call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def assert_same_as_chat(conversation, **fields):
    expected = ChatBody.read(fields).conversation(())
    assert (conversation.messages, conversation.tools) == (expected.messages, expected.tools)


def text(words, kind="text"):
    return {"type": kind, "text": words}


def test_items_become_turns_and_results_follow_their_call_ids():
    conversation = responses(
        instructions="Be brief.",
        tools=[FUNCTION, {"type": "web_search", "external_web_access": False}],
        input=[
            {"type": "message", "role": "developer", "content": [text("No network.", "input_text")]},
            {"role": "user", "content": [text("One", "input_text"), text("Two", "input_text")]},
            {"type": "reasoning", "summary": [], "content": [text("Hm.", "reasoning_text")], "encrypted_content": None},
            {"type": "message", "id": "m", "role": "assistant", "content": [text("Wait.", "output_text")]},
            {"type": "function_call", "id": "x", "call_id": "a", "name": "tide", "arguments": '{"at": "Oban"}'},
            {"type": "function_call", "call_id": "b", "namespace": "sea", "name": "now", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "*** Begin"},
            {"type": "function_call_output", "id": "y", "call_id": "a", "output": "High"},
            {"type": "function_call_output", "call_id": "b", "output": [text("Noon", "input_text")]},
            {"type": "custom_tool_call_output", "call_id": "c", "output": ""},
            {"role": "developer", "content": "Hurry."},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        ],
    )
    calls = [chat_call("a", "tide", '{"at": "Oban"}'), chat_call("b", "sea__now", "{}")]
    calls.append(chat_call("c", "patch", {"input": "*** Begin"}))
    assert_same_as_chat(
        conversation,
        tools=[{"type": "function", "function": TIDE}],
        messages=[
            {"role": "system", "content": "Be brief.\n\nNo network."},
            {"role": "user", "content": "One\nTwo"},
            {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "a", "content": "High"},
            {"role": "tool", "tool_call_id": "b", "content": "Noon"},
            {"role": "tool", "tool_call_id": "c", "content": ""},
            {"role": "developer", "content": "Hurry."},
            {"role": "assistant", "content": "No."},
        ],
    )


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        ({"encrypted_content": packed_reasoning("Hmé."), "summary": [text("Short", "summary_text")]}, "Hmé."),
        ({"encrypted_content": "gAAAAAB", "summary": [text("Short", "summary_text")]}, "Short"),
        ({"encrypted_content": "jax-engine:é", "summary": [], "content": None}, None),
    ],
)
def test_reasoning_comes_back_from_whatever_the_client_kept(item, expected):
    history = [USER, {"type": "reasoning", **item}, {"role": "assistant", "content": "Yes"}]
    assert responses(input=history).messages[1].get("reasoning_content") == expected


def test_another_servers_search_stays_in_the_history():
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"query": "tides"}}
    _, called, result = responses(input=[USER, search]).messages
    assert (called["tool_calls"], result["tool_call_id"]) == (
        [chat_call("ws_1", "web_search", {"query": "tides"})],
        "ws_1",
    )


SEA = {"type": "namespace", "name": "sea", "description": "The sea.", "tools": [FUNCTION, FUNCTION | {"name": "now"}]}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}}


def test_the_model_is_told_of_a_namespace_and_of_a_custom_tools_grammar():
    shown = responses(tools=[SEA], input=[{"type": "additional_tools", "tools": [PATCH]}, USER]).tools
    assert [tool["function"]["name"] for tool in shown] == ["sea__tide", "sea__now", "patch"]
    assert json.dumps(shown).count("The sea.") == 1
    assert 'start: "a"' in shown[2]["function"]["parameters"]["properties"]["input"]["description"]


@pytest.mark.parametrize(
    ("choice", "names", "mode"),
    [
        ({"type": "function", "name": "tide"}, ["tide"], NamedTool("tide")),
        ({"type": "function", "name": "tide", "namespace": "sea"}, ["sea__tide"], NamedTool("sea__tide")),
        ({"type": "function", "name": "sea.now"}, ["sea__now"], NamedTool("sea__now")),
        ({"type": "custom", "name": "patch"}, ["patch"], NamedTool("patch")),
        ({"type": "allowed_tools", "mode": "auto", "tools": [PATCH, {"type": "web_search"}]}, ["patch"], "auto"),
        ({"type": "allowed_tools", "mode": "required", "tools": [SEA]}, ["sea__tide", "sea__now"], "required"),
        ("none", [], "none"),
    ],
)
def test_a_tool_choice_limits_what_may_be_called(choice, names, mode):
    conversation = responses(tools=[SEA, FUNCTION, PATCH], tool_choice=choice)
    assert (list(conversation.callable_tools), conversation.tool_choice) == (names, mode)


def test_blocks_become_turns_and_results_come_before_the_users_text():
    cached = {"cache_control": {"type": "ephemeral"}}
    document = {"type": "document", "title": "Log", "source": {"type": "text", "media_type": "text/plain", "data": "1"}}
    conversation = messages(
        system=[
            text("x-anthropic-billing-header: cc_version=2; cch=1f;"),
            text("Be brief.") | cached,
            text("Or else."),
        ],
        tools=[CLIENT_TOOL | cached, SEARCH],
        context_management={"edits": [{"type": "clear_thinking_20251015"}]},
        messages=[
            {"role": "user", "content": [document, text("Read it.")]},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}]},
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, text("Wait.")],
            },
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": id, "name": "tide", "input": {}} for id in "ab"],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "a", "content": [text("High")]},
                    text("Go on."),
                    {"type": "tool_result", "tool_use_id": "b", "content": "No sea", "is_error": True},
                ],
            },
            {"role": "system", "content": [text("Hurry.")]},
        ],
    )
    calls = [chat_call(id, "tide", {}) for id in "ab"]
    assert_same_as_chat(
        conversation,
        tools=[{"type": "function", "function": TIDE}],
        messages=[
            {"role": "system", "content": "Be brief.\n\nOr else."},
            {"role": "user", "content": "Log\n1\nRead it."},
            {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "a", "content": "High"},
            {"role": "tool", "tool_call_id": "b", "content": "Error: No sea"},
            {"role": "user", "content": "Go on."},
            {"role": "system", "content": "Hurry."},
        ],
    )


def test_a_tool_that_another_server_ran_stays_in_the_history():
    found = {"type": "web_search_result", "title": "Tides"}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "tides"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found | {"encrypted_content": "x"}]},
        text("High at six."),
    ]
    call, result, answer = messages(messages=[{"role": "assistant", "content": blocks}, USER]).messages[:3]
    assert call["tool_calls"][0]["function"]["name"] == "web_search"
    assert (result["tool_call_id"], json.loads(result["content"])) == ("s", [found])
    assert (answer["role"], answer["content"]) == ("assistant", "High at six.")


def test_a_tool_with_openais_type_is_not_taken_for_a_built_in_one():
    assert list(messages(tools=[CLIENT_TOOL | {"type": "function"}]).callable_tools) == ["tide"]


def test_anthropics_tool_choices_and_thinking_reach_the_conversation():
    def chosen(**choice):
        conversation = messages(tools=[CLIENT_TOOL], tool_choice=choice)
        return conversation.tool_choice, conversation.parallel_tool_calls

    assert [chosen(type="any"), chosen(type="none")] == [("required", True), ("none", True)]
    assert chosen(type="auto", disable_parallel_tool_use=True) == ("auto", False)
    assert chosen(type="tool", name="tide")[0] == NamedTool("tide")
    kinds = [{"type": "adaptive"}, {"type": "enabled", "budget_tokens": 1024}, {"type": "disabled"}, None]
    assert [messages(thinking=kind).variables.get("enable_thinking") for kind in kinds] == [True, True, False, None]
    assert messages(output_config={"effort": "low"}).variables == {"reasoning_effort": "low"}
    assert responses(reasoning={"effort": "none", "summary": "auto"}).variables["enable_thinking"] is False


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


CHAT_TURN = {"role": "assistant", "content": "", "tool_calls": [chat_call("a", "tide", "{}")]}
MANY_CALLS = [{"type": "function_call", "call_id": "a", "name": "f"}] * (MAX_TOOLS + 1)
MANY_TOOLS = [FUNCTION | {"name": f"f{number}"} for number in range(MAX_TOOLS)]


@pytest.mark.parametrize(
    ("protocol", "fields", "named"),
    [
        (responses, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (responses, {"conversation": {"id": "c"}}, "conversation"),
        (responses, {"background": True}, "background"),
        (responses, {"prompt": {"id": "p"}}, "prompt"),
        (responses, {"truncation": "auto"}, "truncation"),
        (responses, {"top_logprobs": 2}, "top_logprobs"),
        (responses, {"include": ["message.output_text.logprobs"]}, "logprobs"),
        (responses, {"n": 2}, "n is not"),
        (responses, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type 'item_reference'"),
        (responses, {"input": [{"id": "a"}]}, "item_reference"),
        (responses, {"input": user({"type": "input_image", "file_id": "a"})}, "content[0].file_id is not supported"),
        (responses, {"input": user({"type": "input_file", "file_id": "a"})}, "content[0].type 'input_file'"),
        (responses, {"input": user({"type": "input_audio"})}, "content[0].type 'input_audio'"),
        (responses, {"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id"),
        (responses, {"input": []}, "input must make 1 to"),
        (responses, {"input": [USER] * (MAX_MESSAGES + 1)}, "input must make 1 to"),
        (responses, {"input": MANY_CALLS}, "tool calls in one turn"),
        (responses, {"tools": [SEA | {"tools": MANY_TOOLS}, FUNCTION]}, f"at most {MAX_TOOLS}"),
        (responses, {"tools": [SEA, FUNCTION | {"name": "sea__now"}]}, "sea__now"),
        (responses, {"tools": [{"type": "function", "function": TIDE}]}, "tools[0].name"),
        (responses, {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "'web_search'"),
        (responses, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        (responses, {"tools": [FUNCTION], "tool_choice": {"type": "function", "name": "other"}}, "'other'"),
        (responses, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        (responses, {"text": {"format": {"type": "json_object"}}, "structured_outputs": {"regex": "a"}}, "text.format"),
        (responses, {"max_output_tokens": 0}, "max_output_tokens"),
        (responses, {"chat_template_kwargs": {"eos_token": ""}}, "eos_token"),
        (messages, {"max_tokens": None}, "max_tokens"),
        (messages, {"messages": user(IMAGE | {"source": {"type": "file", "file_id": "a"}})}, "source.type 'file'"),
        (messages, {"messages": user(IMAGE | {"type": "document"})}, "source.type 'url'"),
        (messages, {"messages": user({"type": "thinking", "thinking": "", "signature": 1})}, "content[0].signature"),
        (messages, {"system": [IMAGE]}, "system[0].type 'image'"),
        (messages, {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        (messages, {"tools": [SEARCH]}, "web_search_20250305"),
        (messages, {"tools": [SEARCH, CLIENT_TOOL], "tool_choice": {"type": "tool", "name": "web_search"}}, "built-in"),
        (messages, {"tools": [{"name": "tide"}]}, "tools[0].input_schema"),
        (messages, {"tools": [{"type": "function", "function": TIDE}, CLIENT_TOOL]}, "tools[0].name"),
        (messages, {"tools": [SEARCH, CLIENT_TOOL, {"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        (messages, {"messages": [USER, CHAT_TURN]}, "messages[1].tool_calls"),
        (responses, {"input": [USER, CHAT_TURN]}, "input[1].tool_calls"),
        (responses, {"max_completion_tokens": 5}, "use max_output_tokens"),
        (messages, {"reasoning_effort": "none"}, "output_config.effort"),
        (messages, {"tool_choice": "auto"}, "tool_choice: Input should be a JSON object"),
        (messages, {"stop_sequences": [""]}, "stop_sequences"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_server_lacks_is_refused_by_name(protocol, fields, named):
    with pytest.raises(InvalidRequestError) as caught:
        protocol(**fields)
    assert named in caught.value.message
    assert any(caught.value.field.startswith(name) for name in fields)
