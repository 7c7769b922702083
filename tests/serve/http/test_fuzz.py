"""Schemathesis over the whole schema. JAX_ENGINE_FUZZ_EXAMPLES sets how many cases each operation gets."""

import os

import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode

from tests.serve.http.scripted import COUNT_TOKENS, MESSAGES, RESPONSES, events_of, hello
from tests.serve.http.web import CHAT, COMPLETIONS, GENERATE, body_for, chunks_of, streamed_ids, strict
from tests.serve.rig import PATIENCE, solo

EXAMPLES = int(os.environ.get("JAX_ENGINE_FUZZ_EXAMPLES", "3"))


def one_field_at_a_time(path, body):
    """A generated body is mostly refused for its first field, so its other fields are tried in a good request."""
    if path in (COMPLETIONS, CHAT, GENERATE) and isinstance(body, dict):
        yield from (body_for(path, [1], {name: value}, max_tokens=1) for name, value in body.items())
        if isinstance(params := body.get("sampling_params"), dict):
            for name, value in params.items():
                yield {"token_ids": [1], "sampling_params": {"max_tokens": 1, name: value}}
    elif path in (RESPONSES, MESSAGES, COUNT_TOKENS) and isinstance(body, dict):
        yield from (hello(path, max_tokens=1) | {name: value} for name, value in body.items())


def test_no_request_gets_a_500_or_changes_a_healthy_stream(rig, web, tiny_llm):
    schema = schemathesis.openapi.from_dict(web.get("/openapi.json").json())
    operations = [result.ok() for result in schema.get_all_operations()]
    expected = solo(tiny_llm, max_tokens=40).outputs[0].token_ids
    statuses = set()
    session = requests.Session()
    session.trust_env = False

    def check(path, response):
        statuses.add(response.status_code)
        assert response.status_code < 500, response.text
        if response.text.startswith("data: "):
            assert not [chunk for chunk in chunks_of(response.text.split("\n")) if "error" in chunk]
        elif response.text.startswith("event: "):
            last = events_of(response.text)[-1]
            assert last["type"] != "error" and "server_error" not in str(last.get("response", {}).get("error"))
        elif path != "/metrics":
            strict(response.text)

    def fuzz(operation, mode):
        @settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(operation.as_strategy(generation_mode=mode))
        def send(case):
            check(operation.path, case.call(base_url=rig.url, session=session, timeout=PATIENCE))
            for body in one_field_at_a_time(operation.path, case.body):
                check(operation.path, web.send_json(operation.path, body))

        send()

    with session:
        for operation in operations:
            stream = web.start(GENERATE, body_for(GENERATE, max_tokens=40))
            for mode in GenerationMode if operation.body else [GenerationMode.POSITIVE]:
                fuzz(operation, mode)
            assert streamed_ids(web.finish(stream)) == expected
    assert len(operations) == 32
    assert {200, 400} <= statuses
    rig.wait_until_empty()
