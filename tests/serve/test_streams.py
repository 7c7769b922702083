"""Streams that are cancelled, aborted, left unread or run together."""

import threading

import httpx
import jax
import pytest
from grpc import StatusCode

from jax_engine.serve import call
from tests.serve.rig import PATIENCE, PROMPT, Client, answer, completes, refusal, solo, wait_until

LONG = {"max_tokens": 400}
STATES = ["waiting", "prefill", "decode"]


def hold_in(state, rig):
    """Stops the engine with a long request, "it", in this state. Returns its stream and a neighbour's."""
    rig.hold_after({"waiting": 6, "prefill": 0, "decode": 3}[state])
    neighbour = rig.generate(n=4 if state == "waiting" else 1)
    wait_until(lambda: rig.held)
    stream = rig.generate(PROMPT * 8, id="it", max_tokens=150)
    rig.wait_for_calls(2)
    steps = rig.steps + {"waiting": 1, "prefill": 2, "decode": 7}[state]
    rig.allowed_steps = steps
    wait_until(lambda: rig.steps == steps and rig.held)
    (sequence,) = rig.loop.groups[max(rig.loop.groups)].sequences.values()
    assert state == ("decode" if sequence.generated else "prefill" if sequence.computed else "waiting")
    return stream, neighbour


def assert_neighbour_is_unharmed(stream, llm):
    finals = completes(stream)
    assert [final.output_ids for final in finals] == [each.token_ids for each in solo(llm, n=len(finals)).outputs]


@pytest.mark.parametrize("state", STATES)
def test_cancelled_stream_frees_its_request_and_pages(state, rig, tiny_llm):
    stream, neighbour = hold_in(state, rig)
    stream.cancel()
    rig.wait_for_calls(1)
    rig.release()
    assert_neighbour_is_unharmed(neighbour, tiny_llm)
    rig.wait_until_empty()
    assert rig.steps < 20


@pytest.mark.parametrize("stream", [False, True])
def test_the_scheduler_learns_whether_each_transports_request_is_streamed(rig, stream):
    streamed = {}

    def note(step):
        streamed.update({id: group.is_streamed for id, group in rig.loop.groups.items()})
        return step

    rig.after_launch = note
    answer(rig.generate(stream=stream))
    body = {"prompt": PROMPT, "max_tokens": 2, "stream": stream}
    httpx.post(f"{rig.url}/v1/completions", json=body, trust_env=False).raise_for_status()
    assert list(streamed.values()) == [stream, stream]


def test_dropped_connection_frees_an_unstreamed_request(rig):
    rig.hold_after(2)
    client = Client(rig.address, [("grpc.use_local_subchannel_pool", 1)])
    stream = client.generate(stream=False, **LONG)
    wait_until(lambda: rig.held)
    client.channel.close()
    rig.wait_for_calls(0)
    rig.release()
    rig.wait_until_empty()
    assert stream.done()
    assert rig.steps == 3


@pytest.mark.parametrize("state", STATES)
def test_repeated_abort_ends_the_stream_normally_and_once(state, rig, tiny_llm):
    stream, neighbour = hold_in(state, rig)
    rig.abort("it", "it", "unknown")
    rig.abort("it")
    rig.release()
    (final,) = completes(stream)
    rig.abort("it")
    assert final.finish_reason == "abort"
    assert bool(final.output_ids) == (state == "decode")
    assert final.output_ids == solo(tiny_llm, PROMPT * 8).outputs[0].token_ids[: len(final.output_ids)]
    assert_neighbour_is_unharmed(neighbour, tiny_llm)
    rig.wait_until_empty()


@pytest.mark.parametrize("ending", ["abort", "cancel"])
def test_request_ended_while_it_is_tokenised_does_not_run(ending, rig, monkeypatch):
    entered = threading.Event()
    resume = threading.Event()
    encoder = rig.server.service.preprocessor.encoder
    monkeypatch.setattr(encoder, "encode", lambda *_: entered.set() or (resume.wait(PATIENCE) and PROMPT))
    rig.hold_after(0)
    stream = rig.generate("text", id="it", **LONG)
    wait_until(entered.is_set)
    if ending == "abort":
        rig.abort("it")
    else:
        stream.cancel()
        rig.wait_until_empty()
    resume.set()
    if ending == "abort":
        rig.hold_after(20)
        assert [final.finish_reason for final in completes(stream)] == ["abort"]
    rig.wait_until_empty()


def test_requests_with_one_id_are_both_served(rig, tiny_llm):
    rig.hold_after(2)
    streams = [rig.generate(id="same", seed=seed) for seed in (1, 2)]
    rig.wait_for_calls(2)
    rig.release()
    assert list(map(answer, streams)) == [solo(tiny_llm, seed=seed).outputs[0].token_ids for seed in (1, 2)]


def test_abort_stops_every_choice_of_every_request_with_the_id(rig):
    rig.hold_after(2)
    streams = [rig.generate(id="same", n=3, stream=stream, **LONG) for stream in (True, False)]
    rig.wait_for_calls(2)
    rig.abort("same")
    rig.release()
    assert [[final.finish_reason for final in completes(stream)] for stream in streams] == [["abort"] * 3] * 2
    rig.wait_until_empty()


def test_abort_reaches_neither_requests_without_an_id_nor_later_ones(rig, tiny_llm):
    rig.hold_after(2)
    unnamed = rig.generate()
    rig.wait_for_calls(1)
    rig.abort("", "later")
    rig.release()
    assert answer(unnamed) == answer(rig.generate(id="later")) == solo(tiny_llm).outputs[0].token_ids


def test_reader_that_stalls_loses_only_its_own_stream(rig, tiny_llm, monkeypatch):
    monkeypatch.setattr(call, "MAX_UNREAD_TOKENS", 200)
    narrow = Client(rig.address, [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)])
    with narrow.channel:
        rig.hold_after(2)
        stalled = narrow.generate(n=3, logprobs=20, **LONG)
        next(stalled)
        rig.release()
        assert answer(narrow.generate()) == solo(tiny_llm).outputs[0].token_ids
        wait_until(lambda: not rig.loop.groups)
        assert refusal(stalled)[0] == StatusCode.RESOURCE_EXHAUSTED
    rig.wait_until_empty()


MIX = [
    {"temperature": 0},
    {"top_k": 5, "top_p": 0.75, "min_p": 0.125},
    {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.5},
    {"logprobs": 0},
    {"logprobs": 20, "prompt_logprobs": 20},
    {"logit_bias": dict.fromkeys(range(200), 1.0)},
    {"min_tokens": 4, "stop_token_ids": [3], "stop": ["a"], "ignore_eos": False},
    {"n": 6},
]


def test_any_mix_of_requests_gets_solo_answers_with_no_compilation(make_rig, load, tiny_llm):
    work = [((PROMPT * 5)[:length], params) for length in (1, 33, 200) for params in MIX]
    expected = [[choice.token_ids for choice in solo(tiny_llm, prompt, **params).outputs] for prompt, params in work]
    compilations = []

    def listen(event, duration, **_):
        if event.startswith("/jax/core/compile/"):
            compilations.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        rig = make_rig(load())
        before_ready = len(compilations)
        streams = [rig.generate(prompt, **params) for prompt, params in work]
        answers = [[list(final.output_ids) for final in completes(stream)] for stream in streams]
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert answers == expected
    assert len(compilations) == before_ready > 0
    rig.wait_until_empty()
