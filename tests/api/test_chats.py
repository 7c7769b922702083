"""Tool calls and reasoning in Python's `chat` and `stream`."""

import json

import pytest

from jax_engine import LLM, InvalidRequestError, SamplingParams, StructuredOutputsParams
from jax_engine.api.chats import chat_settings

USER = {"role": "user", "content": "hi"}
PARAMETERS = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]
TEMPLATE = """{# <tool_call>{"name"}</tool_call> #}{{ tools | map(attribute="function.name") | join if tools }}
{%- for m in messages %}|{{ m.role }}:{{ m.content }}
{%- for call in m.tool_calls or () %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}"""
FORCED = {"chat_template": TEMPLATE, "tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
PARAMS = SamplingParams(max_tokens=120, seed=0)


def test_a_call_is_the_same_streamed_and_its_message_is_accepted_back(tiny_llm):
    (output,) = tiny_llm.chat([USER], PARAMS, **FORCED)[0].outputs
    (call,) = output.tool_calls
    assert call["function"]["name"] == "add" and json.loads(call["function"]["arguments"])["n"] in (1, 2)
    deltas = list(tiny_llm.stream([USER], PARAMS, **FORCED))
    assert [each for delta in deltas for each in delta.tool_calls] == [call]
    assert "".join(delta.text for delta in deltas) == output.text
    history = [USER, output.message, {"role": "tool", "tool_call_id": call["id"], "content": "3"}]
    (second,) = tiny_llm.chat(history, PARAMS, **FORCED)
    assert call["function"]["arguments"] in second.prompt
    assert second.outputs[0].tool_calls[0]["id"] != call["id"]


def test_a_named_parser_overrules_the_template(tiny_llm, monkeypatch):
    def parts():
        says = StructuredOutputsParams(json={"const": 1})
        bias = dict.fromkeys(tiny_llm.get_tokenizer().encode("a", add_special_tokens=False), 100)
        params = SamplingParams(max_tokens=3, temperature=0, logit_bias=bias, structured_outputs=says)
        (output,) = tiny_llm.chat([USER], params, chat_template="{{ messages[0].content }}")[0].outputs
        return output.reasoning, output.content

    assert parts() == ("", "1")
    monkeypatch.setattr(tiny_llm, "_chat_settings", chat_settings(None, "deepseek_r1"))
    assert parts() == ("aaa", "")


def test_an_unknown_parser_is_refused_before_the_model_is_read():
    with pytest.raises(ValueError, match=r"tool_call_parser.*hermes"):
        LLM("no such model", tool_call_parser="hermez")


@pytest.mark.parametrize("options", [{"tool_choice": "add"}, {"parallel_tool_calls": "no"}], ids=str)
def test_a_bad_option_is_refused_by_name(tiny_llm, options):
    with pytest.raises(InvalidRequestError) as refusal:
        tiny_llm.chat([USER], PARAMS, **FORCED | options)
    assert [refusal.value.field] == list(options)


def test_a_schema_that_cannot_be_enforced_is_refused_under_the_name_that_the_caller_used(tiny_llm):
    bad = {"properties": {"a": {"type": "strung"}}}
    with pytest.raises(InvalidRequestError, match="prompt 0: tools is refused") as refusal:
        tiny_llm.chat([USER], PARAMS, **FORCED | {"tools": [{"name": "add", "parameters": bad}]})
    assert refusal.value.field == "tools"
    params = SamplingParams(structured_outputs=StructuredOutputsParams(json=bad))
    with pytest.raises(InvalidRequestError) as refusal:
        tiny_llm.chat([USER], params, chat_template="{{ messages[0].content }}<think>")
    assert refusal.value.field == "structured_outputs.json"
