"""A router's exchange, on every route that carries it, gives a single worker's answer."""

import copy
import dataclasses
import json
import subprocess

import grpc
import jax
import pytest
from google.protobuf.json_format import MessageToDict

from jax_engine.serve.generated.vllm_engine_pb2 import GetServerInfoRequest
from tests.serve.grpc.clients import Caller, tokens
from tests.serve.handover.pair import (
    FOR_PREFILL,
    LONG,
    PAGE,
    PULLED,
    ask,
    fallbacks,
    held,
    hold,
    metrics,
    resume,
    wait_until_free,
)
from tests.serve.http.web import CHAT, COMPLETIONS, GENERATE, body_for, streamed_ids
from tests.serve.rig import PATIENCE, completes, request, solo, wait_until


def count_tokens(worker):
    """Returns a list that gains the size of each of its steps."""
    sizes = []
    worker.after_step = lambda plan, result: sizes.append(len(plan.tokens)) or result
    return sizes


def test_http_routes_give_one_workers_tokens_and_logprobs_and_compute_at_most_a_page(prefill, decode):
    sizes = count_tokens(decode)
    for path in (GENERATE, COMPLETIONS, CHAT):
        # Penalties read the prompt from the pool of tokens, and the choices share the pages that were pulled.
        params = {"logprobs": 1, "repetition_penalty": 1.8, "n": 2}
        handed = {"kv_transfer_params": hold(prefill, path, **params)}
        split = ask(decode, path, body_for(path, LONG, handed, **params))
        alone = ask(prefill, path, body_for(path, LONG, **params))
        assert split["choices"] == alone["choices"]
        assert 0 < sizes[0] <= PAGE and max(sizes) <= PAGE + 1
        assert split["kv_transfer_params"] is None
        streamed = {"kv_transfer_params": hold(prefill, path, **params), "stream": True}
        chunks = ask(decode, path, body_for(path, LONG, streamed, **params))
        assert [streamed_ids(chunks, index) for index in (0, 1)] == [each["token_ids"] for each in alone["choices"]]
        assert max(sizes) <= PAGE + 1
        sizes.clear()
    assert fallbacks(decode) == {}
    wait_until_free(decode)
    wait_until(lambda: held(prefill) == 0)


def test_both_grpc_protocols_and_a_streamed_prefill_hand_over(prefill, decode, right):
    assert prefill.stub.GetServerInfo(GetServerInfoRequest(), timeout=PATIENCE).kv_connector == "NixlConnector"
    for stream in (False, True):
        first = request(LONG, stream=stream, max_tokens=1)
        second = request(LONG, stream=stream)
        first.kv_transfer_params_json = json.dumps(FOR_PREFILL)
        second.kv_transfer_params_json = completes(prefill.stub.Generate(first))[0].kv_transfer_params_json
        (complete,) = completes(decode.stub.Generate(second, timeout=PATIENCE))
        assert (complete.output_ids, complete.cached_tokens) == (right, PULLED)
    for call in (lambda *arguments, **fields: [Caller.generate(*arguments, **fields)], Caller.stream):
        *_, last = call(Caller(prefill), LONG, stopping={"max_new_tokens": 1}, kv={"kv_transfer_params": FOR_PREFILL})
        transfer = MessageToDict(last.outputs.finish_info.kv_transfer_params)
        responses = list(call(Caller(decode), LONG, kv={"kv_transfer_params": transfer}))
        assert (tokens(responses), responses[-1].outputs.finish_info.num_cached_tokens) == (right, PULLED)
    *_, last = ask(prefill, GENERATE, body_for(GENERATE, LONG, {"kv_transfer_params": FOR_PREFILL, "stream": True}))
    assert resume(decode, last["kv_transfer_params"]) == (right, PULLED)
    wait_until_free(prefill, decode)


def test_prefill_takes_the_structure_with_ignore_eos_that_smg_sends(prefill, decode):
    structured = {"structured_outputs": {"regex": "[a-z]{5}"}}
    choices = ask(prefill, GENERATE, body_for(GENERATE, LONG, ignore_eos=False, **structured))["choices"]
    transfer = hold(prefill, ignore_eos=True, **structured)
    assert resume(decode, transfer, ignore_eos=False, **structured) == (choices[0]["token_ids"], PULLED)


def test_one_handle_serves_each_prompt_of_a_call_whatever_its_length(prefill, decode, tiny_llm):
    prompts = [LONG[:length] for length in (1, PAGE, PAGE + 1, 3 * PAGE)]
    handed = {"kv_transfer_params": hold(prefill, COMPLETIONS, prompts)}
    assert held(prefill) == 0 + 0 + 1 + 2
    reply = ask(decode, COMPLETIONS, body_for(COMPLETIONS, prompts, handed))
    expected = [solo(tiny_llm, prompt).outputs[0].token_ids for prompt in prompts]
    assert [choice["token_ids"] for choice in reply["choices"]] == expected
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 3 * PAGE
    wait_until_free(prefill, decode)


def test_pulled_pages_serve_later_requests_only_where_the_cache_is_shared(worker, prefill, loaded, right):
    uncached = copy.copy(loaded)
    uncached.validator = dataclasses.replace(loaded.validator, cache_scope="off")
    salted = {"cache_salt": "a"}
    decode = worker(prefill, like=uncached)
    assert resume(decode, hold(prefill), top=salted) == (right, PULLED)
    assert resume(decode, None, top=salted) == (right, 0)
    decode = worker(prefill)
    resume(decode, hold(prefill, prompt=LONG[:100]), LONG[:100], top=salted)
    assert resume(decode, hold(prefill), top=salted) == (right, PULLED)
    assert metrics(decode, "pulled_tokens_total")[0].value == PULLED  # No page came twice.
    assert resume(decode, None, top=salted) == (right, PULLED)
    assert resume(decode, None, top={"cache_salt": "b"}) == resume(decode, None) == (right, 0)


def test_prompt_logprobs_are_computed_by_the_decode_worker(prefill, decode):
    handed = {"kv_transfer_params": hold(prefill, prompt_logprobs=1)}
    split = ask(decode, GENERATE, body_for(GENERATE, LONG, handed, prompt_logprobs=1))
    assert (
        split["prompt_logprobs"]
        == ask(prefill, GENERATE, body_for(GENERATE, LONG, prompt_logprobs=1))["prompt_logprobs"]
    )
    assert fallbacks(decode) == {"prompt_logprobs": 1}
    wait_until_free(prefill, decode)


def test_ready_workers_compile_nothing(prefill, decode, right):
    events = []

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        assert resume(decode, hold(prefill)) == (right, PULLED)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not [event for event in events if "compile" in event]


def test_peer_with_tls_is_used_only_if_its_certificate_is_trusted(worker, right, tmp_path):
    trusted, other = tmp_path / "own.pem", tmp_path / "other.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    for file in (trusted, other):
        options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", file, "-keyout", file.with_suffix(".key")]
        subprocess.run([*command.split(), *options], check=True, capture_output=True)
    trust = grpc.ssl_channel_credentials(trusted.read_bytes())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grpc, "insecure_channel", lambda address, options: grpc.secure_channel(address, trust, options))
        prefill = worker(ssl_certfile=trusted, ssl_keyfile=trusted.with_suffix(".key"))
    transfer = hold(prefill)
    assert resume(worker(prefill, kv_transfer_ca_certs=other), transfer) == (right, 0)
    assert resume(worker(prefill, kv_transfer_ca_certs=trusted), transfer) == (right, PULLED)
    wait_until_free(prefill)
