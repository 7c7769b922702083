"""/v1/responses and /v1/messages keep the server's promises, and report errors in their own shapes."""

import copy
import dataclasses
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from jax_engine.serve.http import generation, reading, replies
from jax_engine.serve.protocols.openai.responses import ResponsesHandler
from tests.serve.http.scripted import MESSAGES, RESPONSES, Scripted, call, checked_events, events_of, hello
from tests.serve.rig import wait_until

pytestmark = pytest.mark.parametrize("path", [RESPONSES, MESSAGES])

TASK = "A task that fills several pages. " * 2
ABORT = "/inference/v1/abort_requests"
NOW = {RESPONSES: {"type": "function", "name": "now"}, MESSAGES: {"name": "now", "input_schema": {"type": "object"}}}


@pytest.fixture
def make_server(server_loop, loaded, request):
    def make(instance=loaded, **settings):
        server = Scripted(server_loop, instance, **settings)
        request.addfinalizer(server.close)
        return server

    return make


def error_type(path, response):
    body = response.json()
    if path == MESSAGES:
        assert (body["type"], set(body), set(body["error"])) == ("error", {"type", "error"}, {"type", "message"})
        return response.status_code, body["error"]["type"]
    assert (set(body), set(body["error"])) == ({"error"}, {"type", "message", "param", "code"})
    return response.status_code, body["error"]["code"] or body["error"]["type"]


def cached(reply):
    usage = reply["usage"]
    return usage["cache_read_input_tokens"] if "type" in reply else usage["input_tokens_details"]["cached_tokens"]


def next_turn(path, body, reply):
    """The body that sends the reply back, with a result for each call."""
    if path == RESPONSES:
        history = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        ids = [item["call_id"] for item in reply["output"] if "call_id" in item]
        results = [{"type": "function_call_output", "call_id": id, "output": "7"} for id in ids]
        return body | {"input": [*history, *reply["output"], *(results or [{"role": "user", "content": "More"}])]}
    results = [{"type": "tool_result", "tool_use_id": block["id"]} for block in reply["content"] if "id" in block]
    turns = [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": results or "More"}]
    return body | {"messages": [*body["messages"], *turns]}


@pytest.mark.parametrize("says", [call("now"), "<think>Hm.</think>Yes"], ids=["call", "reasoning"])
def test_later_turns_hit_their_own_pages_and_a_stranger_does_not(scripted, loaded, path, says):
    scripted.says(says)
    body = first = hello(path, TASK, tools=[NOW[path]])
    reply = scripted.reply(path, body)
    for _ in range(2):
        earlier = len(scripted.prompts[-1])
        body = next_turn(path, body, reply)
        reply = scripted.reply(path, body)
        assert cached(reply) > earlier - loaded.limits.block_size
    assert cached(scripted.reply(path, first)) == 0


def test_the_protocols_cache_key_is_a_salt(scripted, path):
    scripted.says("Yes")

    def hits(key):
        field = {"prompt_cache_key": key} if path == RESPONSES else {"metadata": {"user_id": key}}
        return cached(scripted.reply(path, hello(path, TASK, **field)))

    assert [hits(f"{path} ann") > 0, hits(f"{path} ann") > 0, hits(f"{path} bob") > 0] == [False, True, False]


def test_either_header_carries_the_key_and_tenants_share_no_pages(make_server, loaded, path):
    instance = copy.copy(loaded)
    instance.validator = dataclasses.replace(loaded.validator, cache_scope="key")
    server = make_server(instance, api_key=("ann", "bob"))
    server.says(call("now"))
    body = hello(path, TASK, tools=[NOW[path]])

    def send(body, **headers):
        return server.web.send_json(path, body, headers={name.replace("_", "-"): key for name, key in headers.items()})

    body = next_turn(path, body, send(body, x_api_key="ann").json())
    assert cached(send(body, x_api_key="bob").json()) == 0
    assert cached(send(body, authorization="Bearer ann", x_api_key="stale").json()) > 0
    assert cached(send(body, authorization="Bearer stale", x_api_key="ann").json()) > 0
    expected = (401, "invalid_api_key" if path == RESPONSES else "authentication_error")
    assert error_type(path, send(body)) == error_type(path, send(body, x_api_key="eve")) == expected


def test_every_layer_refuses_in_the_protocols_shape(make_server, monkeypatch, path):
    server = make_server(load_at_once=False, max_num_queued_reqs=1)
    web = server.web
    responses = [web.send_json(path, hello(path))]
    server.finish_loading()
    responses += [
        web.post(path, content=b"{"),
        web.send_json(path, hello(path), headers={"origin": "https://page.test"}),
        web.get(f"{path}/other"),
        web.send_json(path, hello(path, model="other")),
        web.get(path),
    ]
    server.hold_after(0)
    stream = web.start(path, hello(path))
    responses.append(web.send_json(path, hello(path)))
    stream.close()
    monkeypatch.setattr(reading, "MAX_REQUEST_BYTES", 5)
    responses.append(web.send_json(path, hello(path)))
    bad = "invalid_request_error"
    missing = "not_found_error"
    types = {
        RESPONSES: ["server_error", bad, bad, bad, "model_not_found", bad, "rate_limit_exceeded", bad],
        MESSAGES: [
            "overloaded_error",
            bad,
            "permission_error",
            missing,
            missing,
            bad,
            "rate_limit_error",
            "request_too_large",
        ],
    }
    statuses = [503, 400, 403, 404, 404, 405, 429, 413]
    assert [error_type(path, response) for response in responses] == list(zip(statuses, types[path], strict=True))


def test_a_failure_in_the_middle_ends_the_stream_with_the_protocols_error(make_server, path):
    server = make_server()
    server.after_step = lambda plan, result: dataclasses.replace(
        result, finite=plan.positions[plan.starts[1:] - 1] < 24
    )
    last = events_of(server.web.send_json(path, hello(path, stream=True, ignore_eos=True)).text)[-1]
    if path == RESPONSES:
        assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "server_error")
    else:
        assert (last["type"], last["error"]["type"]) == ("error", "api_error")
    server.wait_until_empty()


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_request(make_server, path, stream):
    server = make_server()
    server.hold_after(3)
    with server.web.raw(path, json.dumps(hello(path, stream=stream, ignore_eos=True)).encode()):
        wait_until(lambda: server.held)
    server.wait_for_calls(0)
    server.release()
    server.wait_until_empty()
    assert server.steps < 10


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_aborted_by_its_id_is_never_passed_off_as_whole(make_server, path, stream):
    server = make_server()
    server.says("One two three")
    server.hold_after(3)
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(server.web.send_json, path, hello(path, request_id="a", stream=stream))
        wait_until(lambda: server.held)
        server.web.ask(ABORT, {"request_ids": ["resp_a" if path == RESPONSES else "msg_a"]})
        server.release()
    last = events_of(sent.result().text)[-1] if stream else sent.result().json()
    if path == RESPONSES:
        assert last.get("response", last)["status"] == "cancelled" and last.get("type") != "response.completed"
    else:
        assert last["error"]["message"] == "the request was aborted"
    server.wait_until_empty()


def test_an_answer_that_a_shutdown_cuts_off_is_an_error_to_try_again_after(make_server, path):
    server = make_server(shutdown_timeout=0)
    server.hold_after(2)
    stream = server.web.start(path, hello(path, ignore_eos=True))
    (running,) = server.server.service._receivers.values()
    server.stop()
    wait_until(lambda: running.aborted)
    server.release()
    last = events_of(stream.read().decode())[-1]
    assert last.get("response", last)["error"]["message"] == "the server is stopping"


def test_a_silent_stream_is_kept_alive_and_its_answer_is_unchanged(make_server, monkeypatch, path):
    monkeypatch.setattr(generation, "KEEP_ALIVE_SECONDS", 0.002)
    monkeypatch.setattr(replies, "_PIECE_BYTES", 20)  # No event may come between the pieces of another.
    server = make_server()
    server.says(f"Wait{call('now')}")
    server.hold_after(0)
    lines = server.web.start(path, hello(path, tools=[NOW[path]])).iter_lines()
    seen = []

    def read_until(*signs):
        for sign in signs:
            while sign not in (line := next(lines)):
                seen.append(line)
            seen.append(line)

    read_until(*["event: response.in_progress" if path == RESPONSES else "event: ping"] * 3)
    server.hold_after(15)  # The parser is now holding the call back.
    read_until(*['"delta":""' if path == RESPONSES else '"text":""}'] * 3)
    server.release()
    events = checked_events(path, "\n".join([*seen, *lines, ""]))
    deltas = [event["delta"] for event in events if event["type"].endswith(("text.delta", "block_delta"))]
    assert "".join(delta if path == RESPONSES else delta.get("text", "") for delta in deltas) == "Wait"
    assert events[-1]["type"] in ("response.completed", "message_stop")


def test_whole_calls_and_whole_replies_are_written_off_the_event_loop(scripted, monkeypatch, path):
    def on_loop(chunk, write):
        assert "now" not in str(chunk) and "usage" not in chunk
        return write(chunk)

    def reply(handler, original=ResponsesHandler.reply):
        assert threading.current_thread().name.startswith("jax-engine-host")
        return original(handler)

    monkeypatch.setattr(generation, "as_json", partial(on_loop, write=generation.as_json))
    monkeypatch.setattr(ResponsesHandler, "reply", reply)
    scripted.says(f"Wait{call('now')}")
    assert scripted.events(path, hello(path, tools=[NOW[path]]))[-1]["type"] in ("response.completed", "message_stop")
