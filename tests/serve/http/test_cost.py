"""A call's cost is bounded as a whole, before any of its work."""

import json
import tracemalloc

import pytest

from jax_engine.core.request import validator
from jax_engine.serve import cost
from jax_engine.serve.http import replies
from tests import tiny
from tests.serve.http.web import CHAT, COMPLETIONS, GENERATE, body_for, error_of
from tests.serve.rig import solo

LONG = [5] * 500


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (body_for(COMPLETIONS, ["a" * 500] * 4, {"echo": True, "logprobs": 20}, n=1024), "n"),
        (body_for(COMPLETIONS, ["a"] * 8, {"logprobs": 20}, n=512, max_tokens=500), "max_tokens"),
        (body_for(COMPLETIONS, ["a" * 500] * 4000, prompt_logprobs=20), "prompt"),
    ],
    ids=["repeats", "answers", "prompts"],
)
def test_call_whose_fields_multiply_past_the_limit_is_refused_before_it_is_tokenised(
    rig, web, monkeypatch, body, param
):
    monkeypatch.setattr(rig.server.service.preprocessor.encoder, "encode", lambda *_: pytest.fail("it was tokenised"))
    error = error_of(web.send_json(COMPLETIONS, body))
    assert (error["code"], error["param"]) == (400, param)
    assert " MiB" in error["message"]


def test_answer_with_no_max_tokens_is_ended_when_it_outgrows_the_limit(rig, web, monkeypatch):
    monkeypatch.setattr(cost, "MAX_CALL_BYTES", 50_000)
    monkeypatch.setattr(cost, "_OPEN_ENDED_TOKENS", 1)
    error = error_of(web.send_json(GENERATE, body_for(GENERATE, max_tokens=None, logprobs=20, n=2)))
    assert (error["code"], error["param"]) == (400, "max_tokens")
    rig.wait_until_empty()


def test_stream_is_not_charged_for_answers_that_it_does_not_keep(shared, monkeypatch):
    monkeypatch.setattr(cost, "MAX_CALL_BYTES", 8000)
    body = body_for(GENERATE, max_tokens=30, logprobs=20)
    assert shared.send_json(GENERATE, body).status_code == 400
    assert shared.ask(GENERATE, body | {"stream": True})


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, body_for(COMPLETIONS, LONG, {"echo": True, "logprobs": 20}, n=16, max_tokens=1)),
        (COMPLETIONS, body_for(COMPLETIONS, [5], {"logprobs": 20}, n=8, max_tokens=250)),
        (CHAT, body_for(CHAT, top={"logprobs": True, "top_logprobs": 20}, n=4, max_tokens=250)),
    ],
    ids=["echo", "completion", "chat"],
)
def test_long_reply_is_never_whole_in_memory(rig, web, monkeypatch, path, body):
    monkeypatch.setattr(replies, "_PIECE_BYTES", 2**14)
    web.ask(path, body | {"n": 1, "max_tokens": 1})
    tracemalloc.start()
    try:
        with web.stream("POST", path, json=body) as response:
            size = sum(map(len, response.iter_bytes()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert response.status_code == 200
    assert size > 500_000
    assert peak < 3 * 2**20  # As Python's objects, each reply takes over twice this.


@pytest.mark.parametrize("stream", [False, True])
def test_reply_in_many_pieces_is_the_same_json(shared, tiny_llm, monkeypatch, stream):
    monkeypatch.setattr(replies, "_PIECE_BYTES", 100)
    body = body_for(GENERATE, LONG[:150], {"stream": stream}, prompt_logprobs=2, n=2)
    reply = shared.ask(GENERATE, body)
    expected = solo(tiny_llm, LONG[:150], prompt_logprobs=2)
    first, *scored = (reply[0] if stream else reply)["prompt_logprobs"]
    assert first is None
    assert [{int(id): each["logprob"] for id, each in position.items()} for position in scored] == [
        {id: each.logprob for id, each in position.items()} for position in expected.prompt_logprobs[1:]
    ]


def test_prompts_of_one_call_share_one_check_and_one_mask(rig, web, monkeypatch):
    checks = []
    check = validator.check_sampling
    monkeypatch.setattr(validator, "check_sampling", lambda *arguments: checks.append(1) or check(*arguments))
    rig.hold_after(0)
    body = body_for(COMPLETIONS, [[5]] * 50, allowed_token_ids=list(range(tiny.VOCAB)), max_tokens=1, seed=None)
    stream = web.start(COMPLETIONS, body)
    samplings = [each.sampling for each in next(iter(rig.server.service._receivers.values())).requests]
    assert (len(checks), len({id(each.allowed) for each in samplings})) == (1, 1)
    assert len({each.seed for each in samplings}) == 50
    rig.release()
    assert len(web.finish(stream)) == 50


def test_top_p_of_0_gives_the_best_token(shared, tiny_llm):
    assert shared.ids(top_p=0, temperature=2) == solo(tiny_llm, temperature=0).outputs[0].token_ids


def test_waiting_request_is_charged_at_least_what_its_parsed_body_holds(rig, web):
    nested = json.dumps([json.loads("[" * 100 + "]" * 100)] * 200)
    tracemalloc.start()
    schema = {"a": json.loads(nested)}
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    rig.hold_after(0)
    format = {"type": "text", "json_schema": {"schema": schema}}
    stream = web.start(COMPLETIONS, body_for(COMPLETIONS, top={"response_format": format}))
    assert rig.server.service._memory.total > held > 2**20
    stream.close()
