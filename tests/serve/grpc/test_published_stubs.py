"""smg-grpc-proto's stubs against the real command, with the Python API as the oracle."""

import base64
import hashlib
import io
import json
import subprocess
import sys
import zipfile
from datetime import datetime

import numpy as np
import pytest

from tests import tiny
from tests.serve.rig import PATIENCE, PROMPT, ROOT, SEEDED, solo

TEXT = "Why is the sky blue?"
LETTERS = dict.fromkeys(range(64, 90), 20.0)  # This bias keeps an answer to ASCII.
OPTIONS = {
    "defaults": {},
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 0.5},
    "top_k": {"top_k": 3},
    "top_p": {"top_p": 0.25},
    "min_p": {"min_p": 0.5},
    "presence": {"presence_penalty": -2, "frequency_penalty": 0.5, "max_tokens": 60},
    "repetition": {"repetition_penalty": 0.25},
    "bias": {"logit_bias": {7: 5.0}},
    "choices": {"n": 6},
    "eos": {"ignore_eos": False, "logit_bias": {tiny.EOS: 100.0}, "min_tokens": 3},
    "ignore_eos": {"logit_bias": {tiny.EOS: 100.0}},
    "scores": {"n": 2, "logprobs": 3, "prompt_logprobs": 2},
}
MEDIA = {"mm_inputs": {"mm_hashes": ["a"]}, "extra_mm_inputs": [{}], "media_refs": {"items": [{"modality": 3}]}}


def call(stream=False, **params):
    return {"tokenized": {"input_ids": PROMPT}, "stream": stream, "sampling_params": SEEDED | params}


@pytest.fixture(scope="module")
def stops(tiny_llm):
    plain = solo(tiny_llm, logit_bias=LETTERS).outputs[0]
    return {"stop": [plain.text[5:8]], "stop_token_ids": [plain.token_ids[4]]}


@pytest.fixture(scope="module")
def replies(real_server, stops):
    requests = {f"{name} {s}": call(s, **params) for name, params in OPTIONS.items() for s in (False, True)}
    requests |= {name: call(logit_bias=LETTERS, **{name: value}) for name, value in stops.items()}
    requests |= {name: call() | {name: value} for name, value in MEDIA.items()}
    requests["text"] = {"text": TEXT, "sampling_params": SEEDED}
    requests["unlimited"] = {"tokenized": {"input_ids": [1] * 480}, "sampling_params": {"ignore_eos": True}}
    requests["aborted"] = call(True, n=200, max_tokens=400) | {"request_id": "doomed"}
    command = [sys.executable, ROOT / "tests/serve/grpc/published_client.py", real_server[1].address]
    return json.loads(subprocess.check_output(command, input=json.dumps(requests), text=True, timeout=PATIENCE))


def of_kind(kind, responses, index=None):
    return [each[kind] for each in responses if kind in each and index in (None, each[kind]["index"])]


def assert_same_logprobs(tokens, values, tops, expected, count):
    assert np.float32(values).tolist() == [each[token].logprob for token, each in zip(tokens, expected, strict=True)]
    for top, each in zip(tops, expected, strict=True):
        best = sorted(each, key=lambda token: each[token].rank)[:count]
        assert top["token_ids"] == best
        assert np.float32(top["values"]).tolist() == [each[token].logprob for token in best]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", OPTIONS)
def test_answer_equals_the_python_apis(name, stream, replies, tiny_llm):
    responses = replies[f"{name} {stream}"]
    expected = solo(tiny_llm, **OPTIONS[name]).outputs
    assert len(of_kind("complete", responses)) == len(expected)
    for choice in expected:
        (complete,), chunks = (of_kind(kind, responses, choice.index) for kind in ("complete", "chunk"))
        assert (complete["output_ids"], complete["finish_reason"]) == (choice.token_ids, choice.finish_reason)
        assert (complete["prompt_tokens"], complete["completion_tokens"]) == (len(PROMPT), len(choice.token_ids))
        assert [token for chunk in chunks for token in chunk["token_ids"]] == (choice.token_ids if stream else [])
        assert all(chunk["completion_tokens"] == len(chunk["token_ids"]) for chunk in chunks)


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_equal_the_python_apis_bit_for_bit(stream, replies, tiny_llm):
    expected = solo(tiny_llm, **OPTIONS["scores"])
    for choice in expected.outputs:
        (complete,) = of_kind("complete", replies[f"scores {stream}"], choice.index)
        output = complete["output_logprobs"]
        of_prompt = complete["input_logprobs"]
        assert (output["token_ids"], of_prompt["token_ids"]) == (choice.token_ids, PROMPT)
        assert_same_logprobs(choice.token_ids, output["token_logprobs"], output["top_logprobs"], choice.logprobs, 3)
        first, *others = (each.get("value") for each in of_prompt["token_logprobs"])
        assert first is None
        assert_same_logprobs(PROMPT[1:], others, of_prompt["top_logprobs"][1:], expected.prompt_logprobs[1:], 2)


def test_chunks_carry_each_logprob_once(replies):
    for complete in of_kind("complete", replies["scores False"]):
        first, *others = chunks = of_kind("chunk", replies["scores True"], complete["index"])
        assert first["input_logprobs"] == complete["input_logprobs"]
        assert not any("input_logprobs" in chunk for chunk in others)
        for field, whole in complete["output_logprobs"].items():
            assert [each for chunk in chunks for each in chunk["output_logprobs"][field]] == whole


@pytest.mark.parametrize(("name", "field"), [("stop", "matched_stop_str"), ("stop_token_ids", "matched_token_id")])
def test_stop_ends_the_answer_and_is_named(name, field, replies, stops, tiny_llm):
    (complete,) = of_kind("complete", replies[name])
    assert complete["output_ids"] == solo(tiny_llm, logit_bias=LETTERS, **{name: stops[name]}).outputs[0].token_ids
    assert (complete["finish_reason"], [complete[field]]) == ("stop", stops[name])


def test_text_is_tokenised_as_in_the_python_api(replies, tiny_llm):
    assert replies["text"][0]["complete"]["output_ids"] == solo(tiny_llm, TEXT).outputs[0].token_ids


def test_unset_max_tokens_runs_to_the_context_limit(replies):
    assert replies["unlimited"][0]["complete"]["completion_tokens"] == 512 - 480


def test_abort_gives_each_choice_one_final_message(replies):
    finals = of_kind("complete", replies["aborted"])
    assert sorted(final["index"] for final in finals) == list(range(200))
    assert finals[-1]["finish_reason"] == "abort"


@pytest.mark.parametrize("name", MEDIA)
def test_media_is_refused_by_name(name, replies):
    named = "media_refs.items[0].modality VIDEO" if name == "media_refs" else name
    assert replies[name][0] == "INVALID_ARGUMENT"
    assert replies[name][1].startswith(f"{named} is not supported")


def test_model_info_describes_the_folder(replies, tiny_folder):
    assert replies["GetModelInfo"] == {
        "model_path": str(tiny_folder),
        "tokenizer_path": str(tiny_folder.resolve()),
        "served_model_name": "tiny",
        "is_generation": True,
        "supports_vision": False,
        "max_context_length": 512,
        "max_req_input_len": 511,
        "vocab_size": tiny.VOCAB,
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "eos_token_ids": [tiny.EOS],
        "bos_token_id": tiny.BOS,
        "pad_token_id": 0,
        "default_sampling_params_json": "{}",
    }


def test_server_info_and_loads_describe_the_flags_and_no_cache_hits(replies):
    info = replies["GetServerInfo"]
    (load,) = replies["GetLoads"]["loads"]
    assert (info["max_num_seqs"], info["block_size"], info["constrained_decoding_start"]) == (4, 16, "first_token")
    assert info["uptime_seconds"] > 0
    assert load["max_total_num_tokens"] >= 512
    assert {name for name, value in load.items() if value} == {"max_total_num_tokens", "max_running_requests"}
    assert datetime.fromisoformat(replies["GetLoads"]["timestamp"]).tzinfo
    assert replies["FlushCache"]["success"]


def test_tokenizer_zip_holds_the_folders_tokenizer_and_no_weights(replies, tiny_folder):
    data = b"".join(base64.b64decode(chunk["data"]) for chunk in replies["GetTokenizer"])
    assert replies["GetTokenizer"][-1]["sha256"] == hashlib.sha256(data).hexdigest()
    archive = zipfile.ZipFile(io.BytesIO(data))
    files = {file.name: file.read_bytes() for file in tiny_folder.iterdir() if file.suffix != ".safetensors"}
    assert {name: archive.read(name) for name in archive.namelist()} == files


def test_both_health_checks_pass(replies):
    assert replies["HealthCheck"] == {"healthy": True, "message": "ready"}
    assert replies["health"] == {"status": "SERVING"}


def test_reflection_describes_what_is_served(replies):
    assert {"Generate", "GetTokenizer"} < set(replies["reflection"]["vllm.grpc.engine.VllmEngine"])
    assert replies["reflection"]["vllm.Inference"] == ["Generate", "GenerateStream"]
    assert "Check" in replies["reflection"]["grpc.health.v1.Health"]
    assert replies["StartProfile"] == "UNIMPLEMENTED"
