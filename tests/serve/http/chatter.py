"""A chat client whose model says what the test tells it to, and the tools that such tests share."""

import json

from tests import tiny
from tests.serve.http.web import openai_client, saying

USER = {"role": "user", "content": "Hi"}
SEEDED = {"seed": 3, "max_tokens": 10}
# It asks for Hermes's format, and is as strict about earlier calls as Mistral's and Llama's templates are.
TOOL_TEMPLATE = """{# <tool_call>{"name"}</tool_call> #}{{ tools | map(attribute="function.name") | join if tools }}
{%- for m in messages %}|{{ m.role }}:{{ m.reasoning_content }}{{ m.content }}
{%- if "tool_calls" in m %}{{ m.tool_calls[0].function | tojson }}{{ m.tool_calls[0].id | length }}{% endif %}
{%- endfor %}{{ opening }}"""
SMALL = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "small", "schema": SMALL}}


def tool(name, *values):
    parameters = SMALL | {"properties": {"n": {"$ref": "#/$defs/N"}}, "$defs": {"N": {"enum": [*values]}}}
    return {"type": "function", "function": {"name": name, **({"parameters": parameters} if values else {})}}


def naming(name):
    return {"type": "function", "function": {"name": name}}


def written(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


TOOLS = [tool("add", 1, 2), tool("bin", "x", "y"), tool("now")]
TWO_CALLS = f"<tool_call>{written('add', n=1)}</tool_call>\n<tool_call>{written('now')}</tool_call>"


class Chatter:
    def __init__(self, rig):
        self.rig = rig
        self.client = openai_client(rig.url)

    def create(self, says=None, stream=False, **fields):
        """With `says`, the model writes that text. A grammar that forbids it fails the request."""
        self.rig.after_step = lambda plan, result: result
        if says is not None:
            self.rig.after_step = saying([*self.rig.instance.tokenizer.encode(says), tiny.EOS])
        return self.client.chat.completions.create(model="tiny", messages=[USER], stream=stream, extra_body=fields)

    def outcome(self, says=None, **fields):
        """The reasoning, content, calls and finish reason, which must be the same streamed and not."""
        (whole,) = self.create(says, **fields).choices
        pieces = [chunk.choices[0] for chunk in self.create(says, stream=True, **fields)]
        indices = [call.index for piece in pieces for call in piece.delta.tool_calls or ()]
        assert indices == list(range(len(indices)))
        outcome = *joined([whole.message]), whole.finish_reason
        assert (*joined([piece.delta for piece in pieces]), pieces[-1].finish_reason) == outcome
        return outcome

    def prompt(self, **fields):
        response = self.create(max_tokens=1, return_token_ids=True, **fields)
        return self.rig.instance.tokenizer.decode(response.prompt_token_ids)


def joined(deltas):
    calls = [call.function for delta in deltas for call in delta.tool_calls or ()]
    return (
        "".join(getattr(delta, "reasoning", None) or "" for delta in deltas),
        "".join(delta.content or "" for delta in deltas),
        [(call.name, json.loads(call.arguments)) for call in calls],
    )
