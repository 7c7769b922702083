"""A bad request gets a quick 400 that names its field, and harms no other."""

import gc
import json
import socket
import tracemalloc

import openai
import pytest

from jax_engine.serve.http.connections import MAX_HEADER_BYTES
from jax_engine.serve.listening import MAX_REQUEST_BYTES
from jax_engine.serve.protocols.openai.completions import CompletionHandler
from tests import tiny
from tests.serve.http.web import CHAT, COMPLETIONS, GENERATE, body_for, chunks_of, error_of, openai_client, streamed_ids
from tests.serve.rig import PATIENCE, PROMPT, wait_until

NAN, INFINITY = float("nan"), float("inf")
OVERSIZED = {"oversized_integer": 158541820065335999920888242752337176824}
BAD_SAMPLING = [
    ("top_k", 0.01),
    ("temperature", NAN),
    ("temperature", INFINITY),
    ("temperature", 10**400),
    ("temperature", "x" * 100_000),
    ("logit_bias", {tiny.VOCAB: 1}),
    ("logit_bias", {"\ud800": 1}),
    ("stop_token_ids", [tiny.VOCAB]),
    ("stop_token_ids", [1.5]),
    ("seed", 2**63),
    ("seed", 2**64),
    ("seed", -(2**63) - 1),
    ("n", 1_000_000),
    ("max_tokens", 0),
    ("prompt_logprobs", 1_000_000),
    ("stop", ["a"] * 257),
    ("stop", ["a", 1]),
    ("use_beam_search", True),
    ("best_of", 2),
    ("logits_processors", ["mine"]),
    ("guided_json", {}),
    ("bad_words", [""]),
    ("bad_words", ["\ud800"]),
    ("structured_outputs", {"regex": "(a"}),
    ("structured_outputs", {"json": {"type": "novel"}}),
    ("structured_outputs", {"structural_tag": "{}"}),
]
BAD_FORMAT = {"type": "json_schema", "json_schema": {"schema": {"type": "novel"}}}
BAD_TRANSFERS = [OVERSIZED, {"a": [{"b": [2**64]}]}, {"a": NAN}, {"do_remote_decode": True}, [], {"a": "x" * 2**21}]
BAD_OTHERS = [
    *((field, value) for field in ("kv_transfer_params", "ec_transfer_params") for value in BAD_TRANSFERS),
    ("priority", 2**63),
    ("cache_salt", ""),
    ("request_id", "\ud800"),
    ("truncate_prompt_tokens", 0),
    ("stream_options", {"include_usage": "perhaps"}),
    ("lora_request", {"lora_name": "a"}),
    ("prompt_embeds", "AAAA"),
    ("vllm_xargs", {"a": 1}),
]


def refused(response, param):
    error = error_of(response)
    assert (response.status_code, error["type"], error["param"]) == (400, "BadRequestError", param), error
    assert (param or "") in error["message"]
    assert len(error["message"]) < 300
    return error["message"]


@pytest.mark.parametrize(
    ("path", "stream"), [(COMPLETIONS, True), (CHAT, True), (GENERATE, False), ("/invocations", False)]
)
def test_bad_field_is_named_before_any_stream_starts_and_a_neighbour_is_unharmed(rig, web, healthy, path, stream):
    rig.hold_after(2)
    neighbour = web.start(GENERATE, body_for(GENERATE))
    for field, value in BAD_SAMPLING:
        refused(web.send_json(path, body_for(path, top={"stream": stream}, ignore_eos=False, **{field: value})), field)
    for field, value in BAD_OTHERS:
        refused(web.send_json(path, body_for(path, top={"stream": stream, field: value})), field)
    rig.release()
    assert streamed_ids(web.finish(neighbour)) == healthy
    rig.wait_until_empty()


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        *((COMPLETIONS, {"prompt": bad}, "prompt") for bad in ("", [], [[]], [-1], [1, "a"], None, "\ud800", {})),
        (COMPLETIONS, {"prompt": ["a"] * 5000}, "prompt"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix"),
        (COMPLETIONS, {"prompt": "a", "logprobs": 21, "echo": True}, "logprobs"),
        (COMPLETIONS, {"prompt": "a" * 500, "logprobs": 20, "echo": True, "n": 1024}, "n"),
        (COMPLETIONS, {"prompt": "a", "response_format": {"type": "json_schema"}}, "response_format"),
        (COMPLETIONS, {"prompt": "a", "response_format": BAD_FORMAT}, "response_format"),
        (CHAT, body_for(CHAT, logprobs=True, top_logprobs=1_000_000), "top_logprobs"),
        (CHAT, body_for(CHAT, chat_template="{{ 1 }}"), "chat_template"),
        (GENERATE, {"token_ids": [1]}, "sampling_params"),
        (GENERATE, {"token_ids": [tiny.VOCAB], "sampling_params": {}}, "token_ids"),
        (GENERATE, body_for(GENERATE, top={"output_mode": "text"}), "output_mode"),
        ("/tokenize", {}, "prompt"),
        ("/tokenize", body_for(CHAT, chat_template="{{ 1 }}"), "chat_template"),
        ("/detokenize", {"tokens": [2**32]}, "tokens"),
        ("/inference/v1/abort_requests", {"request_ids": "a"}, "request_ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_routes_own_field_is_named(shared, path, body, param):
    refused(shared.send_json(path, body), param)


def test_oversized_integer_in_a_transfer_field_is_400_and_the_same_request_without_it_200(shared):
    body = {"token_ids": [1, 2, 3], "sampling_params": {"max_tokens": 1}}
    for field in ("kv_transfer_params", "ec_transfer_params"):
        assert "64 bits" in refused(shared.send_json(GENERATE, body | {field: OVERSIZED}), field)
        assert len(shared.ask(GENERATE, body)["choices"][0]["token_ids"]) == 1


@pytest.mark.parametrize("value", ['{"a": ' + "9" * 100_000 + "}", '{"a":' * 100_000 + "1" + "}" * 100_000], ids=len)
def test_value_that_pythons_parser_would_choke_on_still_has_its_field_named(shared, value):
    body = json.dumps(body_for(GENERATE, top={"kv_transfer_params": "VALUE"})).replace('"VALUE"', value)
    response = shared.post(GENERATE, content=body)
    assert response.status_code == 400
    assert error_of(response)["message"].startswith("kv_transfer_params ")


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', '{"prompt": "a"}'.encode("utf-16")]
)
def test_body_that_is_not_a_json_object_is_refused(shared, content):
    assert "JSON" in refused(shared.post(COMPLETIONS, content=content), None)


def test_openai_package_sees_its_own_error_classes(shared_rig):
    with openai_client(shared_rig.url) as client:
        with pytest.raises(openai.NotFoundError, match="other") as caught:
            client.completions.create(model="other", prompt="a")
        assert caught.value.param == "model"
        with pytest.raises(openai.BadRequestError, match="This model's maximum context length is 512") as caught:
            client.completions.create(model="tiny", prompt=PROMPT * 13, stream=True)
        assert caught.value.param == "prompt"


@pytest.mark.parametrize("kind", ["json", "regex", "choice", "grammar", "whitespace_pattern"])
def test_older_constraint_is_refused_with_its_new_name(shared, kind):
    message = refused(shared.send_json(CHAT, body_for(CHAT, **{f"guided_{kind}": "a"})), f"guided_{kind}")
    assert message.endswith(f"use structured_outputs.{kind}")


def test_param_is_the_field_at_fault_whatever_else_the_body_names(shared):
    stray = dict.fromkeys(["This", "context", "length", "tokens", "each", "item"], 1)
    refused(shared.send_json(COMPLETIONS, stray | {"prompt": PROMPT * 13}), "prompt")
    refused(shared.send_json(COMPLETIONS, stray | {"prompt": "a", "stop": [""]}), "stop")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("place", ["raw_requests", "choice"])
def test_value_error_of_our_own_is_500_and_is_logged_and_not_shown(rig, web, monkeypatch, caplog, place, stream):
    monkeypatch.setattr(CompletionHandler, place, lambda *_: int("a secret"))
    response = web.send_json(COMPLETIONS, body_for(COMPLETIONS, top={"stream": stream}))
    is_event = stream and place == "choice"
    error = chunks_of(response.text.split("\n"))[-1]["error"] if is_event else error_of(response)
    assert (error["code"], error["param"]) == (500, None)
    assert "secret" not in response.text
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [ValueError]
    rig.wait_until_empty()


def test_refused_body_is_freed_without_the_garbage_collector(shared):
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        for body in ({"prompt": "a" * 2**22}, {"prompt": "a" * 2**22, "n": "x"}, ["a" * 2**22]):
            with shared.raw(COMPLETIONS, json.dumps(body).encode()) as connection:
                assert connection.recv(12) == b"HTTP/1.1 400"
        del body
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < 2**21)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_wrong_path_and_method_have_the_same_error_shape(shared):
    assert error_of(shared.get("/v1/nothing"))["type"] == "NotFoundError"
    assert error_of(shared.get(COMPLETIONS))["code"] == 405


def test_body_past_the_limit_is_refused_before_it_is_sent(shared):
    with shared.raw(COMPLETIONS, length=MAX_REQUEST_BYTES + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_headers_that_never_end_are_refused(shared):
    with socket.create_connection((shared.base_url.host, shared.base_url.port), PATIENCE) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nPadding: ".ljust(MAX_HEADER_BYTES + 1, b"a"))
        assert connection.recv(12) == b"HTTP/1.1 400"
