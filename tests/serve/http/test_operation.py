"""Disconnects, slow readers, a full queue, failures, health and metrics."""

import dataclasses
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from jax_engine.serve import call
from jax_engine.serve.http import reading
from jax_engine.serve.protocols.openai.completions import CompletionHandler
from tests.serve.http.web import COMPLETIONS, GENERATE, body_for, error_of, openai_client, streamed_ids
from tests.serve.rig import PATIENCE, PROMPT, wait_until


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("waiting", [False, True])
def test_disconnect_frees_the_request(rig, web, healthy, stream, waiting):
    rig.hold_after(3)
    neighbour = web.start(GENERATE, body_for(GENERATE, n=4 if waiting else 1))
    body = json.dumps(body_for(COMPLETIONS, top={"stream": stream}, max_tokens=400)).encode()
    wait_until(lambda: rig.held)
    with web.raw(COMPLETIONS, body):
        rig.wait_for_calls(2)
        rig.hold_after(3)
        wait_until(lambda: rig.steps == rig.allowed_steps)
        assert any(rig.loop.scheduler.waiting.values()) == waiting
    rig.wait_for_calls(1)
    rig.release()
    assert streamed_ids(web.finish(neighbour)) == healthy
    rig.wait_until_empty()
    assert rig.steps < 40


def test_disconnect_in_the_middle_of_a_body_logs_no_error(rig, web, caplog):
    with web.raw(COMPLETIONS, b"{", length=100):
        wait_until(lambda: rig.server.http._uvicorn.server_state.tasks)
    wait_until(lambda: not rig.server.http._uvicorn.server_state.tasks)
    assert not [record for record in caplog.records if record.exc_info]


def test_reader_that_never_reads_is_aborted_and_holds_up_nobody(rig, web, healthy, monkeypatch):
    monkeypatch.setattr(call, "MAX_UNREAD_TOKENS", 500)
    monkeypatch.setattr(CompletionHandler, "delta", lambda *_: {"text": "a" * 2**20})  # It soon fills the socket.
    body = body_for(COMPLETIONS, top={"stream": True}, n=3, max_tokens=400)
    with web.raw(COMPLETIONS, json.dumps(body).encode()) as connection:
        rig.wait_for_calls(1)
        assert web.ids() == healthy
        wait_until(lambda: not rig.loop.groups)
        assert web.ids() == healthy
        last = next(line for line in connection.makefile("rb") if line.startswith((b'data: {"error"', b"data: [")))
        assert b"tokens unread" in last
    rig.wait_until_empty()


@pytest.mark.parametrize(("owner", "name"), [(reading, "parse_and_measure"), (CompletionHandler, "response")])
def test_slow_parsing_or_writing_of_one_body_stalls_no_other(rig, web, healthy, monkeypatch, owner, name):
    entered = threading.Event()
    may_go = threading.Event()
    original = getattr(owner, name)

    def slow(*arguments):
        if not entered.is_set():
            entered.set()
            assert may_go.wait(PATIENCE)
        return original(*arguments)

    monkeypatch.setattr(owner, name, slow)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(web.ids, COMPLETIONS)
        assert entered.wait(PATIENCE)
        assert streamed_ids(web.finish(web.start(GENERATE, body_for(GENERATE)))) == healthy
        may_go.set()
        assert held.result() == healthy


def test_full_queue_is_429_but_still_takes_aborts_and_gives_answers(make_rig, connect, healthy):
    rig = make_rig(max_num_queued_reqs=2)
    web = connect(rig.url)
    rig.hold_after(0)
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(web.ids)
        rig.wait_for_calls(1)
        stream = web.start(GENERATE, body_for(GENERATE, top={"request_id": "long"}, n=2, max_tokens=400))
        response = web.send_json(COMPLETIONS, body_for(COMPLETIONS, top={"stream": True}))
        assert (error_of(response)["code"], response.headers["retry-after"]) == (429, "1")
        rig.hold_after(20)
        assert whole.result() == healthy
    web.ask("/inference/v1/abort_requests", {"request_ids": ["long"]})
    rig.release()
    assert web.finish(stream)[-1]["choices"][0]["finish_reason"] == "abort"
    rig.wait_until_empty()
    assert web.ids() == healthy


@pytest.mark.parametrize("stream", [False, True])
def test_request_that_fails_in_a_step_gets_an_error_and_fails_alone(rig, web, healthy, stream):
    rig.after_step = lambda plan, result: dataclasses.replace(result, finite=plan.positions[plan.starts[1:] - 1] < 100)
    neighbour = web.start(GENERATE, body_for(GENERATE))
    with openai_client(rig.url) as client, pytest.raises(openai.APIError, match="not finite") as caught:
        list(client.completions.create(model="tiny", prompt=PROMPT * 3, stream=stream))
    assert caught.value.type == "InternalServerError"
    assert streamed_ids(web.finish(neighbour)) == healthy
    rig.wait_until_empty()


def test_health_follows_the_servers_state_and_a_drain_lets_streams_finish(make_rig, connect, healthy):
    rig = make_rig(load_at_once=False)
    web = connect(rig.url)

    def statuses():
        probes = web.get("/health"), web.get("/ping"), web.post("/ping"), web.send_json(GENERATE, body_for(GENERATE))
        return {response.status_code for response in probes}

    assert statuses() == {503}
    rig.finish_loading()
    assert statuses() == {200}
    rig.hold_after(2)
    stream = web.start(GENERATE, body_for(GENERATE))
    rig.stop()
    wait_until(lambda: rig.server.service.state == "stopping")
    assert statuses() == {503}
    rig.release()
    assert streamed_ids(web.finish(stream)) == healthy


def test_dead_engine_ends_a_stream_with_an_error(rig, web):
    rig.hold_after(0)
    stream = web.start(GENERATE, body_for(GENERATE))
    rig.after_step = lambda *_: 1 / 0
    rig.release()
    assert web.finish(stream)[-1]["error"]["code"] == 503


def test_metrics_have_vllms_names_and_count_what_was_served(rig, web):
    for _ in range(2):
        web.ids(top={"cache_salt": "a"})
    web.ids(prompt=[1, 2], n=2, allowed_token_ids=[5], stop_token_ids=[5])
    rig.wait_until_empty()
    samples = web.metrics()
    totals = Counter()
    for sample in samples:
        totals[sample.name.removeprefix("vllm:"), sample.labels.get("finished_reason")] += sample.value
    assert {(sample.labels["model_name"], sample.labels["engine"]) for sample in samples} == {("tiny", "0")}
    idle = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "num_preemptions_total"]
    idle += [f"spec_decode_num_{name}_total" for name in ("drafts", "draft_tokens", "accepted_tokens")]
    timed = ("time_to_first_token", "e2e_request_latency", "request_queue_time")
    timed += ("request_prefill_time", "request_decode_time")
    expected = dict.fromkeys(idle, 0) | {f"{name}_seconds_count": 4 for name in timed}
    expected |= {"prompt_tokens_total": 82, "generation_tokens_total": 26, "cache_config_info": 1}
    expected |= {"prefix_cache_queries_total": 82, "prefix_cache_hits_total": 32}
    expected |= {"inter_token_latency_seconds_count": 22, "request_time_per_output_token_seconds_count": 2}
    expected |= {"request_prompt_tokens_sum": 84, "request_generation_tokens_sum": 26}
    assert {name: totals.get((name, None)) for name in expected} == expected
    assert [totals["request_success_total", reason] for reason in ("length", "stop", "abort")] == [2, 2, 0]
