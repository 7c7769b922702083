"""One real `jax-engine serve` with keys. The tests share it, and the last one stops it."""

import json
import signal

import psutil
import pytest

from jax_engine import StructuredOutputsParams
from jax_engine.serve.listening import MAX_REQUEST_BYTES
from tests.serve.http.web import CHAT, COMPLETIONS, GENERATE, Web, body_for, error_of, streamed_ids
from tests.serve.rig import PATIENCE, PROMPT, served, solo

KEY = "key-of-ann"
WRONG_KEY = "key-of-eve"
SECRET = "my secret prompt"
LOG_COMPILATIONS = """
import sys, jax
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: print(event, file=sys.stderr))
"""
MIX = [
    {"temperature": 0},
    {"top_k": 5, "top_p": 0.5, "min_p": 0.1, "n": 5},
    {"presence_penalty": 1, "repetition_penalty": 1.5, "logit_bias": {7: 3}},
    {"logprobs": 20, "prompt_logprobs": 20},
    {"allowed_token_ids": [1, 2, 3], "min_tokens": 2, "stop_token_ids": [3]},
    {"bad_words": ["a"], "structured_outputs": {"regex": "[a-f]{20}"}, "ignore_eos": False},
]


@pytest.fixture(scope="module")
def server(tiny_folder, cache):
    with (
        served(tiny_folder, cache, "--api-key", KEY, prelude=LOG_COMPILATIONS) as (process, client, log),
        Web(client.url, KEY) as web,
    ):
        yield process, web, log


def test_no_mix_of_options_compiles_after_ready(server, tiny_llm):
    _, web, log = server
    work = [(path, prompt, each) for path, prompt in ((COMPLETIONS, [1]), (GENERATE, PROMPT * 5)) for each in MIX]
    streams = [web.start(path, body_for(path, prompt, **params)) for path, prompt, params in work]
    for stream, (_, prompt, params) in zip(streams, work, strict=True):
        if structure := params.get("structured_outputs"):
            params = params | {"structured_outputs": StructuredOutputsParams(**structure)}
        assert streamed_ids(web.finish(stream)) == solo(tiny_llm, prompt, **params).outputs[0].token_ids
    before, _, after = log.read_text().partition("Ready:")
    assert "/jax/core/compile/" in before
    assert "/jax/core/compile/" not in after


def test_keys_and_prompts_stay_out_of_the_log(server):
    _, web, log = server
    chat = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 1}
    statuses = [
        web.send_json(f"{CHAT}?key={KEY}", chat).status_code,
        web.send_json(COMPLETIONS, {"prompt": SECRET, "top_k": SECRET}).status_code,
        web.send_json(CHAT, chat, headers={"authorization": f"Bearer {WRONG_KEY}"}).status_code,
    ]
    assert statuses == [200, 400, 401]
    assert not [text for text in (KEY, WRONG_KEY, SECRET) if text in log.read_text()]


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux can cap a running process")
def test_input_past_a_limit_is_refused_under_a_memory_cap(server, healthy):
    process, web, _ = server
    running = psutil.Process(process.pid)
    room = MAX_REQUEST_BYTES - 100
    limits = running.rlimit(psutil.RLIMIT_DATA)
    running.rlimit(psutil.RLIMIT_DATA, (running.memory_info().data + 256 * 2**20, limits[1]))
    endless = (b" " * 2**20 for _ in range(400))
    assert error_of(web.post(COMPLETIONS, content=endless))["code"] == 413
    for prompt, words in [
        (b"[" + b"{}," * (room // 3) + b"{}]", "past its limits"),
        (b"[" + b"300," * (room // 4) + b"1]", "past its limits"),
        (b"[" * room, "past its limits"),
        (json.dumps([None] * 2**20).encode(), "prompt[0]"),
        (b'"' + b"a" * room + b'"', "maximum context length"),
    ]:
        error = error_of(web.post(COMPLETIONS, content=b'{"prompt":' + prompt + b"}"))
        assert (error["code"], words in error["message"]) == (400, True), error
    assert web.ids() == healthy
    running.rlimit(psutil.RLIMIT_DATA, limits)


def test_sigterm_lets_a_stream_finish(server, tiny_llm):
    process, web, log = server
    stream = web.start(GENERATE, body_for(GENERATE, max_tokens=400))
    process.send_signal(signal.SIGTERM)
    assert streamed_ids(web.finish(stream)) == solo(tiny_llm, max_tokens=400).outputs[0].token_ids
    assert process.wait(PATIENCE) == 0
    assert "Traceback" not in log.read_text()
