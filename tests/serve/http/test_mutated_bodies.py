"""A fuzzer's bodies are mostly refused at their first field. These are good ones with one odd value inside."""

import pytest

from tests.serve.http.scripted import MESSAGES, RESPONSES, hello

ODD = [None, "", "\ud800", float("nan"), [[]], {"type": []}]
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1]}}}
TEXT = [{"type": "text", "text": "a"}]
BODIES = {
    RESPONSES: {
        "instructions": "a",
        "input": [
            {"type": "message", "id": "a", "role": "user", "content": TEXT},
            {"type": "reasoning", "encrypted_content": "jax-engine:YQ==", "summary": []},
            {"type": "function_call", "call_id": "a", "name": "f", "namespace": "n", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "b", "name": "c", "input": "a"},
            {"type": "function_call_output", "call_id": "a", "output": "a"},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}]},
            {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "c"}]},
        "reasoning": {"effort": "low"},
        "prompt_cache_key": "a",
        "metadata": {"a": "a"},
    },
    MESSAGES: {
        "system": TEXT,
        "messages": [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "a", "signature": "a"}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {"n": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": TEXT}]},
        ],
        "tools": [{"name": "f", "description": "a", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "stop_sequences": ["a"],
        "metadata": {"user_id": "a"},
    },
}


def mutations(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        for odd in (*ODD, *mutations(value[key])):
            changed = value.copy()
            changed[key] = odd
            yield changed


@pytest.mark.parametrize("path", BODIES)
def test_an_odd_value_anywhere_is_answered_or_refused_and_never_a_500(scripted, path):
    scripted.reply(path, BODIES[path] | {"max_tokens": 1})
    for body in mutations(BODIES[path]):
        response = scripted.web.send_json(path, hello(path, max_tokens=1) | body)
        assert response.status_code in (200, 400), body
        assert response.json()
