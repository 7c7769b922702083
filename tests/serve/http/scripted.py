"""A server whose model follows a script, and strict readers of /v1/responses and /v1/messages."""

import json

import anthropic
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests import tiny
from tests.serve.http.web import Web, saying, strict
from tests.serve.rig import PATIENCE, Rig

RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
# It asks for Hermes's calls and for <think>, and is terse, since the tiny model reads a byte at a time.
TEMPLATE = """{# <think></think> #}{{ tools | map(attribute="function.name") | join(",") if tools }}
{%- for m in messages %}|{{ m.role }}:{{ m.reasoning_content }}{{ m.content }}
{%- for call in m.tool_calls or () %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}{% endfor %}{{ "|assistant:" if add_generation_prompt }}"""
UNTHINKING = {"seed": 1, "bad_words": ["<th"]}  # Left to itself, the tiny model would never end its reasoning.
_EVENT_TYPES = {RESPONSES: TypeAdapter(ResponseStreamEvent), MESSAGES: TypeAdapter(RawMessageStreamEvent)}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def hello(path, words="Hi", **fields):
    """A small body for either protocol."""
    if path == RESPONSES:
        return {"input": words, **fields}
    return {"messages": [{"role": "user", "content": words}], "max_tokens": 400, **fields}


def events_of(text):
    """Each event must be named for its type."""
    assert text.endswith("\n\n")
    events = []
    for event in text.removesuffix("\n\n").split("\n\n"):
        name, data = event.split("\n")
        events.append(strict(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def anthropic_client(url, key="none"):
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=url, api_key=key, http_client=transport, max_retries=0, timeout=PATIENCE)


class Scripted(Rig):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, chat_template=TEMPLATE, **settings)
        self.web = Web(self.url)
        self.prompts = []  # the text of each that the engine was given
        self._script = []
        submit = self.instance.engine.submit

        def submit_and_script(ids, requests, *others):
            self.prompts.append(self.instance.tokenizer.decode(requests[0].prompt))
            if self._script:
                self.after_step = saying([*self.instance.tokenizer.encode(self._script.pop(0)), tiny.EOS])
            submit(ids, requests, *others)

        self.instance.engine.submit = submit_and_script

    def says(self, *answers):
        """The model gives these answers to the next requests, and then repeats the last. With none, it samples."""
        self.after_step = lambda plan, result: result
        self._script = list(answers)
        self.prompts.clear()

    def reply(self, path, body):
        """An unstreamed reply, which must fit the SDK's own type with no conversion."""
        response = self.web.send_json(path, body)
        assert response.status_code == 200, response.text
        (Response if path == RESPONSES else Message).model_validate_json(response.text, strict=True)
        return strict(response.text)

    def events(self, path, body):
        response = self.web.send_json(path, body | {"stream": True})
        assert response.status_code == 200, response.text
        return checked_events(path, response.text)

    def close(self):
        self.web.close()
        super().close()


def checked_events(path, text):
    """The events of a stream, each of which must fit the SDK's own type with no conversion."""
    events = events_of(text)
    for event in events:
        if event["type"] != "ping":  # The SDK drops it, and has no type for it.
            _EVENT_TYPES[path].validate_json(json.dumps(event), strict=True)
    if path == RESPONSES:
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events
